//! The back end that runs a step as it is asked and samples on the host: every CPU, and a GPU with plain kernels.

use lastword_protocol::Release;
use lastword_worker::backend::{Backend, Capacity, Chunk, Sampled, measure_release};
use tch::{Kind, Tensor};

use crate::{
    batch::{Batch, Layout},
    kernels::{Activations, Kernels},
    kv_blocks,
    model::Model,
};

/// A back end whose logits can be looked at.
pub trait Inspect: Backend {
    /// Runs a step by the path that serving would take. The result is float32, with a row for each draw.
    fn logits(&mut self, batch: &[Chunk<'_>]) -> Tensor;
}

pub struct Eager<K: Kernels> {
    pub model: Model<K>,
    pub capacity: Capacity,
    /// Reads the allocator of the model's device.
    pub bytes_held: fn() -> u64,
}

impl<K: Kernels> Eager<K> {
    fn forward(&self, batch: &[Chunk<'_>]) -> K::Rows {
        let device = self.model.kernels.options().1;
        let batch = Batch::new(Layout::new(batch.iter()), |values| Tensor::from_slice(values).to_device(device));
        self.model.forward(&batch, &self.model.kernels.plan(&batch.layout, &self.model.config.windows))
    }
}

impl<K: Kernels> Inspect for Eager<K> {
    fn logits(&mut self, batch: &[Chunk<'_>]) -> Tensor {
        self.forward(batch).to_tensor().to_kind(Kind::Float)
    }
}

impl<K: Kernels> Backend for Eager<K> {
    type Pending = Vec<Sampled>;

    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn launch(&mut self, batch: &[Chunk<'_>]) -> Vec<Sampled> {
        let draws: Vec<_> = batch.iter().flat_map(|chunk| &chunk.draws).collect();
        self.model.kernels.sample(self.forward(batch), &draws)
    }

    fn collect(&mut self, sampled: Vec<Sampled>) -> Vec<Sampled> {
        sampled
    }

    fn block_bytes(&self) -> usize {
        kv_blocks::size(&self.model.caches)
    }

    fn read_blocks(&self, blocks: &[u32]) -> Vec<u8> {
        kv_blocks::read(&self.model.caches, blocks)
    }

    fn write_blocks(&mut self, blocks: &[u32], bytes: &[u8]) {
        kv_blocks::write(&self.model.caches, blocks, bytes);
    }

    fn release(self) -> Release {
        let bytes_held = self.bytes_held;
        measure_release(self, bytes_held)
    }
}
