//! The operations that a forward pass is made of, and their plain form in tch operators.
//!
//! `Plain` runs on any device. It is the fallback, and the twin that each fused kernel is compared with.

use lastword_protocol::model::ModelConfig;
use tch::{Device, Kind, Tensor};

use crate::batch::{Batch, Column};

/// Activations are contiguous, with a row for each token.
pub trait Kernels {
    type Matrix;

    /// The type and device of activations and of the KV cache.
    fn options(&self) -> (Kind, Device);

    /// Takes over weights of shape `[outputs, inputs]`.
    fn matrix(&self, weights: Tensor) -> Self::Matrix;

    fn embed(&self, table: &Self::Matrix, batch: &Batch) -> Tensor;

    fn linear(&self, x: &Tensor, weights: &Self::Matrix) -> Tensor;

    /// Adds `delta` to `residual`, and returns the sum's RMS norm times `weight`.
    fn add_norm(&self, residual: &mut Tensor, delta: &Tensor, weight: &Tensor) -> Tensor;

    /// Rotates the queries and keys of packed `qkv`, stores keys and values, and returns the queries.
    fn rope_store(&self, qkv: &Tensor, rope: Rope<'_>, cache: &KvCache, batch: &Batch) -> Tensor;

    fn attend(&self, q: &Tensor, cache: &KvCache, window: Option<usize>, batch: &Batch) -> Tensor;

    /// `silu(gate) * up`, from packed `[gate, up]` rows.
    fn silu_mul(&self, gate_up: &Tensor) -> Tensor;
}

#[derive(Clone, Copy)]
pub struct Rope<'a> {
    /// float32, `[position, cosines then sines]`.
    pub table: &'a Tensor,
    /// Weights for the norms that Qwen3 applies to each query and key head first.
    pub norms: Option<&'a (Tensor, Tensor)>,
}

/// One layer's cache, of shape `[slots, kv_heads, head_dim]`. Kernels may arrange a block's numbers as they like.
pub struct KvCache {
    pub keys: Tensor,
    pub values: Tensor,
}

impl KvCache {
    /// Left unwritten, so that on a CPU it takes no memory until it is used.
    pub fn new(config: &ModelConfig, slots: usize, options: (Kind, Device)) -> anyhow::Result<Self> {
        let half = || Tensor::f_empty([slots, config.kv_heads, config.head_dim].map(|n| n as i64), options);
        Ok(Self { keys: half()?, values: half()? })
    }
}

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
}

impl Kernels for Plain {
    type Matrix = Tensor;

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
        let _ = cache.keys.shallow_clone().index_copy_(0, &slots, &rotate(&parts[1], rope.norms.map(|n| &n.1)));
        let _ = cache.values.shallow_clone().index_copy_(0, &slots, &parts[2]);
        rotate(&parts[0], rope.norms.map(|n| &n.0)).view([rows, -1])
    }

    fn attend(&self, q: &Tensor, cache: &KvCache, window: Option<usize>, batch: &Batch) -> Tensor {
        let attend = |span| {
            let slots = Tensor::from_slice(&batch.layout.slots(span).collect::<Vec<_>>()).to_device(q.device());
            let q = q.narrow(0, span.rows.start as i64, span.rows.len() as i64);
            attention(&q, &cache.keys.index_select(0, &slots), &cache.values.index_select(0, &slots), window)
        };
        Tensor::cat(&batch.layout.spans.iter().map(attend).collect::<Vec<_>>(), 0)
    }

    fn silu_mul(&self, gate_up: &Tensor) -> Tensor {
        let halves = gate_up.chunk(2, 1);
        halves[0].silu() * &halves[1]
    }
}

/// Causal attention for the last rows of one sequence, given all of its keys and values.
pub fn attention(q: &Tensor, keys: &Tensor, values: &Tensor, window: Option<usize>) -> Tensor {
    let (rows, context, head_dim) = (q.size()[0], keys.size()[0], keys.size()[2]);
    let seen = Tensor::ones([rows, context], (Kind::Bool, q.device())).tril(context - rows);
    let seen = window.map_or(seen.shallow_clone(), |window| seen.triu(context - rows + 1 - window as i64));
    let by_head = |x: &Tensor| x.transpose(0, 1).unsqueeze(0).to_kind(Kind::Float);
    let (queries, keys, values) = (by_head(&q.view([rows, -1, head_dim])), by_head(keys), by_head(values));
    let out = Tensor::scaled_dot_product_attention(&queries, &keys, &values, Some(seen), 0.0, false, None, true);
    out.squeeze_dim(0).transpose(0, 1).reshape([rows, -1]).to_kind(q.kind())
}
