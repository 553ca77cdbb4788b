//! Runs steps without waiting for them, and replays a graph for any step that only decodes.

use std::rc::Rc;

use anyhow::Result;
use lastword_protocol::Release;
use lastword_worker::{
    BLOCK,
    backend::{Backend, Capacity, Chunk, Input, Sampled, measure_release},
    sampler::Draw,
};
use tch::{Kind, Tensor};

use super::{Fused, Gpu, Sampler, address, sample::Drawing};
use crate::{
    batch::{Batch, COLUMNS, Layout},
    eager::Inspect,
    model::Model,
    twins,
};

pub struct Graphed<G: Gpu> {
    /// By row count, ascending. First, so that they are dropped before what they point to.
    graphs: Vec<(usize, G::Graph)>,
    /// Where every graph reads its batch and writes its logits.
    inputs: Tensor,
    outputs: Tensor,
    /// The block past the scheduler's last, which the rows that pad a graph write to.
    scratch: [u32; 1],
    model: Rc<Model<Fused<G>>>,
    sampler: Sampler<G>,
    gpu: Rc<G>,
    capacity: Capacity,
}

impl<G: Gpu> Graphed<G> {
    /// The model's cache must have one block more than `capacity` says.
    pub fn new(model: Model<Fused<G>>, capacity: Capacity, max_rows: usize, context: usize) -> Result<Self> {
        let (gpu, vocab) = (model.kernels.gpu.clone(), model.config.vocab);
        let words = max_rows * (COLUMNS + context.div_ceil(BLOCK));
        let mut backend = Self {
            graphs: Vec::new(),
            inputs: Tensor::f_zeros([words as i64], (Kind::Int, gpu.device()))?,
            outputs: Tensor::f_empty([max_rows as i64, vocab as i64], (Kind::Float, gpu.device()))?,
            scratch: [capacity.blocks as u32],
            model: Rc::new(model),
            sampler: Sampler::new(gpu.clone(), vocab),
            gpu,
            capacity,
        };
        // Largest first, so that the others fit in the memory that it took.
        let sizes = (1..=max_rows).rev().filter(|rows| *rows == max_rows || rows.is_power_of_two() || rows % 8 == 0);
        for rows in sizes.filter(|rows| *rows <= 512) {
            let graph = backend.capture(rows)?;
            backend.graphs.insert(0, (rows, graph));
            backend.check_graph(rows)?;
        }
        Ok(backend)
    }

    fn capture(&self, rows: usize) -> Result<G::Graph> {
        let mut batch = Batch::new(self.padded(&[], rows), |values| self.stage(values));
        batch.values = self.inputs.shallow_clone();
        let (model, outputs) = (self.model.clone(), self.outputs.narrow(0, 0, rows as i64));
        self.gpu.capture(Box::new(move || outputs.shallow_clone().copy_(&model.forward(&batch))))
    }

    /// Replays a new graph on other inputs than it was captured with, against the same step run directly.
    fn check_graph(&mut self, rows: usize) -> Result<()> {
        // Rows that share a slot must hold the same token, or they would race.
        let token = [(rows % self.model.config.vocab) as u32];
        let blocks = [0];
        let row =
            |position| Chunk { input: Input::Tokens(&token), position, blocks: &blocks, draw: Some(Draw::greedy()) };
        let (first, second): (Vec<_>, Vec<_>) = (0..rows).map(|_| (row(0), row(1))).unzip();
        drop(self.logits(&first));
        let replayed = self.logits(&second).copy();
        twins::compare(&format!("the graph for {rows} rows"), &replayed, &self.direct(&second), 0.05)
    }

    fn padded(&self, chunks: &[Chunk<'_>], rows: usize) -> Layout {
        let pad = Chunk { input: Input::Tokens(&[0]), position: 0, blocks: &self.scratch, draw: Some(Draw::greedy()) };
        Layout::new(chunks.iter().chain(std::iter::repeat_n(&pad, rows - chunks.len())))
    }

    fn stage(&self, values: &[i32]) -> Tensor {
        let mut staged = self.inputs.narrow(0, 0, values.len() as i64);
        staged.copy_(&self.gpu.upload(values));
        staged
    }

    fn resolved(&self, batch: Batch) -> Batch {
        let rows = batch.layout.rows;
        let arguments = [address(&batch.values), address(&self.sampler.drawn), rows as i64];
        // SAFETY: the buffer begins with `rows` tokens, and a drawn index is a row of the previous step.
        unsafe { self.gpu.launch("resolve_tokens", [rows.div_ceil(128), 1, 1], 128, &arguments) };
        batch
    }

    fn direct(&self, chunks: &[Chunk<'_>]) -> Tensor {
        let batch = self.resolved(Batch::new(Layout::new(chunks.iter()), |values| self.gpu.upload(values)));
        self.model.forward(&batch).to_kind(Kind::Float)
    }
}

impl<G: Gpu> Inspect for Graphed<G> {
    fn logits(&mut self, chunks: &[Chunk<'_>]) -> Tensor {
        let decodes = chunks.iter().all(|chunk| chunk.token_count() == 1 && chunk.draw.is_some());
        let Some((rows, graph)) = self.graphs.iter().find(|(rows, _)| decodes && *rows >= chunks.len()) else {
            return self.direct(chunks);
        };
        self.resolved(Batch::new(self.padded(chunks, *rows), |values| self.stage(values)));
        self.gpu.replay(graph);
        self.outputs.narrow(0, 0, chunks.len() as i64)
    }
}

impl<G: Gpu> Backend for Graphed<G> {
    type Pending = Drawing<G>;

    fn capacity(&self) -> Capacity {
        Capacity { runs_ahead: true, ..self.capacity }
    }

    fn launch(&mut self, chunks: &[Chunk<'_>]) -> Drawing<G> {
        let logits = self.logits(chunks);
        self.sampler.launch(&logits, &chunks.iter().filter_map(|chunk| chunk.draw.as_ref()).collect::<Vec<_>>())
    }

    fn collect(&mut self, drawing: Drawing<G>) -> Vec<Sampled> {
        self.sampler.collect(drawing)
    }

    fn release(self) -> Release {
        measure_release(self, G::bytes_held)
    }
}
