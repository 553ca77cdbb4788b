//! Feeds events to the router, from every thread, and passes its effects on. `upstreams` has the probes, `fitness` the
//! trial generations, and `status` what an operator sees and does.

mod fitness;
mod leaving;
mod status;
mod upstreams;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use lastword_policy::{
    pod::Refusal,
    route::{
        Arrival, AttemptId, Command, Conclusion, Effect, Event, Health, Key, Limits, Need, News, OwnTime, Probe,
        RequestId, Router, UpstreamId, View,
    },
};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tracing::info;
pub use upstreams::Listing;

use super::{
    Job,
    catalog::Catalog,
    endpoint::Endpoint,
    upstream::{self, Call, Hints, Server, key_of},
};
use crate::{
    answer::{Failure, code},
    base::telemetry::Metrics,
    process::board::Board,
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
    relays: HashMap<RequestId, Member, ahash::RandomState>,
    endpoints: HashMap<UpstreamId, Arc<Endpoint>>,
    listed: HashMap<Arc<str>, UpstreamId>,
    /// The last that was said of each upstream, until it is forgotten.
    listings: HashMap<UpstreamId, Listing>,
    catalog: Catalog,
    /// Upstreams that the router has found stuck, until somebody asks.
    stuck: BTreeSet<UpstreamId>,
    has_only_other_engines: bool,
    next_upstream: UpstreamId,
}

/// The router's side of a `Registration`.
struct Member {
    commands: mpsc::UnboundedSender<Command>,
    /// The attempt that was last let flow, and how many tokens it has delivered since the router was told.
    flowing: AttemptId,
    flowed: Arc<AtomicU64>,
    /// If its answer may need a resume string.
    call: Weak<Call>,
}

/// A request's place in the router. Dropping it takes the request out.
pub struct Registration {
    id: RequestId,
    flowed: Arc<AtomicU64>,
    pub dispatcher: Arc<Dispatcher>,
    pub commands: mpsc::UnboundedReceiver<Command>,
}

impl Dispatcher {
    pub fn start(limits: Limits, hints: Hints, metrics: Arc<Metrics>, board: Arc<Board>) -> Arc<Self> {
        let shared = Shared {
            router: Router::new(limits),
            clock: OwnTime::default(),
            relays: HashMap::default(),
            endpoints: HashMap::new(),
            listed: HashMap::new(),
            listings: HashMap::new(),
            catalog: Catalog::new(&hints.model_names),
            stuck: BTreeSet::new(),
            has_only_other_engines: false,
            // It seeds an upstream's jitter, which should differ between gateways.
            next_upstream: rand::random::<u32>().into(),
        };
        board.model_names.set(shared.catalog.names());
        let (hints, shared) = (Arc::new(hints), Mutex::new(shared));
        let dispatcher = Arc::new(Self { limits, metrics, board, hints, epoch: Instant::now(), shared });
        dispatcher.board.fleet.get_or_init(|| dispatcher.clone());
        actix::spawn(dispatcher.clone().keep_ticking());
        actix::spawn(dispatcher.clone().keep_digesting());
        dispatcher
    }

    pub fn feed(&self, event: Event) {
        self.feed_locked(&mut self.shared.lock(), event);
    }

    fn feed_locked(&self, shared: &mut Shared, event: Event) {
        let now = shared.clock.advance_to(self.epoch.elapsed());
        // Tokens that flow take no lock. The router hears of them here, before it judges any silence.
        if shared.router.needs_flows_before(&event) {
            let flows: Vec<_> = shared.relays.iter().filter_map(|(id, member)| member.take_flow(*id)).collect();
            flows.into_iter().for_each(|flow| self.handle(shared, flow, now));
        }
        self.handle(shared, event, now);
        self.metrics.held.set(shared.router.held() as f64);
        self.board.held.set(Some(shared.router.held()));
    }

    fn handle(&self, shared: &mut Shared, event: Event, now: Duration) {
        for effect in shared.router.handle(event, now) {
            match effect {
                Effect::Request(id, command) => {
                    let member = shared.relays.get_mut(&id).expect("it leaves the router first");
                    if let Command::Flow(attempt) = command {
                        member.flowing = attempt;
                    }
                    let _ = member.commands.send(command);
                }
                Effect::Probe(id) => shared.endpoints[&id].probe_now.notify_one(),
                Effect::HealthChanged(id, health) => {
                    let reason = shared.reason(id);
                    info!(pod = &*shared.endpoints[&id].url, ?health, reason, "Pod changed");
                    self.board.update_upstream(id, |it| (it.health, it.reason) = (health.into_str().into(), reason));
                    self.metrics.pods_ready.set(shared.router.ready_upstreams() as f64);
                }
                Effect::Stuck(id) => drop(shared.stuck.insert(id)),
                Effect::Paused(pause) => self.metrics.move_pause.observe(pause.as_secs_f64()),
            }
        }
    }

    pub fn arrival(&self, job: &Job) -> Arrival {
        let Job { ref call, rank, goes_by_name, .. } = *job;
        let Call { streamed, kind, ref features, .. } = **call;
        let name = features.model.as_ref().filter(|_| goes_by_name).and_then(|name| self.key_if_known(name));
        let conversation = features.conversation.filter(|_| !self.hints.no_affinity);
        let need = match upstream::pause_of(&call.path) {
            Some((_, false)) => Need::Sleeper,
            _ if call.needs_model => Need::Model,
            _ => Need::Server,
        };
        Arrival {
            streamed,
            may_start_over: !job.takes_tokens && job.checkpoint.is_empty(),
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
    pub fn note_success(&self, id: UpstreamId, endpoint: &Endpoint, call: &Call) {
        if call.needs_model {
            endpoint.note_success();
        }
        let Some((route, begins)) = upstream::pause_of(&call.path).filter(|_| self.hints.is_only_caller) else {
            return;
        };
        endpoint.note_pause(route, begins);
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
            Conclusion::ModelGone => {
                let message = "the weights that began this answer have been replaced, so it cannot go on: ask again";
                Failure::new(code::MODEL_REPLACED, message)
            }
            Conclusion::Unfit(id) => {
                let cause = self.endpoint(id).and_then(|it| it.report().cause).unwrap_or_default();
                Failure::new(code::TRIAL_FAILED, format!("no pod is fit to serve: {cause}"))
            }
            Conclusion::Poison(deaths) => {
                let message = format!("{deaths} pods in a row died as they ran this request, so it is given up");
                Failure::new(code::TOO_MANY_MOVES, message)
            }
            Conclusion::Broken | Conclusion::As(_) | Conclusion::Refused => upstream::pod_lost(),
        }
    }

    pub fn register(self: Arc<Self>, id: RequestId, arrival: Arrival, call: Weak<Call>) -> Registration {
        let ((sender, commands), flowed) = (mpsc::unbounded_channel(), Arc::default());
        let mut shared = self.shared.lock();
        shared.relays.insert(id, Member { commands: sender, flowing: 0, flowed: Arc::clone(&flowed), call });
        self.feed_locked(&mut shared, Event::Arrive(id, arrival));
        drop(shared);
        Registration { id, flowed, dispatcher: self, commands }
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

    async fn keep_ticking(self: Arc<Self>) {
        loop {
            tokio::time::sleep(self.tick()).await;
        }
    }

    fn tick(&self) -> Duration {
        let mut shared = self.shared.lock();
        self.feed_locked(&mut shared, Event::Tick);
        shared.router.next_tick()
    }
}

impl Member {
    fn take_flow(&self, id: RequestId) -> Option<Event> {
        let count = (self.flowed.load(Relaxed) > 0).then(|| self.flowed.swap(0, Relaxed))?;
        Some(Event::Attempt(id, self.flowing, News::Flowed(count)))
    }
}

impl Registration {
    pub fn note_flow(&self, tokens: u64) {
        self.flowed.fetch_add(tokens, Relaxed);
    }

    /// The router hears first of the tokens that came before the event.
    pub fn feed(&self, event: impl FnOnce(RequestId) -> Event) {
        let mut shared = self.dispatcher.shared.lock();
        for event in shared.relays[&self.id].take_flow(self.id).into_iter().chain([event(self.id)]) {
            self.dispatcher.feed_locked(&mut shared, event);
        }
    }
}

impl Shared {
    fn ready(&self) -> impl Iterator<Item = (&Arc<Endpoint>, Arc<Server>)> {
        let is_ready = |id: &UpstreamId| self.router.view(*id).is_some_and(|view| view.health == Health::Ready);
        self.endpoints.iter().filter(move |(id, _)| is_ready(id)).filter_map(|(_, it)| Some((it, it.server()?)))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        let mut shared = self.dispatcher.shared.lock();
        self.dispatcher.feed_locked(&mut shared, Event::Left(self.id));
        shared.relays.remove(&self.id);
    }
}
