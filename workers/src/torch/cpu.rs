//! Our own CPU kernels. Weights stay in the type that they were stored in and arithmetic is float32, but for `int8`.
//!
//! Each output is summed in one fixed order, so logits do not depend on the batch or on how a prompt is chunked.

mod attention;
mod buffers;
mod formats;
mod int8;
mod lanes;
mod matmul;
mod packed;
mod pool;
mod rows;
#[cfg(test)]
mod tests;

use anyhow::{Result, ensure};
use lastword_protocol::model::ModelConfig;
use lastword_worker::{backend::Sampled, sampler::Draw};
use tch::{Device, Kind, Tensor};

pub use self::lanes::Isa;
use self::{
    buffers::Rows,
    formats::{F16, F32},
    packed::{Packed, Slabs},
    pool::Pool,
};
use crate::{
    batch::{Batch, Column, Layout},
    kernels::{Kernels, KvCache, Rope},
};

pub struct Cpu {
    config: ModelConfig,
    /// What weights are read in, and what they are kept in.
    weight_kind: Kind,
    packed_kind: Kind,
    pool: Pool,
    slabs: Slabs,
}

impl Cpu {
    pub fn new(config: &ModelConfig, weight_kind: Kind, isa: Isa, threads: usize) -> Result<Self> {
        let head_dim = config.head_dim;
        ensure!(head_dim.is_multiple_of(lanes::WIDTH), "head_dim {head_dim} is not a multiple of {}", lanes::WIDTH);
        let (config, pool) = (config.clone(), Pool::new(isa, threads));
        Ok(Self { config, weight_kind, packed_kind: weight_kind, pool, slabs: Slabs::default() })
    }

    /// With 8-bit weights and a 16-bit KV cache.
    pub fn quantised(self) -> Self {
        Self { packed_kind: Kind::Int8, ..self }
    }

    pub fn isa(&self) -> Isa {
        self.pool.isa
    }

    /// The bytes that this many weights take.
    pub fn weight_bytes(&self, count: usize) -> usize {
        let scales = if self.packed_kind == Kind::Int8 { count / int8::GROUP * 2 * size_of::<f32>() } else { 0 };
        count.saturating_mul(self.packed_kind.elt_size_in_bytes()).saturating_add(scales)
    }
}

impl Kernels for Cpu {
    type Rows = Rows;
    type Matrix = Packed;
    type Plan = ();

    fn options(&self) -> (Kind, Device) {
        (Kind::Float, Device::Cpu)
    }

    fn weight_options(&self) -> (Kind, Device) {
        (self.weight_kind, Device::Cpu)
    }

    fn cache_options(&self) -> (Kind, Device) {
        (if self.packed_kind == Kind::Int8 { Kind::Half } else { Kind::Float }, Device::Cpu)
    }

    fn matrix(&self, weights: Tensor) -> Packed {
        Packed::new(&weights, self.packed_kind, &self.slabs, self.pool.threads())
    }

    fn embed(&self, table: &Packed, batch: &Batch) -> Rows {
        table.rows(&self.pool, batch.layout.column(Column::Token))
    }

    fn linear(&self, x: &Rows, weights: &Packed) -> Rows {
        weights.multiply(&self.pool, x)
    }

    fn add_norm(&self, residual: &mut Rows, delta: &Rows, weight: &Rows) -> Rows {
        rows::add_norm(&self.pool, residual, delta, weight.values(), self.config.norm_eps as f32)
    }

    fn rope_store(&self, qkv: &Rows, rope: Rope<'_, Rows>, cache: &KvCache, batch: &Batch) -> Rows {
        let store =
            if self.cache_options().0 == Kind::Half { rows::rope_store::<F16> } else { rows::rope_store::<F32> };
        store(&self.pool, &self.config, qkv, rope, cache, &batch.layout)
    }

    fn plan(&self, _: &Layout, _: &[Option<usize>]) {}

    fn attend(&self, q: &Rows, cache: &KvCache, window: Option<usize>, batch: &Batch, (): &()) -> Rows {
        let attend =
            if self.cache_options().0 == Kind::Half { attention::attend::<F16> } else { attention::attend::<F32> };
        attend(&self.pool, &self.config, q, cache, window, &batch.layout)
    }

    fn silu_mul(&self, gate_up: &Rows) -> Rows {
        rows::silu_mul(&self.pool, gate_up)
    }

    fn sample(&self, logits: Rows, draws: &[&Draw]) -> Vec<Sampled> {
        rows::sample(&self.pool, logits, draws)
    }
}
