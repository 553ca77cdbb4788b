//! Feeds events to the router, from every thread, and passes its effects on. It also owns the probes and the ticks.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::{sync::mpsc, time::timeout};
use tracing::{info, warn};

use super::endpoint::Endpoint;
use crate::{
    route::{Arrival, Command, Effect, Event, Limits, RequestId, Router, UpstreamId},
    telemetry::Metrics,
};

const PROBE_EVERY: Duration = Duration::from_millis(250);

pub struct Dispatcher {
    pub limits: Limits,
    pub metrics: Arc<Metrics>,
    epoch: Instant,
    /// Effects are passed on under the lock, which is what keeps each request's commands in order.
    shared: Mutex<Shared>,
}

struct Shared {
    router: Router,
    relays: HashMap<RequestId, mpsc::UnboundedSender<Command>>,
    endpoints: HashMap<UpstreamId, Arc<Endpoint>>,
    listed: HashMap<String, UpstreamId>,
    next_upstream: UpstreamId,
}

/// A request's place in the router. Dropping it takes the request out.
pub struct Registration {
    pub id: RequestId,
    pub dispatcher: Arc<Dispatcher>,
    pub commands: mpsc::UnboundedReceiver<Command>,
}

impl Dispatcher {
    pub fn start(limits: Limits, metrics: Arc<Metrics>) -> Arc<Self> {
        let shared = Shared {
            router: Router::new(limits),
            relays: HashMap::new(),
            endpoints: HashMap::new(),
            listed: HashMap::new(),
            // It seeds an upstream's jitter, which should differ between gateways.
            next_upstream: rand::random::<u32>().into(),
        };
        let dispatcher = Arc::new(Self { limits, metrics, epoch: Instant::now(), shared: Mutex::new(shared) });
        actix::spawn(dispatcher.clone().keep_ticking());
        dispatcher
    }

    pub fn feed(&self, event: Event) {
        self.feed_locked(&mut self.shared.lock(), event);
    }

    fn feed_locked(&self, shared: &mut Shared, event: Event) {
        let changes_fleet = matches!(event, Event::Probed(..) | Event::Unlisted(_));
        for effect in shared.router.handle(event, self.epoch.elapsed()) {
            match effect {
                Effect::Request(id, command) => drop(shared.relays[&id].send(command)),
                Effect::Probe(id) => shared.endpoints[&id].probe_now.notify_one(),
                Effect::HealthChanged(id, health) => info!(pod = shared.endpoints[&id].url, ?health, "Pod changed"),
                Effect::Paused(pause) => self.metrics.move_pause.observe(pause.as_secs_f64()),
            }
        }
        self.metrics.gateway.held.set(shared.router.held() as f64);
        if changes_fleet {
            self.metrics.gateway.pods_ready.set(shared.router.ready_upstreams() as f64);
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
    pub(super) fn endpoint(&self, id: UpstreamId) -> Option<Arc<Endpoint>> {
        self.shared.lock().endpoints.get(&id).cloned()
    }

    /// Replaces the list of upstreams.
    pub fn list(self: &Arc<Self>, urls: BTreeSet<String>) {
        let known = self.shared.lock().listed.clone();
        for (url, &id) in known.iter().filter(|(url, _)| !urls.contains(*url)) {
            self.shared.lock().listed.remove(url);
            self.feed(Event::Unlisted(id));
        }
        for url in urls.into_iter().filter(|url| !known.contains_key(url)) {
            // Not under the lock, since it may read certificates from a disk.
            match Endpoint::new(url, self.limits.silence_timeout) {
                Ok(endpoint) => self.add(Arc::new(endpoint)),
                Err(error) => warn!(%error, "A pod cannot be called"),
            }
        }
    }

    fn add(self: &Arc<Self>, endpoint: Arc<Endpoint>) {
        let mut shared = self.shared.lock();
        shared.next_upstream += 1;
        let id = shared.next_upstream;
        shared.listed.insert(endpoint.url.clone(), id);
        shared.endpoints.insert(id, endpoint.clone());
        self.feed_locked(&mut shared, Event::Listed(id));
        actix::spawn(self.clone().keep_probing(id, endpoint));
    }

    async fn keep_probing(self: Arc<Self>, id: UpstreamId, endpoint: Arc<Endpoint>) {
        while self.shared.lock().router.knows(id) {
            self.feed(Event::Probed(id, endpoint.probe().await));
            let _ = timeout(PROBE_EVERY, endpoint.probe_now.notified()).await;
        }
        self.shared.lock().endpoints.remove(&id);
    }

    async fn keep_ticking(self: Arc<Self>) {
        loop {
            self.feed(Event::Tick);
            let wait = self.shared.lock().router.next_tick();
            tokio::time::sleep(wait).await;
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
