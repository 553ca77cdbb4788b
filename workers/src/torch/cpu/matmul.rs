//! The matrix product. Weights are laid out once, at load, in the order that the kernel reads them.

use std::marker::PhantomData;

use tch::{Kind, Tensor};

use super::{
    FLOAT, Shared, floats,
    lanes::{Job, Lanes, Pool, WIDTH, with_rows},
};

/// Outputs in a panel: for 16-bit weights, a cache line for each input.
const PANEL: usize = 2 * WIDTH;
/// How many inputs ahead of the kernel its weights are fetched.
const AHEAD: usize = 64;
/// One row waits on memory alone, and a core reads several places at once faster than it reads one.
const STREAMS: usize = 3;

/// Weights as `[panel, input, output in the panel]`, the last panel padded with zeros.
///
/// In bf16 the two halves of a panel are interleaved, so that a shift and a mask widen them.
pub struct Packed {
    panels: Tensor,
    outputs: usize,
    inputs: usize,
}

impl Packed {
    pub fn new(weights: &Tensor) -> Self {
        let (outputs, inputs) = weights.size2().expect("weights are a matrix");
        let spare = (-outputs).rem_euclid(PANEL as i64);
        let padded = if spare == 0 { weights.shallow_clone() } else { weights.constant_pad_nd([0, 0, 0, spare]) };
        let halves = padded.view([-1, 2, WIDTH as i64, inputs]);
        let ordered = if weights.kind() == Kind::BFloat16 { halves.transpose(1, 2) } else { halves };
        // Two copies take half the time of one permutation, whose inner loop would have two elements.
        let panels = ordered.reshape([-1, PANEL as i64, inputs]).transpose(1, 2).contiguous();
        Self { panels, outputs: outputs as usize, inputs: inputs as usize }
    }

    /// Reads rows back out, so that a tied embedding table is held only once.
    pub fn rows(&self, rows: &[i32]) -> Tensor {
        let interleaved = self.panels.kind() == Kind::BFloat16;
        let row = |&row: &i32| {
            let (panel, at) = (row as usize / PANEL, row as usize % PANEL);
            let at = if interleaved { at % WIDTH * 2 + at / WIDTH } else { at };
            self.panels.get(panel as i64).select(1, at as i64)
        };
        Tensor::stack(&rows.iter().map(row).collect::<Vec<_>>(), 0).to_kind(Kind::Float)
    }

    pub fn multiply(&self, pool: Pool, x: &Tensor) -> Tensor {
        let out = Tensor::empty([(x.numel() / self.inputs) as i64, self.outputs as i64], FLOAT);
        match self.panels.kind() {
            Kind::BFloat16 => self.run::<Bf16>(pool, x, &out),
            Kind::Half => self.run::<F16>(pool, x, &out),
            _ => self.run::<F32>(pool, x, &out),
        }
        out
    }

    fn run<S: Stored>(&self, pool: Pool, x: &Tensor, out: &Tensor) {
        let panels = self.outputs.div_ceil(PANEL);
        assert_eq!(size_of::<S::Line>(), PANEL * self.panels.kind().elt_size_in_bytes());
        // SAFETY: the tensor is contiguous and holds this many lines of that size.
        let lines = unsafe { std::slice::from_raw_parts(self.panels.data_ptr().cast(), panels * self.inputs) };
        let (inputs, outputs) = (self.inputs, self.outputs);
        // SAFETY: only `out` is written, and `multiply` has just made it.
        let x = unsafe { floats(x) };
        let product = Product::<S> { lines, x, out: Shared::new(out), inputs, outputs, stored: PhantomData };
        if product.x.len() == inputs && panels >= 2 * STREAMS * pool.threads {
            pool.run(panels.div_ceil(STREAMS), &OneRow(product));
        } else {
            pool.run(panels, &product);
        }
    }
}

trait Stored: Sync {
    /// One input's weights for a panel.
    type Line: Sync;
    fn widen<L: Lanes>(line: &Self::Line) -> [L; 2];
}

struct Bf16;
struct F16;
struct F32;

impl Stored for Bf16 {
    type Line = [u16; PANEL];
    #[inline(always)]
    fn widen<L: Lanes>(line: &Self::Line) -> [L; 2] {
        L::load_bf16(line)
    }
}

impl Stored for F16 {
    type Line = [[u16; WIDTH]; 2];
    #[inline(always)]
    fn widen<L: Lanes>(line: &Self::Line) -> [L; 2] {
        [L::load_f16(&line[0]), L::load_f16(&line[1])]
    }
}

impl Stored for F32 {
    type Line = [[f32; WIDTH]; 2];
    #[inline(always)]
    fn widen<L: Lanes>(line: &Self::Line) -> [L; 2] {
        [L::load(&line[0]), L::load(&line[1])]
    }
}

struct Product<'a, S: Stored> {
    lines: &'a [S::Line],
    x: &'a [f32],
    out: Shared,
    inputs: usize,
    outputs: usize,
    stored: PhantomData<S>,
}

impl<S: Stored> Job for Product<'_, S> {
    #[inline(always)]
    fn run<L: Lanes>(&self, panel: usize) {
        let rows = self.x.len() / self.inputs;
        for first in (0..rows).step_by(L::ROWS) {
            // While a later tile reads this panel from the cache, it fetches the next one from memory.
            let ahead = if rows > L::ROWS { self.inputs } else { AHEAD };
            with_rows!(L::ROWS.min(rows - first), self.tile::<L>(panel, first, ahead));
        }
    }
}

impl<S: Stored> Product<'_, S> {
    #[inline(always)]
    fn tile<L: Lanes, const ROWS: usize>(&self, panel: usize, first: usize, ahead: usize) {
        let lines = &self.lines[panel * self.inputs..][..self.inputs];
        let x = &self.x[first * self.inputs..][..ROWS * self.inputs];
        let mut sums = [[L::splat(0.0); 2]; ROWS];
        for (input, line) in lines.iter().enumerate() {
            L::prefetch(std::ptr::from_ref(line).wrapping_add(ahead));
            let weights = S::widen::<L>(line);
            for (row, sum) in sums.iter_mut().enumerate() {
                // SAFETY: `x` was cut above to `ROWS` rows of `inputs`.
                let value = L::splat(unsafe { *x.get_unchecked(row * self.inputs + input) });
                *sum = [sum[0].add_product(value, weights[0]), sum[1].add_product(value, weights[1])];
            }
        }
        for (row, &sum) in sums.iter().enumerate() {
            self.store(first + row, panel, sum);
        }
    }

    #[inline(always)]
    fn store<L: Lanes>(&self, row: usize, panel: usize, sum: [L; 2]) {
        let width = PANEL.min(self.outputs - panel * PANEL);
        // SAFETY: only this task has this panel's outputs.
        let out = unsafe { self.out.slice(row * self.outputs + panel * PANEL, width) };
        if let ([low, high], []) = out.as_chunks_mut() {
            sum[0].store(low);
            sum[1].store(high);
        } else {
            let mut whole = [[0.0; WIDTH]; 2];
            sum[0].store(&mut whole[0]);
            sum[1].store(&mut whole[1]);
            out.copy_from_slice(&whole.as_flattened()[..width]);
        }
    }
}

/// A task takes one panel from each of `STREAMS` equal parts of the matrix.
struct OneRow<'a, S: Stored>(Product<'a, S>);

impl<S: Stored> Job for OneRow<'_, S> {
    #[inline(always)]
    fn run<L: Lanes>(&self, task: usize) {
        let Product { lines, x, inputs, outputs, .. } = self.0;
        let count = outputs.div_ceil(PANEL);
        let panels: [usize; STREAMS] = std::array::from_fn(|part| task + part * count.div_ceil(STREAMS));
        // The last part may be short. A task past its end reads the last panel again, and keeps nothing of it.
        let streams = panels.map(|panel| &lines[panel.min(count - 1) * inputs..][..x.len()]);
        let mut sums = [[L::splat(0.0); 2]; STREAMS];
        for (input, &value) in x.iter().enumerate() {
            let value = L::splat(value);
            for (sum, stream) in sums.iter_mut().zip(streams) {
                L::prefetch(stream.as_ptr().wrapping_add(input + AHEAD / STREAMS));
                let weights = S::widen::<L>(&stream[input]);
                *sum = [sum[0].add_product(value, weights[0]), sum[1].add_product(value, weights[1])];
            }
        }
        for (panel, sum) in panels.into_iter().zip(sums) {
            if panel < count {
                self.0.store(0, panel, sum);
            }
        }
    }
}
