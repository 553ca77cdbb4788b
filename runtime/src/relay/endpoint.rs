//! The way to one upstream: its address, the clients that call and probe it, and what the probes have found.

use std::{collections::BTreeSet, pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
use lastword_policy::route::{Probe, ResponseEnd};
use parking_lot::Mutex;
use reqwest::{
    RequestBuilder, StatusCode,
    header::{self, HeaderValue},
};
use tokio::{
    sync::Notify,
    time::{Instant, timeout, timeout_at},
};
use tracing::{info, warn};

use super::{
    sockets::{self, Sockets},
    trial,
    upstream::{
        Call, Finding, Hints, KINDS, Kind, Pages, Profile, Promise, Response, Server, Trial, TrialResult, Unread, Way,
    },
};

/// A probe that is late is still waited for, up to this many times as long, since its answer ends a suspicion.
const LATE_PROBE_TIMEOUTS: u32 = 5;
const OPTIONAL_PAGE_TIMEOUT: Duration = Duration::from_millis(500);
/// The longest page is an engine's metrics.
const MAX_PAGE_BYTES: usize = 8 << 20;
const PROBE_EVERY: Duration = Duration::from_millis(250);
/// vLLM logs each request, and its metrics page takes it milliseconds. A request that fails is what finds a fault first.
const PROBE_OTHERS_EVERY: Duration = Duration::from_secs(1);
/// A dying server fails at once. One that is slower is only busy, which proves nothing either way.
const CANARY_TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_TRIAL_RETRY: Duration = Duration::from_millis(250);
const LAST_TRIAL_RETRY: Duration = Duration::from_secs(30);

const NO_ANSWER: &str = "a probe got no answer in time";

pub struct Endpoint {
    pub url: Arc<str>,
    /// Of a wrapped engine.
    pub grpc_port: Option<u16>,
    pub sockets: Sockets,
    /// Cuts the wait for the next probe short.
    pub probe_now: Notify,
    trial_is_due: Notify,
    prober: reqwest::Client,
    probe_timeout: Duration,
    hints: Arc<Hints>,
    found: Mutex<Found>,
}

/// `None` if it is of no known kind.
type Examined = reqwest::Result<Option<(&'static dyn Kind, Finding)>>;

#[derive(Default)]
struct Found {
    server: Option<Arc<Server>>,
    /// If not, it has been away since, and another program may be there now.
    is_same: bool,
    /// What the server said of itself when its trial fell due, and the result once there is one.
    on_trial: Option<Arc<Server>>,
    trial: Option<Trial>,
    is_trial_due: bool,
    refuses_connections: bool,
    is_unknown: bool,
    /// What the last probe found, in words.
    reason: String,
    /// What the last probe read, and when a page was last asked for.
    pages: Pages,
    asked_at: Option<Instant>,
    /// The routes of the calls that have paused it, and that no call has undone.
    pauses: BTreeSet<&'static str>,
}

impl Endpoint {
    pub fn new(
        url: String,
        grpc_port: Option<u16>,
        hints: Arc<Hints>,
        probe_timeout: Duration,
    ) -> reqwest::Result<Self> {
        let sockets = Sockets::new(&url)?;
        // A busy server's kernel still takes connections and bytes, so these two limits find only one that is cut off.
        let prober = sockets::builder(&url).connect_timeout(probe_timeout * 2 / 3).tcp_user_timeout(probe_timeout);
        let (prober, probe_now, trial_is_due) = (prober.build()?, Notify::new(), Notify::new());
        let (url, found) = (url.into(), Mutex::default());
        Ok(Self { url, grpc_port, sockets, probe_now, trial_is_due, prober, probe_timeout, hints, found })
    }

    pub fn server(&self) -> Option<Arc<Server>> {
        self.found.lock().server.clone()
    }

    pub fn probed_metrics(&self) -> Option<Bytes> {
        self.found.lock().pages.0.get("/metrics").filter(|page| page.status.is_success()).map(|page| page.body.clone())
    }

    pub fn reason(&self) -> String {
        self.found.lock().reason.clone()
    }

    pub fn is_late(&self) -> bool {
        self.found.lock().reason == NO_ANSWER
    }

    pub fn refuses_connections(&self) -> bool {
        self.found.lock().refuses_connections
    }

    pub fn probe_interval(&self) -> Duration {
        if self.same_server().is_some_and(|it| !it.profile.capabilities.is_supervised) {
            PROBE_OTHERS_EVERY
        } else {
            PROBE_EVERY
        }
    }

    fn same_server(&self) -> Option<Arc<Server>> {
        let found = self.found.lock();
        found.server.clone().filter(|_| found.is_same)
    }

    pub fn note_pause(&self, route: &'static str, begins: bool) {
        let pauses = &mut self.found.lock().pauses;
        _ = if begins { pauses.insert(route) } else { pauses.remove(route) };
        self.probe_now.notify_one();
    }

    /// A paused engine's probe may wait for its model.
    fn lateness(found: &Found) -> Probe {
        if found.pauses.is_empty() { Probe::Late } else { Probe::Paused }
    }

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

    async fn probe_once(&self, is_busy: bool) -> Probe {
        let was = self.same_server();
        let mut examined = self.examine(was.as_ref().map(|server| server.kind), is_busy).await;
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
        found.reason = describe(&examined, was.is_some());
        let probe = match examined {
            Ok(Some((kind, Finding { probe, profile: Some(profile) }))) => {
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
        probe
    }

    /// Adds the trial's result to a finding. Another release may be there after an absence, so it is then tried again.
    fn note_trial(&self, found: &mut Found, kind: &'static dyn Kind, finding: &mut Finding) {
        let is_untried =
            |profile: &&Profile| profile.promise == Promise::Untried && !profile.capabilities.is_supervised;
        let Some(profile) = finding.profile.as_ref().filter(is_untried) else { return };
        let says_the_same = |it: &Server| (&it.profile.model, &it.profile.claims) == (&profile.model, &profile.claims);
        let is_new = !found.on_trial.as_deref().is_some_and(says_the_same);
        if is_new || !found.is_same {
            found.trial.take_if(|_| is_new);
            found.on_trial = Some(Arc::new(Server { kind, profile: profile.clone(), additions: Arc::default() }));
            found.is_trial_due = true;
        }
        // A trial is work, so it waits for a pause to end.
        if finding.probe != Probe::Paused && std::mem::take(&mut found.is_trial_due) {
            self.trial_is_due.notify_one();
        }
        found.trial.iter().for_each(|trial| finding.add(trial));
    }

    /// Runs each trial that falls due, and never returns.
    pub async fn keep_trying(&self) {
        let mut retry = None;
        loop {
            let _ = timeout(retry.unwrap_or(Duration::MAX), self.trial_is_due.notified()).await;
            let Some(server) = self.found.lock().on_trial.clone() else { continue };
            let verdict = trial::run(self, server.trial()).await;
            let waited = retry.take();
            match verdict {
                TrialResult::Tried(trial) => self.conclude_trial(&server, trial),
                TrialResult::Later => retry = Some(waited.map_or(FIRST_TRIAL_RETRY, |it| LAST_TRIAL_RETRY.min(2 * it))),
                TrialResult::NeedsKey => {
                    warn!(pod = &*self.url, "A pod cannot be tried without its key. Give that as --api-key");
                }
            }
        }
    }

    fn conclude_trial(&self, server: &Arc<Server>, trial: Trial) {
        let mut found = self.found.lock();
        if found.on_trial.as_ref().is_none_or(|it| !Arc::ptr_eq(it, server)) {
            return;
        }
        let (pod, promise, passed) = (&*self.url, trial.promise().into_str(), Way::list(&trial.passed));
        info!(pod, promise, passed, "Pod tried");
        if !trial.closed.is_empty() {
            let closed = Way::list(&trial.closed);
            warn!(pod, promise, closed, "A pod has failed a way of continuing answers, so they take the next best");
        }
        found.trial = Some(trial);
        self.probe_now.notify_one();
    }

    async fn examine(&self, likely: Option<&'static dyn Kind>, is_busy: bool) -> Examined {
        let mut pages = likely.map(|kind| self.found.lock().pages.reused_by(kind, is_busy)).unwrap_or_default();
        for kind in likely.into_iter().chain(KINDS) {
            loop {
                match kind.examine(&pages, &self.hints) {
                    Ok(Some(finding)) => {
                        self.found.lock().pages = pages;
                        return Ok(Some((kind, finding)));
                    }
                    Ok(None) => break,
                    Err(unread) => {
                        let page = self.read_page(&unread).await?;
                        pages.0.insert(unread.path, page);
                    }
                }
            }
        }
        Ok(None)
    }

    async fn read_page(&self, Unread { path, is_optional }: &Unread) -> reqwest::Result<Response> {
        self.found.lock().asked_at = Some(Instant::now());
        let request = self.with_key(self.prober.get(format!("{}{path}", self.url)), None);
        if !is_optional {
            return self.fetch(request, LATE_PROBE_TIMEOUTS * self.probe_timeout).await;
        }
        let missing = Response { status: StatusCode::GATEWAY_TIMEOUT, headers: Default::default(), body: Bytes::new() };
        Ok(self.fetch(request, OPTIONAL_PAGE_TIMEOUT).await.unwrap_or(missing))
    }

    /// With our own key.
    pub async fn read(&self, url: &str) -> reqwest::Result<Response> {
        self.fetch(self.with_key(self.prober.get(url), None), self.probe_timeout).await
    }

    /// The client's if there is one, or else ours.
    pub(super) fn with_key(&self, request: RequestBuilder, clients: Option<&HeaderValue>) -> RequestBuilder {
        match (clients, &self.hints.api_key) {
            (Some(key), _) => request.header(header::AUTHORIZATION, key),
            (None, Some(key)) => request.bearer_auth(key),
            (None, None) => request,
        }
    }

    /// With a client's key, and never with ours.
    pub async fn read_as(&self, path: &str, key: Option<&HeaderValue>) -> reqwest::Result<Response> {
        let request = self.prober.get(format!("{}{path}", self.url));
        self.fetch(if key.is_some() { self.with_key(request, key) } else { request }, self.probe_timeout).await
    }

    /// A page that is too long counts as empty.
    async fn fetch(&self, mut request: RequestBuilder, patience: Duration) -> reqwest::Result<Response> {
        // An idle connection holds up Triton's exit, and gets 200 from it all the while.
        if self.same_server().is_none_or(|server| !server.profile.capabilities.is_supervised) {
            request = request.header(header::CONNECTION, "close");
        }
        let (mut response, mut body) = (request.timeout(patience).send().await?, Vec::new());
        while let Some(chunk) = response.chunk().await? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_PAGE_BYTES {
                body.clear();
                break;
            }
        }
        Ok(Response { status: response.status(), headers: Default::default(), body: body.into() })
    }

    /// Whether the server can serve a request now. One that has just failed a call is asked as that call's client.
    pub async fn is_sound(&self, failed: Option<&Call>) -> bool {
        let Some(server) = self.server() else { return false };
        for (path, body) in server.kind.canaries(failed.and_then(|call| call.features.model.as_deref())) {
            let request =
                self.sockets.fresh.post(format!("{}{path}", self.url)).header(header::CONTENT_TYPE, "application/json");
            let request = self.with_key(request, failed.and_then(|call| call.headers.get(header::AUTHORIZATION)));
            let response = request.body(body).timeout(CANARY_TIMEOUT).send().await;
            if !response.is_ok_and(|response| !response.status().is_server_error()) {
                return false;
            }
        }
        matches!(self.examine(Some(server.kind), true).await, Ok(Some((_, Finding { profile: Some(_), .. }))))
    }

    fn log(&self, profile: &Profile) {
        let Profile { engine, promise, model, names, .. } = profile;
        info!(
            pod = &*self.url,
            engine,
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
