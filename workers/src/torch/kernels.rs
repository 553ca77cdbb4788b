//! The operations that a forward pass is made of.

use lastword_protocol::model::ModelConfig;
use tch::{Device, Kind, Tensor};

use crate::batch::{Batch, Layout};

/// Activations are contiguous, with a row for each token.
pub trait Kernels {
    type Matrix;
    /// What attention works out once for all the layers of a step.
    type Plan;

    /// The type and device of activations and of the KV cache.
    fn options(&self) -> (Kind, Device);

    /// The type and device that `matrix` takes without a conversion.
    fn weight_options(&self) -> (Kind, Device) {
        self.options()
    }

    /// Takes over weights of shape `[outputs, inputs]`.
    fn matrix(&self, weights: Tensor) -> Self::Matrix;

    fn embed(&self, table: &Self::Matrix, batch: &Batch) -> Tensor;

    fn linear(&self, x: &Tensor, weights: &Self::Matrix) -> Tensor;

    /// Adds `delta` to `residual`, and returns the sum's RMS norm times `weight`.
    fn add_norm(&self, residual: &mut Tensor, delta: &Tensor, weight: &Tensor) -> Tensor;

    /// Rotates the queries and keys of packed `qkv`, stores keys and values, and returns the queries.
    fn rope_store(&self, qkv: &Tensor, rope: Rope<'_>, cache: &KvCache, batch: &Batch) -> Tensor;

    /// `windows` has every window that `attend` will be given.
    fn plan(&self, layout: &Layout, windows: &[Option<usize>]) -> Self::Plan;

    fn attend(&self, q: &Tensor, cache: &KvCache, window: Option<usize>, batch: &Batch, plan: &Self::Plan) -> Tensor;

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
