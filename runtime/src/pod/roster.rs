//! The admitted requests: which wait, which run where, and who is placed next.

use std::collections::{BTreeMap, BTreeSet};

use super::{Cut, Demand, Effect, Limits, Move, Order, Outcome, RequestId, Slot, WorkerId};

/// A request that was present at this many crashes runs alone.
const SUSPECT: u8 = 2;
/// How many more sequences than the least loaded one a worker may have, and still be chosen for its cache.
const AFFINITY_SLACK: usize = 4;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Roster {
    entries: BTreeMap<RequestId, Entry>,
    /// Oldest first, so that a request which has moved goes before those that have not begun.
    queue: BTreeSet<RequestId>,
    suspects: BTreeSet<RequestId>,
    /// How many entries have been cut, and have only to tell their clients.
    cut: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Entry {
    demand: Demand,
    stage: Stage,
    crashes: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Stage {
    Queued,
    On(WorkerId),
    Delivering,
    Cut,
}

impl Roster {
    pub fn admit(&mut self, id: RequestId, demand: Demand) {
        self.entries.insert(id, Entry { demand, stage: Stage::Delivering, crashes: 0 });
        if demand.width > 0 {
            self.set(id, Stage::Queued, &mut []);
        }
    }

    /// Places all that fits, in order. A wide request at the head is not overtaken, so it cannot starve.
    pub fn place(&mut self, slots: &mut [Slot], limits: Limits, effects: &mut Vec<Effect>) {
        loop {
            let empty = slots.iter().find(|slot| slot.is_ready() && slot.load == 0).map(|slot| slot.id);
            let suspect = self.suspects.first().copied().zip(empty);
            let ordinary = || {
                let id = *self.queue.first()?;
                Some((id, self.choose(self.entries[&id].demand, slots, limits)?))
            };
            let Some((id, worker)) = suspect.or_else(ordinary) else { return };
            self.set(id, Stage::On(worker), slots);
            effects.push(Effect::Tell(id, Order::Place(worker)));
        }
    }

    fn choose(&self, demand: Demand, slots: &[Slot], limits: Limits) -> Option<WorkerId> {
        let open = slots.iter().filter(|slot| slot.is_ready() && !slot.quarantined);
        // A waiting suspect needs an empty worker, so the emptiest is given nothing more.
        let must_empty = !self.suspects.is_empty() && !slots.iter().any(|slot| slot.quarantined);
        let emptying = open.clone().min_by_key(|slot| slot.load).filter(|_| must_empty).map(|slot| slot.id);
        let fits = |slot: &&Slot| slot.load == 0 || slot.load + demand.width <= limits.max_seqs;
        let mut roomy = open.filter(|slot| Some(slot.id) != emptying).filter(fits);
        let least = roomy.clone().min_by_key(|slot| slot.load)?;
        // An idle worker is never passed over: a whole device is worth more than a cached prefix.
        let slack = if least.load == 0 { 0 } else { AFFINITY_SLACK };
        let cached = roomy.find(|slot| Some(slot.id) == demand.prefers && slot.load <= least.load + slack);
        Some(cached.unwrap_or(least).id)
    }

    pub fn must_wait(&self, demand: Demand, slots: &[Slot], limits: Limits) -> bool {
        demand.width > 0 && (!self.queue.is_empty() || self.choose(demand, slots, limits).is_none())
    }

    pub fn evict(&mut self, worker: WorkerId, why: Move, slots: &mut [Slot], effects: &mut Vec<Effect>) {
        for id in self.ids(|stage| stage == Stage::On(worker)) {
            let entry = self.entries.get_mut(&id).expect("just listed");
            entry.crashes += u8::from(why == Move::Crash);
            if entry.crashes > SUSPECT {
                self.cut(id, Cut::Poison, slots, effects);
            } else {
                self.set(id, Stage::Queued, slots);
                effects.push(Effect::Tell(id, Order::Unplace(why)));
            }
        }
    }

    pub fn cut_all(&mut self, why: Cut, slots: &mut [Slot], effects: &mut Vec<Effect>) {
        for id in self.ids(|stage| stage != Stage::Cut) {
            self.cut(id, why, slots, effects);
        }
    }

    pub fn cut_queued(&mut self, why: Cut, slots: &mut [Slot], effects: &mut Vec<Effect>) {
        while let Some(&id) = self.suspects.first().or(self.queue.first()) {
            self.cut(id, why, slots, effects);
        }
    }

    fn cut(&mut self, id: RequestId, why: Cut, slots: &mut [Slot], effects: &mut Vec<Effect>) {
        self.set(id, Stage::Cut, slots);
        effects.push(Effect::Tell(id, Order::Cut(why)));
    }

    pub fn retire(&mut self, id: RequestId, slots: &mut [Slot]) {
        if self.entries.get(&id).is_some_and(|entry| entry.stage != Stage::Cut) {
            self.set(id, Stage::Delivering, slots);
        }
    }

    pub fn end(&mut self, id: RequestId, outcome: Outcome, slots: &mut [Slot], effects: &mut Vec<Effect>) {
        if self.entries.contains_key(&id) {
            self.set(id, Stage::Delivering, slots);
            self.entries.remove(&id);
            effects.push(Effect::Count(id, outcome));
        }
    }

    /// Counts those that never reported back as dropped.
    pub fn abandon(&mut self, effects: &mut Vec<Effect>) {
        effects.extend(std::mem::take(self).entries.into_keys().map(|id| Effect::Count(id, Outcome::Dropped)));
    }

    /// The only place where a stage changes, so that the queues and loads cannot disagree with it.
    fn set(&mut self, id: RequestId, stage: Stage, slots: &mut [Slot]) {
        let entry = self.entries.get_mut(&id).expect("callers name only admitted requests");
        let suspect = entry.crashes >= SUSPECT;
        let line = if suspect { &mut self.suspects } else { &mut self.queue };
        match std::mem::replace(&mut entry.stage, stage) {
            Stage::Queued => drop(line.remove(&id)),
            Stage::On(worker) => {
                slots[worker].load -= entry.demand.width;
                slots[worker].quarantined = false;
            }
            Stage::Delivering => {}
            Stage::Cut => self.cut -= 1,
        }
        match stage {
            Stage::Queued => drop(line.insert(id)),
            Stage::On(worker) => {
                slots[worker].load += entry.demand.width;
                slots[worker].quarantined = suspect;
            }
            Stage::Delivering => {}
            Stage::Cut => self.cut += 1,
        }
    }

    fn ids(&self, wanted: impl Fn(Stage) -> bool) -> Vec<RequestId> {
        self.entries.iter().filter(|(_, entry)| wanted(entry.stage)).map(|(&id, _)| id).collect()
    }

    /// Whether no request is left but those that have been cut.
    pub fn is_settled(&self) -> bool {
        self.entries.len() == self.cut
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn queued(&self) -> usize {
        self.queue.len() + self.suspects.len()
    }
}
