//! The admitted requests: which wait, and which run where.

use std::collections::{BTreeMap, BTreeSet};

use super::{Cut, Demand, Effect, Move, Outcome, Rank, RequestCommand, RequestId, Slot, Time, WorkerId};
use crate::{
    blame::{self, Strikes},
    fair::{Lines, Owner, Turns},
};

/// A request fails at this many crashes in a row at which it made no progress, if no other was struck at the last two,
/// and no other was on the worker at the last.
const POISON: u32 = 3;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Roster {
    pub(super) requests: BTreeMap<RequestId, Admitted>,
    pub(super) queue: Lines<Rank>,
    pub(super) turns: Turns,
    /// These wait for a trial, and not in the queue.
    pub(super) suspects: BTreeSet<RequestId>,
    /// Of those that wait in either: how many sequences they have, how many of them are begun, and how many each owner has.
    queued_width: usize,
    queued_begun: usize,
    queued_by: BTreeMap<Owner, usize>,
    /// How many have been cut, and have only to tell their clients.
    cut: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Admitted {
    pub demand: Demand,
    pub state: RequestState,
    /// Whether it has had a token since it was last placed.
    pub progressed: bool,
    pub strikes: Strikes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum RequestState {
    Queued,
    On(WorkerId),
    /// It streams on from a drained worker while another computes its context. It has places on both.
    Moving {
        from: WorkerId,
        to: WorkerId,
    },
    /// It needs no worker: its tokens are all there, or come from another pod.
    Delivering,
    Cut,
}

impl Roster {
    pub fn admit(&mut self, id: RequestId, demand: Option<Demand>) {
        let (state, strikes) = (RequestState::Delivering, Strikes::default());
        self.requests.insert(id, Admitted { demand: demand.unwrap_or_default(), state, progressed: false, strikes });
        if demand.is_some() {
            self.set(id, RequestState::Queued, &mut []);
        }
    }

    pub fn progress(&mut self, id: RequestId, slots: &mut [Slot]) {
        self.change(id, slots, |request| (request.progressed, request.strikes) = (true, Strikes::default()));
    }

    pub fn narrow(&mut self, id: RequestId, width: usize, slots: &mut [Slot]) {
        self.change(id, slots, |request| request.demand.width = width);
    }

    /// Completes a planned move, unless it has been called off.
    pub fn switch(&mut self, id: RequestId, worker: WorkerId, slots: &mut [Slot], effects: &mut Vec<Effect>) {
        if matches!(self.requests.get(&id), Some(Admitted { state: RequestState::Moving { to, .. }, .. }) if *to == worker)
        {
            effects.push(Effect::Request(id, RequestCommand::Unplace(Move::WorkerDrained)));
            self.put_on(id, worker, slots, effects);
        }
    }

    pub(super) fn put_on(&mut self, id: RequestId, worker: WorkerId, slots: &mut [Slot], effects: &mut Vec<Effect>) {
        self.change(id, slots, |request| (request.state, request.progressed) = (RequestState::On(worker), false));
        effects.push(Effect::Request(id, RequestCommand::Place(worker)));
    }

    pub fn crash(&mut self, worker: WorkerId, now: Time, slots: &mut [Slot], effects: &mut Vec<Effect>) {
        self.call_off_moves_to(worker, slots);
        let present = self.ids(|request| request.worker() == Some(worker));
        let stuck = present.iter().map(|id| (*id, self.requests[id])).filter(|(_, request)| !request.progressed);
        let struck = blame::struck(stuck.map(|(id, request)| (id, request.strikes.is_suspect())).collect());
        for &id in &struck {
            self.change(id, slots, |request| request.strikes.add(struck.len() == 1, now));
        }
        let ran_alone = present.len() == 1;
        for id in present {
            if ran_alone && self.requests[&id].strikes.is_poison(POISON) {
                self.cut(id, Cut::Poison, slots, effects);
            } else {
                self.requeue(id, Move::WorkerLost, slots, effects);
            }
        }
    }

    /// Takes off a drained worker what has nothing to lose by going at once. `place` moves the rest with no pause.
    pub fn drain(&mut self, worker: WorkerId, slots: &mut [Slot], effects: &mut Vec<Effect>) {
        self.call_off_moves_to(worker, slots);
        for id in self.ids(|request| request.worker() == Some(worker) && !request.progressed) {
            self.requeue(id, Move::WorkerDrained, slots, effects);
        }
    }

    fn call_off_moves_to(&mut self, worker: WorkerId, slots: &mut [Slot]) {
        for id in self.ids(|request| matches!(request.state, RequestState::Moving { to, .. } if to == worker)) {
            self.change(id, slots, |request| request.state = request.worker().map_or(request.state, RequestState::On));
        }
    }

    fn requeue(&mut self, id: RequestId, why: Move, slots: &mut [Slot], effects: &mut Vec<Effect>) {
        self.change(id, slots, |request| {
            if let RequestState::Moving { to, .. } = request.state {
                request.demand.prefers = Some(to);
            }
            (request.state, request.demand.rank) = (RequestState::Queued, Rank::Begun);
        });
        effects.push(Effect::Request(id, RequestCommand::Unplace(why)));
    }

    pub fn cut_all(&mut self, why: Cut, slots: &mut [Slot], effects: &mut Vec<Effect>) {
        for id in self.ids(|request| request.state != RequestState::Cut) {
            self.cut(id, why, slots, effects);
        }
    }

    pub fn cut_queued(&mut self, why: Cut, slots: &mut [Slot], effects: &mut Vec<Effect>) {
        while let Some(&id) = self.suspects.first().or(self.queue.first().map(|(.., id)| id)) {
            self.cut(id, why, slots, effects);
        }
    }

    fn cut(&mut self, id: RequestId, why: Cut, slots: &mut [Slot], effects: &mut Vec<Effect>) {
        self.set(id, RequestState::Cut, slots);
        effects.push(Effect::Request(id, RequestCommand::Cut(why)));
    }

    pub fn retire(&mut self, id: RequestId, slots: &mut [Slot]) {
        if self.requests.get(&id).is_some_and(|request| request.state != RequestState::Cut) {
            self.set(id, RequestState::Delivering, slots);
        }
    }

    pub fn end(&mut self, id: RequestId, outcome: Outcome, slots: &mut [Slot], effects: &mut Vec<Effect>) {
        self.set(id, RequestState::Delivering, slots);
        if self.requests.remove(&id).is_some() {
            effects.push(Effect::Count(id, outcome));
        }
    }

    /// Counts those that never reported back as dropped.
    pub fn abandon(&mut self, effects: &mut Vec<Effect>) {
        effects.extend(std::mem::take(self).requests.into_keys().map(|id| Effect::Count(id, Outcome::Dropped)));
    }

    pub(super) fn set(&mut self, id: RequestId, state: RequestState, slots: &mut [Slot]) {
        self.change(id, slots, |request| request.state = state);
    }

    /// The only place where a request changes, so that the queues and loads cannot disagree with it.
    fn change(&mut self, id: RequestId, slots: &mut [Slot], change: impl FnOnce(&mut Admitted)) {
        let Some(request) = self.requests.get_mut(&id) else { return };
        let old = *request;
        change(request);
        let new = *request;
        self.queue.remove(&(old.demand.rank, old.demand.owner, id));
        self.suspects.remove(&id);
        if new.state == RequestState::Queued && new.strikes.is_suspect() {
            self.suspects.insert(id);
        } else if new.state == RequestState::Queued {
            self.queue.insert((new.demand.rank, new.demand.owner, id));
        }
        self.count(old, slots, |total, part| *total -= part);
        self.count(new, slots, |total, part| *total += part);
    }

    fn count(&mut self, request: Admitted, slots: &mut [Slot], apply: fn(&mut usize, usize)) {
        let width = request.demand.width;
        match request.state {
            RequestState::Queued => {
                apply(&mut self.queued_width, width);
                apply(&mut self.queued_begun, (request.demand.rank == Rank::Begun).into());
                apply(self.queued_by.entry(request.demand.owner).or_default(), 1);
                self.queued_by.retain(|_, count| *count > 0);
            }
            RequestState::On(worker) => {
                apply(&mut slots[worker].load, width);
                apply(&mut slots[worker].on_trial, request.strikes.is_suspect().into());
            }
            RequestState::Moving { from, to } => {
                apply(&mut slots[from].load, width);
                apply(&mut slots[to].load, width);
                apply(&mut slots[to].warm_ups, 1);
            }
            RequestState::Delivering => {}
            RequestState::Cut => apply(&mut self.cut, 1),
        }
    }

    pub(super) fn ids(&self, wanted: impl Fn(&Admitted) -> bool) -> Vec<RequestId> {
        self.requests.iter().filter(|(_, request)| wanted(request)).map(|(&id, _)| id).collect()
    }

    /// Whether no request is left but those that have been cut.
    pub fn is_settled(&self) -> bool {
        self.requests.len() == self.cut
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    pub fn len(&self) -> usize {
        self.requests.len()
    }

    pub fn queued(&self) -> usize {
        self.queue.len() + self.suspects.len()
    }

    pub fn queued_begun(&self) -> usize {
        self.queued_begun
    }

    pub fn queued_by(&self) -> &BTreeMap<Owner, usize> {
        &self.queued_by
    }

    pub fn queued_width(&self) -> usize {
        self.queued_width
    }
}

impl Admitted {
    /// The one that makes its tokens.
    pub fn worker(&self) -> Option<WorkerId> {
        match self.state {
            RequestState::On(worker) | RequestState::Moving { from: worker, .. } => Some(worker),
            _ => None,
        }
    }
}
