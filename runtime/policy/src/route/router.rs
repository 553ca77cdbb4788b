//! What requests share: the upstreams, the order in which held requests get them, and the blame for a death.

mod dispatch;

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Arrival, Attempt, AttemptId, Cause, Conclusion, Context, Effect, Event, Fleet, Health, Limits, News, PendingStrike,
    Probe, Rank, RequestId, Route, State, Time, Trouble, Upstream, UpstreamId, View,
    fleet::Occupancy,
    moving::Pace,
    pacing::{BURST, Backlog},
};
use crate::{
    blame,
    fair::{Lines, Owner, Turns},
};

/// How often `Event::Tick` is due: while a back-off may be about to end, and otherwise.
const QUICK_TICK: Time = Time::from_millis(25);
const SLOW_TICK: Time = Time::from_millis(100);
/// Every request's timeouts are looked at this often.
const WATCH_EVERY: Time = Time::from_millis(250);

/// Between ticks, a queue is looked through only until this many have found no upstream. Room that none of them can use
/// would otherwise have every event walk them all.
const MISSES: usize = 64;

const SERVING_LATELY: Time = Time::from_secs(5);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Router {
    limits: Limits,
    fleet: Fleet,
    routes: BTreeMap<RequestId, Route>,
    held: Lines<Turn>,
    owners: Turns,
    /// Those that had a reason to move when they were last watched. Those that get no tokens go first.
    leaving: BTreeSet<(Pace, RequestId)>,
    /// How many count toward `max_held`. Each model and each owner has its own count, so that none uses up another's.
    uncommitted: BTreeMap<Queue, usize>,
    moving: usize,
    watch_at: Time,
    /// Something has been freed that a held or leaving request may be waiting for.
    dispatch_due: bool,
}

/// The order in which held requests are given upstreams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
enum Turn {
    Suspect,
    Begun,
    New,
}

type Queue = (Rank, Option<super::Key>, Owner);

fn queue_of(arrival: Arrival) -> Queue {
    (arrival.rank, arrival.name, arrival.owner)
}

/// What a route counts for in the router's tables.
#[derive(PartialEq)]
struct Footprint {
    held: Option<Turn>,
    uncommitted: Option<Queue>,
    source: Option<(UpstreamId, Occupancy)>,
    target: Option<(UpstreamId, Occupancy)>,
}

impl Router {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            fleet: Fleet::new(),
            routes: BTreeMap::new(),
            held: Lines::new(),
            owners: Turns::default(),
            leaving: BTreeSet::new(),
            uncommitted: BTreeMap::new(),
            moving: 0,
            watch_at: Time::ZERO,
            dispatch_due: false,
        }
    }

    pub fn handle(&mut self, event: Event, now: Time) -> Vec<Effect> {
        let (mut effects, most_misses) = (Vec::new(), if event == Event::Tick { usize::MAX } else { MISSES });
        let out = &mut effects;
        match event {
            Event::Tick => self.tick(now, out),
            Event::Listed(id, address) => {
                self.fleet.insert(id, Upstream::new(address, now));
            }
            Event::Unlisted(id) => self.mark(id, now, out, |upstream| upstream.listed = false),
            Event::Cordoned(id, cordoned) => self.mark(id, now, out, |upstream| upstream.cordoned = cordoned),
            Event::Probed(id, probe) => self.probed(id, probe, now, out),
            Event::Arrive(id, arrival) => self.arrive(id, arrival, now, out),
            Event::Attempt(id, attempt, news) => self.hear(id, attempt, news, now, out),
            Event::ClientPaused(id) => self.change(id, now, out, |route, cx| route.set_client_paused(true, cx)),
            Event::ClientResumed(id) => self.change(id, now, out, |route, cx| route.set_client_paused(false, cx)),
            Event::Left(id) => self.change(id, now, out, |route, _| route.state = State::Done),
        }
        if self.dispatch_due {
            self.dispatch(most_misses, now, out);
        }
        effects
    }

    fn arrive(&mut self, id: RequestId, arrival: Arrival, now: Time, effects: &mut Vec<Effect>) {
        let route = Route {
            id,
            state: State::Done,
            arrival,
            committed: false,
            was_held: false,
            is_queued: false,
            model: None,
            delivered: 0,
            attempts: 0,
            client_paused: false,
            moved_at: None,
            refused_by: Vec::new(),
            trouble: Trouble { searching_since: now, ..Trouble::default() },
            failed_moves: Default::default(),
        };
        self.routes.insert(id, route);
        self.change(id, now, effects, Route::find);
    }

    fn hear(&mut self, id: RequestId, attempt: AttemptId, news: News, now: Time, effects: &mut Vec<Effect>) {
        let mut woken = None;
        self.change(id, now, effects, |route, cx| {
            let is_a_sign = !matches!(news, News::Failed(cause) if cause != Cause::HandedBack);
            if let Some(id) = route.open_attempts().find(|it| it.id == attempt && is_a_sign).map(|it| it.upstream) {
                let upstream = cx.fleet.get_mut(&id).expect("an upstream is kept while it has attempts");
                upstream.hearing.hear(now);
                if news != News::KeepAlive {
                    upstream.responded_at = now;
                }
                woken = (upstream.health == Health::Silent).then_some(id);
            }
            route.hear(attempt, news, cx);
        });
        woken.into_iter().for_each(|id| self.review(id, now, effects));
    }

    fn review(&mut self, id: UpstreamId, now: Time, effects: &mut Vec<Effect>) {
        let Some(upstream) = self.fleet.get_mut(&id) else { return };
        if upstream.review(&self.limits, now) {
            effects.push(Effect::HealthChanged(id, upstream.health));
            self.watch_all_on(id, now, effects);
        }
    }

    fn tick(&mut self, now: Time, effects: &mut Vec<Effect>) {
        self.dispatch_due = true;
        for upstream in self.fleet.values_mut().filter(|it| it.usage.backlog.recovering == 0) {
            upstream.recovered = 0;
        }
        let quiet = self.fleet.iter().filter(|(_, it)| !it.hearing.answers_probes());
        quiet.map(|(id, _)| *id).collect::<Vec<_>>().into_iter().for_each(|id| self.review(id, now, effects));
        if now >= self.watch_at {
            self.watch_at = now + WATCH_EVERY;
            self.watch(self.routes.keys().copied().collect(), now, effects);
            self.fleet.retain(|_, upstream| upstream.listed || upstream.usage.attempts > 0);
        }
    }

    fn watch(&mut self, ids: Vec<RequestId>, now: Time, effects: &mut Vec<Effect>) {
        for id in ids {
            let mut reason = None;
            self.change(id, now, effects, |route, cx| {
                route.watch(cx);
                reason = route.reason_to_move(cx);
            });
            self.stop_leaving(id);
            self.leaving.extend(reason.map(|(_, pace)| (pace, id)));
        }
    }

    fn stop_leaving(&mut self, id: RequestId) {
        self.leaving.remove(&(Pace::AtOnce, id));
        self.leaving.remove(&(Pace::Paced, id));
    }

    /// An upstream leaves at once, and comes back only with a probe.
    fn mark(&mut self, id: UpstreamId, now: Time, effects: &mut Vec<Effect>, mark: impl FnOnce(&mut Upstream)) {
        let Some(upstream) = self.fleet.get_mut(&id) else { return };
        mark(upstream);
        if upstream.listed && !upstream.cordoned {
            effects.push(Effect::Probe(id));
        } else if matches!(upstream.said, Health::Ready | Health::Paused) {
            upstream.said = Health::Leaving;
            self.review(id, now, effects);
        }
    }

    fn watch_all_on(&mut self, id: UpstreamId, now: Time, effects: &mut Vec<Effect>) {
        self.watch(self.requests_on(id, |_| true), now, effects);
        self.dispatch_due = true;
    }

    fn requests_on(&self, id: UpstreamId, passes: impl Fn(&Attempt) -> bool) -> Vec<RequestId> {
        let is_there = |route: &&Route| route.open_attempts().any(|attempt| attempt.upstream == id && passes(attempt));
        self.routes.values().filter(is_there).map(|route| route.id).collect()
    }

    fn probed(&mut self, id: UpstreamId, probe: Probe, now: Time, effects: &mut Vec<Effect>) {
        let Some(upstream) = self.fleet.get_mut(&id) else { return };
        let was_open = upstream.is_open(now);
        let died = upstream.probed(probe, &self.limits, now);
        let mut pending_strikes = std::mem::take(&mut upstream.pending_strikes);
        let has_changed = upstream.review(&self.limits, now);
        self.dispatch_due |= !was_open && upstream.is_open(now);
        let (serves_others, has_room) =
            (upstream.token_at.is_some_and(|at| now < at + SERVING_LATELY), upstream.has_room());
        if has_changed {
            effects.push(Effect::HealthChanged(id, upstream.health));
        }
        pending_strikes.retain(|it| self.routes.get(&it.request).is_some_and(|route| route.delivered == it.delivered));
        if died {
            self.blame(id, pending_strikes, now, effects);
        } else if serves_others {
            for witness in pending_strikes.into_iter().filter(|witness| witness.was_broken_off) {
                self.change(witness.request, now, effects, Route::note_break);
            }
        }
        if has_changed {
            self.watch_all_on(id, now, effects);
        } else if !has_room {
            for request in self.requests_on(id, |attempt| attempt.backlog != Backlog::default()) {
                self.change(request, now, effects, |route, cx| route.watch_backlog(cx));
            }
        }
        let upstream = &self.fleet[&id];
        if upstream.usage.backlog.unread >= BURST && upstream.is_ready() && upstream.hearing.answers_probes() {
            effects.push(Effect::Probe(id));
        }
    }

    fn blame(&mut self, dead: UpstreamId, pending_strikes: Vec<PendingStrike>, now: Time, effects: &mut Vec<Effect>) {
        let mut stuck: BTreeMap<_, _> = pending_strikes.into_iter().map(|it| (it.request, it.on_trial)).collect();
        let waiting = self.sources_on(dead).filter(|(_, it)| it.awaits_first_token() && !it.struck);
        stuck.extend(waiting.map(|(request, source)| (request, source.on_trial)));
        let struck = blame::struck(stuck.into_iter().collect());
        for &request in &struck {
            self.change(request, now, effects, |route, cx| route.strike(dead, struck.len() == 1, cx));
        }
    }

    fn sources_on(&self, upstream: UpstreamId) -> impl Iterator<Item = (RequestId, &Attempt)> {
        let sources = self.routes.values().filter_map(|route| Some((route.id, route.source()?)));
        sources.filter(move |(_, source)| source.upstream == upstream)
    }

    /// The only place where a route changes, so that the queues and counts cannot disagree with it.
    fn change(
        &mut self,
        id: RequestId,
        now: Time,
        effects: &mut Vec<Effect>,
        change: impl FnOnce(&mut Route, &mut Context),
    ) {
        let Some(route) = self.routes.get_mut(&id) else { return };
        let old = Footprint::of(route);
        let full = old.upstreams().find(|id| !self.fleet[id].has_room());
        let mut cx = Context { now, limits: &self.limits, fleet: &mut self.fleet, effects };
        change(route, &mut cx);
        if route.state == State::Held && !route.is_queued && !route.was_held {
            route.was_held = true;
            let waiting = self.uncommitted.get(&queue_of(route.arrival)).copied().unwrap_or(0);
            if !route.committed && waiting >= self.limits.max_held {
                route.end(Conclusion::TooManyHeld, &mut cx);
            }
        }
        let (new, owner) = (Footprint::of(route), route.arrival.owner);
        if route.state == State::Done {
            self.routes.remove(&id);
            self.stop_leaving(id);
        }
        if old != new {
            self.dispatch_due |= self.holds_others_up(&old, now);
            let with_room: Vec<_> = new.upstreams().filter(|id| self.fleet[id].usage.backlog.unread < BURST).collect();
            self.count(&old, |total, part| *total -= part);
            self.count(&new, |total, part| *total += part);
            self.dispatch_due |= full.is_some_and(|id| self.fleet[&id].has_room());
            // The probe's answer will show that it has read them.
            let filled = with_room.into_iter().filter(|id| self.fleet[id].usage.backlog.unread >= BURST);
            effects.extend(filled.map(Effect::Probe));
            if let Some(turn) = old.held {
                self.held.remove(&(turn, owner, id));
            }
            self.held.extend(new.held.map(|turn| (turn, owner, id)));
        }
    }

    fn holds_others_up(&self, footprint: &Footprint, now: Time) -> bool {
        let blocks = |(id, usage): (UpstreamId, Occupancy)| {
            usage.moves_in + usage.on_trial > 0 || (usage.unanswered > 0 && !self.fleet[&id].is_open(now))
        };
        footprint.target.is_some() || footprint.source.is_some_and(blocks)
    }

    fn count(&mut self, footprint: &Footprint, apply: fn(&mut usize, usize)) {
        if let Some(queue) = footprint.uncommitted {
            apply(self.uncommitted.entry(queue).or_default(), 1);
            self.uncommitted.retain(|_, count| *count > 0);
        }
        apply(&mut self.moving, footprint.target.is_some().into());
        for (id, usage) in footprint.source.into_iter().chain(footprint.target) {
            self.fleet.get_mut(&id).expect("an upstream is kept while it has attempts").usage.apply(usage, apply);
        }
    }

    pub fn next_tick(&self) -> Time {
        if self.held.is_empty() { SLOW_TICK } else { QUICK_TICK }
    }

    /// `None` once it is no longer listed and has no request left.
    pub fn view(&self, id: UpstreamId) -> Option<View> {
        let upstream = self.fleet.get(&id)?;
        Some(View {
            health: upstream.health,
            is_withdrawn: !upstream.listed || upstream.cordoned,
            attempts: upstream.usage.attempts,
            load: upstream.load(),
            worked_at: upstream.worked_at,
            responded_at: upstream.responded_at,
            is_prefilling: upstream.usage.prefilling > 0,
        })
    }

    pub fn ready_upstreams(&self) -> usize {
        self.fleet.values().filter(|upstream| upstream.is_ready()).count()
    }

    pub fn held(&self) -> usize {
        self.held.len()
    }

    #[cfg(test)]
    pub fn has_strikes(&self) -> bool {
        self.routes.values().any(|route| route.trouble.strikes.count() > 0)
    }

    /// Whether every table is as it would be had no request ever come.
    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        let counts = (self.routes.len(), self.held.len(), self.leaving.len(), self.uncommitted.len(), self.moving);
        counts == (0, 0, 0, 0, 0) && self.fleet.values().all(|upstream| upstream.usage == Occupancy::default())
    }
}

impl Footprint {
    fn upstreams(&self) -> impl Iterator<Item = UpstreamId> {
        self.source.into_iter().chain(self.target).map(|(id, _)| id)
    }

    fn of(route: &Route) -> Self {
        let is_uncommitted = route.was_held && !route.committed && route.state != State::Done;
        let bytes = route.arrival.bytes;
        let turn = match route.rank() {
            _ if route.trouble.strikes.is_suspect() => Turn::Suspect,
            Rank::Begun => Turn::Begun,
            Rank::New => Turn::New,
        };
        Self {
            held: (route.state == State::Held).then_some(turn),
            uncommitted: is_uncommitted.then_some(queue_of(route.arrival)),
            source: route.source().map(|source| source.usage(bytes)),
            target: if let State::Moving(_, planned) = &route.state { Some(planned.target.usage(bytes)) } else { None },
        }
    }
}
