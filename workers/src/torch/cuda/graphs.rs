//! A CUDA graph of the forward pass for each of several batch sizes, and the buffers that they all use.

use std::{collections::BTreeMap, rc::Rc};

use anyhow::Result;
use lastword_worker::{
    BLOCK,
    backend::{Chunk, Input},
    sampler::Draw,
};
use tch::{Kind, Tensor};

use super::{Fused, Gpu, fused::Plan};
use crate::{
    batch::{Batch, COLUMNS, Layout},
    model::Model,
};

/// A larger step takes so long that launching its kernels one by one costs nothing.
const MAX_ROWS: usize = 512;

pub struct Graphs<G: Gpu> {
    /// By row count. First, so that they are dropped before what they point to.
    graphs: BTreeMap<usize, G::Graph>,
    /// Where every graph reads its batch and its work lists, and writes its logits.
    batch: Tensor,
    work: Tensor,
    logits: Tensor,
    /// The block that the rows which pad a graph write to.
    scratch: [u32; 1],
}

impl<G: Gpu> Graphs<G> {
    pub fn capture(model: &Rc<Model<Fused<G>>>, scratch: u32, max_rows: usize, context: usize) -> Result<Self> {
        let max_rows = max_rows.min(MAX_ROWS);
        let words = |count: usize| Tensor::f_zeros([count as i64], (Kind::Int, G::DEVICE));
        let mut this = Self {
            graphs: BTreeMap::new(),
            batch: words(max_rows * (COLUMNS + context.div_ceil(BLOCK)))?,
            work: words(model.kernels.work_words(max_rows, &model.config.windows))?,
            logits: Tensor::f_empty([max_rows as i64, model.config.vocab as i64], (Kind::Float, G::DEVICE))?,
            scratch: [scratch],
        };
        // Largest first, so that the others fit in the memory that it took.
        for rows in (1..=max_rows).rev().filter(|rows| *rows == max_rows || rows.is_power_of_two() || rows % 8 == 0) {
            let (batch, plan) = this.stage(model, &[], rows);
            let (gpu, model, logits) = (&model.kernels.gpu, model.clone(), this.logits.narrow(0, 0, rows as i64));
            let graph = gpu.capture(Box::new(move || logits.shallow_clone().copy_(&model.forward(&batch, &plan))))?;
            this.graphs.insert(rows, graph);
        }
        Ok(this)
    }

    pub fn sizes(&self) -> Vec<usize> {
        self.graphs.keys().copied().collect()
    }

    /// The smallest graph that holds this many rows.
    pub fn size_for(&self, rows: usize) -> Option<usize> {
        self.graphs.range(rows..).next().map(|(&size, _)| size)
    }

    /// Pads a step to `rows`, and copies it to where the graphs read.
    pub fn stage(&self, model: &Model<Fused<G>>, chunks: &[Chunk<'_>], rows: usize) -> (Batch, Plan) {
        let copy_to = |buffer: &Tensor, values: &[i32]| {
            let mut staged = buffer.narrow(0, 0, values.len() as i64);
            staged.copy_(&model.kernels.gpu.upload(values));
            staged
        };
        let pad = Chunk { input: Input::Tokens(&[0]), position: 0, blocks: &self.scratch, draws: vec![Draw::greedy()] };
        let layout = Layout::new(chunks.iter().chain(std::iter::repeat_n(&pad, rows - chunks.len())));
        let plan = model.kernels.plan_with(&layout, &model.config.windows, |words| copy_to(&self.work, words));
        (Batch::new(layout, |values| copy_to(&self.batch, values)), plan)
    }

    /// Runs the staged step. The next replay overwrites the logits.
    pub fn replay(&self, gpu: &G, rows: usize) -> &Tensor {
        gpu.replay(&self.graphs[&rows]);
        &self.logits
    }
}
