//! The forward pass's operations as fused kernels.

use std::{collections::BTreeSet, rc::Rc};

use lastword_protocol::model::ModelConfig;
use tch::{Device, Kind, Tensor};

use super::{
    Gpu, Prefill, address,
    source::{ATTEND_THREADS, attend_blocks},
    work::WorkList,
};
use crate::{
    batch::{Batch, Column, Layout, Span},
    kernels::{Kernels, KvCache, Rope},
    plain::Plain,
};

pub struct Fused<G> {
    pub gpu: Rc<G>,
    pub plain: Plain,
    /// The most positions gathered for one call of flash attention, which bounds its memory.
    gather_limit: usize,
}

pub struct Plan {
    /// How many rows decode. They come first.
    decodes: usize,
    /// For those, a `WorkList` for each window.
    work: Vec<(Option<usize>, Tensor)>,
    prefills: Vec<Prefill>,
}

impl<G: Gpu> Fused<G> {
    pub fn new(gpu: Rc<G>, config: &ModelConfig, kind: Kind, gather_limit: usize) -> Self {
        Self { plain: Plain { config: config.clone(), options: (kind, G::DEVICE) }, gpu, gather_limit }
    }

    fn empty(&self, rows: usize, width: usize) -> Tensor {
        Tensor::empty([rows as i64, width as i64], self.options())
    }

    /// The thread blocks that attend to each share: one for each KV head, or more if its group has over 8 heads.
    fn blocks_per_share(&self) -> usize {
        let ModelConfig { heads, kv_heads, .. } = self.plain.config;
        kv_heads * (heads / kv_heads).div_ceil(8)
    }

    /// As many as the card can run at once, so that no thread block waits for another to end.
    pub fn shares(&self) -> usize {
        let blocks = self.gpu.card().multiprocessors * attend_blocks(self.plain.config.head_dim);
        (blocks / self.blocks_per_share()).max(1)
    }

    /// The size of what `plan_with` uploads for this many decoding rows.
    pub fn work_words(&self, rows: usize, windows: &[Option<usize>]) -> usize {
        distinct(windows).len() * WorkList { shares: self.shares(), rows }.words()
    }

    /// `upload` takes the work lists to the device.
    pub fn plan_with(&self, layout: &Layout, windows: &[Option<usize>], upload: impl Fn(&[i32]) -> Tensor) -> Plan {
        let decodes = layout.spans.iter().take_while(|span| span.rows.len() == 1).count();
        let (decoding, prefilling) = layout.spans.split_at(decodes);
        let mut plan = Plan { decodes, work: Vec::new(), prefills: Vec::new() };
        if decodes > 0 {
            let (list, windows) = (WorkList { shares: self.shares(), rows: decodes }, distinct(windows));
            let words: Vec<i32> = windows.iter().flat_map(|&window| list.write(decoding, window)).collect();
            plan.work = windows.into_iter().zip(upload(&words).split(list.words() as i64, 0)).collect();
        }
        if self.gpu.card().is_ampere_or_later() {
            plan.prefills = self.prefills(layout, prefilling);
        }
        plan
    }

    /// Fills the first `rows` of `out`.
    fn decode(&self, out: &Tensor, rows: usize, q: &Tensor, cache: &KvCache, batch: &Batch, work: &Tensor) {
        let ModelConfig { heads, head_dim, .. } = self.plain.config;
        let list = WorkList { shares: self.shares(), rows };
        let partials = Tensor::empty([(list.max_segments() * heads * (head_dim + 2)) as i64], (Kind::Float, G::DEVICE));
        let [shares, row_starts] = [list.shares_at(), list.rows_at()].map(|at| work.slice(0, at as i64, None, 1));
        let attend = [&partials, q, &cache.keys, &cache.values, &batch.values, work, &shares].map(address);
        let merge = [out, &partials, &row_starts].map(address);
        // SAFETY: the shapes are the config's, which the kernels were compiled for, and tables name allocated blocks.
        unsafe {
            self.gpu.launch("attend", [self.blocks_per_share(), list.shares, 1], ATTEND_THREADS, &attend);
            self.gpu.launch("merge_segments", [rows, heads, 1], head_dim, &merge);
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
    type Rows = Tensor;
    type Matrix = Tensor;
    type Plan = Plan;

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

    fn plan(&self, layout: &Layout, windows: &[Option<usize>]) -> Plan {
        self.plan_with(layout, windows, |words| self.gpu.upload(words))
    }

    fn attend(&self, q: &Tensor, cache: &KvCache, window: Option<usize>, batch: &Batch, plan: &Plan) -> Tensor {
        let out = q.empty_like();
        if plan.decodes > 0 {
            let (_, work) = plan.work.iter().find(|(planned, _)| *planned == window).expect("every window is planned");
            self.decode(&out, plan.decodes, q, cache, batch, work);
        }
        if !self.gpu.card().is_ampere_or_later() {
            for span in &batch.layout.spans[plan.decodes..] {
                let mut rows = out.narrow(0, span.rows.start as i64, span.rows.len() as i64);
                rows.copy_(&self.plain.attend_span(q, cache, window, batch, span));
            }
        }
        // Flash attention takes no block table, so the contexts of prefill rows are gathered for it.
        for prefill in &plan.prefills {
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

fn distinct(windows: &[Option<usize>]) -> BTreeSet<Option<usize>> {
    windows.iter().copied().collect()
}
