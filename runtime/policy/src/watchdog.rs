//! When one process of a wrapped engine counts as ready, as hung and as drained.

use crate::route::{Fitness, Health, Time, View};

pub const TICK: Time = Time::from_millis(50);
/// An engine that has closed its port is on its way out, and some hang there.
const CLOSED_PORT: Time = Time::from_secs(3);
/// An engine may answer nothing while it prefills, so it then gets this many stall timeouts more.
const DEAF_PREFILL: u32 = 3;
/// One that is broken from the start is kept this long, so that a gateway can read why.
const BROKEN_START: Time = Time::from_secs(3);
pub const UNFIT: &str = "it failed its trial";

pub struct Watchdog {
    pub stage: Stage,
    start_timeout: Time,
    stall_timeout: Time,
    /// Counted in ticks, so that a pause of this process is not blamed on the engine.
    unready_for: Time,
    unfit_for: Time,
    responded_at: Time,
    is_cordoned: bool,
    in_use: bool,
    /// While a canary is out: when the engine had last worked before it.
    canary: Option<Time>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    Starting,
    Serving,
    Releasing {
        kill_at: Option<Time>,
    },
    /// The pod knows, and waits only for the exit.
    Dying,
}

#[derive(Clone, Copy)]
pub struct Observation {
    pub view: View,
    /// It refuses connections.
    pub has_closed: bool,
    /// The router has found it stuck since the last tick.
    pub is_stuck: bool,
    /// The operator has drained this worker.
    pub is_drained: bool,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Ready,
    Lose(&'static str),
    /// It has not obeyed SIGTERM.
    Kill,
    SendCanary,
    Cordon(bool),
    InUse(bool),
}

impl Watchdog {
    pub fn new(start_timeout: Time, stall_timeout: Time) -> Self {
        let (stage, unready_for) = (Stage::Starting, Time::ZERO);
        Self {
            stage,
            start_timeout,
            stall_timeout,
            unready_for,
            unfit_for: Time::ZERO,
            responded_at: Time::ZERO,
            is_cordoned: false,
            in_use: false,
            canary: None,
        }
    }

    /// There is no observation once the router has forgotten the process.
    pub fn tick(&mut self, seen: Option<Observation>, now: Time) -> Option<Action> {
        if matches!(self.stage, Stage::Releasing { kill_at: Some(time) } if now >= time) {
            self.stage = Stage::Releasing { kill_at: None };
            return Some(Action::Kill);
        }
        let Observation { view, has_closed, is_stuck, is_drained } = seen?;
        let is_ready = matches!(view.health, Health::Ready | Health::Paused)
            || (view.health == Health::Leaving && self.is_cordoned);
        // Whatever its probes say, it is left to finish what it is answering.
        let has_responded = std::mem::replace(&mut self.responded_at, view.responded_at) != view.responded_at;
        self.unready_for = if is_ready || has_responded { Time::ZERO } else { self.unready_for + TICK };
        self.unfit_for = if view.fitness >= Fitness::Failing { self.unfit_for + TICK } else { Time::ZERO };
        let may_be_unfit_for = match (view.fitness, self.stage) {
            (Fitness::Broken, Stage::Starting) => BROKEN_START.min(self.stall_timeout),
            (Fitness::Broken, _) => TICK,
            _ => self.stall_timeout,
        };
        // It has been silent for one stall timeout when its health says so.
        let patience = match view.health {
            _ if has_closed && view.attempts == 0 => CLOSED_PORT,
            Health::Silent if view.is_prefilling => DEAF_PREFILL * self.stall_timeout,
            Health::Silent => CLOSED_PORT.min(self.stall_timeout),
            _ if has_closed && view.is_prefilling => (1 + DEAF_PREFILL) * self.stall_timeout,
            _ => self.stall_timeout,
        };
        // A drained worker gets no new request, and the pod releases it once its own have moved or ended.
        let in_use = !(is_drained && view.attempts == 0);
        Some(match self.stage {
            Stage::Starting | Stage::Serving if self.unfit_for >= may_be_unfit_for => Action::Lose(UNFIT),
            // A paused engine cannot be tried.
            Stage::Starting if is_ready && (view.fitness == Fitness::Sound || view.health == Health::Paused) => {
                (self.stage, self.in_use) = (Stage::Serving, true);
                Action::Ready
            }
            Stage::Starting if self.unready_for >= self.start_timeout => {
                Action::Lose("it was not ready within the start timeout")
            }
            Stage::Starting | Stage::Releasing { .. } | Stage::Dying => return None,
            _ if view.health == Health::NoWorker => Action::Lose("its health check says that it is dead"),
            _ if has_closed && self.unready_for >= patience => Action::Lose("it closed its port"),
            _ if self.unready_for >= patience && view.health == Health::Out => Action::Lose(UNFIT),
            _ if self.unready_for >= patience => Action::Lose("it was not ready for the stall timeout"),
            // A quiet engine may only be holding a long tool call back, so it must fail a new request too.
            _ if is_stuck && self.canary.is_none() && !matches!(view.health, Health::Paused | Health::Silent) => {
                self.canary = Some(view.worked_at);
                Action::SendCanary
            }
            // The cordon comes a tick earlier, so that no request can arrive after the count that found none.
            _ if is_drained != self.is_cordoned => {
                self.is_cordoned = is_drained;
                Action::Cordon(is_drained)
            }
            _ if in_use != self.in_use => {
                self.in_use = in_use;
                Action::InUse(in_use)
            }
            _ => return None,
        })
    }

    pub fn canary_returned(&mut self, is_sound: bool, view: Option<View>) -> Option<Action> {
        let before = self.canary.take().filter(|_| self.stage == Stage::Serving)?;
        let view = view.filter(|view| view.health != Health::Silent)?;
        (!is_sound && view.worked_at <= before).then_some(Action::Lose("it made no progress for the stall timeout"))
    }
}

#[cfg(test)]
mod tests;
