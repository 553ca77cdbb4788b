//! The stand-in model: its vocabulary, and logits that depend on nothing but its name and the tokens so far.
//!
//! It is here because three programs must agree on it: the runtime tokenises, the worker steps, and the drill
//! knows the right answer.

use crate::{Token, mix};

pub const CONTEXT: usize = 8192;

/// Tokens 0 to 255 are bytes. Then come the words, each with a leading space, and last the end token.
pub const FIRST_WORD: Token = 256;
pub const END: Token = FIRST_WORD + WORDS.len() as Token;
pub const VOCAB: usize = END as usize + 1;

#[rustfmt::skip]
pub const WORDS: [&str; 48] = [
    "the", "a", "and", "of", "to", "in", "last", "word", "river", "stone", "light", "wind", "night", "field", "road",
    "house", "bird", "tree", "rain", "boat", "hill", "door", "fire", "song", "quiet", "small", "old", "green", "slow",
    "warm", "clear", "long", "runs", "sees", "keeps", "finds", "holds", "waits", "turns", "falls", "over", "under",
    "near", "past", "again", "still", "here", "home",
];

/// Low enough never to be drawn, yet finite, so that a bias or a grammar can force any token.
const UNLIKELY: f32 = -60.0;

/// The state before the first token.
pub fn start(model: &str) -> u64 {
    model.bytes().fold(0, |state, byte| advance(state, byte.into()))
}

pub fn advance(state: u64, token: Token) -> u64 {
    mix(state ^ u64::from(token))
}

pub fn logits(state: u64, out: &mut [f32; VOCAB]) {
    out.fill(UNLIKELY);
    for token in FIRST_WORD..END {
        out[token as usize] = word_logit(state, token);
    }
}

/// The text of the greedy answer to `prompt`.
pub fn greedy_text(model: &str, prompt: &[Token], length: usize) -> String {
    let mut state = prompt.iter().fold(start(model), |state, &token| advance(state, token));
    let mut text = String::new();
    for _ in 0..length {
        // Reversed, because the sampler gives a tie to the lowest token.
        let by_logit = |a: &Token, b: &Token| word_logit(state, *a).total_cmp(&word_logit(state, *b));
        let token = (FIRST_WORD..END).rev().max_by(by_logit).expect("there are words");
        text.push(' ');
        text.push_str(WORDS[(token - FIRST_WORD) as usize]);
        state = advance(state, token);
    }
    text
}

/// Between 0 and 4, and exact in `f32` on any machine.
fn word_logit(state: u64, token: Token) -> f32 {
    (mix(!state ^ u64::from(token)) >> 40) as f32 / (1 << 22) as f32
}
