//! Feeds events to the router, from every thread, and passes its effects on. It also owns the probes and the ticks.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Instant,
};

use lastword_policy::{
    pod::Refusal,
    route::{
        Arrival, Command, Conclusion, Effect, Event, Health, Key, Limits, Need, OwnTime, Probe, Rank, RequestId,
        Router, UpstreamId, View,
    },
};
use parking_lot::Mutex;
use tokio::{sync::mpsc, time::timeout};
use tracing::{info, warn};

use super::{
    catalog::Catalog,
    endpoint::Endpoint,
    upstream::{self, Call, Hints, Server, key_of, sorted_keys},
};
use crate::{
    answer::{Failure, code},
    base::{secret::Address, telemetry::Metrics},
    process::board::{Board, PodStatus},
};

pub struct Dispatcher {
    pub limits: Limits,
    pub metrics: Arc<Metrics>,
    pub(super) board: Arc<Board>,
    pub hints: Arc<Hints>,
    epoch: Instant,
    /// Effects are passed on under the lock, which is what keeps each request's commands in order.
    shared: Mutex<Shared>,
}

struct Shared {
    router: Router,
    clock: OwnTime,
    relays: HashMap<RequestId, mpsc::UnboundedSender<Command>>,
    endpoints: HashMap<UpstreamId, Arc<Endpoint>>,
    listed: HashMap<Arc<str>, (UpstreamId, bool)>,
    catalog: Catalog,
    /// Upstreams that the router has found stuck, until somebody asks.
    stuck: BTreeSet<UpstreamId>,
    has_only_other_engines: bool,
    next_upstream: UpstreamId,
}

/// A request's place in the router. Dropping it takes the request out.
pub struct Registration {
    pub id: RequestId,
    pub dispatcher: Arc<Dispatcher>,
    pub commands: mpsc::UnboundedReceiver<Command>,
}

impl Dispatcher {
    pub fn start(limits: Limits, hints: Hints, metrics: Arc<Metrics>, board: Arc<Board>) -> Arc<Self> {
        let shared = Shared {
            router: Router::new(limits),
            clock: OwnTime::default(),
            relays: HashMap::new(),
            endpoints: HashMap::new(),
            listed: HashMap::new(),
            catalog: Catalog::new(&hints.model_names),
            stuck: BTreeSet::new(),
            has_only_other_engines: false,
            // It seeds an upstream's jitter, which should differ between gateways.
            next_upstream: rand::random::<u32>().into(),
        };
        *board.model_names.lock() = shared.catalog.names();
        let (hints, shared) = (Arc::new(hints), Mutex::new(shared));
        let dispatcher = Arc::new(Self { limits, metrics, board, hints, epoch: Instant::now(), shared });
        actix::spawn(dispatcher.clone().keep_ticking());
        dispatcher
    }

    pub fn feed(&self, event: Event) {
        self.feed_locked(&mut self.shared.lock(), event);
    }

    fn feed_locked(&self, shared: &mut Shared, event: Event) {
        let now = shared.clock.advance_to(self.epoch.elapsed());
        for effect in shared.router.handle(event, now) {
            match effect {
                Effect::Request(id, command) => drop(shared.relays[&id].send(command)),
                Effect::Probe(id) => shared.endpoints[&id].probe_now.notify_one(),
                Effect::HealthChanged(id, health) => {
                    info!(pod = &*shared.endpoints[&id].url, ?health, reason = shared.reason(id), "Pod changed");
                    self.board.set_health(id, health, shared.reason(id));
                    self.metrics.pods_ready.set(shared.router.ready_upstreams() as f64);
                }
                Effect::Stuck(id) => drop(shared.stuck.insert(id)),
                Effect::Paused(pause) => self.metrics.move_pause.observe(pause.as_secs_f64()),
            }
        }
        self.metrics.held.set(shared.router.held() as f64);
        *self.board.held.lock() = Some(shared.router.held());
    }

    /// With `goes_by_name`, only upstreams that have the model that it names are asked.
    pub fn arrival(&self, call: &Call, rank: Rank, goes_by_name: bool) -> Arrival {
        let Call { streamed, kind, ref features, .. } = *call;
        let name = features.model.as_ref().filter(|_| goes_by_name).and_then(|name| self.key_if_known(name));
        let conversation = features.conversation.filter(|_| !self.hints.no_affinity);
        let need = match upstream::pause_of(&call.path) {
            Some((_, false)) => Need::Sleeper,
            _ if call.needs_model => Need::Model,
            _ => Need::Server,
        };
        Arrival {
            streamed,
            rank,
            owner: call.identity.owner,
            kind,
            name,
            conversation,
            bytes: call.body.bytes.len(),
            need,
        }
    }

    /// For a call that has succeeded. Some engines do not say that they are paused, but where every call comes through
    /// us, we know. The router must too, before the caller can send another.
    pub fn note_success(&self, id: UpstreamId, call: &Call) {
        let Some((route, begins)) = upstream::pause_of(&call.path).filter(|_| self.hints.is_only_caller) else {
            return;
        };
        self.endpoint(id).inspect(|endpoint| endpoint.note_pause(route, begins));
        if begins {
            self.feed(Event::Probed(id, Probe::Paused));
        }
    }

    pub fn key_if_known(&self, name: &str) -> Option<Key> {
        self.shared.lock().catalog.knows(name).then(|| key_of(name))
    }

    /// For a request that the router has given up.
    pub fn failure(&self, conclusion: Conclusion, has_begun: bool) -> Failure {
        match conclusion {
            Conclusion::TooManyHeld => Failure::counted(Refusal::Full, &self.metrics),
            Conclusion::NoUpstream => {
                let wanted = if has_begun { "with this answer's model " } else { "" };
                let patience = self.limits.hold_timeout;
                Failure::new(code::NO_POD, format!("no pod {wanted}took the request within {patience:?}"))
            }
            Conclusion::Poison(deaths) => {
                let message = format!("{deaths} pods in a row died as they ran this request, so it is given up");
                Failure::new(code::TOO_MANY_MOVES, message)
            }
            Conclusion::Broken | Conclusion::As(_) | Conclusion::Refused => upstream::pod_lost(),
        }
    }

    pub fn register(self: Arc<Self>, id: RequestId, arrival: Arrival) -> Registration {
        let (sender, commands) = mpsc::unbounded_channel();
        let mut shared = self.shared.lock();
        shared.relays.insert(id, sender);
        self.feed_locked(&mut shared, Event::Arrive(id, arrival));
        drop(shared);
        Registration { id, dispatcher: self, commands }
    }

    /// `None` if the router has forgotten it since it gave the command. It has then closed that attempt too.
    pub fn endpoint(&self, id: UpstreamId) -> Option<Arc<Endpoint>> {
        self.shared.lock().endpoints.get(&id).cloned()
    }

    pub fn view(&self, id: UpstreamId) -> Option<View> {
        self.shared.lock().router.view(id)
    }

    pub fn model_names(&self) -> Vec<String> {
        self.shared.lock().catalog.names()
    }

    /// Whether the name is known, and no ready upstream has it.
    pub fn is_away(&self, name: &str) -> bool {
        let shared = self.shared.lock();
        shared.catalog.knows(name) && !shared.ready().any(|(_, it)| it.profile.names.iter().any(|it| it == name))
    }

    /// The ready upstreams, in groups that would list the same models. One that tells no names is a group of its own.
    pub fn by_model(&self) -> Vec<Vec<Arc<Endpoint>>> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (endpoint, server) in self.shared.lock().ready() {
            let (names, model) = (server.profile.names.clone(), server.profile.model.clone());
            let alone = names.is_empty().then(|| endpoint.url.clone());
            groups.entry((names, model, alone)).or_default().push(endpoint.clone());
        }
        groups.into_values().collect()
    }

    pub fn take_stuck(&self, id: UpstreamId) -> bool {
        self.shared.lock().stuck.remove(&id)
    }

    /// Whether none of the upstreams has our own engine. While none is known, the last that were decide.
    pub fn has_only_other_engines(&self) -> bool {
        self.shared.lock().has_only_other_engines
    }

    fn note_engines(&self) {
        let mut shared = self.shared.lock();
        let servers = shared.endpoints.values().filter_map(|endpoint| endpoint.server());
        let only_others = servers.map(|server| !server.profile.has_our_routes).min();
        shared.has_only_other_engines = only_others.unwrap_or(shared.has_only_other_engines);
    }

    /// Replaces the list of upstreams. Each comes with whether it may be given requests.
    pub fn list(self: &Arc<Self>, addresses: impl IntoIterator<Item = (Address, bool)>) {
        let urls: BTreeMap<_, _> = addresses.into_iter().map(|it| (it.0.shown.clone(), it)).collect();
        let known = self.shared.lock().listed.clone();
        for (url, &(id, _)) in known.iter().filter(|(url, _)| !urls.contains_key(*url)) {
            self.shared.lock().listed.remove(url);
            self.feed(Event::Unlisted(id));
        }
        for (url, (address, is_ready)) in urls {
            let added = || self.add(address, None).inspect_err(|error| warn!(%error, "A pod cannot be called")).ok();
            let Some((id, was_ready)) = known.get(&url).copied().or_else(|| Some((added()?, true))) else { continue };
            if is_ready != was_ready {
                self.feed(Event::Cordoned(id, !is_ready));
            }
            self.shared.lock().listed.insert(url, (id, is_ready));
        }
    }

    /// It is probed until it has been unlisted and has no request left.
    pub fn add(self: &Arc<Self>, address: Address, grpc_port: Option<u16>) -> reqwest::Result<UpstreamId> {
        // Not under the lock, since it may read certificates from a disk.
        let endpoint = Arc::new(Endpoint::new(address, grpc_port, self.hints.clone(), self.limits.silence_timeout)?);
        let mut shared = self.shared.lock();
        shared.next_upstream += 1;
        let id = shared.next_upstream;
        shared.endpoints.insert(id, endpoint.clone());
        self.feed_locked(&mut shared, Event::Listed(id, key_of(&*endpoint.url)));
        actix::spawn(self.clone().keep_probing(id, endpoint));
        Ok(id)
    }

    async fn keep_probing(self: Arc<Self>, id: UpstreamId, endpoint: Arc<Endpoint>) {
        let (mut had, tried) = (Vec::new(), endpoint.clone());
        let trials = actix::spawn(async move { tried.keep_trying().await });
        loop {
            let (was_known, is_busy) = (endpoint.server().is_some(), self.view(id).is_some_and(|it| it.attempts > 0));
            let mut probe = endpoint.probe(is_busy, |late| self.feed(Event::Probed(id, late))).await;
            if !was_known {
                self.note_engines();
            }
            let server = endpoint.server();
            let profile = server.as_ref().map(|server| &server.profile);
            let mut names = profile.map(|it| it.names.clone()).unwrap_or_default();
            if let Probe::Ready { names: keys, .. } = &mut probe {
                self.note_names(&std::mem::replace(&mut had, names.clone()), &names);
                if profile.is_some_and(|it| it.takes_any_name && !it.names.is_empty()) {
                    names.extend(self.other_names_for(&had));
                    *keys = sorted_keys(&names);
                }
            } else if probe == Probe::Paused {
                self.note_names(&std::mem::replace(&mut had, names.clone()), &names);
            } else if !matches!(probe, Probe::Late | Probe::Unsent) {
                had.clear();
            }
            self.feed(Event::Probed(id, probe));
            let Some(view) = self.view(id) else { break };
            let status = PodStatus {
                url: endpoint.url.to_string(),
                health: view.health.into_str().into(),
                reason: self.shared.lock().reason(id),
                running: view.attempts,
                load: view.load,
                names,
                engine: profile.map(|it| it.engine.clone()),
                promise: profile.map(|it| it.promise),
                passed: profile.map(|it| it.trial.passed.clone()).unwrap_or_default(),
                closed: profile.map(|it| it.trial.closed.clone()).unwrap_or_default(),
                model: profile.map(|it| it.model.to_string()),
            };
            self.show(id, Some(status));
            let _ = timeout(endpoint.probe_interval(), endpoint.probe_now.notified()).await;
        }
        info!(pod = &*endpoint.url, "Pod removed");
        trials.abort();
        self.show(id, None);
        let mut shared = self.shared.lock();
        shared.endpoints.remove(&id);
        shared.stuck.remove(&id);
        drop(shared);
        self.note_engines();
    }

    fn show(&self, id: UpstreamId, status: Option<PodStatus>) {
        self.board.set_upstream(id, status);
        self.metrics.pods_with_closed_ways.set(self.board.upstreams_with_closed_ways() as f64);
    }

    fn note_names(&self, had: &[String], names: &[String]) {
        let catalog = &mut self.shared.lock().catalog;
        catalog.note(had, names, self.epoch.elapsed());
        *self.board.model_names.lock() = catalog.names();
    }

    /// The known names that no listed upstream has, which an engine that takes any name then serves: an alias, or its
    /// name before an upgrade. There are none if the operator has shown that they are other models.
    fn other_names_for(&self, own: &[String]) -> Vec<String> {
        if self.hints.has_several_services || own.iter().any(|name| self.hints.model_names.contains(name)) {
            return Vec::new();
        }
        let shared = self.shared.lock();
        let servers: Vec<_> = shared.endpoints.values().filter_map(|endpoint| endpoint.server()).collect();
        let mut names = shared.catalog.names();
        names.retain(|name| !servers.iter().any(|server| server.profile.names.contains(name)));
        names
    }

    async fn keep_ticking(self: Arc<Self>) {
        loop {
            self.feed(Event::Tick);
            let wait = self.shared.lock().router.next_tick();
            tokio::time::sleep(wait).await;
        }
    }
}

impl Shared {
    fn ready(&self) -> impl Iterator<Item = (&Arc<Endpoint>, Arc<Server>)> {
        let is_ready = |id: &UpstreamId| self.router.view(*id).is_some_and(|view| view.health == Health::Ready);
        self.endpoints.iter().filter(move |(id, _)| is_ready(id)).filter_map(|(_, it)| Some((it, it.server()?)))
    }

    /// Why an upstream has the health that it has.
    fn reason(&self, id: UpstreamId) -> String {
        match self.router.view(id) {
            Some(View { health: Health::Leaving, is_withdrawn: true, .. }) => {
                "it is terminating, is not ready in Kubernetes, or has been taken out of service".into()
            }
            Some(View { health: Health::Ready, .. }) if self.endpoints[&id].is_late() => {
                "it is responding, though late for its probes".into()
            }
            Some(View { health: Health::Paused, .. }) => "it has been paused, or put to sleep".into(),
            _ => self.endpoints[&id].reason(),
        }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let mut shared = self.dispatcher.shared.lock();
        self.dispatcher.feed_locked(&mut shared, Event::Left(self.id));
        shared.relays.remove(&self.id);
    }
}
