//! Compares kernels with their plain twins. Warm-up runs this on the real device, so a wrong kernel never serves.

use anyhow::{Result, ensure};
use lastword_protocol::{mix, model::ModelConfig};
use lastword_worker::{
    BLOCK,
    backend::{Chunk, Input},
    sampler::{Adjustment, Draw},
};
use tch::{Device, Kind, Tensor};

use crate::{
    batch::{Batch, Layout},
    cuda::{Gpu, Sampler},
    kernels::{Kernels, KvCache, Plain, Rope},
    model::rope_table,
};

/// Steps as (sequence, position, tokens): ragged prefills, then decodes beside a later chunk, then one long decode.
const STEPS: [&[(usize, usize, usize)]; 3] = [
    &[(0, 0, 1), (1, 0, 37), (2, 0, 16), (3, 0, 150)],
    &[(0, 1, 1), (2, 16, 1), (3, 150, 1), (1, 37, 21)],
    &[(3, 151, 1)],
];
const TABLE: usize = 10;

pub fn check_kernels(kernels: &impl Kernels, config: &ModelConfig) -> Result<()> {
    let options = kernels.options();
    let plain = Plain { config: config.clone(), options };
    let tolerance = if options.0 == Kind::Float { 2e-5 } else { 0.02 };
    let same = |name: &str, ours: &Tensor, twin: &Tensor| compare(name, ours, twin, tolerance);
    let random = |shape: &[usize]| Tensor::randn(shape.iter().map(|&n| n as i64).collect::<Vec<_>>(), options);
    let &ModelConfig { hidden, heads, kv_heads, head_dim, .. } = config;

    // Halves and quarters survive any type that weights are kept in.
    let weights = (random(&[45, hidden]) * 4).round() / 4;
    let matrix = kernels.matrix(weights.copy());
    let (table, norms) =
        (rope_table(config, TABLE * BLOCK).to_device(options.1), (random(&[head_dim]), random(&[head_dim])));
    let rope = Rope { table: &table, norms: config.qk_norm.then_some(&norms) };
    let caches = [KvCache::new(config, 4 * TABLE * BLOCK, options)?, KvCache::new(config, 4 * TABLE * BLOCK, options)?];
    for half in caches.iter().flat_map(|cache| [&cache.keys, &cache.values]) {
        // A kernel that reads a slot which was never written then fails.
        let _ = half.shallow_clone().fill_(f64::NAN);
    }
    let tables: Vec<Vec<u32>> = (0..4).map(|seq| (0..TABLE as u32).rev().map(|at| 4 * at + seq).collect()).collect();
    let tokens: Vec<u32> = (0..150).map(|at| at * 7 % 45).collect();

    for step in STEPS {
        let chunk = |&(seq, position, count): &(usize, usize, usize)| Chunk {
            input: Input::Tokens(&tokens[..count]),
            position,
            blocks: &tables[seq],
            draw: None,
        };
        let chunks: Vec<_> = step.iter().map(chunk).collect();
        let batch = Batch::new(Layout::new(chunks.iter()), |values| Tensor::from_slice(values).to_device(options.1));
        let rows = batch.layout.rows;

        let (x, delta, weight) = (random(&[rows, hidden]), random(&[rows, hidden]), random(&[hidden]));
        same("embed", &kernels.embed(&matrix, &batch), &plain.embed(&weights, &batch))?;
        same("linear", &kernels.linear(&x, &matrix), &plain.linear(&x, &weights))?;
        let (mut ours, mut twin) = (x.copy(), x.copy());
        same("add_norm", &kernels.add_norm(&mut ours, &delta, &weight), &plain.add_norm(&mut twin, &delta, &weight))?;
        same("add_norm's residual", &ours, &twin)?;
        let gate_up = random(&[rows, 2 * config.ffn]) * 4;
        same("silu_mul", &kernels.silu_mul(&gate_up), &plain.silu_mul(&gate_up))?;

        let qkv = random(&[rows, (heads + 2 * kv_heads) * head_dim]);
        let q = plain.rope_store(&qkv, rope, &caches[1], &batch);
        same("rope_store", &kernels.rope_store(&qkv, rope, &caches[0], &batch), &q)?;
        let windowed = config.windows.iter().any(Option::is_some);
        for window in [None].into_iter().chain(windowed.then_some(Some(19))) {
            same(
                "attend",
                &kernels.attend(&q, &caches[0], window, &batch),
                &plain.attend(&q, &caches[1], window, &batch),
            )?;
        }
    }
    Ok(())
}

/// The rows of `sampler` must number at least `DRAWS`.
pub fn check_sampler<G: Gpu>(sampler: &Sampler<G>, vocab: usize, device: Device) -> Result<()> {
    // Not from libtorch's generator: these exact logits hold no near tie, on any device.
    let logit = |at: usize| (mix(at as u64) >> 48) as f32 / 8192.0 - 4.0;
    let mut logits: Vec<f32> = (0..DRAWS * vocab).map(logit).collect();
    let draws: Vec<Draw> = (0..DRAWS).map(|row| varied_draw(row, vocab)).collect();
    let on_device = Tensor::from_slice(&logits).view([-1, vocab as i64]).to_device(device);
    let ours = sampler.collect(sampler.launch(&on_device, &draws.iter().collect::<Vec<_>>()));
    for ((draw, logits), ours) in draws.iter().zip(logits.chunks_mut(vocab)).zip(ours) {
        let twin = draw.sample(logits);
        let values = |logprobs: &Option<lastword_protocol::Logprobs>| -> Vec<f32> {
            logprobs.iter().flat_map(|given| given.top.iter().map(|top| top.1).chain([given.chosen])).collect()
        };
        let (a, b) = (values(&ours.logprobs), values(&twin.logprobs));
        let close = a.len() == b.len() && a.iter().zip(&b).all(|(a, b)| (a - b).abs() < 1e-3);
        ensure!(ours.token == twin.token && close, "the sampling kernel gave {ours:?}, and its twin {twin:?}");
    }
    Ok(())
}

pub const DRAWS: usize = 48;

fn varied_draw(row: usize, vocab: usize) -> Draw {
    let adjust = |token| Adjustment { token, bias: 6.0, repetition: 1.3, shift: -0.5 };
    Draw {
        noise: mix(row as u64),
        temperature: [0.0, 0.7, 1.0, 1.5][row % 4],
        top_k: [0, 1, 20][row % 3],
        top_p: [1.0, 0.9, 0.3, 1.0, 0.01][row % 5],
        min_p: if row % 7 == 1 { 0.2 } else { 0.0 },
        adjustments: (0..vocab as u32).step_by(11).take(row % 6 * 20).map(adjust).collect(),
        allowed: (row % 7 == 2).then(|| vec![0x0F0F_1234; vocab.div_ceil(64)]),
        logprobs: (row % 9 < 2).then_some(row % 4),
    }
}

/// Fails if any row is further from its twin than `tolerance` times the twin's length.
pub fn compare(name: &str, ours: &Tensor, twin: &Tensor, tolerance: f64) -> Result<()> {
    ensure!(ours.size() == twin.size(), "{name} gave shape {:?}, and its twin {:?}", ours.size(), twin.size());
    let (ours, twin) = (ours.to_kind(Kind::Float), twin.to_kind(Kind::Float));
    let length = |x: Tensor| x.square().sum_dim_intlist(-1, false, Kind::Float).sqrt();
    let error = (length(ours - &twin) / (length(twin) + 1e-12)).max().double_value(&[]);
    ensure!(error <= tolerance, "{name} is off from its plain twin by {error:.1e}; --plain-kernels avoids it");
    Ok(())
}

#[cfg(test)]
mod tests;
