//! The pod's policy: admission, placement, restarts and the shutdown cascade.
//!
//! It takes an event and the time, and returns effects. It does no I/O, so tests and the model checker drive the very
//! code that serves.

mod clock;
mod placement;
mod roster;
mod slot;
mod vocabulary;

pub use clock::{Clock, Time};
use roster::Roster;
pub use slot::{Slot, State};
pub use vocabulary::*;

/// Requests must have stopped for this long before admission closes.
const QUIET: Time = Time::from_secs(1);
/// How long past the withdraw delay a balancer that keeps sending is waited for.
const STRAGGLERS: Time = Time::from_secs(5);
/// Another engine does not say how many sequences it runs at once. This is vLLM's default on a large GPU.
pub const ASSUMED_PLACES: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Pod {
    limits: Limits,
    /// The time of the last event.
    now: Time,
    phase: Phase,
    /// Empty until the model's files are at hand. A gateway never has any.
    slots: Vec<Slot>,
    roster: Roster,
    has_served: bool,
    withdrawn_at: Time,
    last_traffic: Option<Time>,
    shutdown: Option<Shutdown>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Shutdown {
    clock: Clock,
    interrupted: bool,
    awaits_sigterm: bool,
}

impl Pod {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            now: Time::ZERO,
            phase: Phase::Serving,
            slots: Vec::new(),
            roster: Roster::default(),
            has_served: false,
            withdrawn_at: Time::ZERO,
            last_traffic: None,
            shutdown: None,
        }
    }

    /// The cascade: the phase that follows this one, once this one is over.
    fn next_phase(&self, now: Time) -> Option<Phase> {
        let (over, next) = match self.phase {
            Phase::Serving => (self.shutdown.is_some(), Phase::Withdraw),
            Phase::Withdraw => (now >= self.withdraw_ends(), Phase::CloseAdmission),
            Phase::CloseAdmission => (true, Phase::Finish),
            Phase::Finish if self.shutdown.is_none() => (self.roster.is_empty(), Phase::Drained),
            Phase::Finish => (self.roster.is_settled(), Phase::Release),
            Phase::Drained => (self.shutdown.is_some(), Phase::Release),
            Phase::Release => (self.slots.iter().all(Slot::is_down), Phase::Flush),
            Phase::Flush => (self.is_flushed() || self.clock().is_some_and(|clock| now >= clock.linger()), Phase::Done),
            Phase::Done => return None,
        };
        over.then_some(next)
    }

    pub fn handle(&mut self, event: Event, now: Time) -> Result<Vec<Effect>, Refusal> {
        let mut effects = Vec::new();
        self.apply(event, now, &mut effects)?;
        self.now = now;
        loop {
            self.reconcile(now, &mut effects);
            let Some(next) = self.next_phase(now) else { return Ok(effects) };
            self.enter(next, now, &mut effects);
        }
    }

    /// When `Event::Tick` is next due.
    pub fn next_deadline(&self) -> Option<Time> {
        let phase = match self.phase {
            Phase::Withdraw => Some(self.withdraw_ends()),
            Phase::Finish => self.clock().map(Clock::deadline),
            Phase::Flush => self.clock().map(Clock::linger),
            _ => None,
        };
        let slots = self.slots.iter().filter_map(|slot| slot.next_deadline(self.wants_workers(), self.clock()));
        slots.chain(phase).chain(self.roster.next_trial(self.now)).min()
    }

    fn apply(&mut self, event: Event, now: Time, effects: &mut Vec<Effect>) -> Result<(), Refusal> {
        match event {
            Event::Tick => {}
            Event::Loaded { workers } => self.slots = (0..workers).map(Slot::new).collect(),
            Event::Discovered => self.has_served = true,
            Event::Traffic => self.last_traffic = Some(now),
            Event::Arrive(id, demand) => self.admit(id, demand)?,
            Event::Retry(_) if self.phase > Phase::Finish => return Err(Refusal::Closed),
            Event::Retry(id) => self.roster.admit(id, None),
            Event::Progressed(id) => self.roster.progress(id, &mut self.slots),
            Event::Narrowed(id, width) => self.roster.narrow(id, width, &mut self.slots),
            Event::Warmed(id, worker) => self.roster.switch(id, worker, &mut self.slots, effects),
            Event::Generated(id) => self.roster.retire(id, &mut self.slots),
            Event::Ended(id, outcome) => self.roster.end(id, outcome, &mut self.slots, effects),
            Event::Worker(worker, report) => self.hear(worker, report, now, effects),
            Event::InUse(worker, in_use) => self.slots[worker].in_use = in_use,
            Event::Shutdown(cause) => self.shut_down(cause, now, effects),
            Event::Drain(_) | Event::Undrain(_) if self.shutdown.is_some() => return Err(Refusal::ShuttingDown),
            Event::Drain(None) if self.phase == Phase::Serving => self.enter(Phase::Withdraw, now, effects),
            Event::Undrain(None) if self.phase != Phase::Serving => self.enter(Phase::Serving, now, effects),
            Event::Drain(None) | Event::Undrain(None) => {}
            Event::Drain(Some(worker)) => self.drain_worker(worker)?,
            Event::Undrain(Some(worker)) => self.slots.get_mut(worker).ok_or(Refusal::NoSuchWorker)?.undrain(),
        }
        Ok(())
    }

    fn admit(&mut self, id: RequestId, demand: Option<Demand>) -> Result<(), Refusal> {
        self.would_admit(demand)?;
        self.roster.admit(id, demand);
        Ok(())
    }

    pub fn would_admit(&self, demand: Option<Demand>) -> Result<(), Refusal> {
        if self.phase > Phase::Withdraw {
            Err(Refusal::Closed)
        } else if !self.has_served {
            Err(Refusal::Loading)
        } else if self.is_hopeless() {
            Err(Refusal::NoWorker)
        } else if demand.is_some_and(|demand| self.is_full_for(demand)) {
            Err(Refusal::Full)
        } else {
            Ok(())
        }
    }

    /// No owner can fill it for another, nor new requests for begun answers. It has room for all that a pod like this one can hold.
    fn is_full_for(&self, demand: Demand) -> bool {
        let Role::Engine(WorkerLimits { max_queue, max_seqs, .. }) = self.limits.role else { return false };
        let is_full = match demand.rank {
            Rank::New => self.roster.queued_by().get(&demand.owner).copied().unwrap_or(0) >= max_queue,
            Rank::Begun => self.roster.queued_begun() >= max_queue.saturating_add(self.slots.len() * max_seqs),
        };
        is_full && self.roster.must_wait(demand, &self.slots, max_seqs)
    }

    /// Those whose next new request would find their line full.
    pub fn crowding_owners(&self) -> Vec<Owner> {
        let is_full = |owner: &Owner| self.is_full_for(Demand { width: 1, owner: *owner, ..Demand::default() });
        self.roster.queued_by().keys().copied().filter(is_full).collect()
    }

    fn hear(&mut self, worker: WorkerId, report: Report, now: Time, effects: &mut Vec<Effect>) {
        let was_ready = self.slots[worker].is_ready();
        self.slots[worker].hear(report, now, effects);
        if was_ready && !self.slots[worker].is_ready() {
            self.roster.crash(worker, now, &mut self.slots, effects);
        }
        self.has_served |= self.slots[worker].is_ready();
        if !self.has_served && self.is_hopeless() {
            self.shut_down(Cause::Fatal, now, effects);
        }
    }

    fn drain_worker(&mut self, worker: WorkerId) -> Result<(), Refusal> {
        let is_ready = self.slots.get(worker).ok_or(Refusal::NoSuchWorker)?.is_ready();
        let covers = |other: &Slot| other.id != worker && !other.drained && (other.is_ready() || !is_ready);
        if !self.slots[worker].drained && !self.slots.iter().any(covers) {
            return Err(Refusal::LastWorker);
        }
        self.slots[worker].drained = true;
        Ok(())
    }

    fn shut_down(&mut self, cause: Cause, now: Time, effects: &mut Vec<Effect>) {
        let shutdown = self.shutdown.get_or_insert_with(|| {
            effects.push(Effect::Begin(cause));
            let clock = Clock::start(now, self.limits.grace);
            Shutdown { clock, interrupted: false, awaits_sigterm: cause == Cause::Hook }
        });
        match cause {
            Cause::Sigint if shutdown.interrupted => shutdown.clock.hurry(now),
            Cause::Sigint | Cause::Fatal => (shutdown.interrupted, shutdown.awaits_sigterm) = (true, false),
            Cause::Sigterm => shutdown.awaits_sigterm = false,
            Cause::Admin | Cause::Hook => {}
        }
    }

    /// Brings requests and workers to where the phase wants them.
    fn reconcile(&mut self, now: Time, effects: &mut Vec<Effect>) {
        let late = self.clock().is_some_and(|clock| now >= clock.deadline());
        if self.phase == Phase::Finish && late {
            self.roster.cut_all(Cut::Deadline, &mut self.slots, effects);
        } else if self.is_hopeless() {
            let why = if self.shutdown.is_some() { Cut::Stranded } else { Cut::NoWorker };
            self.roster.cut_queued(why, &mut self.slots, effects);
        }
        let release_timeout = match self.limits.role {
            Role::Engine(limits) => limits.stall_timeout,
            Role::Wrapper { release_timeout } => release_timeout,
            Role::Gateway => return,
        };
        let (wanted, clock) = (self.wants_workers(), self.clock());
        for worker in 0..self.slots.len() {
            if self.slots[worker].drained && self.slots[worker].load > 0 {
                self.roster.drain(worker, &mut self.slots, effects);
            }
            self.slots[worker].reconcile(wanted, clock, release_timeout, now, effects);
        }
        if let Role::Engine(limits) = self.limits.role {
            self.roster.place(&mut self.slots, limits.max_seqs, now, effects);
        }
    }

    fn enter(&mut self, phase: Phase, now: Time, effects: &mut Vec<Effect>) {
        match phase {
            Phase::Withdraw => (self.withdrawn_at, self.last_traffic) = (now, None),
            Phase::Done => self.roster.abandon(effects),
            _ => {}
        }
        self.phase = phase;
        effects.push(Effect::Enter(phase));
    }

    fn withdraw_ends(&self) -> Time {
        let interrupted = self.shutdown.as_ref().is_some_and(|shutdown| shutdown.interrupted);
        // No balancer lists a pod that was never ready.
        if interrupted || !self.has_served || self.limits.withdraw_delay.is_zero() {
            return self.withdrawn_at;
        }
        let earliest = self.withdrawn_at + self.limits.withdraw_delay;
        let quiet = self.last_traffic.map_or(earliest, |last| last + QUIET).clamp(earliest, earliest + STRAGGLERS);
        self.clock().map_or(quiet, |clock| quiet.min(clock.withdraw_by()))
    }

    fn wants_workers(&self) -> bool {
        self.phase < Phase::Release
    }

    fn is_flushed(&self) -> bool {
        self.roster.is_empty() && self.shutdown.as_ref().is_some_and(|shutdown| !shutdown.awaits_sigterm)
    }

    /// Whether every worker in service has failed to start so often that none is expected back.
    fn is_hopeless(&self) -> bool {
        let given_up = |slot: &Slot| slot.drained || slot.is_failing() || (slot.refused && !self.has_served);
        !self.slots.is_empty() && self.slots.iter().all(given_up)
    }

    /// Why readiness fails, if it does.
    pub fn unready(&self) -> Option<Refusal> {
        if self.shutdown.is_some() {
            Some(Refusal::ShuttingDown)
        } else if self.phase != Phase::Serving {
            Some(Refusal::Draining)
        } else if !self.has_served {
            Some(Refusal::Loading)
        } else {
            let has_worker = self.slots.iter().any(|slot| slot.is_ready() && !slot.drained);
            (self.limits.role != Role::Gateway && !has_worker).then_some(Refusal::NoWorker)
        }
    }

    /// A restart would undo a drain, and is too late for a shutdown, so only a serving pod asks for one.
    pub fn needs_restart(&self) -> bool {
        self.phase == Phase::Serving && self.is_hopeless()
    }

    pub fn phase(&self) -> Phase {
        self.phase
    }

    pub fn clock(&self) -> Option<Clock> {
        self.shutdown.as_ref().map(|shutdown| shutdown.clock)
    }

    pub fn slots(&self) -> &[Slot] {
        &self.slots
    }

    /// The places of the workers that take requests now.
    pub fn capacity(&self) -> usize {
        let places = if let Role::Engine(limits) = self.limits.role { limits.max_seqs } else { ASSUMED_PLACES };
        self.slots.iter().filter_map(Slot::open_since).count() * places
    }

    /// The sequences that have places or wait for them.
    pub fn load(&self) -> usize {
        if let Role::Wrapper { .. } = self.limits.role {
            return self.roster.len();
        }
        self.roster.queued_width() + self.slots.iter().map(|slot| slot.load).sum::<usize>()
    }

    pub fn in_flight(&self) -> usize {
        self.roster.len()
    }

    pub fn queued(&self) -> usize {
        self.roster.queued()
    }
}

#[cfg(test)]
mod exploration;
#[cfg(test)]
mod tests;
