//! Attention straight from the paged cache, for prefill and decode alike.

use std::ops::Range;

use lastword_protocol::model::ModelConfig;
use lastword_worker::BLOCK;
use tch::Tensor;

use super::{
    Shared, floats,
    lanes::{Job, Lanes, Pool, WIDTH, exp_negative, with_rows},
};
use crate::{
    batch::{Layout, Span},
    kernels::KvCache,
};

/// The most queries that read a KV head together. A query is one head of one token.
const TILE: usize = 8;
type Vector = [f32; WIDTH];
const _: () = assert!(BLOCK == WIDTH);

pub fn attend(
    pool: Pool,
    config: &ModelConfig,
    q: &Tensor,
    cache: &KvCache,
    window: Option<usize>,
    layout: &Layout,
) -> Tensor {
    let group = config.heads / config.kv_heads;
    let mut tiles = Vec::new();
    for span in &layout.spans {
        let queries = span.rows.len() * group;
        for kv_head in 0..config.kv_heads {
            let tile = |first: usize| Tile { span, kv_head, queries: first..queries.min(first + TILE) };
            tiles.extend((0..queries).step_by(TILE).map(tile));
        }
    }
    let out = q.empty_like();
    // SAFETY: only `out` is written, and it is new.
    let (q, keys, values) =
        unsafe { (floats(q), floats(&cache.keys).as_chunks().0, floats(&cache.values).as_chunks().0) };
    let window = window.unwrap_or(usize::MAX);
    let job = Attention { config, layout, tiles: &tiles, q, keys, values, window, out: Shared::new(&out) };
    pool.run(tiles.len(), &job);
    out
}

struct Tile<'a> {
    span: &'a Span,
    kv_head: usize,
    queries: Range<usize>,
}

struct Attention<'a> {
    config: &'a ModelConfig,
    layout: &'a Layout,
    tiles: &'a [Tile<'a>],
    q: &'a [f32],
    keys: &'a [Vector],
    values: &'a [Vector],
    window: usize,
    out: Shared,
}

impl Job for Attention<'_> {
    #[inline(always)]
    fn run<L: Lanes>(&self, task: usize) {
        let tile = &self.tiles[task];
        // One sum for each query where the matrix product has two, so twice as many fit.
        let most = TILE.min(2 * L::ROWS);
        for first in tile.queries.clone().step_by(most) {
            with_rows!(most.min(tile.queries.end - first), self.queries::<L>(tile, first));
        }
    }
}

impl Attention<'_> {
    #[inline(always)]
    fn queries<L: Lanes, const N: usize>(&self, tile: &Tile<'_>, first: usize) {
        let &ModelConfig { heads, kv_heads, head_dim: dim, .. } = self.config;
        let (group, span) = (heads / kv_heads, tile.span);
        let offsets: [usize; N] = std::array::from_fn(|i| {
            let (token, head) = ((first + i) / group, tile.kv_head * group + (first + i) % group);
            ((span.rows.start + token) * heads + head) * dim
        });
        let seen: [Range<usize>; N] = std::array::from_fn(|i| {
            let end = span.position + (first + i) / group + 1;
            end.saturating_sub(self.window)..end
        });
        let (start, end) = (seen[0].start / BLOCK * BLOCK, seen[N - 1].end);
        let blocks = &self.layout.table(span)[start / BLOCK..end.div_ceil(BLOCK)];
        // A head's keys in a block are `dim` vectors, and so are its values.
        let head_at = |block: i32| (block as usize * kv_heads + tile.kv_head) * dim;

        let scale = (dim as f32).sqrt().recip();
        let q: Vec<[f32; N]> = (0..dim).map(|at| offsets.map(|offset| self.q[offset + at] * scale)).collect();
        let mut scores = vec![[[0.0; WIDTH]; N]; blocks.len()];
        for (index, (scores, &block)) in scores.iter_mut().zip(blocks).enumerate() {
            let next = self.keys.as_ptr().wrapping_add(head_at(*blocks.get(index + 1).unwrap_or(&block)));
            let values = self.values.as_ptr().wrapping_add(head_at(block));
            let mut sums = [L::splat(0.0); N];
            for (at, (keys, q)) in self.keys[head_at(block)..][..dim].iter().zip(&q).enumerate() {
                // Blocks are scattered, so the hardware cannot guess what is read next.
                L::prefetch(next.wrapping_add(at));
                L::prefetch(values.wrapping_add(at));
                let keys = L::load(keys);
                for i in 0..N {
                    sums[i] = sums[i].add_product(L::splat(q[i]), keys);
                }
            }
            for i in 0..N {
                sums[i].store(&mut scores[i]);
            }
        }

        let mut totals = [0.0; N];
        for i in 0..N {
            totals[i] = exponentiate(&mut scores, i, seen[i].start - start..seen[i].end - start);
        }

        let parts = dim / WIDTH;
        for part in 0..parts {
            let mut sums = [L::splat(0.0); N];
            for (index, (weights, &block)) in scores.iter().zip(blocks).enumerate() {
                let values = &self.values[head_at(block)..][..dim];
                // Slots past the end were never written, and even a weight of 0 would keep a NaN there.
                for token in 0..BLOCK.min(end - start - index * BLOCK) {
                    let value = L::load(&values[token * parts + part]);
                    for i in 0..N {
                        sums[i] = sums[i].add_product(L::splat(weights[i][token]), value);
                    }
                }
            }
            for i in 0..N {
                // SAFETY: only this task has this query.
                let out = unsafe { self.out.slice(offsets[i] + part * WIDTH, WIDTH) };
                let mean = L::splat(0.0).add_product(sums[i], L::splat(totals[i].recip()));
                mean.store(&mut out.as_chunks_mut().0[0]);
            }
        }
    }
}

/// Turns one query's scores into softmax weights that are 0 outside `seen`, and returns their sum.
#[inline(always)]
fn exponentiate<const N: usize>(scores: &mut [[Vector; N]], query: usize, seen: Range<usize>) -> f32 {
    for at in (0..seen.start).chain(seen.end..scores.len() * BLOCK) {
        scores[at / BLOCK][query][at % BLOCK] = f32::NEG_INFINITY;
    }
    let mut most = [f32::NEG_INFINITY; WIDTH];
    for block in scores.iter() {
        for (most, &score) in most.iter_mut().zip(&block[query]) {
            *most = if score > *most { score } else { *most };
        }
    }
    let most = most.into_iter().fold(f32::NEG_INFINITY, f32::max);
    let mut totals = [0.0; WIDTH];
    for block in scores {
        for (total, score) in totals.iter_mut().zip(&mut block[query]) {
            *score = exp_negative(*score - most);
            *total += *score;
        }
    }
    totals.iter().sum()
}
