//! The list of upstreams, and the task that probes each.

use std::{collections::BTreeMap, sync::Arc};

use lastword_policy::route::{Event, Health, Key, Probe, UpstreamId};
use tokio::time::timeout;
use tracing::{info, warn};

use super::{Dispatcher, fitness::Examiner};
use crate::{
    base::secret::Address,
    relay::{
        Endpoint,
        upstream::{key_of, sorted_keys},
    },
};

const PROBED_IN_A_TURN: usize = 128;
const MOST_TURNS: usize = 5;

/// What is known of an upstream from outside.
#[derive(Clone)]
pub struct Listing {
    pub address: Address,
    /// If not, it gets no request, but is probed and tried.
    pub is_ready: bool,
    pub name: Option<String>,
    pub node: Option<String>,
    /// The same for pods of one template.
    pub cohort: Option<Key>,
}

impl From<Address> for Listing {
    fn from(address: Address) -> Self {
        Self { address, is_ready: true, name: None, node: None, cohort: None }
    }
}

impl Dispatcher {
    /// Replaces the list. Those that come are told of before those that go, so that the router sees who replaces whom.
    pub fn list(self: &Arc<Self>, listings: impl IntoIterator<Item = Listing>) {
        let mut listings: Vec<_> = listings.into_iter().collect();
        listings.sort_by_key(|it| !it.is_ready);
        let mut listed = BTreeMap::new();
        for listing in listings {
            let url = listing.address.shown.clone();
            let known = listed.get(&url).copied().or_else(|| self.shared.lock().listed.get(&url).copied());
            let added =
                || self.add(listing.address.clone(), None).inspect_err(|error| warn!(%error, "A pod cannot be called"));
            let Some(id) = known.or_else(|| added().ok()) else { continue };
            listed.entry(url).or_insert_with(|| {
                self.relist(id, listing);
                id
            });
        }
        let mut shared = self.shared.lock();
        let before = std::mem::replace(&mut shared.listed, listed.into_iter().collect());
        for (url, id) in before {
            if !shared.listed.contains_key(&url) {
                self.feed_locked(&mut shared, Event::Unlisted(id));
            }
        }
    }

    fn relist(&self, id: UpstreamId, listing: Listing) {
        let (mut shared, Listing { is_ready, cohort, .. }) = (self.shared.lock(), listing.clone());
        let was = shared.listings.insert(id, listing).map_or((true, None), |it| (it.is_ready, it.cohort));
        let in_cohort = cohort.filter(|_| cohort != was.1).map(|cohort| Event::InCohort(id, cohort));
        for event in in_cohort.into_iter().chain((is_ready != was.0).then_some(Event::Cordoned(id, !is_ready))) {
            self.feed_locked(&mut shared, event);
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
        let tokens = self.metrics.trial_tokens.clone();
        let dispatcher = self.clone();
        let in_flight = move || dispatcher.view(id).map_or(0, |it| it.attempts);
        let trials =
            actix::spawn(async move { tokio::join!(tried.keep_trying(), tried.keep_sampling(&tokens, in_flight)) });
        let mut examiner = Examiner::new(self.clone(), id, endpoint.clone());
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
            examiner.tell(probe);
            let Some(status) = self.status_of(id, &endpoint, names) else { break };
            self.show(id, Some(status));
            self.wait_for_next_probe(id, &endpoint).await;
        }
        info!(pod = &*endpoint.url, "Pod removed");
        trials.abort();
        self.show(id, None);
        let mut shared = self.shared.lock();
        shared.endpoints.remove(&id);
        shared.listings.remove(&id);
        shared.stuck.remove(&id);
        drop(shared);
        self.note_engines();
    }

    /// In a large fleet, a ready upstream that has no request of ours is passed over now and then.
    async fn wait_for_next_probe(&self, id: UpstreamId, endpoint: &Endpoint) {
        let turns = self.shared.lock().endpoints.len().div_ceil(PROBED_IN_A_TURN).clamp(1, MOST_TURNS);
        let is_idle = || self.view(id).is_some_and(|it| it.health == Health::Ready && it.attempts == 0);
        for turn in 1.. {
            let is_asked_for = timeout(endpoint.probe_interval(), endpoint.probe_now.notified()).await.is_ok();
            if is_asked_for || turn == turns || !is_idle() {
                return;
            }
            // Or the time in which we did not ask would count as its silence.
            self.feed(Event::Probed(id, Probe::Unsent));
        }
    }

    fn note_engines(&self) {
        let mut shared = self.shared.lock();
        let servers = shared.endpoints.values().filter_map(|endpoint| endpoint.server());
        let only_others = servers.map(|server| !server.profile.has_our_routes).min();
        shared.has_only_other_engines = only_others.unwrap_or(shared.has_only_other_engines);
    }

    fn note_names(&self, had: &[String], names: &[String]) {
        let catalog = &mut self.shared.lock().catalog;
        catalog.note(had, names, self.epoch.elapsed());
        self.board.model_names.set(catalog.names());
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
}
