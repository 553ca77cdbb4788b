//! One probe: reads the pages that an upstream's kind asks for, and says what they, or their absence, mean.

use std::{pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
use lastword_policy::route::{Probe, ResponseEnd};
use reqwest::StatusCode;
use tokio::time::{Instant, timeout_at};
use tracing::{info, warn};

use super::{Endpoint, Found};
use crate::relay::{
    sockets,
    upstream::{Finding, KINDS, Kind, Pages, Profile, Response, Server, Unread, pool},
};

/// A probe that is late is still waited for, up to this many times as long, since its answer ends a suspicion.
const LATE_PROBE_TIMEOUTS: u32 = 5;
const OPTIONAL_PAGE_TIMEOUT: Duration = Duration::from_millis(500);
const NO_ANSWER: &str = "a probe got no answer in time";

/// `None` if it is of no known kind.
pub(super) type Examined = reqwest::Result<Option<(&'static dyn Kind, Finding)>>;

impl Endpoint {
    /// `is_busy` if it has requests of ours. `is_late` is called whenever a page has taken the probe's timeout.
    pub async fn probe(&self, is_busy: bool, is_late: impl Fn(Probe)) -> Probe {
        let mut probe = pin!(async {
            // A connection that is reset may be one that a dying server had just taken. Its next is refused.
            let first = self.probe_once(is_busy).await;
            if first == Probe::Unclear && !self.is_late() { self.probe_once(is_busy).await } else { first }
        });
        let mut since = Instant::now();
        loop {
            if let Ok(probe) = timeout_at(since + self.probe_timeout, &mut probe).await {
                return probe;
            }
            let asked_at = self.found.lock().asked_at;
            since = asked_at.filter(|at| *at > since).unwrap_or_else(|| {
                self.found.lock().reason = NO_ANSWER.into();
                let probe = Self::lateness(&self.found.lock());
                is_late(probe);
                Instant::now()
            });
        }
    }

    pub fn is_late(&self) -> bool {
        self.found.lock().reason == NO_ANSWER
    }

    /// A paused engine's probe may wait for its model.
    fn lateness(found: &Found) -> Probe {
        if found.pauses.is_empty() { Probe::Late } else { Probe::Paused }
    }

    async fn probe_once(&self, is_busy: bool) -> Probe {
        let was = self.same_server();
        let mut examined = self.examine_address(was.as_ref().map(|server| server.kind), is_busy).await;
        let mut found = self.found.lock();
        let end = examined.as_ref().err().filter(|error| !error.is_timeout()).map(sockets::end_of);
        if end == Some(ResponseEnd::NoSocket) {
            return Probe::Unsent;
        }
        found.refuses_connections = end == Some(ResponseEnd::Unreachable);
        if let Ok(Some((kind, finding))) = &mut examined {
            if !found.pauses.is_empty() && finding.probe != Probe::NoWorker {
                finding.probe = Probe::Paused;
            }
            self.note_trial(&mut found, *kind, finding);
        }
        self.note_fitness(&mut found, examined.as_ref().ok().and_then(|it| Some(&it.as_ref()?.1)));
        found.reason = describe(&examined, was.is_some());
        // Whatever comes to this port next may be no router.
        if found.refuses_connections {
            found.pool = None;
        }
        let probe = match examined {
            Ok(Some((kind, Finding { probe, profile: Some(profile), .. }))) => {
                if found.server.as_ref().is_none_or(|server| server.profile != profile) {
                    let was =
                        found.server.as_ref().map(|it| (&it.profile.engine, &it.profile.model, &it.profile.names));
                    if was != Some((&profile.engine, &profile.model, &profile.names)) {
                        self.log(&profile);
                    }
                    let known = found.server.as_ref().filter(|_| found.is_same);
                    let additions = known.map(|it| it.additions.clone()).unwrap_or_default();
                    found.server = Some(Arc::new(Server { kind, profile, additions }));
                }
                (found.is_same, found.is_unknown) = (true, false);
                probe
            }
            // Other engines have one word for loading and for draining. It is no death, either way.
            Ok(Some((_, Finding { probe: Probe::Loading, .. })))
                if was.is_some_and(|it| !it.profile.capabilities.is_supervised) =>
            {
                Probe::Leaving
            }
            Ok(Some((_, finding))) => finding.probe,
            Ok(None) => {
                if !found.is_unknown && found.server.is_none() {
                    warn!(
                        pod = &*self.url,
                        "A server of no known kind answers here. If it is the right one, give --ready-path"
                    );
                }
                found.is_unknown = true;
                Probe::Unclear
            }
            Err(_) if found.refuses_connections => Probe::Unreachable,
            Err(error) if error.is_timeout() && !error.is_connect() => Self::lateness(&found),
            Err(_) => Probe::Unclear,
        };
        found.is_same &= !matches!(probe, Probe::Unreachable | Probe::Unclear);
        found.note_presence(&probe);
        probe
    }

    /// `likely` is the kind that it was, if it has not been away since.
    async fn examine_address(&self, likely: Option<&'static dyn Kind>, is_busy: bool) -> Examined {
        let mut pages = likely.map(|kind| self.found.lock().pages.reused_by(kind, is_busy)).unwrap_or_default();
        let is_known_pool = self.with_pool(|_| ()).is_some();
        if is_known_pool || (likely.is_none() && self.read_for(&mut pages, |it| pool::is_one(it, &self.hints)).await?) {
            self.found.lock().pool.get_or_insert_default();
            return self.examine_pool(is_busy).await;
        }
        self.examine_from(pages, likely).await
    }

    pub(super) async fn examine(&self, likely: Option<&'static dyn Kind>, is_busy: bool) -> Examined {
        let pages = likely.map(|kind| self.found.lock().pages.reused_by(kind, is_busy)).unwrap_or_default();
        self.examine_from(pages, likely).await
    }

    async fn examine_from(&self, mut pages: Pages, likely: Option<&'static dyn Kind>) -> Examined {
        for kind in likely.into_iter().chain(KINDS) {
            if let Some(finding) = self.read_for(&mut pages, |pages| kind.examine(pages, &self.hints)).await? {
                self.found.lock().pages = pages;
                return Ok(Some((kind, finding)));
            }
        }
        Ok(None)
    }

    /// Reads the pages that a question needs, until it has its answer.
    pub(super) async fn read_for<T>(
        &self,
        pages: &mut Pages,
        ask: impl Fn(&Pages) -> Result<T, Unread>,
    ) -> reqwest::Result<T> {
        loop {
            match ask(pages) {
                Ok(answer) => return Ok(answer),
                Err(unread) => {
                    let mut page = self.read_page(&unread).await?;
                    // With a router that goes in turns, the same page of each probe could reach the same dead pod.
                    for _ in 1..self.with_pool(|_| pool::TRIES).unwrap_or(1) {
                        if page.status.is_server_error() {
                            page = self.read_page(&unread).await?;
                        }
                    }
                    pages.0.insert(unread.path, page);
                }
            }
        }
    }

    async fn read_page(&self, Unread { path, is_optional }: &Unread) -> reqwest::Result<Response> {
        self.found.lock().asked_at = Some(Instant::now());
        let request = self.with_key(self.prober.get(self.address.join(path)), None);
        if !is_optional {
            return self.fetch(request, LATE_PROBE_TIMEOUTS * self.probe_timeout).await;
        }
        let missing = Response { status: StatusCode::GATEWAY_TIMEOUT, headers: Default::default(), body: Bytes::new() };
        Ok(self.fetch(request, OPTIONAL_PAGE_TIMEOUT).await.unwrap_or(missing))
    }

    fn log(&self, profile: &Profile) {
        let Profile { engine, promise, model, names, .. } = profile;
        info!(
            pod = &*self.url,
            engine,
            pool = profile.capabilities.is_pool.then_some(true),
            promise = promise.into_str(),
            model = &**model,
            names = names.join(","),
            "Pod identified"
        );
        if profile.hides_models {
            warn!(
                pod = &*self.url,
                "A pod lists its models only with a key, so they cannot be told apart. Give it as --api-key"
            );
        }
    }
}

fn describe(examined: &Examined, was_ready: bool) -> String {
    let words = match examined {
        Ok(Some((_, finding))) => match finding.probe {
            Probe::Ready { .. } | Probe::Paused => "it passes its probes",
            Probe::Leaving => "it is draining or shutting down",
            Probe::NoWorker => "it has no working engine",
            Probe::Loading if was_ready => "it says that it is not ready",
            Probe::Loading => "it is loading",
            Probe::Unclear => "it is a router, and no pod behind it passes a probe",
            _ => "a proxy answers in its place, with 502, 503 or 504",
        },
        Ok(None) => "a server of no known kind answers",
        Err(error) if error.is_timeout() => NO_ANSWER,
        Err(error) => {
            let cause = anyhow::Chain::new(error).last().map(ToString::to_string).unwrap_or_default();
            return format!("a probe failed: {cause}");
        }
    };
    words.into()
}
