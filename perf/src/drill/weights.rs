//! Judges answers through a change of weights, on a model whose right text is unknown.
//!
//! Each answer comes with its log-probabilities. Once the pods have settled, they score the same tokens again. They agree
//! with what their own weights wrote, and differ from the rest, so an answer whose two ends disagree had two models.

use anyhow::{Context, Result, ensure};
use lastword_protocol::Token;
use serde_json::{Value, json};

use crate::client::Client;

/// An end of an answer has this many tokens that count.
const END: usize = 12;
/// Any weights give a likelier token much the same score.
const COUNTS_BELOW: f64 = -0.5;
/// In nats. It is allowed even where the pods repeat themselves exactly.
const LEAST_NOISE: f64 = 0.02;

#[derive(Clone, Default)]
pub struct Written {
    pub prompt: Vec<Token>,
    pub tokens: Vec<Token>,
    pub logprobs: Vec<f64>,
}

/// By how much the settled pods differ from an answer's start, and from its end.
type Ends = [f64; 2];

pub struct Scale {
    /// The most that they differ from their own answers.
    noise: f64,
    /// The least that they differ from those of before the change.
    change: f64,
}

impl Scale {
    pub fn of(before: &[Ends], after: &[Ends]) -> Self {
        let noise = after.iter().flatten().copied().fold(LEAST_NOISE, f64::max);
        Self { noise, change: before.iter().flatten().copied().fold(f64::MAX, f64::min) }
    }

    pub fn has_changed(&self) -> bool {
        self.change > 3.0 * self.noise
    }

    pub fn fault(&self, ends: Ends) -> Option<&'static str> {
        let has = |is: &dyn Fn(f64) -> bool| ends.into_iter().any(is);
        if self.has_changed() {
            let is_mixed =
                has(&|it| it <= 1.5 * self.noise) && has(&|it| it >= (self.change / 2.0).max(3.0 * self.noise));
            is_mixed.then_some("its start and its end are from different weights")
        } else {
            has(&|it| it > 10.0 * self.noise).then_some("it is not from the weights that the pods have")
        }
    }
}

impl std::fmt::Display for Scale {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { noise, change } = self;
        let verdict =
            if self.has_changed() { "The weights have changed" } else { "The weights have not changed measurably" };
        write!(f, "{verdict}: scores differ by at least {change:.3} nats a token, and by chance up to {noise:.3}")
    }
}

/// `None` if too few of its tokens count.
pub async fn rescore(client: &Client, model: &str, written: &Written) -> Result<Option<Ends>> {
    let Written { prompt, tokens, logprobs } = written;
    ensure!(
        !tokens.is_empty() && tokens.len() == logprobs.len(),
        "the server streams no token ids with log-probabilities"
    );
    let body = json!({"model": model, "prompt": ([&prompt[..], tokens].concat()), "max_tokens": 1, "echo": true, "logprobs": 1});
    let reply =
        client.post("/v1/completions", &body).await.map_err(|end| anyhow::anyhow!(end.fault().unwrap_or_default()))?;
    let reply: Value = reply.json().await?;
    let scores = reply["choices"][0]["logprobs"]["token_logprobs"].as_array();
    let scores = scores
        .and_then(|it| it.get(prompt.len()..prompt.len() + tokens.len()))
        .context("the server scores no prompt")?;
    let counted = logprobs.iter().zip(scores).filter(|(then, _)| **then < COUNTS_BELOW);
    let changes: Vec<_> = counted.map(|(then, now)| now.as_f64().map_or(f64::MAX, |now| (then - now).abs())).collect();
    let mean = |end: &[f64; END]| end.iter().sum::<f64>() / END as f64;
    Ok(changes.first_chunk().zip(changes.last_chunk()).map(|(start, end)| [mean(start), mean(end)]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_must_be_wholly_old_or_wholly_new() {
        let (old, new) = ([1.0, 0.8], [0.05, 0.04]);
        let answers = [old, new, [0.9, 0.05], [0.05, 0.9]];
        let faults = |scale: Scale| answers.map(|ends| scale.fault(ends).is_some());
        assert_eq!(faults(Scale::of(&[old], &[new])), [false, false, true, true]);
        assert_eq!(faults(Scale::of(&[new], &[new])), [true, false, true, true]);
    }
}
