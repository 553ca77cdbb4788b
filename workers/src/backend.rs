//! What the step loop asks of a device.

use lastword_protocol::{Logprobs, Release, Token};

use crate::sampler::Draw;

/// A model on a device. Errors in a step are panics: the process is the unit of recovery.
pub trait Backend {
    /// A step that has been launched and not yet collected.
    type Pending;

    fn capacity(&self) -> Capacity;

    fn launch(&mut self, batch: &[Chunk<'_>]) -> Self::Pending;

    /// Waits for a step, and returns a token for each of its draws.
    fn collect(&mut self, pending: Self::Pending) -> Vec<Sampled>;

    /// The size of one KV block over all layers.
    fn block_bytes(&self) -> usize;

    /// The contents of these blocks, one after another. Users store them, so their layout is part of `saved::file`.
    fn read_blocks(&self, blocks: &[u32]) -> Vec<u8>;

    fn write_blocks(&mut self, blocks: &[u32], bytes: &[u8]);

    /// Frees everything. See `measure_release`.
    fn release(self) -> Release;
}

/// Drops a back end between two readings of the bytes that its device's allocator holds.
pub fn measure_release(backend: impl Backend, bytes_held: fn() -> u64) -> Release {
    let before = bytes_held();
    drop(backend);
    let after = bytes_held();
    Release { bytes_freed: before.saturating_sub(after), bytes_held: after }
}

#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub blocks: usize,
    /// While more blocks than this are cached and held by nobody, they are reused before new memory is touched.
    pub idle_blocks: usize,
    /// The most prompt tokens in one step, which bounds how long a prefill delays decoding.
    pub prefill_tokens: usize,
    /// A step that uses up `prefill_tokens` is trimmed to a multiple of this many rows.
    pub row_tile: usize,
    /// Whether `launch` returns before the step has run, so that the next can be planned meanwhile.
    pub runs_ahead: bool,
    /// The most tokens guessed for a sequence in one step. A guess needs the last token, so any stops running ahead.
    pub guesses: usize,
}

/// How many rows of logits a step may ask for, and so how many the memory budget has room for.
pub const fn logit_rows(max_running: usize) -> usize {
    if max_running > 64 { max_running } else { 64 }
}

/// One sequence's share of a step. Decoding chunks come before prefill chunks.
pub struct Chunk<'a> {
    pub input: Input<'a>,
    /// The position of the first input token.
    pub position: usize,
    /// The block table: position `p` lives in slot `p % BLOCK` of block `blocks[p / BLOCK]`.
    pub blocks: &'a [u32],
    /// One for each of its last tokens whose logits are needed.
    pub draws: Vec<Draw>,
}

pub enum Input<'a> {
    Tokens(&'a [Token]),
    /// The token that the previous step drew at this index, which the host has not seen yet.
    Drawn(usize),
}

impl Chunk<'_> {
    pub fn token_count(&self) -> usize {
        match self.input {
            Input::Tokens(tokens) => tokens.len(),
            Input::Drawn(_) => 1,
        }
    }

    pub fn slot(&self, position: usize) -> usize {
        self.blocks[position / crate::BLOCK] as usize * crate::BLOCK + position % crate::BLOCK
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Sampled {
    pub token: Token,
    pub logprobs: Option<Logprobs>,
}
