//! Sends a conversation back to the upstream that has its start cached.
//!
//! Each conversation ranks the upstreams by a hash of itself and their address (rendezvous hashing), and its home is the
//! first of those that were ready when it began. When an upstream leaves, its conversations pass to its heir: the one
//! that came to replace it. So a rollout moves each once. Gateways see the same comings and goings, and thus agree with
//! no shared state. A home that is much fuller than the rest is passed over.

use std::collections::BTreeMap;

use lastword_protocol::mix;

use super::{Arrival, Fleet, Key, Time, Upstream, UpstreamId};

/// An upstream is much fuller once it has this many times its share of the load, and a few requests more. Without the
/// few, chance alone would turn many away from a small fleet.
const TIMES_ITS_SHARE: f64 = 1.25;
const A_FEW: usize = 3;
/// A long prompt costs more to compute elsewhere, so it may join one more request for each thousand tokens or so.
const BYTES_FOR_ONE_MORE: usize = 4096;
const MOST_MORE: usize = 13;
/// A conversation is remembered through at least so many others, or this much time with no request.
const GENERATION: (usize, Time) = (1 << 14, Time::from_secs(900));
const DEPARTURES_KEPT: Time = Time::from_secs(6 * 3600);
/// A conversation that has outlived more upstreams than these is placed afresh.
const MOST_HEIRS: usize = 16;
/// Upstreams that join within this time count as having come together.
const MOMENT: Time = Time::from_secs(1);

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Homes {
    /// Each conversation's first home, by address: of this generation, and of the last.
    first: [BTreeMap<Key, Key>; 2],
    turned_at: Time,
    /// For each address that is away: when it left, and those among which its conversations are shared.
    heirs: BTreeMap<Key, (Time, Vec<Key>)>,
}

impl Homes {
    pub fn remember(&mut self, arrival: Arrival, fleet: &Fleet, now: Time) {
        let Some(conversation) = arrival.conversation else { return };
        if self.first[0].len() >= GENERATION.0 || now >= self.turned_at + GENERATION.1 {
            (self.first[1], self.turned_at) = (std::mem::take(&mut self.first[0]), now);
            self.heirs.retain(|_, (left_at, _)| now < *left_at + DEPARTURES_KEPT);
        }
        let ready = fleet.values().filter(|it| it.is_ready() && arrival.name.is_none_or(|name| it.may_have(name)));
        let home = self.first_of(arrival).or_else(|| best(conversation, ready.map(|it| it.address)));
        self.first[0].extend(key_of(arrival).zip(home));
    }

    /// For an upstream whose health has changed.
    pub fn note(&mut self, upstream: &Upstream, fleet: &Fleet, now: Time) {
        if upstream.is_ready() {
            self.heirs.remove(&upstream.address);
        } else if !self.heirs.contains_key(&upstream.address) && self.first.iter().any(|it| !it.is_empty()) {
            self.heirs.insert(upstream.address, (now, self.heirs_of(upstream, fleet, now)));
        }
    }

    /// The latest to have joined after it, unless that is another's heir. With none, all the rest.
    fn heirs_of(&self, leaving: &Upstream, fleet: &Fleet, now: Time) -> Vec<Key> {
        // The news that a pod is ready and that another is to go may come together, and a probe after them.
        let is_there = |it: &&Upstream| it.is_ready() || it.is_joining(now);
        let others = fleet.values().filter(|it| it.address != leaving.address && it.shares(&leaving.names));
        let later = others.clone().filter(is_there).filter(|it| it.joined_at > leaving.joined_at + MOMENT);
        match later.filter(|it| !self.is_sole_heir(it.address)).max_by_key(|it| it.joined_at) {
            Some(heir) => vec![heir.address],
            None => others.filter(|it| it.is_ready()).map(|it| it.address).collect(),
        }
    }

    fn is_sole_heir(&self, address: Key) -> bool {
        self.heirs.values().any(|(_, heirs)| *heirs == [address])
    }

    /// The address of its home, if that has replaced another.
    pub fn inherited_by(&self, arrival: Arrival) -> Option<Key> {
        self.home(arrival).filter(|home| self.is_sole_heir(*home))
    }

    pub fn choose(&self, arrival: Arrival, upstreams: &[(UpstreamId, &Upstream)]) -> Option<UpstreamId> {
        let (conversation, home) = (arrival.conversation?, self.home(arrival));
        let total = |part: fn(&Upstream) -> usize| upstreams.iter().map(|(_, it)| part(it) as f64).sum::<f64>();
        let fullness = total(Upstream::load) / total(Upstream::places);
        let has_room = |upstream: &Upstream| upstream.fullness() < 1.0;
        let any_has_room = upstreams.iter().any(|(_, upstream)| has_room(upstream));
        let slack = A_FEW + MOST_MORE.min(arrival.bytes / BYTES_FOR_ONE_MORE);
        let will_do = |upstream: &Upstream| {
            let limit = TIMES_ITS_SHARE * fullness * upstream.places() as f64 + slack as f64;
            (upstream.load() as f64) < limit && (has_room(upstream) || !any_has_room)
        };
        let fit = upstreams.iter().filter(|(_, upstream)| will_do(upstream));
        fit.max_by_key(|(_, it)| (Some(it.address) == home, mix(conversation ^ it.address))).map(|(id, _)| *id)
    }

    fn home(&self, arrival: Arrival) -> Option<Key> {
        let heir = |home: &Key| best(arrival.conversation?, self.heirs.get(home)?.1.iter().copied());
        std::iter::successors(self.first_of(arrival), heir).take(MOST_HEIRS).last()
    }

    fn first_of(&self, arrival: Arrival) -> Option<Key> {
        let key = key_of(arrival)?;
        self.first.iter().find_map(|generation| generation.get(&key)).copied()
    }
}

impl Upstream {
    /// Its orchestrator has just called it ready, and a probe has yet to.
    pub fn is_joining(&self, now: Time) -> bool {
        !self.is_ready() && self.is_in_service() && now < self.joined_at + MOMENT
    }
}

/// A client may use several models in one conversation.
fn key_of(arrival: Arrival) -> Option<Key> {
    Some(arrival.conversation? ^ arrival.name.unwrap_or(0))
}

fn best(conversation: Key, addresses: impl Iterator<Item = Key>) -> Option<Key> {
    addresses.max_by_key(|address| mix(conversation ^ address))
}
