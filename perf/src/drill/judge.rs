//! Sends one request of a drill, and says what became of it.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures_util::{StreamExt, TryStreamExt, future::join_all, stream};
use lastword_protocol::{Token, mix, sim};
use serde_json::json;

use super::{
    Args,
    weights::{Scale, Written, rescore},
};
use crate::client::{Client, End, Exchange};

/// A Service can begin to route a moment after its pods are ready.
const FIRST_CONTACT: Duration = Duration::from_secs(10);

/// Answers of our own, to compare others with: how many, and how long.
const SAMPLES: (u64, usize) = (8, 96);
const RESCORED_AT_ONCE: usize = 4;

pub struct Judge {
    client: Client,
    model: String,
    max_tokens: usize,
    /// An answer must be wholly that of one of these stand-in models. Empty for a real model.
    sim_models: Vec<String>,
    /// With `--new-weights`: answers from before the change.
    before: Option<Vec<Written>>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Verdict {
    Whole,
    /// It began with 200 and did not end.
    Cut,
    ServerError,
    /// No response came, or a 4xx did.
    Refused,
    /// It ended as if whole, with the wrong text or length.
    Corrupt,
}

pub struct Judged {
    pub verdict: Verdict,
    pub fault: Option<String>,
    pub ended: Instant,
    pub first_token: Option<Duration>,
    pub longest_gap: Option<Duration>,
    written: Written,
}

impl Judge {
    pub async fn prepare(client: Client, args: &Args) -> Result<Self> {
        let began = Instant::now();
        let listed = loop {
            match tokio::time::timeout(FIRST_CONTACT / 5, client.model()).await {
                Ok(Ok(listed)) => break listed,
                _ if began.elapsed() < FIRST_CONTACT => tokio::time::sleep(FIRST_CONTACT / 50).await,
                Ok(Err(error)) => return Err(error),
                Err(_) => bail!("the server does not answer: from outside its cluster, give its address as --url"),
            }
        };
        let model = args.model.clone().unwrap_or(listed);
        let before = args.new_weights.then(Vec::new);
        let mut judge = Self { client, model, max_tokens: args.max_tokens, sim_models: args.sim_model.clone(), before };
        let (prompt, probe) = judge.send(u64::MAX, 2).await;
        if let Some(fault) = probe.end.fault() {
            bail!("a request failed before the drill began: {fault}");
        }
        if args.new_weights {
            judge.before = Some(judge.samples().await);
            // So that a server which cannot score is found out before its pods are disturbed.
            judge.ends_of(judge.before.iter().flatten()).await.context("--new-weights cannot judge this server")?;
        } else if judge.sim_models.is_empty() && probe.text == sim::greedy_text(&judge.model, &prompt, 2) {
            judge.sim_models.push(judge.model.clone());
        }
        Ok(judge)
    }

    pub fn knows_text(&self) -> bool {
        !self.sim_models.is_empty()
    }

    pub fn method(&self) -> &'static str {
        match self.before {
            Some(_) => "each answer's length is checked, and then which weights wrote it",
            None if self.knows_text() => "the model is sim, so every word is checked",
            None => "each answer's length is checked",
        }
    }

    /// Once the pods have settled. Returns whether the weights have changed, if that was to be checked.
    pub async fn check_weights(&self, answers: &mut [Judged]) -> Result<Option<bool>> {
        let Some(before) = &self.before else { return Ok(None) };
        let (old, new) = (self.ends_of(before).await?, self.ends_of(&self.samples().await).await?);
        let [old, new] = [old, new].map(|ends| ends.into_iter().flatten().collect::<Vec<_>>());
        ensure!(!old.is_empty() && !new.is_empty(), "the model's answers are too predictable to tell weights by");
        let scale = Scale::of(&old, &new);
        let whole: Vec<_> = answers.iter_mut().filter(|it| it.verdict == Verdict::Whole).collect();
        let ends = self.ends_of(whole.iter().map(|it| &it.written)).await?;
        eprintln!("{scale}. {} of {} whole answers could be judged.", ends.iter().flatten().count(), ends.len());
        for (answer, fault) in whole.into_iter().zip(ends).filter_map(|(it, ends)| Some((it, scale.fault(ends?)?))) {
            (answer.verdict, answer.fault) = (Verdict::Corrupt, Some(fault.into()));
        }
        Ok(Some(scale.has_changed()))
    }

    async fn samples(&self) -> Vec<Written> {
        let sent = join_all((1..=SAMPLES.0).map(|number| self.send(u64::MAX - number, SAMPLES.1))).await;
        sent.into_iter().map(|(prompt, exchange)| written(prompt, exchange)).collect()
    }

    async fn ends_of(&self, answers: impl IntoIterator<Item = &Written>) -> Result<Vec<Option<[f64; 2]>>> {
        let rescored = stream::iter(answers).map(|it| rescore(&self.client, &self.model, it));
        rescored.buffered(RESCORED_AT_ONCE).try_collect().await
    }

    pub async fn try_one(&self, number: u64) -> Judged {
        let (prompt, exchange) = self.send(number, self.max_tokens).await;
        let is_right = |model: &String| exchange.text == sim::greedy_text(model, &prompt, self.max_tokens);
        let right_length = [exchange.tokens, exchange.token_ids.as_ref().map(Vec::len)]
            .into_iter()
            .flatten()
            .all(|it| it == self.max_tokens);
        let verdict = match exchange.end {
            End::Whole if right_length && (!self.knows_text() || self.sim_models.iter().any(is_right)) => {
                Verdict::Whole
            }
            End::Whole => Verdict::Corrupt,
            End::Cut(_) => Verdict::Cut,
            End::Status(500.., _) => Verdict::ServerError,
            End::Status(..) | End::Unanswered(_) => Verdict::Refused,
        };
        let longest_gap = exchange.gaps().max();
        Judged {
            verdict,
            fault: exchange.end.fault().or((verdict == Verdict::Corrupt).then(|| "the wrong text or length".into())),
            ended: Instant::now(),
            first_token: exchange.first_token(),
            longest_gap,
            written: if self.before.is_some() { written(prompt, exchange) } else { Written::default() },
        }
    }

    async fn send(&self, number: u64, max_tokens: usize) -> (Vec<Token>, Exchange) {
        // Ids that every vocabulary has. Each request has its own, so that crossed streams would show.
        let prompt: Vec<Token> = (0..16).map(|at| 50 + (mix(mix(number) ^ at) % 200) as Token).collect();
        let mut body = json!({
            "model": self.model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": true,
            "return_token_ids": true, "stream": true, "stream_options": {"include_usage": true},
        });
        if self.before.is_some() {
            // A greedy answer soon repeats itself, and all weights then agree on it.
            (body["temperature"], body["logprobs"]) = (1.into(), 1.into());
        }
        (prompt, self.client.stream(&body).await)
    }
}

fn written(prompt: Vec<Token>, exchange: Exchange) -> Written {
    Written { prompt, tokens: exchange.token_ids.unwrap_or_default(), logprobs: exchange.logprobs }
}
