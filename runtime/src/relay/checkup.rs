//! What an upstream's trial generations add up to, and when the next is due. It does no I/O.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use lastword_policy::route::{Fitness, Time};

use super::upstream::KnownWeights;
use crate::base::{
    fitness::{self, Flaw, Outcome, Report},
    resume::{
        Digest,
        weights::{Signature, Weights},
    },
};

/// A dying engine fails for a moment before its probes show it.
const FAILING_AFTER: Duration = Duration::from_secs(3);
/// One that drains also refuses all that is new. Its count of steps may be all that tells it from one that fails.
const FAILING_AT_WORK_AFTER: Duration = Duration::from_secs(15);
/// Of turning every trial away, with nothing else to do.
const UNAVAILABLE_FOR: Duration = Duration::from_secs(10);
const IN_QUESTION_EVERY: Duration = Duration::from_millis(500);
const UNFIT_EVERY: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Checkup {
    fitness: Fitness,
    cause: Option<String>,
    weights: Arc<OnceLock<Weights>>,
    /// By its last trial.
    computes: Option<Signature>,
    /// Why it is doubted whatever its own trials say.
    pub differs_from_peers: Option<String>,
    ended_at: Option<Time>,
    has_passed: bool,
    is_untriable: bool,
    errors: Option<Errors>,
    /// Since its last trial, it has had a request, or has failed one.
    pub is_used: bool,
    pub has_erred: bool,
    serves_despite_errors: bool,
    /// Its operator may change the weights of a paused engine, so they are unknown until its next trial.
    before_pause: Option<Weights>,
}

/// Trials that have ended in errors, in a row.
struct Errors {
    since: Time,
    /// Since when the engine has done nothing else either.
    idle_since: Time,
    signs: Signs,
}

/// When the upstream was last seen to work for anybody, and to give one of our requests a token.
pub type Signs = (Time, Option<Time>);

/// What a verdict depends on besides the trial.
#[derive(Default)]
pub struct Circumstances {
    pub now: Time,
    pub signs: Signs,
    /// It has requests, of ours or of others.
    pub is_busy: bool,
    pub files: Option<Digest>,
    /// What the other upstreams with its model's name compute.
    pub peers: Vec<Signature>,
    /// This process runs the engine, and so can keep Kubernetes from going on with a rollout.
    pub is_owner: bool,
}

impl Checkup {
    pub fn untried() -> Self {
        Self { fitness: Fitness::Untried, ..Self::default() }
    }

    /// For a server that gets no trial before it serves.
    pub fn on_trust() -> Self {
        Self { weights: Arc::new(Weights::default().into()), ..Self::default() }
    }

    /// For one that tries itself.
    pub fn adopt(&mut self, report: &Report) {
        (self.fitness, self.cause) = (report.fitness, report.cause.clone());
        if self.weights.get() != Some(&report.weights) {
            (self.weights, self.computes) = (Arc::new(report.weights.clone().into()), report.weights.signature.clone());
        }
    }

    pub fn condemn(&mut self, cause: &str) {
        self.adopt(&Report { fitness: Fitness::Broken, cause: Some(cause.into()), ..Report::default() });
    }

    pub fn verdict(&self) -> (Fitness, Option<String>) {
        match &self.differs_from_peers {
            Some(cause) if self.fitness == Fitness::Sound => (Fitness::Doubted, Some(cause.clone())),
            _ => (self.fitness, self.cause.clone()),
        }
    }

    pub fn weights(&self) -> KnownWeights {
        let is_on_trial = self.fitness == Fitness::Untried || self.before_pause.is_some();
        KnownWeights { cell: self.weights.clone(), is_on_trial }
    }

    pub fn note_pause(&mut self) {
        if let Some(known) = self.weights.get().filter(|it| it.signature.is_some()) {
            (self.before_pause, self.weights) = (Some(known.clone()), Arc::default());
        }
    }

    /// Of a server that passes its trials.
    pub fn computes(&self) -> Option<&Signature> {
        self.computes.as_ref().filter(|_| self.fitness <= Fitness::Doubted)
    }

    pub fn note_success(&mut self) {
        self.serves_despite_errors |= self.fitness == Fitness::Failing;
    }

    /// For one that could not be tried, if there is now a key to try it with.
    pub fn try_again(&mut self) {
        self.is_untriable &= self.serves_despite_errors;
    }

    /// For `fitness::examine`.
    pub fn passed(&self) -> Option<Option<Signature>> {
        (self.has_passed && self.fitness <= Fitness::Doubted).then(|| self.computes.clone())
    }

    /// An idle server is left alone, since its operator may be working on it. With no `every`, so is one that serves.
    pub fn is_due(&self, every: Option<Duration>, now: Time) -> bool {
        let wait = match self.fitness {
            _ if self.is_untriable => None,
            Fitness::Failing | Fitness::Doubted | Fitness::Broken => Some(UNFIT_EVERY.min(every.unwrap_or(Time::MAX))),
            Fitness::Untried => Some(IN_QUESTION_EVERY),
            Fitness::Sound if self.errors.is_some() || (self.before_pause.is_some() && self.is_used) => {
                Some(IN_QUESTION_EVERY)
            }
            // A client whose requests all fail must not keep the engine busy with trials.
            Fitness::Sound if self.has_erred => Some(FAILING_AFTER),
            Fitness::Sound => every.filter(|_| self.is_used),
        };
        wait.is_some_and(|wait| self.ended_at.is_none_or(|at| now >= at + wait))
    }

    pub fn take(&mut self, Outcome { signature, flaw }: Outcome, it: &Circumstances) {
        let weights = Weights { files: it.files, signature };
        (self.ended_at, self.is_used, self.has_erred) = (Some(it.now), false, false);
        let errors = self.errors.take();
        let Some(flaw) = flaw else { return self.pass(weights, it) };
        self.fitness = match flaw {
            Flaw::Inconclusive => return self.errors = errors,
            // It serves its clients, so our request is what does not suit it.
            Flaw::Error(_) if self.serves_despite_errors && !self.has_passed => return self.give_up(weights),
            Flaw::Untriable => return self.give_up(weights),
            Flaw::Error(_) => match self.count_error(errors, it) {
                (idle, all) if idle >= FAILING_AFTER || all >= FAILING_AT_WORK_AFTER => Fitness::Failing,
                _ => return,
            },
            // The router holds a request that is turned away, unless it knows that there is no hope.
            Flaw::Unavailable(_) if it.is_busy || self.count_error(errors, it).0 < UNAVAILABLE_FOR => return,
            Flaw::Unavailable(_) => Fitness::Broken,
            // It may be an odd model, which the bare engine would have served.
            Flaw::Garbage if !self.has_passed && !it.is_owner => {
                let _ = self.weights.set(weights);
                Fitness::Doubted
            }
            Flaw::Garbage | Flaw::NotANumber | Flaw::WrongAnswer(_) => Fitness::Broken,
        };
        self.cause = Some(flaw.to_string());
    }

    fn give_up(&mut self, weights: Weights) {
        let _ = self.weights.set(self.before_pause.take().unwrap_or(weights));
        (self.fitness, self.cause, self.is_untriable) = (Fitness::Sound, None, !self.has_passed);
    }

    /// For how long its trials have failed while it did nothing else, and at all.
    fn count_error(&mut self, earlier: Option<Errors>, it: &Circumstances) -> (Duration, Duration) {
        let Circumstances { now, signs, .. } = *it;
        let earlier = earlier.filter(|it| it.signs.1 == signs.1);
        let idle_since = earlier.as_ref().filter(|it| it.signs == signs).map_or(now, |it| it.idle_since);
        let since = earlier.map_or(now, |it| it.since);
        self.errors = Some(Errors { since, idle_since, signs });
        (now - idle_since, now - since)
    }

    fn pass(&mut self, weights: Weights, it: &Circumstances) {
        let may_be_new = !self.has_passed;
        (self.fitness, self.cause, self.has_passed) = (Fitness::Sound, None, true);
        self.computes = weights.signature.clone();
        // If they were replaced in its memory, its files no longer tell.
        let replaced = Weights { files: None, ..weights.clone() };
        if let Some(before) = self.before_pause.take() {
            let _ = self.weights.set(if before.matches(&replaced) { before } else { replaced });
            return;
        }
        let first = self.weights.get_or_init(|| weights.clone()).signature.clone();
        let has = |signature: &Signature| it.peers.iter().any(|peer| peer.agrees(signature));
        match (first, &weights.signature) {
            (_, None) => {}
            (None, Some(_)) => self.weights = Arc::new(weights.into()),
            (Some(first), Some(now)) if first.agrees(now) => {}
            (Some(first), Some(now)) if !may_be_new && (it.is_owner || (has(&first) && !has(now))) => {
                (self.fitness, self.cause) = (Fitness::Doubted, Some(fitness::drift(&first, now)));
            }
            (Some(_), Some(_)) => self.weights = Arc::new(replaced.into()),
        }
    }
}

/// Why a server is to be doubted beside others that should have the same weights: they agree, and it alone does not.
pub fn odd_one_out(own: &Signature, kin: &[Signature]) -> Option<String> {
    let (first, rest) = kin.split_first()?;
    let is_odd = !kin.iter().any(|it| it.is_near(own)) && rest.iter().any(|it| it.agrees(first));
    is_odd.then(|| format!("it computes otherwise than its peers, by {:.2} nats a token", first.distance(own)))
}

#[cfg(test)]
mod tests;
