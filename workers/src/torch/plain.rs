//! The forward pass's operations in tch operators, which run on any device.
//!
//! They are the fallback, and the twins that fused kernels are compared with.

use lastword_protocol::model::ModelConfig;
use lastword_worker::BLOCK;
use tch::{Device, Kind, Tensor};

use crate::{
    batch::{Batch, Column, Layout, Span},
    kernels::{Kernels, KvCache, Rope},
};

/// The most numbers that attention holds at once as scores, or as keys and values.
const TILE: usize = 1 << 24;
/// What attention needs beside activations, at any context: a tile of each in float32, and their copies on the way.
pub const ATTENTION_BYTES: usize = 4 * TILE * size_of::<f32>();

pub struct Plain {
    pub config: ModelConfig,
    pub options: (Kind, Device),
}

impl Plain {
    fn norm(&self, x: &Tensor, weight: &Tensor) -> Tensor {
        let wide = x.to_kind(Kind::Float);
        let mean_square = wide.square().mean_dim(-1, true, Kind::Float);
        (wide * (mean_square + self.config.norm_eps).rsqrt()).to_kind(x.kind()) * weight
    }

    /// Attention for one sequence's rows. It takes the context a tile at a time and keeps a running softmax, because
    /// the scores of a whole long context would not fit in memory.
    pub fn attend_span(
        &self,
        q: &Tensor,
        cache: &KvCache,
        window: Option<usize>,
        batch: &Batch,
        span: &Span,
    ) -> Tensor {
        let ModelConfig { heads, kv_heads, head_dim, .. } = self.config;
        let tile = (TILE / (span.rows.len() * heads).max(2 * kv_heads * head_dim) / BLOCK).max(1) * BLOCK;
        let [rows, groups, dim] = [span.rows.len(), kv_heads, head_dim].map(|n| n as i64);
        // `[KV head, query, number]`, where a KV head's queries are all rows of its first head, then of its second...
        let queries = q.narrow(0, span.rows.start as i64, rows).view([rows, -1, dim]).transpose(0, 1);
        let queries = queries.reshape([groups, -1, dim]).to_kind(Kind::Float) / (head_dim as f64).sqrt();

        let (mut sum, mut total) = (queries.zeros_like(), queries.narrow(2, 0, 1).zeros_like());
        // Finite, so that a query which sees nothing of a tile gets weights of 0 and not NaN.
        let mut most = total.full_like(-1e30);
        for start in (span.first_seen(window) / BLOCK * BLOCK..span.context()).step_by(tile) {
            let count = tile.min(span.context() - start);
            let blocks = batch.table(span).narrow(0, (start / BLOCK) as i64, count.div_ceil(BLOCK) as i64);
            let gather = |half: &Tensor| {
                let tokens = half.view([-1, BLOCK as i64, groups, dim]).index_select(0, &blocks).flatten(0, 1);
                tokens.narrow(0, 0, count as i64).transpose(0, 1).to_kind(Kind::Float)
            };
            let mut scores = queries.bmm(&gather(&cache.keys).transpose(1, 2));
            if span.rows.len() > 1 || start < span.first_seen(window) {
                // Row `i` is at the tile's token `i + diagonal`.
                let diagonal = span.position as i64 - start as i64;
                let mut seen = Tensor::ones([rows, count as i64], (Kind::Bool, q.device())).tril(diagonal);
                if let Some(window) = window {
                    seen = seen.triu(diagonal + 1 - window as i64);
                }
                let _ = scores.view([-1, rows, count as i64]).masked_fill_(&seen.logical_not(), f64::NEG_INFINITY);
            }
            let best = most.maximum(&scores.amax(2, true));
            let shrink = (&most - &best).exp();
            scores -= &best;
            let weights = scores.exp_();
            total = total * &shrink + weights.sum_dim_intlist(2, true, Kind::Float);
            sum *= &shrink;
            let _ = sum.baddbmm_(&weights, &gather(&cache.values));
            most = best;
        }
        sum /= total;
        sum.to_kind(q.kind()).view([-1, rows, dim]).transpose(0, 1).reshape([rows, -1])
    }
}

impl Kernels for Plain {
    type Rows = Tensor;
    type Matrix = Tensor;
    type Plan = ();

    fn options(&self) -> (Kind, Device) {
        self.options
    }

    fn matrix(&self, weights: Tensor) -> Tensor {
        weights.to_device(self.options.1).to_kind(self.options.0)
    }

    fn embed(&self, table: &Tensor, batch: &Batch) -> Tensor {
        table.index_select(0, &batch.column(Column::Token))
    }

    fn linear(&self, x: &Tensor, weights: &Tensor) -> Tensor {
        match self.options.1 {
            // With a few rows, a CPU is much faster with the weights on the left.
            Device::Cpu => weights.mm(&x.tr()).tr().contiguous(),
            _ => x.mm(&weights.tr()),
        }
    }

    fn add_norm(&self, residual: &mut Tensor, delta: &Tensor, weight: &Tensor) -> Tensor {
        *residual += delta;
        self.norm(residual, weight)
    }

    fn rope_store(&self, qkv: &Tensor, rope: Rope<'_>, cache: &KvCache, batch: &Batch) -> Tensor {
        let ModelConfig { heads, kv_heads, head_dim, .. } = self.config;
        let rows = batch.layout.rows as i64;
        let sizes = [heads, kv_heads, kv_heads].map(|n| n as i64);
        let parts = qkv.view([rows, -1, head_dim as i64]).split_with_sizes(sizes, 1);
        let angle = rope.table.index_select(0, &batch.column(Column::Position)).unsqueeze(1).chunk(2, 2);
        let rotate = |x: &Tensor, norm: Option<&Tensor>| {
            let x = norm.map_or(x.shallow_clone(), |weight| self.norm(x, weight)).chunk(2, 2);
            let halves = [&x[0] * &angle[0] - &x[1] * &angle[1], &x[1] * &angle[0] + &x[0] * &angle[1]];
            Tensor::cat(&halves, 2).to_kind(qkv.kind())
        };
        let slots = batch.column(Column::Slot).to_kind(Kind::Int64);
        let keys = rotate(&parts[1], rope.norms.map(|n| &n.1));
        for (half, new) in [(&cache.keys, &keys), (&cache.values, &parts[2])] {
            let _ = half.shallow_clone().index_copy_(0, &slots, &new.to_kind(half.kind()));
        }
        rotate(&parts[0], rope.norms.map(|n| &n.0)).view([rows, -1])
    }

    fn plan(&self, _: &Layout, _: &[Option<usize>]) {}

    fn attend(&self, q: &Tensor, cache: &KvCache, window: Option<usize>, batch: &Batch, (): &()) -> Tensor {
        let attend = |span| self.attend_span(q, cache, window, batch, span);
        Tensor::cat(&batch.layout.spans.iter().map(attend).collect::<Vec<_>>(), 0)
    }

    fn silu_mul(&self, gate_up: &Tensor) -> Tensor {
        let halves = gate_up.chunk(2, 1);
        halves[0].silu() * &halves[1]
    }
}

#[cfg(test)]
mod tests;
