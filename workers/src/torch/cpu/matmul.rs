//! Cuts a matrix product into tasks, and each task into tiles whose sums fit in registers.

use super::{
    buffers::{Rows, Shared},
    formats::{Ahead, Format, Tiles},
    lanes::{Job, Lanes, WIDTH, with_rows},
    pool::Pool,
};

/// A task takes one panel from each of this many equal parts of the matrix, because a core reads several places at once
/// faster than it reads one.
const STREAMS: usize = 3;
/// How far ahead of a tile that waits on memory its weights are fetched, over all the panels that it reads.
const AHEAD_BYTES: usize = 3072;
/// With this many tasks for each, threads end close together.
const TASKS_PER_THREAD: usize = 16;
/// A task with fewer tiles would wait for its weights.
const LEAST_TILES: usize = 4;

pub fn multiply<F: Format>(pool: &Pool, lines: &[F::Line], outputs: usize, x: &Rows) -> Rows {
    let mut out = Rows::new(x.count, outputs);
    let (panels, tiles) = (outputs.div_ceil(WIDTH), Tiles { rows: x.count, count: x.count.div_ceil(pool.isa.rows()) });
    let (length, per_stream) = (lines.len() / panels, panels.div_ceil(STREAMS));
    let bands = (TASKS_PER_THREAD * pool.threads()).div_ceil(per_stream).min(tiles.count / LEAST_TILES).max(1);
    let prepared = F::prepare(pool, x, tiles);
    let x = prepared.as_ref().unwrap_or(x);
    let product = Product::<F> { lines, length, per_stream, x, tiles, bands, outputs, out: out.shared() };
    pool.run(if tiles.count == 0 { 0 } else { bands * per_stream }, &product);
    out
}

struct Product<'a, F: Format> {
    lines: &'a [F::Line],
    /// Of a panel.
    length: usize,
    per_stream: usize,
    x: &'a Rows,
    tiles: Tiles,
    /// The tiles are dealt evenly into bands, and a task has one.
    bands: usize,
    outputs: usize,
    out: Shared<'a>,
}

impl<F: Format> Job for Product<'_, F> {
    #[inline(always)]
    fn run<L: Lanes>(&self, task: usize) {
        let (band, first_panel) = (task / self.per_stream, task % self.per_stream);
        let panels = std::array::from_fn(|stream| first_panel + stream * self.per_stream);
        let tiles = self.tiles.count * band / self.bands..self.tiles.count * (band + 1) / self.bands;
        let line = size_of::<F::Line>();
        for (done, tile) in tiles.clone().enumerate() {
            // The next task has the panels that follow these. Each tile fetches its share of them.
            let stride = line.div_ceil(tiles.len());
            let mut ahead = Ahead { offset: self.length * (line + done * stride), stride };
            if self.tiles.count == 1 {
                ahead.offset = AHEAD_BYTES / if self.x.count * STREAMS <= L::SUMS { STREAMS } else { 1 };
            }
            let rows = self.tiles.rows_of(tile);
            with_rows!(rows.len(), self.rows::<L>(rows.start, panels, ahead));
        }
    }
}

impl<F: Format> Product<'_, F> {
    #[inline(always)]
    fn rows<L: Lanes, const ROWS: usize>(&self, first: usize, panels: [usize; STREAMS], ahead: Ahead) {
        assert!(ROWS <= L::ROWS);
        if ROWS * STREAMS <= L::SUMS {
            self.tile::<L, ROWS, STREAMS>(first, panels, ahead);
        } else {
            for panel in panels {
                self.tile::<L, ROWS, 1>(first, [panel], ahead);
            }
        }
    }

    #[inline(always)]
    fn tile<L: Lanes, const ROWS: usize, const N: usize>(&self, first: usize, panels: [usize; N], ahead: Ahead) {
        let last = (self.outputs - 1) / WIDTH;
        // The last streams may be short. A task past their end reads the last panel again, and keeps nothing of it.
        let lines = panels.map(|panel| &self.lines[panel.min(last) * self.length..][..self.length]);
        let x = &self.x.values()[first * self.x.width..][..ROWS * self.x.width];
        let mut sums = [[[0.0; WIDTH]; N]; ROWS];
        for (out, sum) in sums.as_flattened_mut().iter_mut().zip(F::tile::<L, ROWS, N>(x, lines, ahead).as_flattened())
        {
            sum.store(out);
        }
        for (row, sums) in (first..).zip(&sums) {
            for (panel, sum) in panels.into_iter().zip(sums).filter(|(panel, _)| *panel <= last) {
                let width = WIDTH.min(self.outputs - panel * WIDTH);
                // SAFETY: only this task has these rows of this panel.
                let out = unsafe { self.out.slice(row * self.outputs + panel * WIDTH, width) };
                match out.first_chunk_mut() {
                    Some(whole) => *whole = *sum,
                    None => out.copy_from_slice(&sum[..width]),
                }
            }
        }
    }
}
