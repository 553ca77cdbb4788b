//! One device's place in the pod: when its worker is started, released, killed and started again.

use super::{Clock, Effect, Report, Time, WorkerCommand, WorkerId};

/// After this many starts in a row have failed, the worker is not counted on, though it is still tried.
const FAILED_STARTS: u32 = 3;
const FIRST_BACKOFF: Time = Time::from_millis(100);
const LONGEST_BACKOFF: Time = Time::from_secs(30);
/// A worker that served this long before it crashed is restarted as if for the first time.
const STABLE: Time = Time::from_secs(60);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Slot {
    pub id: WorkerId,
    pub state: State,
    /// Taken out of service by hand.
    pub drained: bool,
    /// The sequences placed on it.
    pub load: usize,
    /// Requests that are not counted in `load` may be on it.
    pub in_use: bool,
    /// Suspects on it that have yet to get a token. Nothing else is placed meanwhile.
    pub on_trial: usize,
    /// Requests that are moving to it.
    pub warm_ups: usize,
    pub refused: bool,
    pub restarts: u32,
    failed_starts: u32,
    /// Crashes and failed starts since it was last stable.
    streak: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum State {
    Down {
        retry_at: Time,
    },
    Starting,
    Ready {
        since: Time,
    },
    Releasing {
        until: Time,
    },
    /// It has confirmed its release, and is about to exit.
    Leaving {
        until: Time,
    },
    /// It has been sent SIGKILL. A successor waits for the exit, which is when the device's memory comes back.
    Dying,
}

impl Slot {
    pub fn new(id: WorkerId) -> Self {
        let state = State::Down { retry_at: Time::ZERO };
        Self {
            id,
            state,
            drained: false,
            load: 0,
            in_use: false,
            on_trial: 0,
            warm_ups: 0,
            refused: false,
            restarts: 0,
            failed_starts: 0,
            streak: 0,
        }
    }

    pub fn hear(&mut self, report: Report, now: Time, effects: &mut Vec<Effect>) {
        self.state = match (self.state, report) {
            (State::Starting, Report::Ready) => {
                (self.failed_starts, self.refused) = (0, false);
                State::Ready { since: now }
            }
            (State::Starting, Report::Refused | Report::Lost) => {
                self.refused = report == Report::Refused;
                self.failed_starts += 1;
                self.streak += 1;
                State::Dying
            }
            (State::Ready { since }, Report::Lost) => {
                self.streak = if now >= since + STABLE { 1 } else { self.streak + 1 };
                State::Dying
            }
            (State::Releasing { until }, Report::Released(release)) => {
                effects.push(Effect::Released(self.id, Some(release)));
                State::Leaving { until }
            }
            (State::Releasing { .. }, Report::Lost) => {
                effects.push(Effect::Released(self.id, None));
                State::Dying
            }
            (State::Dying | State::Leaving { .. }, Report::Exited) => State::Down { retry_at: now + self.backoff() },
            // It crossed a `Kill` on the way.
            (state, _) => state,
        };
    }

    pub fn reconcile(
        &mut self,
        wanted: bool,
        clock: Option<Clock>,
        release_timeout: Time,
        now: Time,
        out: &mut Vec<Effect>,
    ) {
        let due = self.next_deadline(wanted, clock).is_some_and(|deadline| now >= deadline);
        // A drained worker serves on until its streams have moved.
        let wanted = wanted && (!self.drained || self.load > 0 || self.in_use);
        let (state, command) = match self.state {
            State::Down { .. } if due => {
                self.restarts += u32::from(self.streak > 0);
                (State::Starting, Some(WorkerCommand::Spawn))
            }
            State::Starting if !wanted => (State::Dying, Some(WorkerCommand::Kill)),
            State::Ready { .. } if !wanted => {
                self.streak = 0;
                let left = clock.map_or(Time::MAX, |clock| clock.release_by().saturating_sub(now));
                let release = WorkerCommand::Release { within: release_timeout.min(left) };
                (State::Releasing { until: now + release_timeout }, Some(release))
            }
            State::Releasing { .. } if due => {
                out.push(Effect::Released(self.id, None));
                (State::Dying, Some(WorkerCommand::Kill))
            }
            State::Leaving { .. } if due => (State::Dying, Some(WorkerCommand::Kill)),
            State::Dying if due => (State::Down { retry_at: now }, None),
            _ => return,
        };
        self.state = state;
        out.extend(command.map(|command| Effect::Worker(self.id, command)));
    }

    pub fn next_deadline(&self, wanted: bool, clock: Option<Clock>) -> Option<Time> {
        match self.state {
            State::Down { retry_at } => (wanted && !self.drained).then_some(retry_at),
            State::Releasing { until } | State::Leaving { until } => {
                Some(clock.map_or(until, |clock| until.min(clock.release_by())))
            }
            State::Dying => clock.filter(|_| !wanted).map(Clock::reap_by),
            State::Starting | State::Ready { .. } => None,
        }
    }

    pub fn undrain(&mut self) {
        if self.drained {
            self.drained = false;
            (self.failed_starts, self.streak, self.refused) = (0, 0, false);
            if self.is_down() {
                self.state = State::Down { retry_at: Time::ZERO };
            }
        }
    }

    fn backoff(&self) -> Time {
        match self.streak {
            0 => Time::ZERO,
            streak => (FIRST_BACKOFF * 2u32.pow(streak.min(16) - 1)).min(LONGEST_BACKOFF),
        }
    }

    pub fn is_ready(&self) -> bool {
        matches!(self.state, State::Ready { .. })
    }

    /// Since when it has been ready, if it takes requests.
    pub fn open_since(&self) -> Option<Time> {
        match self.state {
            State::Ready { since } if !self.drained && self.on_trial == 0 => Some(since),
            _ => None,
        }
    }

    /// A request that is wider than a worker gets an empty one.
    pub fn fits(&self, width: usize, max_seqs: usize) -> bool {
        self.load == 0 || self.load + width <= max_seqs
    }

    pub fn is_down(&self) -> bool {
        matches!(self.state, State::Down { .. })
    }

    pub fn is_failing(&self) -> bool {
        self.failed_starts >= FAILED_STARTS
    }

    pub fn is_recovering(&self) -> bool {
        self.streak > 0
    }
}
