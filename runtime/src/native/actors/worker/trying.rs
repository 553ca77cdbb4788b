//! A worker's trial generations: one before it takes requests, and another now and then.

use std::{sync::Arc, time::Instant};

use actix::{ActorFutureExt, AsyncContext, Context, WrapFuture};
use lastword_policy::{pod::Report as Fate, route::Fitness};
use lastword_protocol::{Sampling, SeqId, Sequence, StepReport, ToWorker, Token, WorkerInfo};
use prometheus::IntCounter;
use serde_json::Map;
use tokio::sync::{Mutex, mpsc};
use tracing::error;

use super::Worker;
use crate::{
    base::{
        fitness::{self, Candidate, Flaw, NEW_TOKENS, Outcome, Reading, Report, TOKENIZER_SAMPLE},
        flags::Strictness,
        resume::weights::{Signature, Weights},
    },
    native::model::{Conversation, Model},
};

/// What a worker's life keeps of its trials.
#[derive(Default)]
pub(super) struct Checkup {
    running: Option<mpsc::UnboundedSender<Scored>>,
    first: Option<Signature>,
    ended_at: Option<Instant>,
    /// It has had a request since then.
    pub is_used: bool,
}

/// A log-probability, with its token if that was generated.
type Scored = (Option<Token>, f32);

struct Child {
    model: Arc<Model>,
    commands: mpsc::UnboundedSender<ToWorker>,
    scores: Mutex<mpsc::UnboundedReceiver<Scored>>,
    tokens: IntCounter,
}

impl Worker {
    /// With `loaded`, the worker turns ready if it passes.
    pub(super) fn try_out(&mut self, loaded: Option<WorkerInfo>, ctx: &mut Context<Self>) {
        let Some(link) = &mut self.link else { return };
        let (trials, life) = (self.shared.trials.clone(), self.lives);
        if trials.trial == Strictness::Off {
            return self.judge(Outcome::default(), loaded);
        }
        let (sender, scores) = mpsc::unbounded_channel();
        let (model, tokens) = (self.shared.model.clone(), self.shared.metrics.trial_tokens.clone());
        let child = Child { model, commands: link.commands.clone(), scores: scores.into(), tokens };
        link.checkup.running = Some(sender);
        let passed = loaded.is_none().then(|| link.checkup.first.clone());
        let trial = async move { fitness::examine(&child, &trials, passed.as_ref().map(Option::as_ref)).await };
        let judged = trial.into_actor(self).map(move |outcome, this, _| {
            if this.lives == life && outcome.flaw != Some(Flaw::Inconclusive) {
                this.judge(outcome, loaded);
            }
        });
        ctx.spawn(judged);
    }

    pub(super) fn try_if_due(&mut self, ctx: &mut Context<Self>) {
        let (Some(link), every) = (&self.link, self.shared.trials.trial_every) else { return };
        let Checkup { running, ended_at, is_used, .. } = &link.checkup;
        let is_used = *is_used || !link.leases.is_empty();
        if link.is_serving() && running.is_none() && is_used && ended_at.is_some_and(|at| at.elapsed() >= every) {
            self.try_out(None, ctx);
        }
    }

    fn judge(&mut self, Outcome { signature, flaw }: Outcome, loaded: Option<WorkerInfo>) {
        let Some(checkup) = self.link.as_mut().filter(|it| it.is_serving()).map(|it| &mut it.checkup) else { return };
        checkup.first = checkup.first.take().or(signature.clone());
        let distance = checkup.first.as_ref().zip(signature.as_ref()).filter(|(first, now)| !first.agrees(now));
        let doubt = distance.map(|(first, now)| fitness::drift(first, now));
        // One that is doubted gets no request from a gateway, and must be tried all the same.
        (checkup.running, checkup.ended_at, checkup.is_used) = (None, Some(Instant::now()), doubt.is_some());
        let weights = Weights { files: Some(self.shared.model.fingerprint), signature: checkup.first.clone() };
        let has_peer =
            self.shared.board.read(|pod| pod.slots.iter().any(|it| it.id != self.id && it.open_since().is_some()));
        let flaw = flaw.filter(|it| *it != Flaw::Untriable).map(|it| it.to_string());
        if let Some(cause) = flaw.or(doubt.clone().filter(|_| has_peer)) {
            return self.fail_trial(cause, loaded.is_some());
        }
        let (mut was_sound, ids) = (true, self.shared.model.encode(TOKENIZER_SAMPLE, false).ok());
        let fitness = if doubt.is_some() { Fitness::Doubted } else { Fitness::Sound };
        let report =
            Report { fitness, cause: doubt.clone(), weights, tokenizer: ids.as_deref().map(fitness::tokenizer_digest) };
        self.update(|process| {
            was_sound = process.report.replace(report).is_none_or(|it| it.cause.is_none());
            process.failed_trial = None;
        });
        doubt.filter(|_| was_sound).inspect(|cause| self.note_failure(cause));
        loaded.into_iter().for_each(|info| self.ready(info));
    }

    fn fail_trial(&mut self, cause: String, is_first: bool) {
        self.note_failure(&cause);
        if !is_first {
            return self.lose(&cause);
        }
        self.unlink();
        self.update(|process| (process.failed_trial, process.refusal) = (Some(cause.clone()), Some(cause)));
        self.report(Fate::Refused);
    }

    fn note_failure(&self, cause: &str) {
        self.shared.metrics.trials_failed.inc();
        error!(worker = self.id, device = %self.spec.device, cause, "Worker failed its trial");
    }
}

impl Checkup {
    pub fn hear(&self, step: &StepReport) {
        let Some(scores) = &self.running else { return };
        let of_prompt = step.scored.iter().filter(|(id, _)| *id == SeqId::TRIAL).map(|(_, it)| (None, it.chosen));
        let drawn = step.emitted.iter().filter(|it| it.id == SeqId::TRIAL);
        let drawn = drawn.map(|it| (Some(it.token), it.logprobs.as_ref().map_or(0.0, |it| it.chosen)));
        of_prompt.chain(drawn).for_each(|score| _ = scores.send(score));
    }
}

impl Candidate for Child {
    async fn read(&self, text: &str) -> Result<Reading, Flaw> {
        let sampling = Sampling { logprobs: Some(0), prompt_logprobs: Some(0), ..Sampling::greedy(NEW_TOKENS) };
        self.generate(self.model.encode(text, true), sampling).await
    }

    async fn answer(&self, prompt: &str, most_tokens: usize) -> Result<String, Flaw> {
        let messages = [Map::from_iter([("role".into(), "user".into()), ("content".into(), prompt.into())])];
        let now = jiff::Zoned::now().datetime();
        let chat = Conversation { messages: &messages, tools: None, add_generation_prompt: true, extra: None, now };
        let rendered = self.model.templates.as_ref().ok().and_then(|it| it.choose(false).render(&chat).ok());
        let tokens = self.model.encode(rendered.as_deref().unwrap_or(prompt), rendered.is_none());
        let room = self.model.context.saturating_sub(tokens.as_ref().map_or(0, Vec::len)).max(1);
        let sampling =
            Sampling { end_tokens: self.model.end_tokens.clone(), ..Sampling::greedy(most_tokens.min(room)) };
        Ok(self.generate(tokens, sampling).await?.text)
    }
}

impl Child {
    async fn generate(&self, tokens: anyhow::Result<Vec<Token>>, sampling: Sampling) -> Result<Reading, Flaw> {
        let fits = |tokens: &Vec<Token>| {
            (1..=self.model.context.saturating_sub(sampling.max_tokens)).contains(&tokens.len())
                && tokens.iter().all(|&token| (token as usize) < self.model.vocab_size)
        };
        let tokens = tokens.ok().filter(fits).ok_or(Flaw::Untriable)?;
        let (id, prompt_len) = (SeqId::TRIAL, tokens.len());
        // An owner of its own, so that it waits behind no key's queue.
        let sequence =
            Sequence { id, tokens, prompt_len, sampling: sampling.clone(), salt: 0, owner: u64::MAX, warm_up: false };
        let _ = self.commands.send(ToWorker::Start(sequence));
        let (mut scores, mut reading, mut drawn) = (self.scores.lock().await, Reading::default(), Vec::new());
        while sampling.finish(&drawn).is_none() {
            let (token, score) = scores.recv().await.ok_or(Flaw::Inconclusive)?;
            if token.is_some() { &mut reading.generated } else { &mut reading.prompt }.push(score);
            drawn.extend(token);
        }
        self.tokens.inc_by((prompt_len + drawn.len()) as u64);
        Ok(Reading { text: self.model.decode(&drawn), ..reading })
    }
}
