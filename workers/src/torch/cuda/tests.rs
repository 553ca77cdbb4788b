//! The CUDA path with no GPU: its kernels run in the emulator, and their machine code is read.

mod machine_code;

use std::{collections::BTreeMap, rc::Rc};

use lastword_protocol::{Sampling, SeqId, Sequence, Token, model::ModelConfig};
use lastword_worker::{
    BLOCK,
    backend::{Backend, Capacity},
    engine::Engine,
};
use tch::Kind;

use super::{checks::*, *};
use crate::{
    eager::Eager,
    emulator::Emulator,
    memory::host_bytes_held,
    model::Model,
    plain::Plain,
    testing::{seeded, shape},
    twins::check_kernels_from,
    weights::Weights,
};

const H100: (Capability, usize) = (Capability(9, 0), 132);
const T4: (Capability, usize) = (Capability(7, 5), 40);
/// Quick to emulate, and its thread blocks take several rows each.
const SMALL: (Capability, usize) = (Capability(8, 0), 2);

fn card((capability, multiprocessors): (Capability, usize)) -> Card {
    Card { name: "emulator".into(), uuid: String::new(), capability, multiprocessors }
}

fn emulated(config: &ModelConfig, kind: Kind, model: (Capability, usize)) -> Fused<Emulator> {
    edited(config, kind, model, |text| text)
}

fn edited(
    config: &ModelConfig,
    kind: Kind,
    model: (Capability, usize),
    edit: impl Fn(String) -> String,
) -> Fused<Emulator> {
    let mut source = Source::new(config, kind, &card(model)).unwrap();
    source.text = edit(source.text);
    let mut gpu = Emulator::new(card(model));
    gpu.load_kernels(&source).unwrap();
    Fused::new(Rc::new(gpu), config, kind, 60)
}

/// Runs warm-up's checks with threads in each order.
fn check_both_ways(kernels: &Fused<Emulator>) -> Result<()> {
    [false, true].into_iter().try_for_each(|reversed| {
        kernels.gpu.reversed.set(reversed);
        check_all(kernels)
    })
}

#[test]
fn kernels_match_their_twins_on_awkward_shapes_with_threads_in_either_order() {
    let _seeded = seeded();
    for (config, kind, model) in [
        (shape(4104, 1032, 4, 1, 128), Kind::BFloat16, SMALL),
        (shape(8, 8, 3, 3, 24), Kind::Half, SMALL),
        (shape(72, 40, 7, 1, 64), Kind::Half, T4),
        (shape(264, 16, 2, 2, 256), Kind::BFloat16, SMALL),
        (shape(8, 8, 16, 2, 128), Kind::BFloat16, H100),
        (shape(8, 8, 22, 2, 80), Kind::Half, SMALL),
    ] {
        check_both_ways(&emulated(&config, kind, model)).unwrap_or_else(|error| panic!("{config:?}: {error}"));
    }
}

#[test]
fn sampling_matches_its_twin_on_the_vocabularies_of_llama_3_and_qwen() {
    let _seeded = seeded();
    for vocab in [128_256, 151_936] {
        let config = ModelConfig { vocab, ..shape(8, 8, 1, 1, 8) };
        check_sampler(emulated(&config, Kind::BFloat16, SMALL).gpu, vocab).unwrap();
    }
}

#[test]
fn slots_past_four_gibibytes_are_written_and_read() {
    let _seeded = seeded();
    let config = shape(8, 8, 2, 2, 128);
    // There a signed 32-bit offset has overflowed, whether it counts bytes or numbers.
    let first_block = (1 << 31) / (BLOCK * config.kv_heads * config.head_dim);
    check_kernels_from(&emulated(&config, Kind::Half, SMALL), &config, first_block).unwrap();
}

#[test]
fn a_mixed_batch_equals_its_twin_and_no_thread_block_gets_twice_the_mean_work() {
    let _seeded = seeded();
    // Llama-3.1-8B's heads.
    let config = shape(8, 8, 32, 8, 128);
    let kernels = emulated(&config, Kind::BFloat16, H100);
    let mut contexts = vec![1024; 65];
    contexts[20] = 32_000;
    check_decoding(&kernels, &contexts, None).unwrap();

    // Counted as the kernel ran: each page of 16 tokens takes 24 products.
    let tokens: Vec<u64> = kernels.gpu.products().iter().map(|products| products / 24 * 16).collect();
    let (total, most) = (tokens.iter().sum::<u64>(), *tokens.iter().max().unwrap());
    let blocks = (kernels.shares() * config.kv_heads) as u64;
    println!("{blocks} thread blocks read {} tokens each on average, and at most {most}", total / blocks);
    assert_eq!(total, 8 * (64 * 1024 + 32_000));
    assert!(blocks >= 132 && most <= 2 * total / blocks);
}

#[test]
fn warm_up_catches_a_mistake_in_any_part_of_the_kernels() {
    let config = shape(520, 8, 8, 1, 64);
    for (right, wrong, blamed) in [
        ("segment.end - 1 - page", "segment.end - page", "attend"),
        ("min(max(token, first), last)", "token", "attend"),
        // These three show only once a warp makes a second pass.
        ("most = best, total *= shrink", "most = best", "attend"),
        ("sums[i][j][c] *= shrinks[c % 2]", "", "attend"),
        ("min(at + WARPS, last)", "min(at, last)", "attend"),
        ("index < shares[blockIdx.y + 1]", "index < min(shares[blockIdx.y] + 1, shares[blockIdx.y + 1])", "attend"),
        ("sum = sum * ours", "sum = sum", "attend"),
        ("b * angle[low] + a", "b * angle[low] - a", "rope_store"),
        ("previous[draw.uncounted]", "previous[blockIdx.x]", "the sampling"),
        ("change.count + 1, listed", "change.count, listed", "the sampling"),
        ("block_sum(listed) == 0", "false", "the sampling"),
    ] {
        let _seeded = seeded();
        let error = check_all(&edited(&config, Kind::Half, SMALL, |text| text.replace(right, wrong))).err();
        assert!(error.as_ref().is_some_and(|error| error.to_string().starts_with(blamed)), "{right}: {error:?}");
    }
}

#[test]
fn the_emulator_shows_a_missing_barrier() {
    let _seeded = seeded();
    let config = shape(520, 8, 8, 1, 64);
    check_both_ways(&emulated(&config, Kind::Half, SMALL)).unwrap();
    for after in ["\n    running.store", "\n    for (int i = threadIdx.x; i < heads", "\n  return lane_sum<32>("] {
        let kernels =
            edited(&config, Kind::Half, SMALL, |text| text.replace(&format!("__syncthreads();{after}"), after));
        assert!(check_both_ways(&kernels).is_err(), "the barrier before {after} was not missed");
    }
}

/// Some prompts take several chunks, and the last two have penalties that change their answers.
fn answers(backend: impl Backend) -> (BTreeMap<u64, Vec<Token>>, Vec<f32>) {
    let mut engine = Engine::new(backend, 3);
    for lease in 0..5 {
        let sampling = Sampling {
            seed: lease,
            temperature: if lease < 3 { 1.0 } else { 0.0 },
            frequency_penalty: if lease == 3 { 1.0 } else { 0.0 },
            repetition_penalty: if lease == 4 { 1.2 } else { 1.0 },
            logit_bias: if lease < 3 { Vec::new() } else { vec![(300, 9.0), (301, 8.5), (302, 7.7)] },
            prompt_logprobs: (lease == 1).then_some(2),
            ..Sampling::greedy(3 + 2 * lease as usize)
        };
        let tokens: Vec<Token> = (0..20 * lease as Token + 1).collect();
        engine.add(Sequence {
            id: SeqId { lease, choice: 0 },
            prompt_len: tokens.len(),
            tokens,
            sampling,
            salt: 0,
            owner: 0,
            warm_up: false,
        });
    }
    let (mut answers, mut scores) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    while !engine.is_idle() {
        let step = engine.step();
        scores.extend(step.scored.iter().map(|(_, score)| score.chosen));
        for emitted in step.emitted {
            answers.entry(emitted.id.lease).or_default().push(emitted.token);
        }
    }
    (answers, scores)
}

#[test]
fn running_ahead_with_and_without_graphs_gives_the_plain_answers() {
    let _seeded = seeded();
    let (config, options) = (shape(64, 32, 2, 1, 32), (Kind::Half, Device::Cpu));
    let capacity =
        Capacity { blocks: 16, idle_blocks: 16, prefill_tokens: 12, row_tile: 1, runs_ahead: false, guesses: 0 };
    let weights = Weights::Dummy(Kind::Half, Device::Cpu);
    let plain = Model::load(Plain { config: config.clone(), options }, &config, &weights, 128, 16 * BLOCK).unwrap();
    let (expected, expected_scores) = answers(Eager { model: plain, capacity, bytes_held: host_bytes_held });
    assert_eq!(expected.values().map(Vec::len).collect::<Vec<_>>(), [3, 5, 7, 9, 11]);
    assert_eq!(expected[&3][..3], [300, 301, 300]);
    assert_eq!(expected_scores.len(), 20);

    for (model, with_graphs, guesses) in [(SMALL, true, 0), (SMALL, false, 0), (T4, true, 0), (SMALL, true, 3)] {
        let fused = Model::load(emulated(&config, Kind::Half, model), &config, &weights, 128, 17 * BLOCK).unwrap();
        let mut backend = GpuBackend::new(fused, Capacity { guesses, ..capacity });
        if with_graphs {
            backend.capture_graphs(4, 128).unwrap();
        }
        let (answers, scores) = answers(backend);
        assert_eq!(answers, expected, "{model:?}, graphs: {with_graphs}, guesses: {guesses}");
        assert!(scores.len() == 20 && scores.iter().zip(&expected_scores).all(|(a, b)| (a - b).abs() < 0.01));
    }
}
