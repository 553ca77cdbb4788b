//! Who gets a place next, and on which worker.

use super::{
    Demand, Effect, Rank, RequestCommand, Slot, Time, WorkerId,
    roster::{RequestState, Roster},
};
use crate::{
    blame::{self, Strikes},
    fair,
};

/// How many more sequences than the least loaded one a worker may have, and still be chosen for its cache.
const AFFINITY_SLACK: usize = 4;
/// For each worker. More would only make each longer, and so leave it further behind its stream.
const WARM_UPS_AT_ONCE: usize = 4;

/// A request found no room. Those after it must not take the room that it waits for, or a wide one would starve.
struct NoRoom;

impl Roster {
    pub fn place(&mut self, slots: &mut [Slot], max_seqs: usize, now: Time, effects: &mut Vec<Effect>) {
        let mut in_order = || {
            self.start_trials(slots, max_seqs, now, effects)?;
            self.place_queued(Rank::Begun, slots, max_seqs, effects)?;
            self.start_moves(slots, max_seqs, effects)?;
            self.place_queued(Rank::New, slots, max_seqs, effects)
        };
        let _: Result<(), NoRoom> = in_order();
    }

    fn start_trials(
        &mut self,
        slots: &mut [Slot],
        max_seqs: usize,
        now: Time,
        effects: &mut Vec<Effect>,
    ) -> Result<(), NoRoom> {
        if self.suspects.is_empty() {
            return Ok(());
        }
        // The emptiest first, since a death there disturbs the fewest.
        let mut open: Vec<_> = slots.iter().filter_map(|slot| Some((slot.load, slot.id, slot.open_since()?))).collect();
        open.sort();
        let one_is_coming = slots.iter().any(|slot| !slot.is_ready() && !slot.drained && !slot.is_failing());
        for (load, worker, ready_since) in open {
            // Only a crash on an empty worker can be the last, and a worker that restarts is empty.
            let is_due = |strikes: &Strikes| {
                now >= strikes.trial_from(ready_since) && !(strikes.is_near_verdict() && load > 0 && one_is_coming)
            };
            let suspects = self.suspects.iter().map(|&id| (id, self.requests[&id].strikes));
            for id in blame::next_group(suspects.filter(|(_, strikes)| is_due(strikes))) {
                if !slots[worker].fits(self.requests[&id].demand.width, max_seqs) {
                    return Err(NoRoom);
                }
                self.put_on(id, worker, slots, effects);
            }
        }
        Ok(())
    }

    /// When a suspect that waits out a wave of deaths may be tried on any worker.
    pub fn next_trial(&self, now: Time) -> Option<Time> {
        self.suspects.iter().map(|id| self.requests[id].strikes.wave_ends()).filter(|&at| at > now).min()
    }

    fn place_queued(
        &mut self,
        rank: Rank,
        slots: &mut [Slot],
        max_seqs: usize,
        effects: &mut Vec<Effect>,
    ) -> Result<(), NoRoom> {
        while let Some(&owner) = self.turns.order(&self.queue, rank).first() {
            let id = fair::first_in(&self.queue, rank, owner, 0).expect("it waits");
            let worker = choose(self.requests[&id].demand, slots.iter(), max_seqs).ok_or(NoRoom)?;
            self.turns.note(owner);
            self.put_on(id, worker, slots, effects);
        }
        Ok(())
    }

    fn start_moves(&mut self, slots: &mut [Slot], max_seqs: usize, effects: &mut Vec<Effect>) -> Result<(), NoRoom> {
        let draining: Vec<_> = slots.iter().filter(|slot| slot.drained && slot.load > 0).map(|slot| slot.id).collect();
        for from in draining {
            for id in self.ids(|request| request.state == RequestState::On(from)) {
                let demand = self.requests[&id].demand;
                choose(demand, slots.iter(), max_seqs).ok_or(NoRoom)?;
                let unhurried = slots.iter().filter(|slot| slot.warm_ups < WARM_UPS_AT_ONCE);
                let Some(to) = choose(demand, unhurried, max_seqs) else { break };
                self.set(id, RequestState::Moving { from, to }, slots);
                effects.push(Effect::Request(id, RequestCommand::WarmUp(to)));
            }
        }
        Ok(())
    }

    pub fn must_wait(&self, demand: Demand, slots: &[Slot], max_seqs: usize) -> bool {
        !self.queue.is_empty() || choose(demand, slots.iter(), max_seqs).is_none()
    }
}

fn choose<'a>(demand: Demand, slots: impl Iterator<Item = &'a Slot> + Clone, max_seqs: usize) -> Option<WorkerId> {
    let mut roomy = slots.filter(|slot| slot.open_since().is_some() && slot.fits(demand.width, max_seqs));
    let least = roomy.clone().min_by_key(|slot| slot.load)?;
    // An idle worker is never passed over: a whole device is worth more than a cached prefix.
    let slack = if least.load == 0 { 0 } else { AFFINITY_SLACK };
    let cached = roomy.find(|slot| Some(slot.id) == demand.prefers && slot.load <= least.load + slack);
    Some(cached.unwrap_or(least).id)
}
