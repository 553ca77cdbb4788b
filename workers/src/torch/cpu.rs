//! Our own CPU kernels. Weights stay in the type that they were stored in; all arithmetic is float32.
//!
//! Each output is summed in one fixed order, so logits do not depend on the batch or on how a prompt is chunked.

mod attention;
mod lanes;
mod matmul;
mod rows;

use anyhow::{Result, ensure};
use lastword_protocol::model::ModelConfig;
use tch::{Device, Kind, Tensor};

pub use self::lanes::Isa;
use self::{lanes::Pool, matmul::Packed};
use crate::{
    batch::{Batch, Column, Layout},
    kernels::{Kernels, KvCache, Rope},
};

const FLOAT: (Kind, Device) = (Kind::Float, Device::Cpu);

pub struct Cpu {
    config: ModelConfig,
    weight_kind: Kind,
    pool: Pool,
}

impl Cpu {
    pub fn new(config: &ModelConfig, weight_kind: Kind, isa: Isa, threads: usize) -> Result<Self> {
        let head_dim = config.head_dim;
        ensure!(head_dim.is_multiple_of(lanes::WIDTH), "head_dim {head_dim} is not a multiple of {}", lanes::WIDTH);
        Ok(Self { config: config.clone(), weight_kind, pool: Pool { isa, threads } })
    }
}

impl Kernels for Cpu {
    type Matrix = Packed;
    type Plan = ();

    fn options(&self) -> (Kind, Device) {
        FLOAT
    }

    fn weight_options(&self) -> (Kind, Device) {
        (self.weight_kind, Device::Cpu)
    }

    fn matrix(&self, weights: Tensor) -> Packed {
        Packed::new(&weights.to_kind(self.weight_kind))
    }

    fn embed(&self, table: &Packed, batch: &Batch) -> Tensor {
        table.rows(batch.layout.column(Column::Token))
    }

    fn linear(&self, x: &Tensor, weights: &Packed) -> Tensor {
        weights.multiply(self.pool, x)
    }

    fn add_norm(&self, residual: &mut Tensor, delta: &Tensor, weight: &Tensor) -> Tensor {
        rows::add_norm(self.pool, residual, delta, weight, self.config.norm_eps as f32)
    }

    fn rope_store(&self, qkv: &Tensor, rope: Rope<'_>, cache: &KvCache, batch: &Batch) -> Tensor {
        rows::rope_store(self.pool, &self.config, qkv, rope, cache, &batch.layout)
    }

    fn plan(&self, _: &Layout, _: &[Option<usize>]) {}

    fn attend(&self, q: &Tensor, cache: &KvCache, window: Option<usize>, batch: &Batch, (): &()) -> Tensor {
        attention::attend(self.pool, &self.config, q, cache, window, &batch.layout)
    }

    fn silu_mul(&self, gate_up: &Tensor) -> Tensor {
        rows::silu_mul(self.pool, gate_up, self.config.ffn)
    }
}

/// # Safety
/// Nothing may write to the tensor while the slice lives. The borrow cannot promise that, because tch lets any shallow
/// clone or view write to the same storage.
unsafe fn floats(tensor: &Tensor) -> &[f32] {
    let Shared { start, len } = Shared::new(tensor);
    // SAFETY: `Shared::new` checks the type and layout, the borrow keeps the storage alive, and the caller rules out
    // writes.
    unsafe { std::slice::from_raw_parts(start, len) }
}

/// A tensor's numbers, for tasks that each write a part of them.
#[derive(Clone, Copy)]
struct Shared {
    start: *mut f32,
    len: usize,
}

// SAFETY: it is only an address; `slice` states what its users owe.
unsafe impl Sync for Shared {}

impl Shared {
    fn new(tensor: &Tensor) -> Self {
        assert!(tensor.kind() == Kind::Float && tensor.device() == Device::Cpu && tensor.is_contiguous());
        let len = tensor.numel();
        Self { start: if len == 0 { std::ptr::dangling_mut() } else { tensor.data_ptr().cast() }, len }
    }

    /// For a tensor that a kernel is given to write to. Panics if it shares memory with one that the kernel also uses.
    fn apart_from(tensor: &Tensor, others: &[&Tensor]) -> Self {
        let this = Self::new(tensor);
        for other in others.iter().map(|other| Self::new(other)) {
            let apart = this.end() <= other.start || other.end() <= this.start;
            assert!(apart, "a kernel's output overlaps another of its tensors");
        }
        this
    }

    fn end(self) -> *mut f32 {
        self.start.wrapping_add(self.len)
    }

    /// # Safety
    /// The tensor must outlive the slice, and nothing else may touch this range while it is written.
    #[inline(always)]
    unsafe fn slice<'a>(self, at: usize, len: usize) -> &'a mut [f32] {
        assert!(at + len <= self.len);
        // SAFETY: the range was just checked.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(at), len) }
    }
}
