//! What warm-up checks on a GPU beyond `twins::check_kernels`: long contexts, and sampling.

use std::rc::Rc;

use anyhow::{Result, ensure};
use lastword_protocol::{Token, mix};
use lastword_worker::{
    BLOCK,
    backend::{Chunk, Input, Sampled},
    sampler::{Adjustment, Draw, Penalties},
};
use tch::Tensor;

use super::{Fused, Gpu, sample::Sampler, work::PASS};
use crate::{
    batch::{Batch, Layout},
    kernels::{Kernels, KvCache},
    twins,
};

pub fn check_all<G: Gpu>(kernels: &Fused<G>) -> Result<()> {
    let config = &kernels.plain.config;
    twins::check_kernels(kernels, config)?;
    // Every thread block makes several passes. The long row spans many blocks, and some blocks take several short rows.
    let short = (1..=24).map(|row| row * row * row % 301);
    let contexts: Vec<usize> = short.chain([2 * kernels.shares() * PASS + 7, 1]).collect();
    check_decoding(kernels, &contexts, None)?;
    if config.windows.iter().any(Option::is_some) {
        check_decoding(kernels, &contexts, Some(kernels.shares() * PASS + 5))?;
    }
    check_sampler(kernels.gpu.clone(), config.vocab)
}

/// One decoding row for each context.
pub fn check_decoding<G: Gpu>(kernels: &Fused<G>, contexts: &[usize], window: Option<usize>) -> Result<()> {
    let (plain, options) = (&kernels.plain, kernels.options());
    let blocks: usize = contexts.iter().map(|context| context.div_ceil(BLOCK)).sum();
    let mut unused = (0..blocks as u32).rev();
    let tables: Vec<Vec<u32>> =
        contexts.iter().map(|context| unused.by_ref().take(context.div_ceil(BLOCK)).collect()).collect();
    let mut chunks = Vec::new();
    for (&context, blocks) in contexts.iter().zip(&tables) {
        chunks.push(Chunk { input: Input::Tokens(&[0]), position: context - 1, blocks, draws: Vec::new() });
    }
    let batch = Batch::new(Layout::new(chunks.iter()), |values| kernels.gpu.upload(values));

    let KvCache { mut keys, mut values } = KvCache::new(&plain.config, blocks * BLOCK, options)?;
    let cache = KvCache { keys: keys.normal_(0.0, 1.0), values: values.normal_(0.0, 1.0) };
    // Large queries give scores far apart, so that a running softmax which is rescaled wrongly is far off.
    let q = Tensor::randn([contexts.len() as i64, (plain.config.heads * plain.config.head_dim) as i64], options) * 3;
    let ours = kernels.attend(&q, &cache, window, &batch, &kernels.plan(&batch.layout, &[window]));
    let twin = plain.attend(&q, &cache, window, &batch, &());
    twins::compare("attend on long contexts", &ours, &twin, twins::tolerance(options.0))
}

/// Two steps on the same logits. Each row of the second is penalised for what the row drew in the first.
pub fn check_sampler<G: Gpu>(gpu: Rc<G>, vocab: usize) -> Result<()> {
    let mut sampler = Sampler::new(gpu, vocab);
    // Not from libtorch's generator: these exact logits hold no near tie, on any device.
    let logit = |at: usize| (mix(at as u64) >> 48) as f32 / 8192.0 - 4.0;
    let logits: Vec<Vec<f32>> = (0..DRAWS).map(|row| (row * vocab..(row + 1) * vocab).map(logit).collect()).collect();
    let (mut rows, mut drawn): (Vec<_>, Vec<Token>) = ((0..DRAWS).collect(), Vec::new());
    for is_second in [false, true] {
        let draw = |&row: &usize| Draw { uncounted: is_second.then_some(row), ..varied_draw(row, vocab) };
        let draws: Vec<Draw> = rows.iter().map(draw).collect();
        let on_device =
            Tensor::from_slice2(&rows.iter().map(|&row| &logits[row]).collect::<Vec<_>>()).to_device(G::DEVICE);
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
    // Rounding may split or join a few ties.
    let [our_rank, rank] = [ours, twin].map(|sampled| sampled.logprobs.as_ref().map_or(0, |given| given.rank));
    ours.token == twin.token
        && our_rank.abs_diff(rank) <= 16
        && a.len() == b.len()
        && a.iter().zip(&b).all(|(a, b)| (a - b).abs() < 1e-3)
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
