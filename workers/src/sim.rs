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
            idle_blocks: if spec.prefix_cache { 4 * spec.max_model_len.max(sim::CONTEXT) / BLOCK } else { 0 },
            // A step takes the same time whatever it holds, so by default no prompt waits for another.
            prefill_tokens: spec.max_batched_tokens.unwrap_or(usize::MAX),
            row_tile: 1,
            runs_ahead: false,
            guesses: spec.speculative_tokens,
        };
        let info = WorkerInfo { kv_cache_tokens: blocks * BLOCK, number_format: "sim".into(), ..Default::default() };
        (Self::new(&spec.model, step, capacity), info)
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
            page(&mut self.cache, slot / BLOCK).0[slot % BLOCK] = state;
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

fn page(cache: &mut Vec<Page>, block: usize) -> &mut Page {
    cache.resize_with(cache.len().max(block + 1), Page::new);
    &mut cache[block]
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

    fn block_bytes(&self) -> usize {
        size_of::<Page>()
    }

    fn read_blocks(&self, blocks: &[u32]) -> Vec<u8> {
        blocks.iter().flat_map(|&block| self.cache[block as usize].0).flat_map(u64::to_le_bytes).collect()
    }

    fn write_blocks(&mut self, blocks: &[u32], bytes: &[u8]) {
        for (&block, bytes) in blocks.iter().zip(bytes.chunks_exact(size_of::<Page>())) {
            page(&mut self.cache, block as usize).0 = bytemuck::pod_read_unaligned(bytes);
        }
    }

    fn release(self) -> Release {
        measure_release(self, || BYTES_HELD.get())
    }
}
