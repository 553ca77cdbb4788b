//! What the matrix product needs to know of a kind of weight, and the floating-point kinds.

use std::ops::Range;

use bytemuck::Pod;
use tch::Kind;

use super::{
    buffers::Rows,
    lanes::{Lanes, WIDTH},
    pool::Pool,
};

pub trait Format: Sync {
    /// What one turn of the inner loop reads of a panel.
    type Line: Pod + Sync;

    /// The activations as `tile` takes them, if that is not as they are.
    fn prepare(_: &Pool, _: &Rows, _: Tiles) -> Option<Rows> {
        None
    }

    /// The products of `ROWS` rows of `x` with each of the panels.
    fn tile<L: Lanes, const ROWS: usize, const PANELS: usize>(
        x: &[f32],
        panels: [&[Self::Line]; PANELS],
        ahead: Ahead,
    ) -> [[L; PANELS]; ROWS];

    /// One output's weights.
    fn unpack<L: Lanes>(panel: &[Self::Line], lane: usize, out: &mut [f32]);
}

/// Rows dealt evenly into tiles.
#[derive(Clone, Copy)]
pub struct Tiles {
    pub rows: usize,
    pub count: usize,
}

impl Tiles {
    pub fn rows_of(self, tile: usize) -> Range<usize> {
        self.rows * tile / self.count..self.rows * (tile + 1) / self.count
    }
}

/// What a tile fetches from memory for a later one: with each line, the next `stride` bytes from `offset` past a panel's
/// start.
#[derive(Clone, Copy)]
pub struct Ahead {
    pub offset: usize,
    pub stride: usize,
}

impl Ahead {
    #[inline(always)]
    pub fn fetch<L: Lanes, T, const PANELS: usize>(&mut self, panels: [&[T]; PANELS]) {
        for panel in panels {
            L::prefetch(panel.as_ptr().wrapping_byte_add(self.offset));
        }
        self.offset += self.stride;
    }
}

/// A kind of floating-point number in memory. Widening it to float32 is exact.
pub trait Float: Sync {
    type Number: Pod + Sync;
    const KIND: Kind;
    fn widen<L: Lanes>(numbers: &[Self::Number; WIDTH]) -> L;
}

/// One that the KV cache can be kept in.
pub trait Cached: Float {
    fn narrow<L: Lanes>(values: &[f32; WIDTH]) -> [Self::Number; WIDTH];
}

pub struct Bf16;
pub struct F16;
pub struct F32;

impl Float for Bf16 {
    type Number = u16;
    const KIND: Kind = Kind::BFloat16;
    #[inline(always)]
    fn widen<L: Lanes>(numbers: &[u16; WIDTH]) -> L {
        L::load_bf16(numbers)
    }
}

impl Float for F16 {
    type Number = u16;
    const KIND: Kind = Kind::Half;
    #[inline(always)]
    fn widen<L: Lanes>(numbers: &[u16; WIDTH]) -> L {
        L::load_f16(numbers)
    }
}

impl Float for F32 {
    type Number = f32;
    const KIND: Kind = Kind::Float;
    #[inline(always)]
    fn widen<L: Lanes>(numbers: &[f32; WIDTH]) -> L {
        L::load(numbers)
    }
}

impl Cached for F16 {
    #[inline(always)]
    fn narrow<L: Lanes>(values: &[f32; WIDTH]) -> [u16; WIDTH] {
        // One infinity in the cache would turn every later token of its sequence to NaN.
        const LARGEST: f32 = 65504.0;
        let mut out = [0; WIDTH];
        L::load(&values.map(|value| value.clamp(-LARGEST, LARGEST))).store_f16(&mut out);
        out
    }
}

impl Cached for F32 {
    #[inline(always)]
    fn narrow<L: Lanes>(values: &[f32; WIDTH]) -> [f32; WIDTH] {
        *values
    }
}

/// A line is one input's weights. Each output is summed input by input, whatever the tile.
impl<F: Float> Format for F {
    type Line = [F::Number; WIDTH];

    #[inline(always)]
    fn tile<L: Lanes, const ROWS: usize, const PANELS: usize>(
        x: &[f32],
        panels: [&[Self::Line]; PANELS],
        mut ahead: Ahead,
    ) -> [[L; PANELS]; ROWS] {
        let inputs = x.len() / ROWS;
        assert!(panels.iter().all(|panel| panel.len() == inputs));
        let mut sums = [[L::splat(0.0); PANELS]; ROWS];
        for input in 0..inputs {
            ahead.fetch::<L, _, PANELS>(panels);
            for (at, panel) in panels.into_iter().enumerate() {
                // SAFETY: the panels' length was checked above.
                let weights = F::widen(unsafe { panel.get_unchecked(input) });
                for (row, sums) in sums.iter_mut().enumerate() {
                    // SAFETY: `x` has at least `ROWS` rows of `inputs`.
                    let value = L::splat(unsafe { *x.get_unchecked(row * inputs + input) });
                    sums[at] = sums[at].add_product(value, weights);
                }
            }
        }
        sums
    }

    #[inline(always)]
    fn unpack<L: Lanes>(panel: &[Self::Line], lane: usize, out: &mut [f32]) {
        let mut weights = [0.0; WIDTH];
        for (out, line) in out.iter_mut().zip(panel) {
            F::widen::<L>(line).store(&mut weights);
            *out = weights[lane];
        }
    }
}
