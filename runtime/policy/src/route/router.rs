//! What requests share: the upstreams, the order in which held requests get them, and the blame for a death.

mod dispatch;
mod upstreams;

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Arrival, AttemptId, Cause, Conclusion, Context, Effect, Event, Fitness, Fleet, Health, Homes, Limits, News, Probe,
    Rank, RequestId, Route, State, Time, Trouble, Upstream, UpstreamId, View, Wait, fleet::Occupancy, moving::Pace,
    pacing::BURST,
};
use crate::fair::{Lines, Owner, Turns};

/// How often `Event::Tick` is due: while a back-off may be about to end, and otherwise.
const QUICK_TICK: Time = Time::from_millis(25);
const SLOW_TICK: Time = Time::from_millis(100);
/// Every request's timeouts are looked at this often.
const WATCH_EVERY: Time = Time::from_millis(250);

/// Between ticks, a queue is looked through only until this many have found no upstream. Room that none of them can use
/// would otherwise have every event walk them all.
const MISSES: usize = 64;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Router {
    limits: Limits,
    fleet: Fleet,
    homes: Homes,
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
            homes: Homes::default(),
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
            Event::Cordoned(id, true) => self.mark(id, now, out, |upstream| upstream.cordoned = true),
            Event::Cordoned(id, false) => self.mark(id, now, out, |it| (it.cordoned, it.joined_at) = (false, now)),
            Event::TakenOut(id, is_out) => self.mark(id, now, out, |upstream| upstream.is_taken_out = is_out),
            Event::InCohort(id, cohort) => self.fleet.get_mut(&id).into_iter().for_each(|it| it.cohort = Some(cohort)),
            Event::Judged(id, fitness, tokenizer) => self.judged(id, fitness, tokenizer, now, out),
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
            author: None,
            delivered: 0,
            attempts: 0,
            client_paused: false,
            moved_at: None,
            refused_by: Vec::new(),
            trouble: Trouble { searching_since: now, ..Trouble::default() },
            failed_moves: Default::default(),
        };
        self.routes.insert(id, route);
        self.homes.remember(arrival, &self.fleet, now);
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
                if news == News::Finished {
                    upstream.standing.succeed();
                } else if upstream.is_to_blame_for(&news, now) {
                    let another_serves = cx.fleet[&id].has_a_peer_that_serves(cx.fleet, now);
                    cx.fleet.entry(id).and_modify(|it| it.standing.fail(another_serves, now));
                }
            }
            route.hear(attempt, news, cx);
        });
        woken.into_iter().for_each(|id| self.review(id, now, effects));
    }

    fn tick(&mut self, now: Time, effects: &mut Vec<Effect>) {
        self.dispatch_due = true;
        for upstream in self.fleet.values_mut().filter(|it| it.usage.backlog.recovering == 0) {
            upstream.recovered = 0;
        }
        let is_in_question = |it: &Upstream| {
            !it.hearing.answers_probes() || it.standing.is_set_aside || it.standing.at(now) != Fitness::Sound
        };
        let in_question = self.fleet.iter().filter(|(_, it)| is_in_question(it));
        in_question.map(|(id, _)| *id).collect::<Vec<_>>().into_iter().for_each(|id| self.review(id, now, effects));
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
        let mut cx = Context { now, limits: &self.limits, fleet: &mut self.fleet, homes: &self.homes, effects };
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

    /// Whether the event may start a race, so that the router must first hear of all tokens that have flowed.
    pub fn needs_flows_before(&self, event: &Event) -> bool {
        match event {
            Event::Tick => true,
            Event::Probed(_, Probe::Ready { .. }) => !self.leaving.is_empty(),
            Event::Probed(_, probe) => *probe != Probe::Unsent,
            _ => false,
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
            is_withdrawn: !upstream.is_in_service(),
            is_taken_out: upstream.is_taken_out,
            fitness: upstream.standing.fitness,
            keeps_failing: upstream.standing.keeps_failing(self.watch_at),
            attempts: upstream.usage.attempts,
            load: upstream.load(),
            worked_at: upstream.worked_at,
            responded_at: upstream.responded_at,
            token_at: upstream.token_at,
            is_prefilling: upstream.usage.prefilling > 0,
        })
    }

    /// `None` unless it is held.
    pub fn waits_for(&self, id: RequestId) -> Option<Wait> {
        self.routes.get(&id)?.waits_for()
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
