//! Compares kernels with their plain twins. Warm-up runs this on the real device, so a wrong kernel never serves.

use anyhow::{Result, ensure};
use lastword_protocol::model::ModelConfig;
use lastword_worker::{
    BLOCK,
    backend::{Chunk, Input},
};
use tch::{Kind, Tensor};

use crate::{
    batch::{Batch, Layout},
    kernels::{Activations, Kernels, KvCache, Rope},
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
    check_kernels_from(kernels, config, 0)
}

/// The KV blocks before `first_block` are allocated and never touched.
pub fn check_kernels_from<K: Kernels>(kernels: &K, config: &ModelConfig, first_block: usize) -> Result<()> {
    let options = kernels.options();
    let plain = Plain { config: config.clone(), options };
    // Rounded activations and a narrower cache both leave errors near the precision of 16 bits.
    let allowed = if kernels.cache_options() == options { tolerance(options.0) } else { 2e-3 };
    let same = |name: &str, ours: &K::Rows, twin: &Tensor| compare(name, &ours.to_tensor(), twin, allowed);
    let own = |tensor: &Tensor| K::Rows::from_tensor(tensor.copy());
    let random = |shape: &[usize]| Tensor::randn(shape.iter().map(|&n| n as i64).collect::<Vec<_>>(), options);
    let &ModelConfig { hidden, heads, kv_heads, head_dim, .. } = config;

    // These survive any type that weights are kept in. With the largest of them in every group, so do they int8.
    let weights = (random(&[45, hidden]) * 32).round().clamp(-127, 127) / 32;
    let _ = weights.slice(1, 0, None, 16).fill_(127.0 / 32.0);
    let matrix = kernels.matrix(weights.copy());
    let (table, norms) =
        (rope_table(config, TABLE * BLOCK).to_device(options.1), (random(&[head_dim]), random(&[head_dim])));
    let (own_table, own_norms) = (own(&table), (own(&norms.0), own(&norms.1)));
    let slots = (first_block + 4 * TABLE) * BLOCK;
    let caches =
        [KvCache::new(config, slots, kernels.cache_options())?, KvCache::new(config, slots, kernels.cache_options())?];
    for half in caches.iter().flat_map(|cache| [&cache.keys, &cache.values]) {
        // A kernel that reads a slot which was never written then fails.
        let _ = half.slice(0, (first_block * BLOCK) as i64, None, 1).fill_(f64::NAN);
    }
    let blocks_of = |seq| (0..TABLE).rev().map(|at| (first_block + 4 * at + seq) as u32).collect();
    let tables: Vec<Vec<u32>> = (0..4).map(blocks_of).collect();
    let tokens: Vec<u32> = (0..150).map(|at| at * 7 % 45).collect();

    for step in STEPS {
        let chunk = |&(seq, position, count): &(usize, usize, usize)| Chunk {
            input: Input::Tokens(&tokens[..count]),
            position,
            blocks: &tables[seq],
            draws: Vec::new(),
        };
        let chunks: Vec<_> = step.iter().map(chunk).collect();
        let batch = Batch::new(Layout::new(chunks.iter()), |values| Tensor::from_slice(values).to_device(options.1));
        let rows = batch.layout.rows;

        let (x, delta, weight) = (random(&[rows, hidden]), random(&[rows, hidden]), random(&[hidden]));
        same("embed", &kernels.embed(&matrix, &batch), &plain.embed(&weights, &batch))?;
        same("linear", &kernels.linear(&own(&x), &matrix), &plain.linear(&x, &weights))?;
        let (mut ours, mut twin) = (own(&x), x.copy());
        let normed = kernels.add_norm(&mut ours, &own(&delta), &own(&weight));
        same("add_norm", &normed, &plain.add_norm(&mut twin, &delta, &weight))?;
        same("add_norm's residual", &ours, &twin)?;
        let gate_up = random(&[rows, 2 * config.ffn]) * 4;
        same("silu_mul", &kernels.silu_mul(&own(&gate_up)), &plain.silu_mul(&gate_up))?;

        let qkv = random(&[rows, (heads + 2 * kv_heads) * head_dim]);
        let rope = Rope { table: &table, norms: config.qk_norm.then_some(&norms) };
        let q = plain.rope_store(&qkv, rope, &caches[1], &batch);
        let rope = Rope { table: &own_table, norms: config.qk_norm.then_some(&own_norms) };
        same("rope_store", &kernels.rope_store(&own(&qkv), rope, &caches[0], &batch), &q)?;
        let windowed = config.windows.iter().any(Option::is_some);
        let windows: &[_] = if windowed { &[None, Some(19)] } else { &[None] };
        let plan = kernels.plan(&batch.layout, windows);
        for &window in windows {
            let twin = plain.attend(&q, &caches[1], window, &batch, &());
            same("attend", &kernels.attend(&own(&q), &caches[0], window, &batch, &plan), &twin)?;
        }
    }
    Ok(())
}

pub fn tolerance(kind: Kind) -> f64 {
    if kind == Kind::Float { 2e-5 } else { 0.02 }
}

/// Fails if any row is further from its twin than `tolerance` times the twin's length.
pub fn compare(name: &str, ours: &Tensor, twin: &Tensor, tolerance: f64) -> Result<()> {
    ensure!(ours.size() == twin.size(), "{name} gave shape {:?}, and its twin {:?}", ours.size(), twin.size());
    let (ours, twin) = (ours.to_kind(Kind::Float), twin.to_kind(Kind::Float));
    let length = |x: Tensor| x.square().sum_dim_intlist(-1, false, Kind::Float).sqrt();
    let error = (length(ours - &twin) / (length(twin) + 1e-12)).max().double_value(&[]);
    ensure!(error <= tolerance, "{name} is off from its plain twin by {error:.1e}");
    Ok(())
}
