//! Keeps an upstream's checkup up to date: with what its probes, its requests and its trial generations show.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use lastword_policy::route::{Fitness, Probe, Time};
use prometheus::IntCounter;
use reqwest::header::AUTHORIZATION;

use super::{Endpoint, Found};
use crate::{
    answer::Failure,
    base::{
        fitness::{self, Flaw, Outcome, Report},
        flags::Strictness,
        resume::{Digest, weights::Signature},
    },
    process::status::LastError,
    relay::{
        candidate,
        checkup::{Checkup, Circumstances},
        trial,
        upstream::{Call, Finding, KnownWeights, Profile, Promise, Server},
    },
};

/// One probe asks twice. No server is replaced in so short a time.
const MISSES_OF_A_GLITCH: u32 = 2;
/// A download may fail once or twice.
const FAILED_STARTS: u32 = 3;

/// A trial generation that has ended, and that has yet to be judged.
pub struct Examined {
    pub outcome: Outcome,
    pub files: Option<Digest>,
    life: u64,
}

impl Found {
    /// Comes after `note_fitness`.
    pub(super) fn note_presence(&mut self, probe: &Probe) {
        match probe {
            Probe::Ready { .. } | Probe::Paused => (self.misses, self.is_loading, self.failed_starts) = (0, false, 0),
            Probe::Loading => self.is_loading = true,
            Probe::Unclear => self.misses = self.misses.saturating_add(1),
            Probe::Unreachable => {
                self.misses = u32::MAX;
                self.failed_starts += u32::from(std::mem::take(&mut self.is_loading));
            }
            _ => {}
        }
        if self.failed_starts >= FAILED_STARTS && self.server.is_none() && self.checkup.verdict().1.is_none() {
            self.checkup.condemn("it keeps exiting as it loads, and its log says why");
        }
    }
}

impl Endpoint {
    /// Comes before the finding is stored, so that it can tell a server that is new here.
    pub(super) fn note_fitness(&self, found: &mut Found, finding: Option<&Finding>) {
        let is_another_engine = found.server.as_ref().is_some_and(|it| !it.profile.capabilities.is_supervised);
        let may_restart = is_another_engine && !self.hints.is_only_caller;
        match finding {
            // A trial generation would show only one of its pods, and must not take them all out.
            _ if found.pool.is_some() => {
                found.checkup = Checkup::on_trust();
                if !found.is_same && finding.is_some_and(|it| it.profile.is_some()) {
                    self.census_is_due.notify_one();
                }
            }
            Some(Finding { failed_trial: Some(cause), .. }) => found.checkup.condemn(cause),
            Some(Finding { profile: Some(profile), .. }) if profile.capabilities.is_supervised => {
                found.checkup.adopt(profile.report.as_deref().unwrap_or(&Report::default()));
            }
            Some(Finding { profile: Some(profile), probe, .. }) => {
                // Each process of our own engine has an endpoint of its own.
                let has_stayed = found.misses <= MISSES_OF_A_GLITCH || self.hints.is_only_caller;
                let was = found.server.as_ref().filter(|_| has_stayed).map(|it| (&it.profile.model, it.profile.files));
                if was != Some((&profile.model, profile.files)) {
                    (found.life, found.tokenizer) = (found.life + 1, None);
                    found.checkup = if self.tries_first(profile) { Checkup::untried() } else { Checkup::on_trust() };
                }
                if *probe == Probe::Paused {
                    found.checkup.note_pause();
                }
            }
            // It may be restarting, which is reason enough to wait for it.
            None if found.refuses_connections && may_restart && found.checkup.verdict().0 > Fitness::Doubted => {
                found.checkup = Checkup::on_trust();
            }
            _ => {}
        }
    }

    /// A server of no known kind may load a model for any request, or charge for it.
    fn tries_first(&self, profile: &Profile) -> bool {
        self.hints.fingerprinter.is_some() || (self.may_try(profile) && !profile.claims.is_empty())
    }

    fn may_try(&self, profile: &Profile) -> bool {
        let has_one_model = !profile.claims.is_empty() || profile.names.len() <= 1;
        self.hints.trials.trial != Strictness::Off && profile.promise != Promise::Drain && has_one_model
    }

    pub fn is_due(&self, has_streamed: bool, now: Time) -> bool {
        let is_ours_to_try =
            |it: &Arc<Server>| !it.profile.capabilities.is_supervised && !it.profile.capabilities.is_pool;
        let Some(server) = self.same_server().filter(is_ours_to_try) else { return false };
        let every = Some(self.hints.trials.trial_every).filter(|_| !server.profile.claims.is_empty());
        let checkup = &mut self.found.lock().checkup;
        checkup.is_used |= self.is_used.swap(false, Relaxed) || has_streamed;
        checkup.is_due(every, now)
    }

    pub async fn examine_fitness(&self, tokens: &IntCounter) -> Option<Examined> {
        let server = self.same_server()?;
        let (life, passed, key, known) = {
            let found = self.found.lock();
            (found.life, found.checkup.passed(), found.borrowed_key.clone(), found.checkup.weights().cell)
        };
        let engine = candidate::Engine { endpoint: self, server: &server.profile, key, tokens };
        let mut outcome = match self.may_try(&server.profile) {
            true => fitness::examine(&engine, &self.hints.trials, passed.as_ref().map(Option::as_ref)).await,
            false => Outcome { signature: None, flaw: Some(Flaw::Untriable) },
        };
        if matches!(outcome.flaw, Some(Flaw::Unavailable(_))) && server.profile.claims.is_empty() {
            // A server of no known kind may be loading its model, or be a router whose pods are.
            outcome.flaw = Some(Flaw::Inconclusive);
        }
        if outcome.flaw.is_none() && outcome.signature.is_none() {
            // That way costs a step for each token, so it is taken once for each server.
            outcome.signature = match passed.clone().flatten() {
                None => trial::run(self, server.signature()).await.flatten(),
                known => known,
            };
        }
        if passed.is_none() && outcome.flaw.is_none() {
            // An answer that is held for other weights is decided on as soon as this server is ready.
            self.read_tokenizer(&server).await;
        }
        let mut files = known.get().map_or(server.profile.files, |weights| weights.files);
        if known.get().is_none() && files.is_none() && outcome.flaw.as_ref().is_none_or(|it| *it == Flaw::Untriable) {
            let hints = self.hints.clone();
            let fingerprint = move || hints.fingerprinter.as_ref()?(server.profile.source.as_deref());
            files = tokio::task::spawn_blocking(fingerprint).await.ok().flatten();
        }
        Some(Examined { outcome, files, life })
    }

    /// A result is dropped if another server has come here since its trial began.
    pub fn judge(&self, examined: Examined, circumstances: &Circumstances) {
        let mut found = self.found.lock();
        if found.life == examined.life {
            found.borrowed_key.take_if(|_| matches!(examined.outcome.flaw, None | Some(Flaw::Untriable)));
            found.checkup.take(examined.outcome, circumstances);
        }
        self.probe_now.notify_one();
    }

    pub fn report(&self) -> Report {
        let found = self.found.lock();
        let ((fitness, cause), profile) = (found.checkup.verdict(), found.server.as_ref().map(|it| &it.profile));
        let tokenizer = profile.and_then(|it| it.report.as_ref().map_or(found.tokenizer, |report| report.tokenizer));
        Report { fitness, cause, weights: found.checkup.weights().cell.get().cloned().unwrap_or_default(), tokenizer }
    }

    pub fn weights(&self) -> KnownWeights {
        let found = self.found.lock();
        match &found.pool {
            Some(pool) => KnownWeights { cell: pool.census.weights(), is_on_trial: false },
            None => found.checkup.weights(),
        }
    }

    pub fn computes(&self) -> Option<Signature> {
        self.found.lock().checkup.computes().cloned()
    }

    pub fn set_difference(&self, cause: Option<String>) {
        self.found.lock().checkup.differs_from_peers = cause;
    }

    pub fn note_call(&self, call: &Call) {
        if call.needs_model {
            self.is_used.store(true, Relaxed);
        }
    }

    pub fn note_success(&self) {
        self.found.lock().checkup.note_success();
    }

    /// It may be full or dying, or may turn every request away.
    pub fn note_unavailable(&self, call: &Call) {
        let mut found = self.found.lock();
        let is_known = found.server.as_ref().is_some_and(|it| !it.profile.claims.is_empty());
        found.checkup.has_erred |= call.needs_model && is_known;
    }

    /// For an error that is not the client's fault.
    pub fn note_error(&self, call: &Call, failure: &Failure) {
        let key = self.headers_for(call.headers.clone(), &call.identity).remove(AUTHORIZATION);
        let mut found = self.found.lock();
        found.errors += 1;
        found.last_error = Some((format!("{}: {:.300}", failure.status, failure.message), tokio::time::Instant::now()));
        found.checkup.has_erred |= call.needs_model;
        if found.server.as_ref().is_some_and(|it| it.profile.hides_models) && call.needs_model {
            found.borrowed_key = key;
            found.checkup.try_again();
        }
        self.probe_now.notify_one();
    }

    pub fn errors(&self) -> (u64, Option<LastError>) {
        let found = self.found.lock();
        let last =
            found.last_error.clone().map(|(message, at)| LastError { message, seconds_ago: at.elapsed().as_secs() });
        (found.errors, last)
    }

    /// Whether a server of ours says now that its engine fails every request.
    pub async fn says_that_it_fails(self: &Arc<Self>) -> bool {
        let examined =
            tokio::time::timeout(Duration::from_secs(1), self.examine(self.server().map(|it| it.kind), true));
        let Ok(Ok(Some((_, finding)))) = examined.await else { return false };
        let report = finding.profile.and_then(|it| it.report);
        finding.failed_trial.is_some() || report.is_some_and(|it| it.fitness >= Fitness::Failing)
    }
}
