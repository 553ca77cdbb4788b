//! What requests share: the upstreams, the order in which held requests get them, and the blame for a death.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound,
};

use super::{
    Arrival, Attempt, Conclusion, Context, Effect, Event, Fleet, Health, Limits, PendingStrike, Probe, Rank, RequestId,
    Route, State, Time, Trouble, Upstream, UpstreamId, View, backoff, fleet::Occupancy, moving::Pace,
};
use crate::blame::{self, Strikes};

/// How often `Event::Tick` is due: while a back-off may be about to end, and otherwise.
const QUICK_TICK: Time = Time::from_millis(25);
const SLOW_TICK: Time = Time::from_millis(100);
/// Every request's timeouts are looked at this often.
const WATCH_EVERY: Time = Time::from_millis(250);

const SERVING_LATELY: Time = Time::from_secs(5);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Router {
    limits: Limits,
    fleet: Fleet,
    routes: BTreeMap<RequestId, Route>,
    /// Begun answers first, and then the oldest.
    held: BTreeSet<(Rank, RequestId)>,
    /// Those that had a reason to move when they were last watched. Those that have no worker go first.
    leaving: BTreeSet<(Pace, RequestId)>,
    /// How many count toward `max_held`. Each model has its own count, so one that is away uses up no other's.
    uncommitted: BTreeMap<Queue, usize>,
    moving: usize,
    watch_at: Time,
    /// Something has been freed that a held or leaving request may be waiting for.
    dispatch_due: bool,
}

type Queue = (Rank, Option<super::Key>);

/// What a route counts for in the router's tables.
#[derive(PartialEq)]
struct Footprint {
    held: Option<Rank>,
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
            held: BTreeSet::new(),
            leaving: BTreeSet::new(),
            uncommitted: BTreeMap::new(),
            moving: 0,
            watch_at: Time::ZERO,
            dispatch_due: false,
        }
    }

    pub fn handle(&mut self, event: Event, now: Time) -> Vec<Effect> {
        let mut effects = Vec::new();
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
            Event::Attempt(id, attempt, news) => self.change(id, now, out, |route, cx| route.hear(attempt, news, cx)),
            Event::ClientPaused(id) => self.change(id, now, out, |route, cx| route.set_client_paused(true, cx)),
            Event::ClientResumed(id) => self.change(id, now, out, |route, cx| route.set_client_paused(false, cx)),
            Event::Left(id) => self.change(id, now, out, |route, _| route.state = State::Done),
        }
        if self.dispatch_due {
            self.dispatch(now, out);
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

    fn tick(&mut self, now: Time, effects: &mut Vec<Effect>) {
        self.dispatch_due = true;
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
            self.leaving.extend(reason.map(|cause| (Pace::of(cause), id)));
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
        } else if upstream.is_ready() {
            upstream.health = Health::Leaving;
            effects.push(Effect::HealthChanged(id, Health::Leaving));
            self.watch_sources_on(id, now, effects);
        }
    }

    fn watch_sources_on(&mut self, id: UpstreamId, now: Time, effects: &mut Vec<Effect>) {
        self.watch(self.sources_on(id).map(|(request, _)| request).collect(), now, effects);
        self.dispatch_due = true;
    }

    fn probed(&mut self, id: UpstreamId, probe: Probe, now: Time, effects: &mut Vec<Effect>) {
        let Some(upstream) = self.fleet.get_mut(&id) else { return };
        let (health, was_open) = (upstream.health, upstream.is_open(now));
        let died = upstream.probed(probe, self.limits.silence_timeout, now);
        let mut pending_strikes = std::mem::take(&mut upstream.pending_strikes);
        self.dispatch_due |= !was_open && upstream.is_open(now);
        let has_changed = upstream.health != health;
        let serves_others = upstream.token_at.is_some_and(|at| now < at + SERVING_LATELY);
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
            self.watch_sources_on(id, now, effects);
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

    /// Gives upstreams to those that wait for one, in the same order as a pod gives places.
    fn dispatch(&mut self, now: Time, effects: &mut Vec<Effect>) {
        let any_open = |fleet: &Fleet| fleet.values().any(|upstream| upstream.is_open(now));
        if any_open(&self.fleet) {
            let due = self.held.iter().map(|(_, id)| &self.routes[id]).filter(|route| now >= route.trouble.retry_at);
            let (suspects, others): (Vec<_>, Vec<_>) =
                due.map(|route| route.id).partition(|id| self.routes[id].trouble.strikes.is_suspect());
            self.start_trials(suspects, now, effects);
            let (begun, new): (Vec<_>, Vec<_>) =
                others.into_iter().partition(|id| self.routes[id].rank() == Rank::Begun);
            for id in begun {
                self.change(id, now, effects, Route::find);
            }
            self.start_moves(now, effects);
            for id in new {
                self.change(id, now, effects, Route::find);
            }
        }
        self.dispatch_due = false;
    }

    fn start_trials(&mut self, suspects: Vec<RequestId>, now: Time, effects: &mut Vec<Effect>) {
        if suspects.is_empty() {
            return;
        }
        // The emptiest first, since a death there disturbs the fewest.
        let mut open: Vec<_> = self.fleet.iter().filter(|(_, it)| it.is_open(now)).map(|(id, _)| *id).collect();
        open.sort_by(|a, b| self.fleet[a].fullness().total_cmp(&self.fleet[b].fullness()));
        for id in open {
            let (upstream, waiting) = (&self.fleet[&id], suspects.iter().filter_map(|id| self.routes.get(id)));
            let fit = waiting.filter(|route| route.state == State::Held && route.may_use(id, upstream));
            let fit = fit.map(|route| (route.id, route.trouble.strikes));
            // Another gateway may be about to try the real poison here, and cannot tell us.
            let start =
                |strikes: &Strikes| strikes.trial_from(upstream.ready_since) + backoff::spread(id, strikes.count());
            for suspect in blame::next_group(fit.filter(|(_, strikes)| now >= start(strikes))) {
                self.change(suspect, now, effects, |route, cx| route.ask(id, cx));
            }
        }
    }

    fn start_moves(&mut self, now: Time, effects: &mut Vec<Effect>) {
        let mut last = Bound::Unbounded;
        while let Some(&(pace, id)) = self.leaving.range((last, Bound::Unbounded)).next() {
            let has_room = self.fleet.values().any(|it| it.is_open(now) && pace.allows(it, &self.limits));
            if !has_room || self.moving >= self.limits.max_moving {
                return;
            }
            self.change(id, now, effects, Route::try_to_move);
            last = Bound::Excluded((pace, id));
        }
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
        let mut cx = Context { now, limits: &self.limits, fleet: &mut self.fleet, effects };
        change(route, &mut cx);
        if route.state == State::Held && !route.was_held {
            route.was_held = true;
            let waiting = self.uncommitted.get(&(route.arrival.rank, route.arrival.name)).copied().unwrap_or(0);
            if !route.committed && waiting >= self.limits.max_held {
                route.end(Conclusion::TooManyHeld, &mut cx);
            }
        }
        let new = Footprint::of(route);
        if route.state == State::Done {
            self.routes.remove(&id);
            self.stop_leaving(id);
        }
        if old != new {
            self.dispatch_due |= self.holds_others_up(&old, now);
            self.count(&old, |total, part| *total -= part);
            self.count(&new, |total, part| *total += part);
            if let Some(rank) = old.held {
                self.held.remove(&(rank, id));
            }
            self.held.extend(new.held.map(|rank| (rank, id)));
        }
    }

    fn holds_others_up(&self, footprint: &Footprint, now: Time) -> bool {
        let blocks = |(id, usage): (UpstreamId, Occupancy)| {
            usage.prefilling + usage.on_trial > 0 || (usage.unanswered > 0 && !self.fleet[&id].is_open(now))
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
        })
    }

    pub fn ready_upstreams(&self) -> usize {
        self.fleet.values().filter(|upstream| upstream.is_ready()).count()
    }

    pub fn held(&self) -> usize {
        self.held.len()
    }

    /// Whether every table is as it would be had no request ever come.
    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        let counts = (self.routes.len(), self.held.len(), self.leaving.len(), self.uncommitted.len(), self.moving);
        counts == (0, 0, 0, 0, 0) && self.fleet.values().all(|upstream| upstream.usage == Occupancy::default())
    }
}

impl Footprint {
    fn of(route: &Route) -> Self {
        let is_uncommitted = route.was_held && !route.committed && route.state != State::Done;
        Self {
            held: (route.state == State::Held).then(|| route.rank()),
            uncommitted: is_uncommitted.then_some((route.arrival.rank, route.arrival.name)),
            source: route.source().map(|source| source.usage()),
            target: if let State::Moving(_, planned) = &route.state { Some(planned.target.usage()) } else { None },
        }
    }
}
