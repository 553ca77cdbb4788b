//! One call of one request to one upstream, and how long it may be quiet.

use super::{
    AttemptId, Health, Limits, Model, Time, UpstreamId,
    fleet::{Upstream, Usage},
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
    /// As the upstream gave it when it accepted.
    pub model: Option<Model>,
    /// Counts toward the upstream's `moves_at_once`, until its first token.
    pub paced: bool,
    /// A suspect's, until its first token.
    pub on_trial: bool,
    /// A pod that keeps losing its workers under a request does its own blaming, so one attempt gets one strike.
    pub struck: bool,
    pub heard_at: Time,
    /// Since when a token has been due.
    pub due_since: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AttemptStage {
    Sent,
    Accepted,
    Generating,
}

impl Attempt {
    pub fn new(id: AttemptId, upstream: UpstreamId, now: Time) -> Self {
        let (stage, heard_at, due_since) = (AttemptStage::Sent, now, now);
        Self { id, upstream, stage, model: None, paced: false, on_trial: false, struck: false, heard_at, due_since }
    }

    pub fn accept(&mut self, model: Option<Model>, now: Time) {
        (self.stage, self.model, self.heard_at) = (AttemptStage::Accepted, model, now);
    }

    pub fn generate(&mut self, now: Time) {
        (self.stage, self.paced, self.on_trial) = (AttemptStage::Generating, false, false);
        self.restart_clocks(now);
    }

    /// For when the relay has not been reading, since that silence was not the upstream's.
    pub fn restart_clocks(&mut self, now: Time) {
        (self.heard_at, self.due_since) = (now, now);
    }

    /// A busy pod can be late for its probes and a quiet stream may only be queued, so the short limit needs both.
    pub fn is_silent(&self, upstream: &Upstream, limits: &Limits, now: Time) -> bool {
        let limit = if upstream.health == Health::Silent { limits.silence_timeout } else { DEAD_CONNECTION };
        now >= self.heard_at + limit
    }

    /// Each stall in a row doubles the patience, so that a prefill which is only long does finish somewhere.
    pub fn is_stalled(&self, stalls: u32, limits: &Limits, now: Time) -> bool {
        let timeouts = if self.stage == AttemptStage::Generating { 1 } else { FIRST_TOKEN_TIMEOUTS };
        now >= self.due_since + limits.token_timeout * (timeouts << stalls.min(16))
    }

    pub fn usage(&self) -> (UpstreamId, Usage) {
        let unanswered = (self.stage == AttemptStage::Sent).into();
        (
            self.upstream,
            Usage { attempts: 1, unanswered, prefilling: self.paced.into(), on_trial: self.on_trial.into() },
        )
    }
}
