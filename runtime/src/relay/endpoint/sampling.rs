//! Takes the samples of a pool's census.

use std::{
    sync::{Arc, OnceLock, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use prometheus::IntCounter;
use tokio::time::{sleep, timeout};

use super::Endpoint;
use crate::{
    base::{flags::Strictness, resume::weights::Weights},
    relay::{
        candidate,
        census::MIXED_FOR,
        upstream::{Server, Way, pool},
    },
};

/// While nothing points to a change.
const FEW_SAMPLES: usize = 8;
/// Before an answer goes on, and while the pool is mixed, there is one for each request in flight, within these limits.
/// The pool's size is not known. But a pod that takes its share of the requests takes as large a share of the samples.
const MANY_SAMPLES: (usize, usize) = (32, 256);
/// Samples go a few at a time, since smg turns every request away from a pod with over 8 in its queue.
const ROUNDS: usize = 12;
/// A pool that is so slow has no room for many.
const SENDING_FOR: Duration = Duration::from_secs(3);
/// An answer that begins on a new pod before that is sampled passes for one of the old weights. So a quick pool is
/// sampled more often than `--trial-every`: after so many times as long as its last census took.
const TIMES_AS_LONG: u32 = 200;
const LOOK_EVERY: Duration = Duration::from_secs(1);
/// The streams that one pod's death cuts share a census.
const RECENT: Duration = Duration::from_millis(500);
/// A sample may have reached a pod that hangs.
const STRAGGLERS: Duration = Duration::from_secs(1);

/// A census that has ended.
#[derive(Clone, Copy)]
pub(super) struct Taken {
    began: Instant,
    counts: bool,
}

impl Endpoint {
    /// Whether all the pods have these weights, by a census that is taken now, unless the last has ruled that out.
    /// `None` if their scores cannot be had or compared.
    pub async fn all_pods_have(&self, theirs: &OnceLock<Weights>) -> Option<bool> {
        let (asked_at, mut last) = (Instant::now(), self.last_census.subscribe());
        while !self.rules_out(theirs) {
            let recent = last.borrow_and_update().filter(|it| it.began + RECENT >= asked_at);
            if let Some(Taken { counts, .. }) = recent {
                let can_compare = theirs.get().and_then(|it| self.with_pool(|pool| pool.census.can_compare(it)));
                return (counts && can_compare != Some(false)).then_some(true);
            }
            self.census_is_due.notify_one();
            last.changed().await.ok()?;
        }
        Some(false)
    }

    pub fn rules_out(&self, theirs: &OnceLock<Weights>) -> bool {
        let theirs = theirs.get().cloned().unwrap_or_default();
        self.with_pool(|pool| pool.census.rules_out(&theirs)) == Some(true)
    }

    /// Takes a census whenever one is asked for, and now and then while the pool has requests. It never returns.
    pub async fn keep_sampling(self: &Arc<Self>, tokens: &IntCounter, in_flight: impl Fn() -> usize) {
        let (every, mut due_at) = (self.hints.trials.trial_every, Instant::now());
        loop {
            let is_asked_for = timeout(every.min(LOOK_EVERY), self.census_is_due.notified()).await.is_ok();
            let pool =
                self.server().filter(|it| it.profile.capabilities.is_pool && !it.profile.capabilities.is_supervised);
            let (began, is_mixed) = (Instant::now(), || self.with_pool(|it| it.census.is_mixed()) == Some(true));
            let mut counts = true;
            match pool.filter(|_| is_asked_for || (began >= due_at && self.is_used.swap(false, Relaxed))) {
                Some(pool) => {
                    // With the plug-in each stream names its weights, and only a pod that lacks it needs a census.
                    let is_stock = !pool.profile.may(Way::Output);
                    let many = in_flight().clamp(MANY_SAMPLES.0, MANY_SAMPLES.1);
                    let count = if is_asked_for || (is_stock && is_mixed()) { many } else { FEW_SAMPLES };
                    let has_scores = self.sample(&pool, count, tokens).await;
                    let conclude = |has_scores| self.with_pool(|it| it.census.conclude(has_scores, Instant::now()));
                    counts = has_scores.and_then(conclude) == Some(true);
                    let soon = if is_mixed() { MIXED_FOR } else { TIMES_AS_LONG * began.elapsed() };
                    due_at = Instant::now() + if is_stock { every.min(soon) } else { every };
                }
                None if is_asked_for => {}
                None => continue,
            }
            if !counts {
                sleep(RECENT).await;
            }
            self.last_census.send_replace(Some(Taken { began, counts }));
        }
    }

    /// Returns whether the pool gave scores. `None` if no pod has answered.
    async fn sample(self: &Arc<Self>, server: &Arc<Server>, count: usize, tokens: &IntCounter) -> Option<bool> {
        let (began, is_off) = (Instant::now(), self.hints.trials.trial == Strictness::Off);
        if is_off || server.profile.claims.is_empty() || self.with_pool(|pool| pool.census.is_resting(began))? {
            return Some(false);
        }
        // Each is a task of its own, so that a slow pod's still counts when the census has ended.
        let ask = || actix::spawn(self.clone().take_sample(server.clone(), tokens.clone()));
        let (mut asked, mut sent) = (FuturesUnordered::new(), 0);
        // They go one by one until one has worked, since many errors would open the router's circuit breakers.
        let has_scores = loop {
            if sent < pool::TRIES {
                asked.push(ask());
                sent += 1;
            }
            if let Ok(answer) = timeout(STRAGGLERS, asked.next()).await {
                match answer {
                    Some(Ok(Some(has_scores))) => break has_scores,
                    Some(_) => {}
                    None => return None,
                }
            }
        };
        if !has_scores {
            self.with_pool(|pool| pool.census.note_none(Instant::now()));
            return Some(false);
        }
        let (patience, at_once) = (began.elapsed() + STRAGGLERS, (count / ROUNDS).max(2));
        loop {
            let has_more = sent < count && (sent < FEW_SAMPLES || began.elapsed() < SENDING_FOR);
            if has_more && asked.len() < at_once {
                asked.push(ask());
                sent += 1;
            } else if !matches!(timeout(patience, asked.next()).await, Ok(Some(_))) {
                if !has_more {
                    return Some(true);
                }
                asked.clear();
            }
        }
    }

    /// The same, of one pod.
    async fn take_sample(self: Arc<Self>, server: Arc<Server>, tokens: IntCounter) -> Option<bool> {
        let engine = candidate::Engine { endpoint: &self, server: &server.profile, key: None, tokens: &tokens };
        let signature = engine.sign().await.ok()?;
        self.with_pool(|pool| signature.inspect(|it| pool.census.note(it, Instant::now())).is_some())
    }
}
