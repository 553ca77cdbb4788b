//! The way to one upstream: its address, the clients that call and probe it, and what the probes have found.

mod examining;
mod pooling;
mod probing;
mod sampling;
mod trying;

use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use bytes::Bytes;
use lastword_policy::route::Key;
use parking_lot::Mutex;
use reqwest::{
    RequestBuilder,
    header::{self, HeaderMap, HeaderValue},
};
use tokio::{
    sync::{Notify, OwnedSemaphorePermit, Semaphore, watch},
    time::Instant,
};

use super::{
    checkup::Checkup,
    headers,
    sockets::{self, Sockets},
    upstream::{Call, Finding, Hints, Pages, Response, Server, Trial},
};
use crate::base::{
    keys::Identity,
    offload,
    secret::{Address, ExposeSecret},
};

/// The longest page is an engine's metrics.
const MAX_PAGE_BYTES: usize = 8 << 20;
const PROBE_EVERY: Duration = Duration::from_millis(250);
/// vLLM logs each request, and its metrics page takes it milliseconds. A request that fails is what finds a fault first.
const PROBE_OTHERS_EVERY: Duration = Duration::from_secs(1);
/// A dying server fails at once. One that is slower is only busy, which proves nothing either way.
const CANARY_TIMEOUT: Duration = Duration::from_secs(10);
const PREPARING_BYTES: usize = 4 << 20;
/// Its pods tokenise side by side.
const TIMES_AS_MANY_IN_A_POOL: usize = 4;

pub struct Endpoint {
    /// For people. Calls go to `address`.
    pub url: Arc<str>,
    pub address: Address,
    /// Of a wrapped engine.
    pub grpc_port: Option<u16>,
    pub sockets: Sockets,
    /// Cuts the wait for the next probe short.
    pub probe_now: Notify,
    trial_is_due: Notify,
    census_is_due: Notify,
    last_census: watch::Sender<Option<sampling::Taken>>,
    /// In bytes of bodies: see `room_to_prepare`.
    preparing: Arc<Semaphore>,
    /// It has had a request for its model since the last probe.
    is_used: AtomicBool,
    prober: reqwest::Client,
    probe_timeout: Duration,
    pub(super) hints: Arc<Hints>,
    found: Mutex<Found>,
}

#[derive(Default)]
struct Found {
    server: Option<Arc<Server>>,
    /// If it is a router.
    pool: Option<Box<pooling::Pool>>,
    /// If not, it has been away since, and another program may be there now.
    is_same: bool,
    /// What the server said of itself when its trial fell due, and the result once there is one.
    on_trial: Option<Arc<Server>>,
    trial: Option<Trial>,
    is_trial_due: bool,
    checkup: Checkup,
    tokenizer: Option<Key>,
    /// Probes in a row that no server has answered.
    misses: u32,
    /// Whether the last probe found it loading, and how often it has gone from there without having been ready.
    is_loading: bool,
    failed_starts: u32,
    /// Counts the servers that have been at this address.
    life: u64,
    /// That of a client whose request has failed, until a trial has shown whether every request does.
    borrowed_key: Option<HeaderValue>,
    errors: u64,
    last_error: Option<(String, Instant)>,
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
        address: Address,
        grpc_port: Option<u16>,
        hints: Arc<Hints>,
        probe_timeout: Duration,
    ) -> reqwest::Result<Self> {
        let url = address.shown.clone();
        let sockets = Sockets::new(&url)?;
        // A busy server's kernel still takes connections and bytes, so these two limits find only one that is cut off.
        let prober = sockets::builder(&url).connect_timeout(probe_timeout * 2 / 3).tcp_user_timeout(probe_timeout);
        let (prober, probe_now, trial_is_due) = (prober.build()?, Notify::new(), Notify::new());
        let (found, is_used) = Default::default();
        Ok(Self {
            url,
            address,
            grpc_port,
            sockets,
            probe_now,
            trial_is_due,
            census_is_due: Notify::new(),
            last_census: watch::Sender::default(),
            preparing: Semaphore::new(PREPARING_BYTES).into(),
            is_used,
            prober,
            probe_timeout,
            hints,
            found,
        })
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

    pub fn refuses_connections(&self) -> bool {
        self.found.lock().refuses_connections
    }

    pub fn probe_interval(&self) -> Duration {
        let is_of_others = self.same_server().is_some_and(|it| !it.profile.capabilities.is_supervised);
        if self.with_pool(|pool| !pool.is_failing()).unwrap_or(is_of_others) { PROBE_OTHERS_EVERY } else { PROBE_EVERY }
    }

    /// A stock engine's continuation holds its prompt several times over while it is prepared. So only a few large
    /// ones are at a time, which costs little, since the engine tokenises them one by one.
    pub async fn room_to_prepare(&self, body_bytes: usize, is_pool: bool) -> Option<OwnedSemaphorePermit> {
        let share = body_bytes.checked_sub(offload::SMALL)? / if is_pool { TIMES_AS_MANY_IN_A_POOL } else { 1 };
        self.preparing.clone().acquire_many_owned(share.min(PREPARING_BYTES) as u32).await.ok()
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

    /// With our own key.
    pub async fn read(&self, url: &str) -> reqwest::Result<Response> {
        self.fetch(self.with_key(self.prober.get(url), None), self.probe_timeout).await
    }

    /// The client's if there is one, or else ours.
    pub(super) fn with_key(&self, request: RequestBuilder, clients: Option<&HeaderValue>) -> RequestBuilder {
        match (clients, self.hints.engine_key.clone().or_else(|| self.hints.keys.any_key())) {
            (Some(key), _) => request.header(header::AUTHORIZATION, key),
            (None, Some(key)) => request.bearer_auth(key.expose_secret()),
            (None, None) => request,
        }
    }

    /// A request's headers, with what this upstream needs to know of who sent it.
    pub fn headers_for(&self, mut headers: HeaderMap, identity: &Identity) -> HeaderMap {
        let (keys, is_named) = (&self.hints.keys, identity.account.as_ref().is_some_and(|it| it.is_named));
        // An engine cannot read the file, so it gets its own key for any that is there.
        if let Some(key) = self.hints.engine_key.clone().filter(|_| is_named).or_else(|| keys.successor(identity)) {
            headers::set_key(&mut headers, &key);
        }
        if self.server().is_some_and(|server| server.profile.capabilities.is_supervised) {
            for (name, value) in keys.headers_for_pod(identity) {
                headers.insert(name, value.try_into().expect("it is hex"));
            }
        }
        headers
    }

    /// With a client's key, and never with ours.
    pub async fn read_as(&self, path: &str, key: Option<&HeaderValue>) -> reqwest::Result<Response> {
        let request = self.prober.get(self.address.join(path));
        self.fetch(if key.is_some() { self.with_key(request, key) } else { request }, self.probe_timeout).await
    }

    /// A page that is too long counts as empty.
    pub(super) async fn fetch(&self, mut request: RequestBuilder, patience: Duration) -> reqwest::Result<Response> {
        // An idle connection holds up Triton's exit, and gets 200 from it all the while.
        if self.same_server().is_none_or(|server| !server.profile.capabilities.is_supervised) {
            request = request.header(header::CONNECTION, "close");
        }
        let (mut response, mut body) = (request.timeout(patience).send().await?, Vec::new());
        let headers =
            response.headers().get(header::SERVER).map(|it| (header::SERVER, HeaderValue::from_bytes(it.as_bytes())));
        let headers = headers.into_iter().filter_map(|(name, value)| Some((name, value.ok()?))).collect();
        while let Some(chunk) = response.chunk().await? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_PAGE_BYTES {
                body.clear();
                break;
            }
        }
        Ok(Response { status: response.status(), headers, body: body.into() })
    }

    /// Whether the server can serve a request now. One that has just failed a call is asked as that call's client.
    pub async fn is_sound(&self, failed: Option<&Call>) -> bool {
        let Some(server) = self.server() else { return false };
        let model = failed.and_then(|call| call.features.model.as_deref());
        for (path, body) in server.kind.canaries(&server.profile, model) {
            let request =
                self.sockets.fresh.post(self.address.join(path)).header(header::CONTENT_TYPE, "application/json");
            let headers = failed.map(|call| self.headers_for(call.headers.clone(), &call.identity));
            let request = self.with_key(request, headers.as_ref().and_then(|it| it.get(header::AUTHORIZATION)));
            let response = request.body(body).timeout(CANARY_TIMEOUT).send().await;
            if !response.is_ok_and(|response| !response.status().is_server_error()) {
                return false;
            }
        }
        server.profile.capabilities.is_pool
            || matches!(self.examine(Some(server.kind), true).await, Ok(Some((_, Finding { profile: Some(_), .. }))))
    }
}
