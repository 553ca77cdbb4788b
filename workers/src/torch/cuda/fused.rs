//! The forward pass's operations as fused kernels.

use std::rc::Rc;

use lastword_protocol::model::ModelConfig;
use tch::{Device, Kind, Tensor};

use super::{Gpu, address};
use crate::{
    batch::{Batch, Column, Layout, Prefill, Span},
    kernels::{Kernels, KvCache, Rope},
    plain::Plain,
};

/// `ATTEND_THREADS` in `attention.cu`.
const ATTEND_THREADS: usize = 128;

pub struct Fused<G> {
    pub gpu: Rc<G>,
    plain: Plain,
    /// The most positions gathered for one call of flash attention, which bounds its memory.
    gather_limit: usize,
}

impl<G: Gpu> Fused<G> {
    pub fn new(gpu: Rc<G>, config: &ModelConfig, kind: Kind, gather_limit: usize) -> Self {
        Self { plain: Plain { config: config.clone(), options: (kind, gpu.device()) }, gpu, gather_limit }
    }

    fn empty(&self, rows: usize, width: usize) -> Tensor {
        Tensor::empty([rows as i64, width as i64], self.options())
    }

    /// Fills the first `rows` of `out`.
    fn decode(&self, out: &Tensor, rows: usize, q: &Tensor, cache: &KvCache, window: Option<usize>, batch: &Batch) {
        let ModelConfig { heads, kv_heads, head_dim, .. } = self.plain.config;
        // It depends on the row count alone, so that a graph stays right as contexts grow.
        let splits = (4 * self.gpu.multiprocessors()).div_ceil(rows * kv_heads).min(32);
        let partials = Tensor::empty([(rows * heads * splits * (head_dim + 2)) as i64], (Kind::Float, q.device()));
        let (positions, tables) = (batch.column(Column::Position), batch.column(Column::Table));
        let mut arguments =
            [&partials, q, &cache.keys, &cache.values, &positions, &tables, &batch.values].map(address).to_vec();
        arguments.push(window.unwrap_or(0) as i64);
        // SAFETY: the shapes are the config's, which the kernels were compiled for, and tables name allocated blocks.
        unsafe {
            self.gpu.launch("attend", [rows, kv_heads, splits], ATTEND_THREADS, &arguments);
            self.gpu.launch(
                "merge_splits",
                [rows * heads, 1, 1],
                head_dim,
                &[address(out), address(&partials), splits as i64],
            );
        }
    }

    fn prefills(&self, layout: &Layout, mut spans: &[Span]) -> Vec<Prefill> {
        let mut prefills = Vec::new();
        while !spans.is_empty() {
            let (mut slots, mut q_starts, mut k_starts) = (Vec::new(), vec![0], vec![0]);
            for span in spans {
                if !slots.is_empty() && slots.len() + span.context() > self.gather_limit {
                    break;
                }
                slots.extend(layout.slots(span));
                q_starts.push((span.rows.end - spans[0].rows.start) as i32);
                k_starts.push(slots.len() as i32);
            }
            let taken;
            (taken, spans) = spans.split_at(q_starts.len() - 1);
            prefills.push(Prefill {
                rows: taken[0].rows.start..taken[taken.len() - 1].rows.end,
                slots: self.gpu.upload(&slots),
                q_starts: self.gpu.upload(&q_starts),
                k_starts: self.gpu.upload(&k_starts),
                max_q: taken.iter().map(|span| span.rows.len()).fold(0, usize::max),
                max_k: taken.iter().map(Span::context).fold(0, usize::max),
            });
        }
        prefills
    }
}

impl<G: Gpu> Kernels for Fused<G> {
    type Matrix = Tensor;

    fn options(&self) -> (Kind, Device) {
        self.plain.options
    }

    fn matrix(&self, weights: Tensor) -> Tensor {
        self.plain.matrix(weights)
    }

    fn embed(&self, table: &Tensor, batch: &Batch) -> Tensor {
        self.plain.embed(table, batch)
    }

    fn linear(&self, x: &Tensor, weights: &Tensor) -> Tensor {
        self.plain.linear(x, weights)
    }

    fn add_norm(&self, residual: &mut Tensor, delta: &Tensor, weight: &Tensor) -> Tensor {
        let (out, hidden) = (delta.empty_like(), self.plain.config.hidden);
        let threads = (hidden / 8).next_multiple_of(32).min(512);
        let arguments = [&out, residual, delta, weight].map(address);
        // SAFETY: every tensor has rows of `hidden`.
        unsafe { self.gpu.launch("add_norm", [delta.numel() / hidden, 1, 1], threads, &arguments) };
        out
    }

    fn rope_store(&self, qkv: &Tensor, rope: Rope<'_>, cache: &KvCache, batch: &Batch) -> Tensor {
        let ModelConfig { heads, kv_heads, head_dim, .. } = self.plain.config;
        let rows = batch.layout.rows;
        let q = self.empty(rows, heads * head_dim);
        let (positions, slots) = (batch.column(Column::Position), batch.column(Column::Slot));
        let mut arguments = [&q, &cache.keys, &cache.values, qkv, &positions, &slots, rope.table].map(address).to_vec();
        arguments.extend(rope.norms.map_or([0, 0], |(q, k)| [address(q), address(k)]));
        // SAFETY: the shapes are the config's, positions are below the context, and slots are in allocated blocks.
        unsafe { self.gpu.launch("rope_store", [rows, (heads + 2 * kv_heads).div_ceil(4), 1], 4 * 32, &arguments) };
        q
    }

    fn attend(&self, q: &Tensor, cache: &KvCache, window: Option<usize>, batch: &Batch) -> Tensor {
        let (out, layout) = (q.empty_like(), &batch.layout);
        let decodes = layout.spans.iter().take_while(|span| span.rows.len() == 1).count();
        if decodes > 0 {
            self.decode(&out, decodes, q, cache, window, batch);
        }
        // Flash attention takes no block table, so the contexts of prefill rows are gathered for it.
        for prefill in batch.prefills.get_or_init(|| self.prefills(layout, &layout.spans[decodes..])) {
            let (first, rows) = (prefill.rows.start as i64, prefill.rows.len() as i64);
            let part = |x: &Tensor| x.narrow(0, first, rows).view([rows, self.plain.config.heads as i64, -1]);
            let [keys, values] = [&cache.keys, &cache.values].map(|half| half.index_select(0, &prefill.slots));
            part(&out).copy_(&self.gpu.flash(&part(q), &keys, &values, prefill, window));
        }
        out
    }

    fn silu_mul(&self, gate_up: &Tensor) -> Tensor {
        let ffn = self.plain.config.ffn;
        let rows = gate_up.numel() / (2 * ffn);
        let out = self.empty(rows, ffn);
        // SAFETY: the rows are `ffn` and twice `ffn` wide.
        unsafe { self.gpu.launch("silu_mul", [rows, (ffn / 8).div_ceil(128), 1], 128, &[&out, gate_up].map(address)) };
        out
    }
}
