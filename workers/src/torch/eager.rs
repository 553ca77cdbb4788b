//! The back end that runs a step as it is asked and samples on the host: every CPU, and a GPU with plain kernels.

use lastword_protocol::Release;
use lastword_worker::backend::{Backend, Capacity, Chunk, Sampled, measure_release};
use tch::{Device, Kind, Tensor};

use crate::{
    batch::{Batch, Layout},
    kernels::Kernels,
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

impl<K: Kernels> Inspect for Eager<K> {
    fn logits(&mut self, batch: &[Chunk<'_>]) -> Tensor {
        let device = self.model.kernels.options().1;
        let batch = Batch::new(Layout::new(batch.iter()), |values| Tensor::from_slice(values).to_device(device));
        let plan = self.model.kernels.plan(&batch.layout, &self.model.config.windows);
        self.model.forward(&batch, &plan).to_kind(Kind::Float)
    }
}

impl<K: Kernels> Backend for Eager<K> {
    type Pending = Vec<Sampled>;

    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn launch(&mut self, batch: &[Chunk<'_>]) -> Vec<Sampled> {
        let logits = self.logits(batch).to_device(Device::Cpu);
        let vocab = self.model.config.vocab;
        let (mut row, mut sampled) = (vec![0.0_f32; vocab], Vec::new());
        for (at, draw) in (0..).zip(batch.iter().filter_map(|chunk| chunk.draw.as_ref())) {
            logits.get(at).copy_data(&mut row, vocab);
            sampled.push(draw.sample(&mut row));
        }
        sampled
    }

    fn collect(&mut self, sampled: Vec<Sampled>) -> Vec<Sampled> {
        sampled
    }

    fn release(self) -> Release {
        let bytes_held = self.bytes_held;
        measure_release(self, bytes_held)
    }
}
