//! Kernels that treat each token on its own. They are plain loops, vectorised by the compiler.

use lastword_protocol::model::ModelConfig;
use lastword_worker::BLOCK;
use tch::Tensor;

use super::{
    FLOAT, Shared, floats,
    lanes::{Job, Lanes, Pool, WIDTH, exp_negative},
};
use crate::{
    batch::{Column, Layout},
    kernels::{KvCache, Rope},
};

pub fn add_norm(pool: Pool, residual: &mut Tensor, delta: &Tensor, weight: &Tensor, eps: f32) -> Tensor {
    let out = delta.empty_like();
    let residual = Shared::apart_from(residual, &[delta, weight]);
    // SAFETY: `out` is new, and `residual` is apart from these. Nothing else is written.
    let (delta, weight) = unsafe { (floats(delta), floats(weight)) };
    let job = AddNorm { residual, delta, weight, eps, out: Shared::new(&out) };
    pool.run(delta.len() / weight.len(), &job);
    out
}

struct AddNorm<'a> {
    residual: Shared,
    delta: &'a [f32],
    weight: &'a [f32],
    eps: f32,
    out: Shared,
}

impl Job for AddNorm<'_> {
    #[inline(always)]
    fn run<L: Lanes>(&self, row: usize) {
        let width = self.weight.len();
        // SAFETY: only this task has this row.
        let (residual, out) = unsafe { (self.residual.slice(row * width, width), self.out.slice(row * width, width)) };
        for (sum, delta) in residual.iter_mut().zip(&self.delta[row * width..]) {
            *sum += delta;
        }
        out.copy_from_slice(residual);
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

pub fn silu_mul(pool: Pool, gate_up: &Tensor, width: usize) -> Tensor {
    let rows = gate_up.numel() / (2 * width);
    let out = Tensor::empty([rows as i64, width as i64], FLOAT);
    // SAFETY: only `out` is written, and it is new.
    let gate_up = unsafe { floats(gate_up) };
    pool.run(rows, &SiluMul { gate_up, width, out: Shared::new(&out) });
    out
}

struct SiluMul<'a> {
    gate_up: &'a [f32],
    width: usize,
    out: Shared,
}

impl Job for SiluMul<'_> {
    #[inline(always)]
    fn run<L: Lanes>(&self, row: usize) {
        let (gate, up) = self.gate_up[2 * row * self.width..].split_at(self.width);
        // SAFETY: only this task has this row.
        let out = unsafe { self.out.slice(row * self.width, self.width) };
        for ((out, &gate), up) in out.iter_mut().zip(gate).zip(up) {
            let small = exp_negative(-gate.abs());
            *out = gate * (if gate > 0.0 { 1.0 } else { small }) / (1.0 + small) * up;
        }
    }
}

pub fn rope_store(
    pool: Pool,
    config: &ModelConfig,
    qkv: &Tensor,
    rope: Rope,
    cache: &KvCache,
    layout: &Layout,
) -> Tensor {
    let q = Tensor::empty([layout.rows as i64, (config.heads * config.head_dim) as i64], FLOAT);
    let mut others = vec![qkv, rope.table];
    others.extend(rope.norms.into_iter().flat_map(|(q, k)| [q, k]));
    let keys = Shared::apart_from(&cache.keys, &others);
    others.push(&cache.keys);
    let values = Shared::apart_from(&cache.values, &others);
    // SAFETY: `q` is new, and the cache is apart from these. Nothing else is written.
    let (qkv, table, norms) =
        unsafe { (floats(qkv), floats(rope.table), rope.norms.map(|(q, k)| [floats(q), floats(k)])) };
    let job = RopeStore { config, layout, qkv, table, norms, q: Shared::new(&q), keys, values };
    pool.run(layout.rows, &job);
    q
}

/// A block holds its keys as `[kv_head, dim, token]` and its values as `[kv_head, token, dim]`.
struct RopeStore<'a> {
    config: &'a ModelConfig,
    layout: &'a Layout,
    qkv: &'a [f32],
    table: &'a [f32],
    norms: Option<[&'a [f32]; 2]>,
    q: Shared,
    keys: Shared,
    values: Shared,
}

impl Job for RopeStore<'_> {
    #[inline(always)]
    fn run<L: Lanes>(&self, row: usize) {
        let &ModelConfig { heads, kv_heads, head_dim: dim, .. } = self.config;
        let slot = self.layout.column(Column::Slot)[row] as usize;
        let angles = &self.table[self.layout.column(Column::Position)[row] as usize * dim..][..dim];
        let input = |head: usize| &self.qkv[(row * (heads + 2 * kv_heads) + head) * dim..][..dim];
        for head in 0..heads {
            // SAFETY: only this task has this row.
            self.rotate(input(head), 0, angles, unsafe { self.q.slice((row * heads + head) * dim, dim) });
        }
        let mut key = vec![0.0; dim];
        for head in 0..kv_heads {
            self.rotate(input(heads + head), 1, angles, &mut key);
            let (tile, token) = ((slot / BLOCK * kv_heads + head) * BLOCK * dim, slot % BLOCK);
            // SAFETY: no two rows of a step have the same slot, and these are the slot's own numbers.
            unsafe {
                self.values.slice(tile + token * dim, dim).copy_from_slice(input(heads + kv_heads + head));
                for (at, value) in key.iter().enumerate() {
                    self.keys.slice(tile + at * BLOCK + token, 1)[0] = *value;
                }
            }
        }
    }
}

impl RopeStore<'_> {
    #[inline(always)]
    fn rotate(&self, input: &[f32], norm: usize, angles: &[f32], out: &mut [f32]) {
        out.copy_from_slice(input);
        if let Some(norms) = self.norms {
            normalise(out, norms[norm], self.config.norm_eps as f32);
        }
        let ((low, high), (cos, sin)) = (out.split_at_mut(input.len() / 2), angles.split_at(input.len() / 2));
        for (((a, b), cos), sin) in low.iter_mut().zip(high).zip(cos).zip(sin) {
            (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
        }
    }
}
