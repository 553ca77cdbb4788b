//! Kernels that treat each token on its own. They are plain loops, vectorised by the compiler.

use std::sync::OnceLock;

use lastword_protocol::model::ModelConfig;
use lastword_worker::{BLOCK, backend::Sampled, sampler::Draw};

use super::{
    buffers::{Rows, Shared},
    formats::Cached,
    lanes::{Job, Lanes, WIDTH, exp_negative},
    pool::Pool,
};
use crate::{
    batch::{Column, Layout},
    kernels::{KvCache, Rope},
};

pub fn add_norm(pool: &Pool, residual: &mut Rows, delta: &Rows, weight: &[f32], eps: f32) -> Rows {
    let mut out = Rows::new(delta.count, delta.width);
    pool.run(delta.count, &AddNorm { residual: residual.shared(), delta, weight, eps, out: out.shared() });
    out
}

struct AddNorm<'a> {
    residual: Shared<'a>,
    delta: &'a Rows,
    weight: &'a [f32],
    eps: f32,
    out: Shared<'a>,
}

impl Job for AddNorm<'_> {
    #[inline(always)]
    fn run<L: Lanes>(&self, row: usize) {
        let width = self.weight.len();
        // SAFETY: only this task has this row.
        let (residual, out) = unsafe { (self.residual.slice(row * width, width), self.out.slice(row * width, width)) };
        for ((sum, out), delta) in residual.iter_mut().zip(&mut *out).zip(self.delta.row(row)) {
            *sum += delta;
            *out = *sum;
        }
        normalise(out, self.weight, self.eps);
    }
}

#[inline(always)]
fn normalise(x: &mut [f32], weight: &[f32], eps: f32) {
    let mut squares = [0.0_f32; WIDTH];
    let (vectors, rest) = x.as_chunks::<WIDTH>();
    for vector in vectors {
        for (sum, value) in squares.iter_mut().zip(vector) {
            *sum = value.mul_add(*value, *sum);
        }
    }
    let total = squares.iter().sum::<f32>() + rest.iter().map(|value| value * value).sum::<f32>();
    let scale = 1.0 / (total / x.len() as f32 + eps).sqrt();
    for (value, weight) in x.iter_mut().zip(weight) {
        *value = *value * scale * weight;
    }
}

pub fn silu_mul(pool: &Pool, gate_up: &Rows) -> Rows {
    let mut out = Rows::new(gate_up.count, gate_up.width / 2);
    pool.run(gate_up.count, &SiluMul { gate_up, out: out.shared() });
    out
}

struct SiluMul<'a> {
    gate_up: &'a Rows,
    out: Shared<'a>,
}

impl Job for SiluMul<'_> {
    #[inline(always)]
    fn run<L: Lanes>(&self, row: usize) {
        let (gate, up) = self.gate_up.row(row).split_at(self.gate_up.width / 2);
        // SAFETY: only this task has this row.
        let out = unsafe { self.out.slice(row * up.len(), up.len()) };
        for ((out, &gate), up) in out.iter_mut().zip(gate).zip(up) {
            let small = exp_negative(-gate.abs());
            *out = gate * (if gate > 0.0 { 1.0 } else { small }) / (1.0 + small) * up;
        }
    }
}

pub fn sample(pool: &Pool, mut logits: Rows, draws: &[&Draw]) -> Vec<Sampled> {
    let sampled = vec![OnceLock::new(); draws.len()];
    pool.run(draws.len(), &Sample { vocab: logits.width, logits: logits.shared(), draws, sampled: &sampled });
    sampled.into_iter().map(|sampled| sampled.into_inner().expect("every task has run")).collect()
}

struct Sample<'a> {
    logits: Shared<'a>,
    vocab: usize,
    draws: &'a [&'a Draw],
    sampled: &'a [OnceLock<Sampled>],
}

impl Job for Sample<'_> {
    #[inline(always)]
    fn run<L: Lanes>(&self, row: usize) {
        // SAFETY: only this task has this row.
        let logits = unsafe { self.logits.slice(row * self.vocab, self.vocab) };
        self.sampled[row].get_or_init(|| self.draws[row].sample(logits));
    }
}

pub fn rope_store<C: Cached>(
    pool: &Pool,
    config: &ModelConfig,
    qkv: &Rows,
    rope: Rope<'_, Rows>,
    cache: &KvCache,
    layout: &Layout,
) -> Rows {
    let mut q = Rows::new(layout.rows, config.heads * config.head_dim);
    let [keys, values] = [&cache.keys, &cache.values].map(|half| Shared::of(half, C::KIND));
    pool.run(layout.rows, &RopeStore::<C> { config, layout, qkv, rope, q: q.shared(), keys, values });
    q
}

/// A block holds its keys as `[kv_head, dim, token]` and its values as `[kv_head, token, dim]`.
struct RopeStore<'a, C: Cached> {
    config: &'a ModelConfig,
    layout: &'a Layout,
    qkv: &'a Rows,
    rope: Rope<'a, Rows>,
    q: Shared<'a>,
    keys: Shared<'a, C::Number>,
    values: Shared<'a, C::Number>,
}

impl<C: Cached> Job for RopeStore<'_, C> {
    #[inline(always)]
    fn run<L: Lanes>(&self, row: usize) {
        let &ModelConfig { heads, kv_heads, head_dim: dim, .. } = self.config;
        let slot = self.layout.column(Column::Slot)[row] as usize;
        let angles = self.rope.table.row(self.layout.column(Column::Position)[row] as usize);
        let input = |head: usize| &self.qkv.row(row)[head * dim..][..dim];
        let (q_norm, k_norm) = self.rope.norms.map(|(q, k)| (q.values(), k.values())).unzip();
        for head in 0..heads {
            // SAFETY: only this task has this row.
            self.rotate(input(head), q_norm, angles, unsafe { self.q.slice((row * heads + head) * dim, dim) });
        }
        let mut key = Rows::new(1, dim);
        for head in 0..kv_heads {
            self.rotate(input(heads + head), k_norm, angles, key.values_mut());
            let (tile, token) = ((slot / BLOCK * kv_heads + head) * BLOCK * dim, slot % BLOCK);
            let parts = key.values().as_chunks().0.iter().zip(input(heads + kv_heads + head).as_chunks().0);
            for (first, (key, value)) in (0..).step_by(WIDTH).zip(parts) {
                // SAFETY: no two rows of a step have the same slot, and these are the slot's own numbers.
                unsafe {
                    self.values.slice(tile + token * dim + first, WIDTH).copy_from_slice(&C::narrow::<L>(value));
                    for (at, number) in (first..).zip(C::narrow::<L>(key)) {
                        self.keys.slice(tile + at * BLOCK + token, 1)[0] = number;
                    }
                }
            }
        }
    }
}

impl<C: Cached> RopeStore<'_, C> {
    #[inline(always)]
    fn rotate(&self, input: &[f32], norm: Option<&[f32]>, angles: &[f32], out: &mut [f32]) {
        out.copy_from_slice(input);
        if let Some(weight) = norm {
            normalise(out, weight, self.config.norm_eps as f32);
        }
        let ((low, high), (cos, sin)) = (out.split_at_mut(input.len() / 2), angles.split_at(input.len() / 2));
        for (((a, b), cos), sin) in low.iter_mut().zip(high).zip(cos).zip(sin) {
            (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
        }
    }
}
