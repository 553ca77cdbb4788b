use std::{collections::BTreeMap, rc::Rc};

use lastword_protocol::{DType, Sampling, SeqId, Sequence, Token, model::RopeScaling};
use lastword_worker::{
    backend::{Backend, Capacity},
    engine::Engine,
};

use super::*;
use crate::{
    cpu::{Cpu, Isa},
    cuda::{self, Cuda, Fused, Graphed, emulator::Emulator},
    eager::Eager,
    model::Model,
    weights::Weights,
};

/// libtorch has one random generator, and tests that draw from it must not interleave.
static GENERATOR: std::sync::Mutex<()> = std::sync::Mutex::new(());

fn seeded() -> impl Drop {
    let guard = GENERATOR.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    tch::manual_seed(1);
    guard
}

fn shape(hidden: usize, ffn: usize, heads: usize, kv_heads: usize, head_dim: usize) -> ModelConfig {
    ModelConfig {
        vocab: 333,
        hidden,
        ffn,
        heads,
        kv_heads,
        head_dim,
        windows: vec![None, Some(19)],
        context: 256,
        norm_eps: 1e-5,
        rope_theta: 1e4,
        rope_scaling: RopeScaling::None,
        tied_embeddings: false,
        qkv_bias: true,
        out_bias: false,
        mlp_bias: false,
        qk_norm: heads % 2 == 1,
        dtype: DType::Auto,
    }
}

#[test]
fn cpu_kernels_match_their_twins_on_awkward_shapes() {
    let _seeded = seeded();
    let shapes =
        [shape(576, 1536, 9, 3, 64), shape(7, 33, 1, 1, 16), shape(100, 50, 14, 2, 80), shape(72, 8, 11, 1, 128)];
    for isa in Isa::available() {
        for kind in [Kind::BFloat16, Kind::Half, Kind::Float] {
            for (config, threads) in shapes.iter().zip([2, 1, 3, 2]) {
                let checked = check_kernels(&Cpu::new(config, kind, isa, threads).unwrap(), config);
                checked.unwrap_or_else(|error| panic!("{isa:?}, {kind:?}, {config:?}: {error}"));
            }
        }
    }
}

#[test]
fn one_row_gets_the_product_that_it_gets_in_a_batch() {
    let _seeded = seeded();
    let random = |size: [i64; 2]| Tensor::randn(size, (Kind::Float, Device::Cpu));
    for isa in Isa::available() {
        for kind in [Kind::BFloat16, Kind::Half, Kind::Float] {
            for (outputs, inputs, threads) in [(192, 7, 1), (193, 64, 1), (450, 100, 2), (1000, 33, 3)] {
                let cpu = Cpu::new(&shape(8, 8, 1, 1, 16), kind, isa, threads).unwrap();
                let (weights, x) = (random([outputs, inputs]).to_kind(kind), random([2, inputs]));
                let matrix = cpu.matrix(weights.copy());
                let alone = cpu.linear(&x.narrow(0, 0, 1), &matrix);
                let twin = x.narrow(0, 0, 1).mm(&weights.to_kind(Kind::Float).tr());
                compare("linear", &alone, &twin, 1e-4).unwrap();
                assert!(alone.equal(&cpu.linear(&x, &matrix).narrow(0, 0, 1)), "{isa:?}, {kind:?}, {outputs} outputs");
            }
        }
    }
}

#[test]
#[should_panic(expected = "overlaps")]
fn a_cpu_kernel_refuses_to_write_to_what_it_reads() {
    let _seeded = seeded();
    let cpu = Cpu::new(&shape(8, 8, 1, 1, 16), Kind::Float, Isa::available()[0], 1).unwrap();
    let (x, weight) = (Tensor::ones([2, 8], cpu.options()), Tensor::ones([8], cpu.options()));
    let _ = cpu.add_norm(&mut x.shallow_clone(), &x, &weight);
}

#[test]
fn emulated_cuda_kernels_match_their_twins_on_awkward_shapes() {
    let _seeded = seeded();
    for (config, kind) in [
        (shape(4104, 1032, 4, 1, 128), Kind::BFloat16),
        (shape(8, 8, 3, 3, 24), Kind::Half),
        (shape(72, 40, 7, 1, 64), Kind::Half),
        (shape(264, 16, 2, 2, 256), Kind::BFloat16),
    ] {
        let gpu = Rc::new(Emulator::new(&cuda::source(&config, kind).unwrap()));
        check_kernels(&Fused::new(gpu.clone(), &config, kind, 60), &config).unwrap();
        check_sampler(&mut Sampler::new(gpu, config.vocab), config.vocab, Device::Cpu).unwrap();
    }
}

#[test]
fn a_wrong_kernel_is_caught() {
    let _seeded = seeded();
    let config = shape(8, 8, 2, 1, 16);
    let source = cuda::source(&config, Kind::Half).unwrap().replace("positions[row] + 1", "positions[row] + 2");
    let fused = Fused::new(Rc::new(Emulator::new(&source)), &config, Kind::Half, 60);
    assert!(check_kernels(&fused, &config).unwrap_err().to_string().starts_with("attend"));
}

#[test]
fn nvrtc_compiles_every_kernel() {
    for (config, kind) in [(shape(4096, 14336, 32, 8, 128), Kind::BFloat16), (shape(896, 4864, 14, 2, 64), Kind::Half)]
    {
        let ptx = Cuda::compile(&cuda::source(&config, kind).unwrap()).unwrap();
        assert_eq!(ptx.matches(".entry").count(), 7);
        assert!(!ptx.contains(".local"), "an array did not stay in registers");
    }
}

fn answers(backend: impl Backend) -> BTreeMap<u64, Vec<Token>> {
    let mut engine = Engine::new(backend, 3);
    for lease in 0..4 {
        let sampling = Sampling {
            seed: lease,
            temperature: 1.0,
            frequency_penalty: if lease == 3 { 1.0 } else { 0.0 },
            top_k: if lease == 3 { 3 } else { 0 },
            ..Sampling::greedy(3 + 2 * lease as usize)
        };
        let tokens: Vec<Token> = (0..9 * lease as Token + 1).collect();
        engine.add(Sequence { id: SeqId { lease, choice: 0 }, prompt_len: tokens.len(), tokens, sampling });
    }
    let mut answers = BTreeMap::<_, Vec<_>>::new();
    while !engine.is_idle() {
        engine
            .step()
            .emitted
            .iter()
            .for_each(|emitted| answers.entry(emitted.id.lease).or_default().push(emitted.token));
    }
    answers
}

#[test]
fn the_emulated_cuda_back_end_runs_ahead_on_graphs_to_the_plain_answers() {
    let _seeded = seeded();
    let (config, options) = (shape(64, 32, 2, 1, 32), (Kind::Half, Device::Cpu));
    let capacity = Capacity { blocks: 8, idle_blocks: 8, prefill_tokens: 12, runs_ahead: false };
    let weights = || Weights::Dummy(Kind::Half, Device::Cpu);
    let plain = Model::load(Plain { config: config.clone(), options }, &config, &weights(), 64, 8 * BLOCK).unwrap();
    let gpu = Rc::new(Emulator::new(&cuda::source(&config, Kind::Half).unwrap()));
    let fused = Model::load(Fused::new(gpu, &config, Kind::Half, 64), &config, &weights(), 64, 9 * BLOCK).unwrap();
    let expected = answers(Eager { model: plain, capacity, bytes_held: crate::memory::host_bytes_held });
    assert_eq!(expected.values().map(Vec::len).collect::<Vec<_>>(), [3, 5, 7, 9]);
    assert_eq!(answers(Graphed::new(fused, capacity, 4, 64).unwrap()), expected);
}
