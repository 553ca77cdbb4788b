//! Runs steps without waiting for them, and replays a graph for any step that only decodes.

use std::rc::Rc;

use anyhow::Result;
use lastword_protocol::{Release, Token};
use lastword_worker::{
    BLOCK,
    backend::{Backend, Capacity, Chunk, Input, Sampled, measure_release},
    sampler::Draw,
};
use tch::{Kind, Tensor};

use super::{
    Fused, Gpu, address,
    graphs::Graphs,
    sample::{Drawing, Sampler},
};
use crate::{
    batch::{Batch, Layout},
    eager::Inspect,
    kernels::Kernels,
    kv_blocks,
    model::Model,
    twins,
};

/// cuBLAS cuts a product's rows into tiles of up to this many, and a part of a tile takes as long as a whole one.
const ROW_TILE: usize = 128;

pub struct GpuBackend<G: Gpu> {
    /// First, so that they are dropped before what they point to.
    graphs: Option<Graphs<G>>,
    model: Rc<Model<Fused<G>>>,
    sampler: Sampler<G>,
    capacity: Capacity,
}

impl<G: Gpu> GpuBackend<G> {
    pub fn new(model: Model<Fused<G>>, capacity: Capacity) -> Self {
        let sampler = Sampler::new(model.kernels.gpu.clone(), model.config.vocab);
        let capacity = Capacity { runs_ahead: true, row_tile: ROW_TILE, ..capacity };
        Self { graphs: None, model: Rc::new(model), sampler, capacity }
    }

    /// The model's cache must have one block more than the capacity says, for the rows that pad a graph.
    pub fn capture_graphs(&mut self, max_rows: usize, context: usize) -> Result<()> {
        let graphs = Graphs::capture(&self.model, self.capacity.blocks as u32, max_rows, context)?;
        let sizes = graphs.sizes();
        self.graphs = Some(graphs);
        self.check_graphs(&sizes, context)
    }

    /// Replays each graph on other tokens and contexts than it was captured with, against the same step run directly.
    fn check_graphs(&mut self, sizes: &[usize], context: usize) -> Result<()> {
        let length = context.min(self.capacity.blocks * BLOCK).min(600);
        let tokens: Vec<Token> = (0..length).map(|at| (at * 7 % self.model.config.vocab) as Token).collect();
        let blocks: Vec<u32> = (0..length.div_ceil(BLOCK) as u32).collect();
        let chunk = |position, end, draws| Chunk {
            input: Input::Tokens(&tokens[position..end]),
            position,
            blocks: &blocks,
            draws,
        };
        for start in (0..length).step_by(self.capacity.prefill_tokens) {
            drop(self.direct(&[chunk(start, length.min(start + self.capacity.prefill_tokens), Vec::new())]));
        }
        for &rows in sizes {
            // Each row decodes another position of that one sequence, so that no two write the same slot.
            let positions = (0..length).rev().step_by((length / rows).max(1)).take(rows);
            let step: Vec<_> = positions.map(|at| chunk(at, at + 1, vec![Draw::greedy()])).collect();
            let replayed = self.replay(&step, rows).copy();
            twins::compare(&format!("the graph for {rows} rows"), &replayed, &self.direct(&step), 0.05)?;
        }
        Ok(())
    }

    fn replay(&self, chunks: &[Chunk<'_>], rows: usize) -> Tensor {
        let graphs = self.graphs.as_ref().expect("the size is a graph's");
        self.resolve(&graphs.stage(&self.model, chunks, rows).0);
        graphs.replay(&self.model.kernels.gpu, rows).narrow(0, 0, chunks.len() as i64)
    }

    fn direct(&self, chunks: &[Chunk<'_>]) -> Tensor {
        let kernels = &self.model.kernels;
        let batch = Batch::new(Layout::new(chunks.iter()), |values| kernels.gpu.upload(values));
        self.resolve(&batch);
        self.model.forward(&batch, &kernels.plan(&batch.layout, &self.model.config.windows)).to_kind(Kind::Float)
    }

    /// Fills in the tokens that the previous step drew.
    fn resolve(&self, batch: &Batch) {
        let rows = batch.layout.rows;
        let arguments = [address(&batch.values), address(&self.sampler.drawn), rows as i64];
        // SAFETY: the buffer begins with `rows` tokens, and a drawn index is a row of the previous step.
        unsafe { self.model.kernels.gpu.launch("resolve_tokens", [rows.div_ceil(128), 1, 1], 128, &arguments) };
    }
}

impl<G: Gpu> Inspect for GpuBackend<G> {
    fn logits(&mut self, chunks: &[Chunk<'_>]) -> Tensor {
        let only_decodes = chunks.iter().all(|chunk| chunk.token_count() == 1 && chunk.draws.len() == 1);
        match self.graphs.as_ref().and_then(|graphs| graphs.size_for(chunks.len())) {
            Some(rows) if only_decodes => self.replay(chunks, rows),
            _ => self.direct(chunks),
        }
    }
}

impl<G: Gpu> Backend for GpuBackend<G> {
    type Pending = Drawing<G>;

    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn launch(&mut self, chunks: &[Chunk<'_>]) -> Drawing<G> {
        let logits = self.logits(chunks);
        self.sampler.launch(&logits, &chunks.iter().flat_map(|chunk| &chunk.draws).collect::<Vec<_>>())
    }

    fn collect(&mut self, drawing: Drawing<G>) -> Vec<Sampled> {
        self.sampler.collect(drawing)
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
        measure_release(self, G::bytes_held)
    }
}
