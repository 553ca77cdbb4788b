//! Probes an address that stands for many pods. Each page may come from another of them, and says nothing of the rest.

use std::time::{Duration, Instant};

use lastword_policy::route::Probe;
use reqwest::header::HeaderValue;
use serde_json::Value;
use tokio::time::timeout;

use super::{Endpoint, probing::Examined};
use crate::{
    base::resume,
    relay::{
        census::{Census, MIXED_FOR},
        headers, trial,
        upstream::{Finding, KINDS, Kind, OPENAI, Pages, Profile, Promise, Response, pool},
    },
};

/// A pool stays ready for so long with no pod passing a probe. Its requests find out for themselves meanwhile.
const PATIENCE: Duration = Duration::from_secs(10);
/// The probe may have gone to a pod that hangs.
const ONE_TRY: Duration = Duration::from_secs(1);
/// While it has requests, since its pods may have been replaced by others.
const GREET_EVERY: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Pool {
    /// What its last greeting showed. `None` if it is to be probed as any server is.
    greeted: Option<Pages>,
    greeted_at: Option<Instant>,
    /// What the last probe that passed found, and when.
    passed: Option<(&'static dyn Kind, Profile, Instant)>,
    is_failing: bool,
    /// When a probe last found the model that the profile has.
    model_seen_at: Option<Instant>,
    pub census: Census,
}

impl Pool {
    pub fn is_failing(&self) -> bool {
        self.is_failing
    }

    fn pass(&mut self, kind: &'static dyn Kind, profile: Profile) -> Finding {
        // Its own trial is about to end.
        if profile.capabilities.is_supervised && profile.promise == Promise::Untried {
            self.greeted_at = None;
        }
        let (now, before) = (Instant::now(), self.passed.take().map(|(_, profile, _)| profile));
        let before = before.filter(|it| it.model != profile.model);
        if before.is_some() {
            self.census.note_mixed(now);
        }
        let kept = before.filter(|_| self.model_seen_at.is_some_and(|at| now < at + MIXED_FOR));
        if kept.is_none() {
            self.model_seen_at = Some(now);
        }
        let finding = pool::pooled(profile, kept.as_ref());
        (self.passed, self.is_failing) = (finding.profile.clone().map(|profile| (kind, profile, now)), false);
        finding
    }
}

impl Endpoint {
    pub(super) async fn examine_pool(&self, is_busy: bool) -> Examined {
        let last = self.with_pool(|pool| pool.passed.clone()).flatten();
        let (likely, last) = (last.as_ref().map(|it| it.0), last.filter(|(.., at)| at.elapsed() < PATIENCE));
        let patience = if last.is_some() { ONE_TRY } else { Duration::MAX };
        let examined = timeout(patience, self.examine_a_pod(likely, is_busy)).await.unwrap_or(Ok(None));
        self.with_pool(|pool| pool.is_failing = true);
        let profile = match examined {
            // That is the router's own port.
            Err(error) if error.is_connect() || (last.is_none() && error.is_timeout()) => return Err(error),
            examined => examined.ok().flatten().and_then(|(kind, finding)| Some((kind, pool::if_ready(finding)?))),
        };
        Ok(match (profile, last) {
            (Some((kind, profile)), _) => self.with_pool(|pool| (kind, pool.pass(kind, profile))),
            (None, Some((kind, profile, _))) => Some((kind, pool::pooled(profile, None))),
            (None, None) => Some((KINDS[0], Finding::unready(Probe::Unclear))),
        })
    }

    async fn examine_a_pod(&self, likely: Option<&'static dyn Kind>, is_busy: bool) -> Examined {
        let is_due = |pool: &mut Pool| {
            let is_due = pool.greeted_at.is_none_or(|at| is_busy && at.elapsed() > GREET_EVERY);
            // If this one fails or is slow, the last greeting stands until the next is due.
            if is_due && pool.passed.is_some() {
                pool.greeted_at = Some(Instant::now());
            }
            is_due
        };
        let mut pages = Pages::default();
        if self.with_pool(is_due) == Some(true) {
            let Some(greetings) = self.read_for(&mut pages, pool::greetings).await? else { return Ok(None) };
            match self.greet(greetings).await {
                Greeting::Taken(response) => pages.add_greeting(response),
                Greeting::Refused => {}
                Greeting::Failed => return Ok(None),
            }
            let greeted = pages.greeting().is_some().then(|| pages.clone());
            self.with_pool(|pool| (pool.greeted, pool.greeted_at) = (greeted, Some(Instant::now())));
        } else if let Some(greeted) = self.with_pool(|pool| pool.greeted.clone()).flatten() {
            pages = greeted.without_models();
        }
        if pages.greeting().is_none() {
            return self.examine(likely, is_busy).await;
        }
        // One that has taken an embedding must get no generation of ours, as the trials of other kinds would send.
        let is_embedding = pages.greeting().and_then(Response::json::<Value>).is_some_and(|it| it["data"].is_array());
        for kind in if is_embedding { &[OPENAI] } else { &KINDS[..] }.iter().copied() {
            if let Some(mut finding) = self.read_for(&mut pages, |pages| kind.examine_pool(pages, &self.hints)).await? {
                finding.profile.iter_mut().for_each(|it| it.only_embeds = is_embedding);
                let is_ready = finding.profile.is_some();
                self.with_pool(|pool| pool.greeted = Some(pages).filter(|_| is_ready).or(pool.greeted.take()));
                return Ok(Some((kind, finding)));
            }
        }
        Ok(None)
    }

    async fn greet(&self, greetings: Vec<(&str, Value)>) -> Greeting {
        for (path, body) in greetings {
            let mut response = None;
            for round in 0..pool::TRIES {
                // It may reach a pod that is down or hangs, and the pods may all be slow.
                let patience = if round + 1 < pool::TRIES { ONE_TRY * (2 << round) } else { trial::PATIENCE };
                let sent_at = Instant::now();
                response = self.say(path, &body, patience).await.ok();
                if response.as_ref().is_some_and(|it| !pool::is_worth_another_try(it.status, sent_at)) {
                    break;
                }
            }
            match response.filter(|it| it.status != 429 && !pool::has_reached_none(it.status, &it.body)) {
                Some(response) if response.status == 200 => return Greeting::Taken(response),
                Some(_) => {}
                None => return Greeting::Failed,
            }
        }
        Greeting::Refused
    }

    async fn say(&self, path: &str, body: &Value, patience: Duration) -> reqwest::Result<Response> {
        let mut asked = reqwest::header::HeaderMap::new();
        asked.insert(resume::READINESS_HEADER, HeaderValue::from_static("1"));
        headers::mirror(&mut asked);
        let response =
            trial::request(self, path, body.to_string().into(), None).headers(asked).timeout(patience).send().await?;
        let (status, headers) = (response.status(), response.headers().clone());
        // Its head says all, and its token may be long in coming. vllm-router calls any response to it a stream.
        let is_stream =
            headers::has_type(&headers, "text/event-stream") && !headers.contains_key(resume::READINESS_HEADER);
        let body = if is_stream && status == 200 { Default::default() } else { response.bytes().await? };
        Ok(Response { status, headers, body })
    }

    /// For a response that shows that its pods are not all of the kind that they were.
    pub fn greet_again(&self) {
        self.with_pool(|pool| pool.greeted_at.take_if(|at| at.elapsed() > ONE_TRY));
    }

    pub(super) fn with_pool<T>(&self, change: impl FnOnce(&mut Pool) -> T) -> Option<T> {
        self.found.lock().pool.as_deref_mut().map(change)
    }
}

enum Greeting {
    Taken(Response),
    /// It wants a key, or has none of these routes.
    Refused,
    Failed,
}
