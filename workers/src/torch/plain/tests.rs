use lastword_worker::{
    backend::{Backend, Capacity, Chunk, Input},
    sampler::Draw,
};

use super::*;
use crate::{
    eager::Eager,
    emulator::whole_attention,
    memory::{host_bytes_held, step_bytes},
    model::Model,
    testing::{peak_bytes, seeded, shape},
    twins::compare,
    weights::Weights,
};

#[test]
fn attention_in_tiles_equals_attention_at_once() {
    let _seeded = seeded();
    // So many rows and heads make a tile 512 tokens.
    let (config, options, rows, context) = (shape(8, 8, 64, 2, 4), (Kind::Float, Device::Cpu), 500, 1300);
    let [keys, values] = [(); 2].map(|()| Tensor::randn([82 * BLOCK as i64, 2, 4], options));
    let (cache, blocks): (_, Vec<u32>) = (KvCache { keys, values }, (0..82).collect());
    let chunk =
        Chunk { input: Input::Tokens(&vec![0; rows]), position: context - rows, blocks: &blocks, draws: Vec::new() };
    let batch = Batch::new(Layout::new([chunk].iter()), Tensor::from_slice);
    let q = Tensor::randn([rows as i64, 64 * 4], options) * 3;

    let plain = Plain { config, options };
    let [keys, values] = [&cache.keys, &cache.values].map(|half| half.narrow(0, 0, context as i64));
    for window in [None, Some(1), Some(100), Some(700)] {
        let at_once = whole_attention(&q, &keys, &values, window);
        compare("attention", &plain.attend(&q, &cache, window, &batch, &()), &at_once, 1e-5).unwrap();
    }
}

#[test]
fn a_step_keeps_within_its_budget_at_any_context() {
    let _seeded = seeded();
    // A full chunk has the most scores, and one row of wide heads takes the most keys at a time.
    for (config, rows, context) in [(shape(64, 64, 32, 8, 8), 2048, 7000), (shape(64, 64, 8, 8, 128), 1, 131_072)] {
        let config = ModelConfig { windows: vec![None], ..config };
        let kernels = Plain { config: config.clone(), options: (Kind::Half, Device::Cpu) };
        let model = Model::load(kernels, &config, &Weights::Dummy(Kind::Half, Device::Cpu), context, BLOCK).unwrap();
        let capacity =
            Capacity { blocks: 1, idle_blocks: 0, prefill_tokens: rows, row_tile: 1, runs_ahead: false, guesses: 0 };
        let mut backend = Eager { model, capacity, bytes_held: host_bytes_held };

        // Every position shares one block, because only the memory that the step takes is of interest.
        let (tokens, blocks) = (vec![0; rows], vec![0; context.div_ceil(BLOCK)]);
        let chunk = Chunk {
            input: Input::Tokens(&tokens),
            position: context - rows,
            blocks: &blocks,
            draws: vec![Draw::greedy()],
        };
        let (peak, budget) =
            (peak_bytes(|| backend.launch(&[chunk])), ATTENTION_BYTES + step_bytes(&config, 1, rows, 2));
        println!("{rows} rows at {context} tokens took {} MiB of {}", peak >> 20, budget >> 20);
        assert!((TILE..budget).contains(&peak), "{rows} rows took {peak} bytes of {budget}");
    }
}

#[test]
fn loading_holds_nothing_but_the_model_and_a_release_frees_it_all() {
    let _seeded = seeded();
    let config = shape(256, 2048, 4, 2, 64);
    let (kernels, before) = (Plain { config: config.clone(), options: (Kind::Half, Device::Cpu) }, host_bytes_held());
    let mut model = None;
    let peak =
        peak_bytes(|| model = Model::load(kernels, &config, &Weights::Dummy(Kind::Half, Device::Cpu), 16, 16).ok());
    let capacity =
        Capacity { blocks: 1, idle_blocks: 0, prefill_tokens: 1, row_tile: 1, runs_ahead: false, guesses: 0 };
    let release = Eager { model: model.unwrap(), capacity, bytes_held: host_bytes_held }.release();

    assert_eq!(release.bytes_held, before);
    assert!(release.bytes_freed as usize >= 2 * config.parameters());
    // Only the small rotary table is made from temporary tensors.
    assert!(peak < release.bytes_freed as usize + 16_384, "{peak} at the peak, and {release:?}");
}
