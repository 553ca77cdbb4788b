//! The way to one upstream: its address, the clients that call and probe it, and what the probes have found.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use lastword_policy::route::Probe;
use parking_lot::Mutex;
use reqwest::{
    RequestBuilder,
    header::{self, HeaderValue},
};
use tokio::{sync::Notify, time::timeout};
use tracing::{info, warn};

use super::{
    trial,
    upstream::{
        Call, Finding, Hints, KINDS, Kind, Pages, Profile, Promise, Response, Server, Trial, TrialResult, Unread, Way,
    },
};
use crate::base::client;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// The longest page is an engine's metrics.
const MAX_PAGE_BYTES: usize = 8 << 20;
const PROBE_EVERY: Duration = Duration::from_millis(250);
/// vLLM logs each request, and its metrics page takes it milliseconds. A request that fails is what finds a fault first.
const PROBE_OTHERS_EVERY: Duration = Duration::from_secs(1);
/// A dying server fails at once. One that is slower is only busy, which proves nothing either way.
const CANARY_TIMEOUT: Duration = Duration::from_secs(10);
const FIRST_TRIAL_RETRY: Duration = Duration::from_millis(250);
const LAST_TRIAL_RETRY: Duration = Duration::from_secs(30);

pub struct Endpoint {
    pub url: Arc<str>,
    pub client: reqwest::Client,
    /// Cuts the wait for the next probe short.
    pub probe_now: Notify,
    trial_is_due: Notify,
    prober: reqwest::Client,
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
    refuses_connections: bool,
    is_unknown: bool,
    /// What the last probe found, in words.
    reason: String,
    /// Its `/metrics`, if the last probe read that.
    metrics: Option<Bytes>,
}

impl Endpoint {
    pub fn new(url: String, hints: Arc<Hints>, probe_timeout: Duration) -> reqwest::Result<Self> {
        let builder = || client::builder(&url).redirect(reqwest::redirect::Policy::none());
        // With no pool, a connection that breaks is one that the request did reach.
        let client = builder().pool_max_idle_per_host(0).connect_timeout(CONNECT_TIMEOUT).build()?;
        let prober = builder().timeout(probe_timeout).build()?;
        let (probe_now, trial_is_due) = (Notify::new(), Notify::new());
        Ok(Self { url: url.into(), client, probe_now, trial_is_due, prober, hints, found: Mutex::default() })
    }

    pub fn server(&self) -> Option<Arc<Server>> {
        self.found.lock().server.clone()
    }

    pub fn probed_metrics(&self) -> Option<Bytes> {
        self.found.lock().metrics.clone()
    }

    pub fn reason(&self) -> String {
        self.found.lock().reason.clone()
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

    pub async fn probe(&self) -> Probe {
        // A connection that is reset may be one that a dying server had just taken. Its next is refused.
        let first = self.probe_once().await;
        if first == Probe::Unclear { self.probe_once().await } else { first }
    }

    async fn probe_once(&self) -> Probe {
        let was = self.same_server();
        let mut examined = self.examine(was.as_ref().map(|server| server.kind)).await;
        let mut found = self.found.lock();
        found.refuses_connections = examined.as_ref().is_err_and(|error| error.is_connect() && !error.is_timeout());
        found.reason = describe(&examined, was.is_some());
        if let Ok(Some((kind, finding))) = &mut examined {
            self.note_trial(&mut found, *kind, finding);
        }
        let probe = match examined {
            Ok(Some((kind, Finding { probe, profile: Some(profile) }))) => {
                if found.server.as_ref().is_none_or(|server| server.profile != profile) {
                    let was =
                        found.server.as_ref().map(|it| (&it.profile.engine, &it.profile.model, &it.profile.names));
                    if was != Some((&profile.engine, &profile.model, &profile.names)) {
                        self.log(&profile);
                    }
                    found.server = Some(Arc::new(Server { kind, profile }));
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
            Err(error) if error.is_connect() || error.is_timeout() => Probe::Unreachable,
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
            found.on_trial = Some(Arc::new(Server { kind, profile: profile.clone() }));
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

    async fn examine(&self, likely: Option<&'static dyn Kind>) -> Examined {
        let mut pages = Pages::default();
        for kind in likely.into_iter().chain(KINDS) {
            loop {
                match kind.examine(&pages, &self.hints) {
                    Ok(Some(finding)) => {
                        let metrics = pages.0.remove("/metrics").filter(|page| page.status.is_success());
                        self.found.lock().metrics = metrics.map(|page| page.body);
                        return Ok(Some((kind, finding)));
                    }
                    Ok(None) => break,
                    Err(Unread(path)) => {
                        let page = self.read(&format!("{}{path}", self.url)).await?;
                        pages.0.insert(path, page);
                    }
                }
            }
        }
        Ok(None)
    }

    /// With our own key.
    pub async fn read(&self, url: &str) -> reqwest::Result<Response> {
        self.fetch(self.with_key(self.prober.get(url), None)).await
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
        self.fetch(if key.is_some() { self.with_key(request, key) } else { request }).await
    }

    /// A page that is too long counts as empty.
    async fn fetch(&self, mut request: RequestBuilder) -> reqwest::Result<Response> {
        // An idle connection holds up Triton's exit, and gets 200 from it all the while.
        if self.same_server().is_none_or(|server| !server.profile.capabilities.is_supervised) {
            request = request.header(header::CONNECTION, "close");
        }
        let (mut response, mut body) = (request.send().await?, Vec::new());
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
                self.client.post(format!("{}{path}", self.url)).header(header::CONTENT_TYPE, "application/json");
            let request = self.with_key(request, failed.and_then(|call| call.headers.get(header::AUTHORIZATION)));
            let response = request.body(body).timeout(CANARY_TIMEOUT).send().await;
            if !response.is_ok_and(|response| !response.status().is_server_error()) {
                return false;
            }
        }
        matches!(self.examine(Some(server.kind)).await, Ok(Some((_, Finding { profile: Some(_), .. }))))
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
            Probe::Ready { .. } => "it passes its probes",
            Probe::Leaving => "it is draining or shutting down",
            Probe::NoWorker => "it has no working engine",
            Probe::Loading if was_ready => "it says that it is not ready",
            Probe::Loading => "it is loading",
            Probe::Unreachable | Probe::Unclear => "a proxy answers in its place, with 502, 503 or 504",
        },
        Ok(None) => "a server of no known kind answers",
        Err(error) if error.is_timeout() => "a probe got no answer in time",
        Err(error) => {
            let cause = anyhow::Chain::new(error).last().map(ToString::to_string).unwrap_or_default();
            return format!("a probe failed: {cause}");
        }
    };
    words.into()
}
