use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{FinishReason, Token};

/// How tokens are chosen. With the token list, this decides the next token: no state is kept between draws.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sampling {
    pub seed: u64,
    /// 0 is greedy.
    pub temperature: f32,
    pub top_p: f32,
    /// 0 keeps every token.
    pub top_k: u32,
    pub min_p: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    pub repetition_penalty: f32,
    pub logit_bias: Vec<(Token, f32)>,
    pub min_tokens: usize,
    pub max_tokens: usize,
    /// Tokens that end the answer.
    pub end_tokens: Vec<Token>,
    /// Report log-probabilities, with this many alternatives.
    pub logprobs: Option<usize>,
    /// The same for the tokens of the prompt, unless the answer has begun.
    pub prompt_logprobs: Option<usize>,
    /// What the answer must match, for `grammar::Compiler`.
    pub grammar: Option<Arc<str>>,
}

impl Sampling {
    pub fn greedy(max_tokens: usize) -> Self {
        Self {
            seed: 0,
            temperature: 0.0,
            top_p: 1.0,
            top_k: 0,
            min_p: 0.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            repetition_penalty: 1.0,
            logit_bias: Vec::new(),
            min_tokens: 0,
            max_tokens,
            end_tokens: Vec::new(),
            logprobs: None,
            prompt_logprobs: None,
            grammar: None,
        }
    }

    /// Whether the answer is over after these tokens. Both sides ask this, so they cannot disagree.
    pub fn finish(&self, generated: &[Token]) -> Option<FinishReason> {
        if generated.last().is_some_and(|token| self.end_tokens.contains(token)) {
            Some(FinishReason::Stop)
        } else {
            (generated.len() >= self.max_tokens).then_some(FinishReason::Length)
        }
    }

    /// The source of all randomness for one token. `position` counts generated tokens.
    ///
    /// A stream may move between releases, so this function must not change.
    pub fn draw(&self, choice: u32, position: usize) -> u64 {
        mix(mix(mix(self.seed) ^ u64::from(choice)) ^ position as u64)
    }
}

/// SplitMix64's output function.
pub fn mix(value: u64) -> u64 {
    let z = value.wrapping_add(0x9E37_79B9_7F4A_7C15);
    let z = (z ^ (z >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    z ^ (z >> 31)
}
