//! A sequence as a worker holds it: the tokens that it was given, and caches derived from them.

use std::{collections::BTreeMap, ops::Range};

use lastword_protocol::{
    Salt, Sampling, SeqId, Sequence, Token,
    grammar::{Compiler, GrammarError, Guide},
};

use crate::{
    blocks::PrefixId,
    guess::{Guess, Record},
    sampler::{Adjustment, Draw, Penalties},
};

#[derive(Clone)]
pub struct Seq {
    pub id: SeqId,
    pub tokens: Vec<Token>,
    prompt_len: usize,
    sampling: Sampling,
    pub salt: Salt,
    pub owner: u64,
    /// How often each token was generated; prompt tokens count 0. Kept only when a penalty needs it.
    seen: Option<BTreeMap<Token, u32>>,
    guide: Option<Guide>,
    /// Why it cannot go on.
    pub fault: Option<GrammarError>,
    warm_up: bool,
    /// The positions whose logits have yet to score the prompt's next token.
    unscored: Range<usize>,
    pub record: Record,

    pub blocks: Vec<u32>,
    /// Positions whose keys and values are in the cache, or will be when the launched steps have run.
    pub computed: usize,
    /// What the prefix cache gave it at first. After a preemption it finds its own work there.
    pub cached: Option<usize>,
    /// How many leading blocks the prefix cache knows, and the id of the prefix that they make.
    pub published: (usize, PrefixId),
    /// Tokens drawn by steps that have not been collected, and the index of the latest in its step.
    pub unseen: usize,
    pub drawn_at: usize,
}

/// Its grammar, if it has one, is not followed until `guided` is called.
impl From<Sequence> for Seq {
    fn from(Sequence { id, mut tokens, prompt_len, sampling, salt, owner, warm_up }: Sequence) -> Self {
        let generated = tokens.split_off(prompt_len);
        let repeats = sampling.repetition_penalty != 1.0;
        let penalised = repeats || sampling.presence_penalty != 0.0 || sampling.frequency_penalty != 0.0;
        let seen = penalised.then(|| tokens.iter().filter(|_| repeats).map(|&token| (token, 0)).collect());
        let scores = sampling.prompt_logprobs.is_some() && generated.is_empty();
        let mut seq = Self {
            id,
            tokens,
            prompt_len,
            sampling,
            salt,
            owner,
            seen,
            guide: None,
            fault: None,
            warm_up,
            unscored: 0..if scores { prompt_len - 1 } else { 0 },
            record: Record::default(),
            blocks: Vec::new(),
            computed: 0,
            cached: None,
            published: (0, PrefixId::root(salt)),
            unseen: 0,
            drawn_at: 0,
        };
        generated.into_iter().for_each(|token| seq.push(token));
        seq
    }
}

impl Seq {
    pub fn guided(mut self, compiler: &mut Compiler) -> Self {
        if let Some(lark) = self.sampling.grammar.take() {
            match compiler.start(self.id.lease, &lark, &self.tokens[self.prompt_len..]) {
                Ok(guide) => self.guide = Some(guide),
                Err(fault) => self.fault = Some(fault),
            }
        }
        self
    }

    pub fn lacks_mask(&self) -> bool {
        self.guide.as_ref().is_some_and(|guide| guide.mask().is_none())
    }

    pub fn compute_mask(&mut self) {
        self.fault = self.guide.as_mut().and_then(|guide| guide.compute_mask().err());
    }

    /// Whether somebody has part of its answer, and is waiting for the rest.
    pub fn is_begun(&self) -> bool {
        self.tokens.len() > self.prompt_len && !self.warm_up
    }

    pub fn push(&mut self, token: Token) {
        self.tokens.push(token);
        if let Some(seen) = &mut self.seen {
            *seen.entry(token).or_default() += 1;
        }
        if !self.is_finished() {
            self.fault = self.guide.as_mut().and_then(|guide| guide.advance(&[token]).err());
        }
    }

    pub fn is_finished(&self) -> bool {
        self.sampling.finish(&self.tokens[self.prompt_len..]).is_some()
    }

    /// How many tokens are still to be fed to the model before the next draw.
    pub fn backlog(&self) -> usize {
        if self.generated() >= self.sampling.max_tokens { 0 } else { self.tokens.len() + self.unseen - self.computed }
    }

    /// The tokens whose logits are not needed, so that the prefix cache may stand in for them.
    pub fn skippable(&self) -> &[Token] {
        &self.tokens[..if self.unscored.is_empty() { self.tokens.len() - 1 } else { self.unscored.start }]
    }

    /// Takes the draws that score the prompt, for a step that feeds the model this many tokens.
    pub fn take_scoring_draws(&mut self, count: usize) -> Vec<Draw> {
        let due = self.unscored.start..(self.computed + count).clamp(self.unscored.start, self.unscored.end);
        self.unscored.start = due.end;
        let alternatives = self.sampling.prompt_logprobs.unwrap_or_default();
        due.map(|position| Draw::scoring(self.tokens[position + 1], alternatives)).collect()
    }

    /// A copy to push guesses on, unless its grammar cannot follow any.
    pub fn ahead(&self) -> Option<Self> {
        let mut ahead = self.clone();
        if let Some(guide) = ahead.guide.take() {
            ahead.guide = Some(guide.into_scout()?);
        }
        Some(ahead)
    }

    /// The likeliest guess at the next token. Under a grammar, its mask must have been computed.
    pub fn guess(&self) -> Option<Guess> {
        let is_allowed = |guess: &Guess| self.guide.as_ref().is_none_or(|guide| guide.allows(guess.token));
        let repeated = Guess::from_context(&self.tokens).filter(is_allowed);
        let forced = self.guide.as_ref().and_then(Guide::forced_token).map(Guess::forced);
        repeated.into_iter().chain(forced).max_by(|a, b| self.record.chance(*a).total_cmp(&self.record.chance(*b)))
    }

    /// A grammar runs on the host, so it cannot say what may follow a token that is still on the device.
    pub fn grammar_awaits_token(&self) -> bool {
        self.unseen > 0 && self.guide.is_some()
    }

    fn generated(&self) -> usize {
        self.tokens.len() + self.unseen - self.prompt_len
    }

    pub fn draw(&self) -> Draw {
        let sampling = &self.sampling;
        let seen = |(&token, &count)| Adjustment { token, bias: 0.0, count: Some(count) };
        let mut draw = Draw {
            noise: sampling.draw(self.id.choice, self.generated()),
            temperature: sampling.temperature,
            top_k: sampling.top_k,
            top_p: sampling.top_p,
            min_p: sampling.min_p,
            penalties: Penalties {
                repetition: sampling.repetition_penalty,
                presence: sampling.presence_penalty,
                frequency: sampling.frequency_penalty,
            },
            adjustments: self.seen.iter().flatten().map(seen).collect(),
            uncounted: (self.unseen > 0 && self.seen.is_some()).then_some(self.drawn_at),
            allowed: self.guide.as_ref().and_then(Guide::mask).map(Vec::from),
            logprobs: sampling.logprobs,
        };
        let can_go_on = |guide: &Guide| guide.allows_other_than(&sampling.end_tokens);
        let too_soon = self.generated() < sampling.min_tokens && self.guide.as_ref().is_none_or(can_go_on);
        let banned = sampling.end_tokens.iter().filter(|_| too_soon).map(|&token| (token, f32::NEG_INFINITY));
        for (token, bias) in sampling.logit_bias.iter().copied().chain(banned) {
            draw.adjustment(token).bias += bias;
        }
        draw
    }
}
