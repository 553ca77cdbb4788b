//! Launches a planned step, and takes in its results.

use std::collections::HashMap;

use lastword_protocol::{Emitted, SeqId, StepReport, Token};

use super::Scheduler;
use crate::{
    backend::{Chunk, Input, Sampled},
    blocks::{BLOCK, Blocks},
    guess::Guess,
    sampler::Draw,
    sequence::Seq,
};

/// What one running sequence feeds the model.
pub struct Share {
    /// Its index.
    pub at: usize,
    /// Of its own tokens.
    pub count: usize,
    pub guesses: Vec<Guess>,
    /// The draw that follows each guess which is fed too. The last guess may have none, and is then only scored.
    pub guessed_draws: Vec<Draw>,
}

/// What a launched step's results are, in their order.
pub struct Drawing(Vec<Awaited>);

struct Awaited {
    id: SeqId,
    /// This many score its prompt, and then come this many tokens.
    scores: usize,
    tokens: usize,
    guesses: Vec<Guess>,
}

impl Share {
    pub fn new(at: usize, count: usize) -> Self {
        Self { at, count, guesses: Vec::new(), guessed_draws: Vec::new() }
    }
}

impl Scheduler {
    pub(super) fn launch<T>(&mut self, mut shares: Vec<Share>, launch: impl FnOnce(&[Chunk<'_>]) -> T) -> (Drawing, T) {
        shares.sort_by_key(|share| share.count + share.guessed_draws.len() > 1);
        let (mut awaited, mut inputs, mut draws) = (Vec::new(), Vec::new(), Vec::new());
        for share in &mut shares {
            let seq = &mut self.running[share.at];
            let fed = share.guesses[..share.guessed_draws.len()].iter().map(|guess| guess.token);
            let known = seq.tokens.get(seq.computed..seq.computed + share.count);
            inputs.push(known.map(|known| known.iter().copied().chain(fed).collect::<Vec<Token>>()));

            let mut own = seq.take_scoring_draws(share.count);
            let scores = own.len();
            if share.count == seq.backlog() {
                own.push(seq.draw());
                own.append(&mut share.guessed_draws);
            }
            let guesses = std::mem::take(&mut share.guesses);
            awaited.push(Awaited { id: seq.id, scores, tokens: own.len() - scores, guesses });
            draws.push(own);
        }
        let mut chunks = Vec::new();
        for ((share, input), draws) in shares.iter().zip(&inputs).zip(draws) {
            let seq = &self.running[share.at];
            let input = input.as_deref().map_or(Input::Drawn(seq.drawn_at), Input::Tokens);
            chunks.push(Chunk { input, position: seq.computed, blocks: &seq.blocks, draws });
        }
        let launched = launch(&chunks);

        let mut results = 0;
        for (share, awaited) in shares.iter().zip(&awaited) {
            let seq = &mut self.running[share.at];
            if awaited.tokens > 0 {
                seq.unseen += 1;
                seq.drawn_at = results + awaited.scores;
            }
            results += awaited.scores + awaited.tokens;
            seq.computed += share.count;
            publish(seq, &mut self.blocks);
        }
        (Drawing(awaited), launched)
    }

    /// Takes in a step's results. Those of sequences that have ended since it was launched are dropped.
    pub fn apply(&mut self, drawing: Drawing, sampled: Vec<Sampled>) {
        let mut sampled = sampled.into_iter();
        let with_results = |awaited: Awaited| {
            let results: Vec<_> = sampled.by_ref().take(awaited.scores + awaited.tokens).collect();
            (awaited.id, (awaited, results))
        };
        let mut drawn: HashMap<_, _> = drawing.0.into_iter().map(with_results).collect();
        let mut goes_on = |seq: &mut Seq| {
            let Some((awaited, mut results)) = drawn.remove(&seq.id) else { return true };
            let scores = results.drain(..awaited.scores).filter_map(|sampled| sampled.logprobs);
            self.news.scored.extend(scores.map(|logprobs| (seq.id, logprobs)));
            if results.is_empty() {
                return true;
            }
            accept(seq, results, &awaited.guesses, &mut self.news);
            publish(seq, &mut self.blocks);
            let over = seq.is_finished() || seq.fault.is_some();
            self.news.failed.extend(seq.fault.take().map(|fault| (seq.id, fault)));
            if over {
                self.blocks.release(&mut seq.blocks);
            }
            !over
        };
        self.running.retain_mut(&mut goes_on);
        self.waiting.retain_mut(&mut goes_on);
    }
}

/// Takes the first token, and each later one as long as the guess that it follows was right.
fn accept(seq: &mut Seq, drawn: Vec<Sampled>, guesses: &[Guess], news: &mut StepReport) {
    let fed = drawn.len() - 1;
    news.guesses.drafts += u64::from(fed > 0);
    news.guesses.tokens += fed as u64;
    seq.unseen -= 1;
    for (at, Sampled { token, logprobs }) in drawn.into_iter().enumerate() {
        seq.push(token);
        news.emitted.push(Emitted { id: seq.id, token, logprobs, cached: seq.cached.unwrap_or(0) });
        let Some(&guess) = guesses.get(at) else { return };
        seq.record.learn(guess, token);
        if at == fed || guess.token != token || seq.fault.is_some() {
            return;
        }
        // Its keys and values are in the cache. Those of a wrong guess are overwritten by the next step.
        seq.computed += 1;
        news.guesses.accepted += 1;
    }
}

/// Steps run in the order launched, so a block may be shared as soon as the step that fills it is launched.
fn publish(seq: &mut Seq, blocks: &mut Blocks) {
    if seq.id == SeqId::TRIAL {
        return;
    }
    let full = seq.tokens[..seq.computed.min(seq.tokens.len())].as_chunks::<BLOCK>().0;
    let (published, prefix) = &mut seq.published;
    while let Some(tokens) = full.get(*published) {
        *prefix = blocks.publish(*prefix, *tokens, seq.blocks[*published]);
        *published += 1;
    }
}
