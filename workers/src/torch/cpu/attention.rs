//! Attention straight from the paged cache, for prefill and decode alike.

use std::ops::Range;

use lastword_protocol::model::ModelConfig;
use lastword_worker::BLOCK;

use super::{
    buffers::{Rows, Shared},
    formats::Float,
    lanes::{Job, Lanes, WIDTH, exp_negative, with_rows},
    pool::Pool,
};
use crate::{
    batch::{Layout, Span},
    kernels::KvCache,
};

type Vector = [f32; WIDTH];
const _: () = assert!(BLOCK == WIDTH);

pub fn attend<F: Float>(
    pool: &Pool,
    config: &ModelConfig,
    q: &Rows,
    cache: &KvCache,
    window: Option<usize>,
    layout: &Layout,
) -> Rows {
    let (group, most) = (config.heads / config.kv_heads, pool.isa.rows());
    let mut tiles = Vec::new();
    for span in &layout.spans {
        let queries = span.rows.len() * group;
        for kv_head in 0..config.kv_heads {
            let tile = |first: usize| Tile { span, kv_head, queries: first..queries.min(first + most) };
            tiles.extend((0..queries).step_by(most).map(tile));
        }
    }
    let mut out = Rows::new(q.count, q.width);
    // SAFETY: this kernel writes only `out`, and no other runs meanwhile.
    let [keys, values] = [&cache.keys, &cache.values].map(|half| unsafe { Shared::of(half, F::KIND).read() });
    let (q, window) = (q.values(), window.unwrap_or(usize::MAX));
    pool.run(
        tiles.len(),
        &Attention::<F> { config, layout, tiles: &tiles, q, keys, values, window, out: out.shared() },
    );
    out
}

/// Queries that read a KV head together. A query is one head of one token.
struct Tile<'a> {
    span: &'a Span,
    kv_head: usize,
    queries: Range<usize>,
}

struct Attention<'a, F: Float> {
    config: &'a ModelConfig,
    layout: &'a Layout,
    tiles: &'a [Tile<'a>],
    q: &'a [f32],
    keys: &'a [[F::Number; WIDTH]],
    values: &'a [[F::Number; WIDTH]],
    window: usize,
    out: Shared<'a>,
}

impl<F: Float> Job for Attention<'_, F> {
    #[inline(always)]
    fn run<L: Lanes>(&self, task: usize) {
        let tile = &self.tiles[task];
        with_rows!(tile.queries.len(), self.queries::<L>(tile));
    }
}

impl<F: Float> Attention<'_, F> {
    #[inline(always)]
    fn queries<L: Lanes, const N: usize>(&self, tile: &Tile<'_>) {
        assert!(N <= L::ROWS);
        let &ModelConfig { heads, kv_heads, head_dim: dim, .. } = self.config;
        let (group, span, first) = (heads / kv_heads, tile.span, tile.queries.start);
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
        let (mut q, mut scores) = (Rows::new(dim, N), Rows::new(blocks.len(), N * WIDTH));
        let q: &mut [[f32; N]] = q.values_mut().as_chunks_mut().0;
        for (i, offset) in offsets.into_iter().enumerate() {
            q.iter_mut().zip(&self.q[offset..]).for_each(|(q, value)| q[i] = value * scale);
        }
        let scores: &mut [[Vector; N]] = scores.values_mut().as_chunks_mut().0.as_chunks_mut().0;
        // Blocks are scattered, so the hardware cannot guess what is read next.
        let read = |half: &[[F::Number; WIDTH]], index: usize| {
            blocks.get(index).map(|&block| half.as_ptr().wrapping_add(head_at(block)))
        };
        let first_values = self.values.as_ptr().wrapping_add(head_at(blocks[0]));
        for (index, (scores, &block)) in scores.iter_mut().zip(blocks).enumerate() {
            let next = read(self.keys, index + 1).unwrap_or(first_values);
            let mut sums = [L::splat(0.0); N];
            for (at, (keys, q)) in self.keys[head_at(block)..][..dim].iter().zip(&*q).enumerate() {
                L::prefetch(next.wrapping_add(at));
                let keys = F::widen(keys);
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
            totals[i] = exponentiate(scores, i, seen[i].start - start..seen[i].end - start);
        }

        let (parts, mut mixed) = (dim / WIDTH, Rows::new(dim / WIDTH, N * WIDTH));
        mixed.values_mut().fill(0.0);
        let mixed: &mut [[Vector; N]] = mixed.values_mut().as_chunks_mut().0.as_chunks_mut().0;
        for (index, (weights, &block)) in scores.iter().zip(blocks).enumerate() {
            let next = read(self.values, index + 1).unwrap_or(first_values);
            // Slots past the end were never written, and even a weight of 0 would keep a NaN there.
            let values = &self.values[head_at(block)..][..BLOCK.min(end - start - index * BLOCK) * parts];
            for (part, mixed) in mixed.iter_mut().enumerate() {
                let mut sums = [L::splat(0.0); N];
                for i in 0..N {
                    sums[i] = L::load(&mixed[i]);
                }
                for (token, value) in (0..BLOCK).zip(values.chunks_exact(parts)) {
                    L::prefetch(next.wrapping_add(part * BLOCK + token));
                    let value = F::widen(&value[part]);
                    for i in 0..N {
                        sums[i] = sums[i].add_product(L::splat(weights[i][token]), value);
                    }
                }
                for i in 0..N {
                    sums[i].store(&mut mixed[i]);
                }
            }
        }
        for i in 0..N {
            // SAFETY: only this task has this query.
            let out = unsafe { self.out.slice(offsets[i], dim) };
            for (out, mixed) in out.as_chunks_mut().0.iter_mut().zip(&*mixed) {
                L::splat(0.0).add_product(L::load(&mixed[i]), L::splat(totals[i].recip())).store(out);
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
