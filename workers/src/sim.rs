//! The `sim` device: the stand-in model behind the real scheduler.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use lastword_protocol::{LoadSpec, Release, Token, WorkerInfo, sim};

use crate::{
    BLOCK,
    backend::{Backend, Capacity, Chunk, Input, Sampled, measure_release},
    sampler::Draw,
};

pub struct Sim {
    start: u64,
    step: Duration,
    capacity: Capacity,
    /// Grows as blocks are first used.
    cache: Vec<Page>,
    drawn: Vec<Token>,
}

/// The stand-in for a block of keys and values: the model's state after each of its positions.
struct Page([u64; BLOCK]);

thread_local! {
    /// The bytes of every live page. They stand in for device memory, so a back end that is leaked shows as on a GPU.
    static BYTES_HELD: Cell<u64> = const { Cell::new(0) };
}

impl Page {
    fn new() -> Self {
        BYTES_HELD.set(BYTES_HELD.get() + size_of::<Self>() as u64);
        Self([0; BLOCK])
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        BYTES_HELD.set(BYTES_HELD.get() - size_of::<Self>() as u64);
    }
}

impl Sim {
    pub fn load(spec: &LoadSpec, step: Duration) -> (Self, WorkerInfo) {
        let for_all = spec.max_num_seqs * spec.max_model_len.div_ceil(BLOCK);
        let blocks = spec.kv_cache_tokens.map_or(for_all, |tokens| tokens.div_ceil(BLOCK));
        let capacity = Capacity {
            blocks,
            idle_blocks: if spec.prefix_cache { 4 * sim::CONTEXT / BLOCK } else { 0 },
            // A step takes the same time whatever it holds, so by default no prompt waits for another.
            prefill_tokens: spec.max_batched_tokens.unwrap_or(usize::MAX),
            row_tile: 1,
            runs_ahead: false,
            guesses: spec.speculative_tokens.unwrap_or(0),
        };
        (Self::new(&spec.model, step, capacity), WorkerInfo { kv_cache_tokens: blocks * BLOCK, ..Default::default() })
    }

    pub fn new(model: &str, step: Duration, capacity: Capacity) -> Self {
        Self { start: sim::start(model), step, capacity, cache: Vec::new(), drawn: Vec::new() }
    }

    fn run(&mut self, chunk: &Chunk<'_>) -> Vec<Sampled> {
        let tokens = match chunk.input {
            Input::Tokens(tokens) => tokens,
            Input::Drawn(at) => &self.drawn[at..=at],
        };
        let stored = |slot: usize| self.cache[slot / BLOCK].0[slot % BLOCK];
        let mut state = chunk.position.checked_sub(1).map_or(self.start, |before| stored(chunk.slot(before)));
        let mut states = Vec::with_capacity(tokens.len());
        for (position, &token) in (chunk.position..).zip(tokens) {
            state = sim::advance(state, token);
            let slot = chunk.slot(position);
            self.cache.resize_with(self.cache.len().max(slot / BLOCK + 1), Page::new);
            self.cache[slot / BLOCK].0[slot % BLOCK] = state;
            states.push(state);
        }
        let sample = |(&state, draw): (&u64, &Draw)| {
            let mut logits = [0.0; sim::VOCAB];
            sim::logits(state, &mut logits);
            draw.after(&self.drawn).sample(&mut logits)
        };
        states[tokens.len() - chunk.draws.len()..].iter().zip(&chunk.draws).map(sample).collect()
    }
}

impl Backend for Sim {
    type Pending = (Instant, Vec<Sampled>);

    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn launch(&mut self, batch: &[Chunk<'_>]) -> Self::Pending {
        let due = Instant::now() + self.step;
        let sampled: Vec<_> = batch.iter().flat_map(|chunk| self.run(chunk)).collect();
        self.drawn = sampled.iter().map(|sampled| sampled.token).collect();
        (due, sampled)
    }

    fn collect(&mut self, (due, sampled): Self::Pending) -> Vec<Sampled> {
        std::thread::sleep(due.saturating_duration_since(Instant::now()));
        sampled
    }

    fn release(self) -> Release {
        measure_release(self, || BYTES_HELD.get())
    }
}
