//! Takes the samples of a pool's census.

use std::{
    sync::{OnceLock, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use prometheus::IntCounter;
use tokio::time::{sleep, timeout, timeout_at};

use super::Endpoint;
use crate::{
    base::{
        flags::Strictness,
        resume::weights::{Signature, Weights},
    },
    relay::{candidate, census::MIXED_FOR, trial, upstream::Profile},
};

/// While nothing points to a change.
const FEW_SAMPLES: usize = 8;
/// Before an answer goes on, and while the pool is mixed, there is one for each request in flight, within these limits.
/// The pool's size is not known. But a pod that takes its share of the requests takes as large a share of the samples.
const MANY_SAMPLES: (usize, usize) = (32, 256);
/// The streams that one pod's death cuts share a census.
const RECENT: Duration = Duration::from_millis(500);
/// It may have reached a pod that hangs.
const FIRST_SAMPLE: Duration = Duration::from_secs(60);
const STRAGGLERS: Duration = Duration::from_secs(1);

impl Endpoint {
    /// Whether all the pods have these weights, by a census that is taken now. None is taken if the last rules that out.
    pub async fn all_pods_have(&self, theirs: &OnceLock<Weights>) -> bool {
        let may_be = || {
            let ours = self.weights().cell.get().cloned().unwrap_or_default();
            ours != Weights::UNKNOWABLE && theirs.get().is_none_or(|it| *it != Weights::UNKNOWABLE && it.matches(&ours))
        };
        let (asked_at, mut censuses) = (Instant::now(), self.census_began.subscribe());
        while may_be() && censuses.borrow_and_update().is_none_or(|began| began + RECENT < asked_at) {
            self.census_is_due.notify_one();
            censuses.changed().await.expect("this holds the sender");
        }
        may_be()
    }

    /// Takes a census whenever one is asked for, and now and then while the pool has requests or is mixed. It never returns.
    pub async fn keep_sampling(&self, tokens: &IntCounter, in_flight: impl Fn() -> usize) {
        let (every, mut sampled_at) = (self.hints.trials.trial_every, Instant::now());
        loop {
            let is_asked_for = timeout(every.min(MIXED_FOR), self.census_is_due.notified()).await.is_ok();
            let is_in_doubt = is_asked_for || self.with_pool(|pool| pool.census.is_mixed()) == Some(true);
            let is_due = is_in_doubt || (sampled_at.elapsed() >= every && self.is_used.load(Relaxed));
            let pool =
                self.server().filter(|it| it.profile.capabilities.is_pool && !it.profile.capabilities.is_supervised);
            let began = Instant::now();
            if let Some(pool) = pool.filter(|_| is_due) {
                self.is_used.store(false, Relaxed);
                sampled_at = began;
                let count = if is_in_doubt { in_flight().clamp(MANY_SAMPLES.0, MANY_SAMPLES.1) } else { FEW_SAMPLES };
                let samples = self.sample(&pool.profile, count, tokens).await;
                if samples.and_then(|it| self.with_pool(|pool| pool.census.take(&it, Instant::now()))) != Some(true) {
                    sleep(RECENT).await;
                    // Those who still wait ask again.
                    self.census_began.send_modify(|_| {});
                    continue;
                }
            } else if !is_asked_for {
                continue;
            }
            self.census_began.send_replace(Some(began));
        }
    }

    /// `None` if no pod has answered.
    async fn sample(&self, server: &Profile, count: usize, tokens: &IntCounter) -> Option<Vec<Signature>> {
        if self.hints.trials.trial == Strictness::Off || server.claims.is_empty() {
            return Some(Vec::new());
        }
        let (engine, began) = (candidate::Engine { endpoint: self, server, key: None, tokens }, Instant::now());
        // An engine may fail every request for scores, and a router takes a pod out after ten errors. So until one
        // has been seen to work, they are few and far between.
        if !self.with_pool(|pool| pool.census.has_scores())? {
            if self.with_pool(|pool| pool.census.has_just_had_none(began))? {
                return Some(Vec::new());
            }
            if timeout(FIRST_SAMPLE, engine.sign()).await.ok()?.ok()?.is_none() {
                self.with_pool(|pool| pool.census.note_none(began));
                return Some(Vec::new());
            }
        }
        let mut asked: FuturesUnordered<_> = (0..count).map(|_| engine.sign()).collect();
        let (mut deadline, mut answers) = (began + trial::PATIENCE, Vec::new());
        while let Ok(Some(answer)) = timeout_at(deadline.into(), asked.next()).await {
            if let Ok(signature) = answer {
                // Some may have gone to a pod that hangs, so the rest are waited for only about as long as the first.
                if signature.is_some() {
                    deadline = deadline.min(Instant::now() + 2 * began.elapsed() + STRAGGLERS);
                }
                answers.push(signature);
            }
        }
        (!answers.is_empty()).then(|| answers.into_iter().flatten().collect())
    }
}
