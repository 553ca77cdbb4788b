//! Lays weights out once, at load, in the order that the matrix product reads them.

use std::{cell::RefCell, sync::Mutex, thread};

use tch::{Device, Kind, Tensor};

use super::{
    buffers::{Rows, Shared},
    formats::{Bf16, F16, F32, Format},
    int8::{self, Int8},
    lanes::{Job, Lanes, WIDTH},
    matmul,
    pool::Pool,
};

/// How many weights are converted at once, which bounds the copies on the way.
const PIECE: i64 = 1 << 18;
const SLAB: usize = 64 << 20;
const HUGE_PAGE: usize = 2 << 20;

/// Weights as panels of `WIDTH` outputs, the last padded with zeros. A panel is a run of its format's lines.
pub struct Packed {
    panels: Tensor,
    /// `Int8` stands for our quantised format.
    kind: Kind,
    outputs: usize,
    inputs: usize,
}

/// Matrices lie end to end in large slabs, so that huge pages can hold them. Those are read about 5% faster.
#[derive(Default)]
pub struct Slabs {
    unused: RefCell<Option<Tensor>>,
}

macro_rules! in_format {
    ($this:ident.$method:ident($($argument:expr),*)) => {
        match $this.kind {
            Kind::Int8 => $this.$method::<Int8>($($argument),*),
            Kind::BFloat16 => $this.$method::<Bf16>($($argument),*),
            Kind::Half => $this.$method::<F16>($($argument),*),
            _ => $this.$method::<F32>($($argument),*),
        }
    };
}

impl Packed {
    pub fn new(weights: &Tensor, kind: Kind, slabs: &Slabs, threads: usize) -> Self {
        let (outputs, inputs) = weights.size2().expect("weights are a matrix");
        let (lanes, count) = (WIDTH as i64, (outputs as usize).div_ceil(WIDTH));
        let pack = |rows: &Tensor| {
            let rows = rows.constant_pad_nd([0, 0, 0, (-rows.size()[0]).rem_euclid(lanes)]);
            let ordered = match kind {
                Kind::Int8 => return int8::pack(&rows),
                Kind::BFloat16 => rows.view([-1, 2, lanes / 2, inputs]).transpose(1, 2),
                _ => rows,
            };
            // Two copies take half the time of one permutation, whose inner loop would have two elements.
            ordered.to_kind(kind).reshape([-1, lanes, inputs]).transpose(1, 2).contiguous()
        };
        let bytes = |rows: &Tensor| pack(rows).flatten(1, -1).view_dtype(Kind::Uint8);
        let panel_bytes = bytes(&weights.narrow(0, 0, 1)).numel();
        let panels = slabs.take(count * panel_bytes).view([count as i64, -1]);
        let step = (PIECE / (lanes * inputs)).max(1);
        let pieces = Mutex::new(panels.split(step, 0).into_iter().zip(weights.split(step * lanes, 0)));
        let next = || pieces.lock().expect("nothing can panic under this lock").next();
        let work = || std::iter::from_fn(next).for_each(|(mut out, rows)| out.copy_(&bytes(&rows)));
        thread::scope(|scope| {
            for _ in 1..threads.min(count.div_ceil(step as usize)) {
                scope.spawn(work);
            }
            work();
        });
        Self { panels, kind, outputs: outputs as usize, inputs: inputs as usize }
    }

    pub fn multiply(&self, pool: &Pool, x: &Rows) -> Rows {
        assert_eq!(x.width, self.inputs);
        in_format!(self.multiply_as(pool, x))
    }

    fn multiply_as<F: Format>(&self, pool: &Pool, x: &Rows) -> Rows {
        matmul::multiply::<F>(pool, self.lines::<F>(), self.outputs, x)
    }

    /// Reads rows back out, so that a tied embedding table is held only once.
    pub fn rows(&self, pool: &Pool, rows: &[i32]) -> Rows {
        in_format!(self.rows_as(pool, rows))
    }

    fn rows_as<F: Format>(&self, pool: &Pool, rows: &[i32]) -> Rows {
        let (mut out, lines) = (Rows::new(rows.len(), self.inputs), self.lines::<F>());
        let length = lines.len() / self.outputs.div_ceil(WIDTH);
        pool.run(rows.len(), &Lookup::<F> { lines, length, rows, inputs: self.inputs, out: out.shared() });
        out
    }

    fn lines<F: Format>(&self) -> &[F::Line] {
        // SAFETY: the tensor is private, and written only by `new`.
        unsafe { Shared::of(&self.panels, Kind::Uint8).read() }
    }
}

struct Lookup<'a, F: Format> {
    lines: &'a [F::Line],
    /// Of a panel.
    length: usize,
    rows: &'a [i32],
    inputs: usize,
    out: Shared<'a>,
}

impl<F: Format> Job for Lookup<'_, F> {
    #[inline(always)]
    fn run<L: Lanes>(&self, task: usize) {
        let row = self.rows[task] as usize;
        let panel = &self.lines[row / WIDTH * self.length..][..self.length];
        // SAFETY: only this task has this row.
        F::unpack::<L>(panel, row % WIDTH, unsafe { self.out.slice(task * self.inputs, self.inputs) });
    }
}

impl Slabs {
    fn take(&self, bytes: usize) -> Tensor {
        let room = bytes.next_multiple_of(64);
        let slab = self.unused.take().filter(|slab| slab.numel() >= room).unwrap_or_else(|| new_slab(room.max(SLAB)));
        self.unused.replace(Some(slab.slice(0, room as i64, None, 1)));
        slab.narrow(0, 0, bytes as i64)
    }
}

/// What is never written of it takes no memory.
fn new_slab(bytes: usize) -> Tensor {
    let slab = Tensor::empty([(bytes + HUGE_PAGE) as i64], (Kind::Uint8, Device::Cpu));
    let slab = slab.narrow(0, slab.data_ptr().align_offset(HUGE_PAGE) as i64, bytes as i64);
    // SAFETY: the range is the tensor's own, and this advice changes no content. A system may refuse it.
    unsafe { libc::madvise(slab.data_ptr(), bytes, libc::MADV_HUGEPAGE) };
    slab
}
