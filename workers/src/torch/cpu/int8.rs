//! `--quantization int8`: 8-bit weights, multiplied as integers with 16-bit activations.
//!
//! A few activations are thousands of times the rest, so 8 bits would lose the rest. Without VNNI, 8 bits are no faster.
//! Each token has a scale of its own, and sums of integers are exact, so no result depends on the batch or the CPU.

use tch::{Kind, Tensor};

use super::{
    buffers::{Rows, Shared},
    formats::{Ahead, Format, Tiles},
    lanes::{Job, Lanes, ROUND, WIDTH, with_rows},
    pool::Pool,
};

/// How many of an output's weights share a scale. Their products are summed in 32 bits.
pub const GROUP: usize = 256;
const LARGEST_WEIGHT: i32 = 127;
const LARGEST_ACTIVATION: i32 = i16::MAX as i32;
const _: () = assert!(GROUP as i64 * (LARGEST_WEIGHT * LARGEST_ACTIVATION) as i64 <= i32::MAX as i64);

/// A group is two lines that hold its float32 scales, and then a line for each pair of inputs.
const SCALE_LINES: usize = 2;
const GROUP_LINES: usize = SCALE_LINES + GROUP / 2;

pub struct Int8;

/// Takes a whole number of panels' weights, and returns them as `[panel, line, lane]`.
pub fn pack(weights: &Tensor) -> Tensor {
    let lanes = WIDTH as i64;
    let even = weights.to_kind(Kind::Float).constant_pad_nd([0, weights.size()[1] % 2]);
    let mut lines = Vec::new();
    for group in even.split(GROUP as i64, 1) {
        let scales = (group.abs().amax(1, true) / f64::from(LARGEST_WEIGHT)).clamp_min(f64::from(f32::MIN_POSITIVE));
        let pairs = (group / &scales).round().to_kind(Kind::Int8).contiguous().view_dtype(Kind::Int16);
        lines.push(scales.view([-1, lanes]).view_dtype(Kind::Int16).view([-1, SCALE_LINES as i64, lanes]));
        lines.push(pairs.view([-1, lanes, pairs.size()[1]]).transpose(1, 2));
    }
    Tensor::cat(&lines, 1)
}

impl Format for Int8 {
    type Line = [[i8; 2]; WIDTH];

    /// A row becomes pairs of 16-bit integers, each in the bits of one float, and then its scale. The rows of a
    /// tile are interleaved, which spares the inner loop an address for each.
    fn prepare(pool: &Pool, x: &Rows, tiles: Tiles) -> Option<Rows> {
        let width = x.width.div_ceil(2) + 1;
        let mut out = Rows::new(x.count, width);
        pool.run(tiles.count, &Quantise { x, tiles, width, out: out.shared() });
        Some(out)
    }

    #[inline(always)]
    fn tile<L: Lanes, const ROWS: usize, const PANELS: usize>(
        x: &[f32],
        panels: [&[Self::Line]; PANELS],
        mut ahead: Ahead,
    ) -> [[L; PANELS]; ROWS] {
        let (row_scales, x) = x.as_chunks::<ROWS>().0.split_last().expect("a row ends in its scale");
        assert!(panels.iter().all(|panel| panel.len() == x.len() + x.len().div_ceil(GROUP / 2) * SCALE_LINES));
        let mut totals = [[L::splat(0.0); PANELS]; ROWS];
        for (group, x) in x.chunks(GROUP / 2).enumerate() {
            ahead.offset += SCALE_LINES * ahead.stride;
            let mut sums = [[L::splat_integer(0); PANELS]; ROWS];
            for (line, pairs) in (group * GROUP_LINES + SCALE_LINES..).zip(x) {
                ahead.fetch::<L, _, PANELS>(panels);
                for (at, panel) in panels.into_iter().enumerate() {
                    // SAFETY: the panels' length was checked above.
                    let weights = L::load_pairs(unsafe { panel.get_unchecked(line) });
                    for (sums, pair) in sums.iter_mut().zip(pairs) {
                        sums[at] = L::add_dot(sums[at], L::splat_integer(pair.to_bits()), weights);
                    }
                }
            }
            for (at, panel) in panels.into_iter().enumerate() {
                let scales = L::load(&scales(&panel[group * GROUP_LINES..]));
                for (totals, sums) in totals.iter_mut().zip(&sums) {
                    totals[at] = totals[at].add_product(L::from_integers(sums[at]), scales);
                }
            }
        }
        for (totals, &scale) in totals.iter_mut().zip(row_scales) {
            for total in totals {
                *total = L::splat(0.0).add_product(*total, L::splat(scale));
            }
        }
        totals
    }

    #[inline(always)]
    fn unpack<L: Lanes>(panel: &[Self::Line], lane: usize, out: &mut [f32]) {
        for (out, group) in out.chunks_mut(GROUP).zip(panel.chunks(GROUP_LINES)) {
            let (scale, weights) = (scales(group)[lane], group[SCALE_LINES..].iter().flat_map(|line| line[lane]));
            out.iter_mut().zip(weights).for_each(|(out, weight)| *out = f32::from(weight) * scale);
        }
    }
}

#[inline(always)]
fn scales(group: &[<Int8 as Format>::Line]) -> [f32; WIDTH] {
    bytemuck::cast([group[0], group[1]])
}

struct Quantise<'a> {
    x: &'a Rows,
    tiles: Tiles,
    width: usize,
    out: Shared<'a>,
}

impl Job for Quantise<'_> {
    #[inline(always)]
    fn run<L: Lanes>(&self, tile: usize) {
        let rows = self.tiles.rows_of(tile);
        with_rows!(rows.len(), self.rows::<L>(rows.start));
    }
}

impl Quantise<'_> {
    #[inline(always)]
    fn rows<L: Lanes, const ROWS: usize>(&self, first: usize) {
        assert!(ROWS <= L::ROWS);
        let mut apart = Rows::new(ROWS, self.width);
        for (row, out) in (first..).zip(apart.values_mut().chunks_exact_mut(self.width)) {
            quantise(self.x.row(row), out);
        }
        let rows: [&[f32]; ROWS] = std::array::from_fn(|row| apart.row(row));
        // SAFETY: only this task has these rows.
        let out = unsafe { self.out.slice(first * self.width, ROWS * self.width) };
        for (at, out) in (0..self.width).zip(out.as_chunks_mut::<ROWS>().0) {
            out.iter_mut().zip(rows).for_each(|(out, row)| *out = row[at]);
        }
    }
}

#[inline(always)]
fn quantise(x: &[f32], out: &mut [f32]) {
    let (scale, pairs) = out.split_last_mut().expect("it has room for the scale");
    // By their bits, since NaN is then the largest, and reaches the result through the scale.
    let largest = f32::from_bits(x.iter().fold(1e-30_f32.to_bits(), |most, value| most.max(value.abs().to_bits())));
    *scale = largest / LARGEST_ACTIVATION as f32;
    let per_unit = LARGEST_ACTIVATION as f32 / largest;
    // With an odd number of inputs, what lies in the last place meets a weight of 0.
    for (out, value) in bytemuck::cast_slice_mut::<f32, u16>(pairs).iter_mut().zip(x) {
        *out = value.mul_add(per_unit, ROUND).to_bits() as u16;
    }
}
