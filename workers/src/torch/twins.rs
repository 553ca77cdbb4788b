//! Compares kernels with their plain twins. Warm-up runs this on the real device, so a wrong kernel never serves.

use anyhow::{Result, ensure};
use lastword_protocol::{Token, mix, model::ModelConfig};
use lastword_worker::{
    BLOCK,
    backend::{Chunk, Input, Sampled},
    sampler::{Adjustment, Draw, Penalties},
};
use tch::{Device, Kind, Tensor};

use crate::{
    batch::{Batch, Layout},
    cuda::{Gpu, Sampler},
    kernels::{Kernels, KvCache, Rope},
    model::rope_table,
    plain::Plain,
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

/// Two steps on the same logits. Each row of the second is penalised for what the row drew in the first.
pub fn check_sampler<G: Gpu>(sampler: &mut Sampler<G>, vocab: usize, device: Device) -> Result<()> {
    // Not from libtorch's generator: these exact logits hold no near tie, on any device.
    let logit = |at: usize| (mix(at as u64) >> 48) as f32 / 8192.0 - 4.0;
    let logits: Vec<Vec<f32>> = (0..DRAWS).map(|row| (row * vocab..(row + 1) * vocab).map(logit).collect()).collect();
    let (mut rows, mut drawn): (Vec<_>, Vec<Token>) = ((0..DRAWS).collect(), Vec::new());
    for is_second in [false, true] {
        let draw = |&row: &usize| Draw { uncounted: is_second.then_some(row), ..varied_draw(row, vocab) };
        let draws: Vec<Draw> = rows.iter().map(draw).collect();
        let on_device =
            Tensor::from_slice2(&rows.iter().map(|&row| &logits[row]).collect::<Vec<_>>()).to_device(device);
        let drawing = sampler.launch(&on_device, &draws.iter().collect::<Vec<_>>());
        let sampled = sampler.collect(drawing);
        for ((draw, &row), ours) in draws.iter().zip(&rows).zip(&sampled) {
            let twin = draw.after(&drawn).sample(&mut logits[row].clone());
            ensure!(agree(ours, &twin), "the sampling kernel gave {ours:?}, and its twin {twin:?}");
        }
        drawn = sampled.iter().map(|sampled| sampled.token).collect();
        // A sequence's place in the batch changes from step to step.
        rows.reverse();
    }
    Ok(())
}

fn agree(ours: &Sampled, twin: &Sampled) -> bool {
    let values = |sampled: &Sampled| -> Vec<f32> {
        sampled.logprobs.iter().flat_map(|given| given.top.iter().map(|top| top.1).chain([given.chosen])).collect()
    };
    let (a, b) = (values(ours), values(twin));
    ours.token == twin.token && a.len() == b.len() && a.iter().zip(&b).all(|(a, b)| (a - b).abs() < 1e-3)
}

const DRAWS: usize = 48;

fn varied_draw(row: usize, vocab: usize) -> Draw {
    let adjust = |token: Token| Adjustment { token, bias: 6.0, count: (token % 4).checked_sub(1) };
    Draw {
        noise: mix(row as u64),
        temperature: [0.0, 0.7, 1.0, 1.5][row % 4],
        top_k: [0, 1, 20][row % 3],
        top_p: [1.0, 0.9, 0.3, 1.0, 0.01][row % 5],
        min_p: if row % 7 == 1 { 0.2 } else { 0.0 },
        penalties: Penalties { repetition: 1.3, presence: 0.25, frequency: 0.5 },
        adjustments: (0..vocab as u32).step_by(11).take(row % 6 * 20).map(adjust).collect(),
        uncounted: None,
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
