//! The operations that a forward pass is made of.

use lastword_protocol::model::ModelConfig;
use lastword_worker::{backend::Sampled, sampler::Draw};
use tch::{Device, Kind, Tensor};

use crate::batch::{Batch, Layout};

pub trait Kernels {
    type Rows: Activations;
    type Matrix;
    /// What attention works out once for all the layers of a step.
    type Plan;

    /// The type and device of activations.
    fn options(&self) -> (Kind, Device);

    /// The type and device that `matrix` takes without a conversion.
    fn weight_options(&self) -> (Kind, Device) {
        self.options()
    }

    fn cache_options(&self) -> (Kind, Device) {
        self.options()
    }

    /// Takes over weights of shape `[outputs, inputs]`.
    fn matrix(&self, weights: Tensor) -> Self::Matrix;

    fn embed(&self, table: &Self::Matrix, batch: &Batch) -> Self::Rows;

    fn linear(&self, x: &Self::Rows, weights: &Self::Matrix) -> Self::Rows;

    /// Adds `delta` to `residual`, and returns the sum's RMS norm times `weight`.
    fn add_norm(&self, residual: &mut Self::Rows, delta: &Self::Rows, weight: &Self::Rows) -> Self::Rows;

    /// Rotates the queries and keys of packed `qkv`, stores keys and values, and returns the queries.
    fn rope_store(&self, qkv: &Self::Rows, rope: Rope<'_, Self::Rows>, cache: &KvCache, batch: &Batch) -> Self::Rows;

    /// `windows` has every window that `attend` will be given.
    fn plan(&self, layout: &Layout, windows: &[Option<usize>]) -> Self::Plan;

    fn attend(
        &self,
        q: &Self::Rows,
        cache: &KvCache,
        window: Option<usize>,
        batch: &Batch,
        plan: &Self::Plan,
    ) -> Self::Rows;

    /// `silu(gate) * up`, from packed `[gate, up]` rows.
    fn silu_mul(&self, gate_up: &Self::Rows) -> Self::Rows;

    /// On the host, with a row of logits for each draw.
    fn sample(&self, logits: Self::Rows, draws: &[&Draw]) -> Vec<Sampled> {
        let logits = logits.to_tensor().to_kind(Kind::Float).to_device(Device::Cpu);
        let vocab = logits.size()[1] as usize;
        let mut row = vec![0.0_f32; vocab];
        let sample = |(at, draw): (i64, &&Draw)| {
            logits.get(at).copy_data(&mut row, vocab);
            draw.sample(&mut row)
        };
        (0..).zip(draws).map(sample).collect()
    }
}

/// Contiguous numbers with a row for each token, or a vector of weights, in the form that some kernels take.
pub trait Activations {
    fn from_tensor(tensor: Tensor) -> Self;
    fn to_tensor(&self) -> Tensor;
    fn zeroed_like(&self) -> Self;
    fn add_to_each(&mut self, bias: &Self);
    /// The rows whose logits are needed.
    fn wanted(self, batch: &Batch) -> Self;
}

impl Activations for Tensor {
    fn from_tensor(tensor: Tensor) -> Self {
        tensor
    }

    fn to_tensor(&self) -> Tensor {
        self.shallow_clone()
    }

    fn zeroed_like(&self) -> Self {
        self.zeros_like()
    }

    fn add_to_each(&mut self, bias: &Self) {
        *self += bias;
    }

    fn wanted(self, batch: &Batch) -> Self {
        match &batch.wanted {
            Some(rows) => self.index_select(0, rows),
            None => self,
        }
    }
}

pub struct Rope<'a, Rows = Tensor> {
    /// float32, `[position, cosines then sines]`.
    pub table: &'a Rows,
    /// Weights for the norms that Qwen3 applies to each query and key head first.
    pub norms: Option<&'a (Rows, Rows)>,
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
