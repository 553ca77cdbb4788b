//! Sends one request of a drill, and says what became of it.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use lastword_protocol::{Token, mix, sim};
use serde_json::json;

use super::Args;
use crate::client::{Client, End, Exchange};

/// A Service can begin to route a moment after its pods are ready.
const FIRST_CONTACT: Duration = Duration::from_secs(10);

pub struct Judge {
    client: Client,
    model: String,
    max_tokens: usize,
    /// An answer must be wholly that of one of these stand-in models. Empty for a real model.
    sim_models: Vec<String>,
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
        let mut judge = Self { client, model, max_tokens: args.max_tokens, sim_models: args.sim_model.clone() };
        let (prompt, probe) = judge.send(u64::MAX, 2).await;
        if let Some(fault) = probe.end.fault() {
            bail!("a request failed before the drill began: {fault}");
        }
        if judge.sim_models.is_empty() && probe.text == sim::greedy_text(&judge.model, &prompt, 2) {
            judge.sim_models.push(judge.model.clone());
        }
        Ok(judge)
    }

    pub fn knows_text(&self) -> bool {
        !self.sim_models.is_empty()
    }

    pub fn method(&self) -> &'static str {
        if self.knows_text() { "the model is sim, so every word is checked" } else { "each answer's length is checked" }
    }

    pub async fn try_one(&self, number: u64) -> Judged {
        let (prompt, exchange) = self.send(number, self.max_tokens).await;
        let is_right = |model: &String| exchange.text == sim::greedy_text(model, &prompt, self.max_tokens);
        let right_length = [exchange.tokens, exchange.token_ids].into_iter().flatten().all(|it| it == self.max_tokens);
        let verdict = match exchange.end {
            End::Whole if right_length && (!self.knows_text() || self.sim_models.iter().any(is_right)) => {
                Verdict::Whole
            }
            End::Whole => Verdict::Corrupt,
            End::Cut(_) => Verdict::Cut,
            End::Status(500.., _) => Verdict::ServerError,
            End::Status(..) | End::Unanswered(_) => Verdict::Refused,
        };
        Judged {
            verdict,
            fault: exchange.end.fault().or((verdict == Verdict::Corrupt).then(|| "the wrong text or length".into())),
            ended: Instant::now(),
            first_token: exchange.first_token(),
            longest_gap: exchange.gaps().max(),
        }
    }

    async fn send(&self, number: u64, max_tokens: usize) -> (Vec<Token>, Exchange) {
        // Ids that every vocabulary has. Each request has its own, so that crossed streams would show.
        let prompt: Vec<Token> = (0..16).map(|at| 50 + (mix(mix(number) ^ at) % 250) as Token).collect();
        let body = json!({
            "model": self.model, "prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": true,
            "return_token_ids": true, "stream": true, "stream_options": {"include_usage": true},
        });
        (prompt, self.client.stream(&body).await)
    }
}
