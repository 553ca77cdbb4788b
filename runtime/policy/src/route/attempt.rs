//! One call of one request to one upstream, and how long it may be quiet.

use super::{
    Arrival, AttemptId, CallKind, Capabilities, Limits, Model, Time, UpstreamId,
    fleet::{Occupancy, Upstream},
    pacing::Backlog,
};

/// A pod writes to each stream at least every 10 s, so this finds a single connection that has gone dead.
const DEAD_CONNECTION: Time = Time::from_secs(20);
/// A first token needs a prefill, so it gets this many token timeouts.
const FIRST_TOKEN_TIMEOUTS: u32 = 4;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Attempt {
    pub id: AttemptId,
    pub upstream: UpstreamId,
    pub stage: AttemptStage,
    pub signs: Signs,
    /// As the upstream gave it when it accepted.
    pub model: Option<Model>,
    /// Counts toward the upstream's `moves_at_once`, until its first token.
    pub paced: bool,
    pub backlog: Backlog,
    /// A suspect's, until its first token.
    pub on_trial: bool,
    /// A pod that keeps losing its workers under a request does its own blaming, so one attempt gets one strike.
    pub struck: bool,
    pub opened_at: Time,
    pub heard_at: Time,
    /// Since when a token has been due.
    pub due_since: Time,
}

/// The signs of life that an attempt gives while all is well.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Signs {
    pub keep_alives: bool,
    pub tokens: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AttemptStage {
    Sent,
    Accepted,
    Generating,
}

impl Signs {
    pub fn of(arrival: Arrival, upstream: Capabilities) -> Self {
        let generates = arrival.kind == CallKind::Resumable;
        if upstream.is_pool && !(generates && arrival.streamed) {
            // A router holds back a whole response until its end.
            return Self { keep_alives: false, tokens: false };
        }
        Self {
            keep_alives: upstream.owns_tokens || (upstream.is_supervised && generates),
            tokens: upstream.owns_tokens || (generates && arrival.streamed),
        }
    }
}

impl Attempt {
    pub fn new(id: AttemptId, upstream: UpstreamId, signs: Signs, backlog: Backlog, now: Time) -> Self {
        Self {
            id,
            upstream,
            stage: AttemptStage::Sent,
            signs,
            model: None,
            paced: false,
            backlog,
            on_trial: false,
            struck: false,
            opened_at: now,
            heard_at: now,
            due_since: now,
        }
    }

    /// Whether the upstream may be working on it, with no token to show for that.
    pub fn awaits_first_token(&self) -> bool {
        // A stream that is only `Sent` may never have reached the upstream. A whole response is `Sent` to its end.
        self.stage == AttemptStage::Accepted || (self.stage == AttemptStage::Sent && !self.signs.tokens)
    }

    pub fn accept(&mut self, model: Option<Model>, now: Time) {
        (self.stage, self.model) = (AttemptStage::Accepted, model);
        self.hear(now);
    }

    /// Its response has begun, so the upstream has read it.
    pub fn hear(&mut self, now: Time) {
        (self.heard_at, self.backlog.unread) = (now, 0);
    }

    pub fn generate(&mut self, now: Time) {
        (self.stage, self.paced, self.on_trial) = (AttemptStage::Generating, false, false);
        self.catch_up(now);
    }

    pub fn catch_up(&mut self, now: Time) {
        self.backlog = Backlog::default();
        self.restart_clocks(now);
    }

    /// For when the relay has not been reading, since that silence was not the upstream's.
    pub fn restart_clocks(&mut self, now: Time) {
        (self.heard_at, self.due_since) = (now, now);
    }

    /// Its upstream answers, and has long sent no keep-alive here.
    pub fn has_dead_connection(&self, upstream: &Upstream, now: Time) -> bool {
        let since = self.heard_at.max(upstream.hearing.back_at);
        self.signs.keep_alives && upstream.hearing.answers_probes() && now >= since + DEAD_CONNECTION
    }

    /// Whether it would be seen if the upstream were working on it.
    pub fn shows_work(&self, upstream: &Upstream) -> bool {
        self.signs.tokens || upstream.counts_steps()
    }

    /// Each failure doubles the patience, so that a prefill which is only long does finish somewhere.
    pub fn is_stalled(&self, failures: u32, limits: &Limits, now: Time) -> bool {
        now >= self.due_since + self.patience(failures, limits)
    }

    /// Whether it is stalled, and the upstream has done no work for anybody else in that time either.
    pub fn is_stuck(&self, failures: u32, upstream: &Upstream, limits: &Limits, now: Time) -> bool {
        now >= self.due_since.max(upstream.pod_worked_at()) + self.patience(failures, limits)
    }

    fn patience(&self, failures: u32, limits: &Limits) -> Time {
        let timeouts = if self.stage == AttemptStage::Generating { 1 } else { FIRST_TOKEN_TIMEOUTS };
        limits.token_timeout * (timeouts << failures.min(16))
    }

    pub fn usage(&self, bytes: usize) -> (UpstreamId, Occupancy) {
        // A whole response comes only at its end, and the upstream must not be kept from others until then.
        let unanswered = (self.stage == AttemptStage::Sent && self.signs.tokens).into();
        let (moves_in, on_trial) = (self.paced.into(), self.on_trial.into());
        let (prefilling, backlog) = (usize::from(self.stage != AttemptStage::Generating), self.backlog);
        let prompt_bytes = prefilling * bytes;
        (self.upstream, Occupancy { attempts: 1, unanswered, prefilling, prompt_bytes, moves_in, on_trial, backlog })
    }
}
