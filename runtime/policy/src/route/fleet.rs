//! What is known of each upstream: its health, its load, and whether it has been failing.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    Capabilities, Effect, Fitness, Health, Key, Limits, Model, Need, Probe, RequestId, Rung, Time, UpstreamId, backoff,
    hearing::Hearing, pacing::Backlog, standing::Standing,
};

pub type Fleet = BTreeMap<UpstreamId, Upstream>;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Upstream {
    pub address: Key,
    pub listed: bool,
    pub cordoned: bool,
    pub is_taken_out: bool,
    /// When it was listed, or last uncordoned.
    pub joined_at: Time,
    pub cohort: Option<Key>,
    pub standing: Standing,
    pub tokenizer: Option<Key>,
    pub capabilities: Capabilities,
    pub rung: Rung,
    pub hides_tokens: bool,
    pub health: Health,
    /// Its health by the last probe that found anything, which holds unless it is silent.
    pub said: Health,
    pub hearing: Hearing,
    /// When its health last changed.
    pub changed_at: Time,
    /// When it last became ready or changed its model. It may be another process than before then.
    pub ready_since: Time,
    pub model: Option<Model>,
    pub names: Arc<[Key]>,
    pub usage: Occupancy,
    /// Requests whose connections broke here before their first token. The next probe shows whether that was a death.
    pub pending_strikes: Vec<PendingStrike>,
    /// When it last gave any request a token.
    pub token_at: Option<Time>,
    /// When it was last seen to work for anybody, by a token or by its probe.
    pub worked_at: Time,
    /// When any response last came from it, keep-alives aside.
    pub responded_at: Time,
    /// Begun answers that it has gone on with since it last had none to. Each makes room for two more.
    pub recovered: usize,
    /// When it closed its port with no connection broken. It may be finishing its work, or they may be about to break.
    closed_at: Option<Time>,
    steps: u64,
    capacity: usize,
    /// Its load at the last probe, less our own attempts.
    others_load: usize,
    /// An attempt has failed since the last probe.
    doubted: bool,
    /// In a row. While there are any, it is asked by one request at a time.
    failures: u32,
    retry_at: Time,
}

/// Counts of this gateway's attempts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Occupancy {
    pub attempts: usize,
    pub unanswered: usize,
    /// Those that have had no token, and the size of their bodies.
    pub prefilling: usize,
    pub prompt_bytes: usize,
    /// Planned moves that it is computing the context of.
    pub moves_in: usize,
    pub on_trial: usize,
    pub backlog: Backlog,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PendingStrike {
    pub request: RequestId,
    /// If it has had more tokens since, it is cleared.
    pub delivered: u64,
    pub on_trial: bool,
    /// The upstream had accepted it, and gave no error.
    pub was_broken_off: bool,
}

impl Upstream {
    pub fn new(address: Key, now: Time) -> Self {
        Self {
            address,
            listed: true,
            cordoned: false,
            is_taken_out: false,
            joined_at: now,
            cohort: None,
            standing: Standing::default(),
            tokenizer: None,
            capabilities: Capabilities::default(),
            rung: Rung::default(),
            hides_tokens: false,
            health: Health::Unready,
            said: Health::Unready,
            hearing: Hearing::new(now),
            changed_at: now,
            ready_since: now,
            model: None,
            names: Arc::default(),
            usage: Occupancy::default(),
            pending_strikes: Vec::new(),
            token_at: None,
            worked_at: now,
            steps: 0,
            responded_at: now,
            recovered: 0,
            closed_at: None,
            capacity: 0,
            others_load: 0,
            doubted: false,
            failures: 0,
            retry_at: now,
        }
    }

    /// Returns whether it has just died. One that was already leaving does not count.
    pub fn probed(&mut self, probe: Probe, limits: &Limits, now: Time) -> bool {
        let died = self.has_died(&probe, limits, now);
        match probe {
            Probe::Late => self.hearing.probe_is_late(),
            Probe::Unreachable | Probe::Unclear => self.hearing.probe_has_failed(probe == Probe::Unreachable),
            Probe::Unsent => self.hearing.heard_at = now,
            _ => self.hearing.probe_was_answered(now),
        }
        self.doubted = false;
        self.said = match probe {
            Probe::Ready { model, names, load, capacity, steps, capabilities, rung, hides_tokens } => {
                if steps != self.steps {
                    (self.steps, self.worked_at) = (steps, now);
                }
                if self.said != Health::Ready || self.model.as_ref() != Some(&model) || self.names != names {
                    self.ready_since = now;
                }
                (self.model, self.capacity, self.capabilities, self.rung) = (Some(model), capacity, capabilities, rung);
                (self.names, self.hides_tokens) = (names, hides_tokens);
                self.others_load = load.saturating_sub(self.usage.attempts);
                // vLLM passes its probes all through a drain.
                if self.is_in_service() { Health::Ready } else { Health::Leaving }
            }
            // It reports no steps, and its own deadline or its operator ends a drain.
            Probe::Leaving => {
                self.worked_at = now;
                Health::Leaving
            }
            Probe::Paused => {
                self.worked_at = now;
                if self.is_in_service() { Health::Paused } else { Health::Leaving }
            }
            Probe::NoWorker => Health::NoWorker,
            Probe::Loading | Probe::Unreachable | Probe::Unclear => Health::Unready,
            Probe::Late | Probe::Unsent => self.said,
        };
        if self.said != Health::Ready {
            // Its health now keeps requests away, and explains the failures.
            (self.failures, self.retry_at) = (0, now);
            self.standing.forgive();
        }
        if !matches!(self.said, Health::Ready | Health::Leaving) {
            self.others_load = 0;
        }
        died
    }

    /// A death needs proof: its own word, or a closed port together with a broken connection.
    fn has_died(&mut self, probe: &Probe, limits: &Limits, now: Time) -> bool {
        let was_ready = self.said == Health::Ready;
        if *probe != Probe::Unreachable {
            self.closed_at = None;
            return was_ready && matches!(probe, Probe::NoWorker | Probe::Loading);
        }
        if was_ready {
            self.closed_at = Some(now);
        }
        let is_proved = |at: &mut Time| !self.pending_strikes.is_empty() && now < *at + limits.silence_timeout;
        self.closed_at.take_if(is_proved).is_some()
    }

    /// Brings its health up to date, and returns whether that has changed.
    pub fn review(&mut self, limits: &Limits, now: Time) -> bool {
        let engine_has = (!self.capabilities.is_supervised).then_some(self.usage.prompt_bytes);
        let is_silent = self.hearing.is_silent(engine_has, limits, now);
        let health = match self.said {
            _ if is_silent => Health::Silent,
            Health::Ready if self.standing.is_set_aside && self.standing.at(now) == Fitness::Untried => Health::Unready,
            Health::Ready if self.standing.is_set_aside => Health::Out,
            said => said,
        };
        let has_changed = health != self.health;
        if has_changed {
            (self.health, self.changed_at) = (health, now);
        }
        has_changed
    }

    pub fn fail(&mut self, id: UpstreamId, now: Time, effects: &mut Vec<Effect>) {
        if !self.doubted {
            effects.push(Effect::Probe(id));
        }
        self.doubted = true;
        // The streams of one outage fail together, and count as one failure.
        if now >= self.retry_at {
            self.failures += 1;
            self.retry_at = now + backoff::delay(self.failures, id);
        }
    }

    pub fn succeed(&mut self) {
        self.failures = 0;
    }

    pub fn judge(&mut self, fitness: Fitness, now: Time) {
        if self.standing.judge(fitness, now) {
            // Its fitness now explains the failures.
            (self.failures, self.retry_at) = (0, now);
        }
    }

    pub fn is_in_service(&self) -> bool {
        self.listed && !self.cordoned && !self.is_taken_out
    }

    pub fn is_pool(&self) -> bool {
        self.capabilities.is_pool
    }

    /// When the pod that has a request was last seen to work for anybody. Of a pool's that is never known.
    pub fn pod_worked_at(&self) -> Time {
        if self.is_pool() { Time::ZERO } else { self.worked_at }
    }

    pub fn is_ready(&self) -> bool {
        self.health == Health::Ready
    }

    /// If so, it is known to be idle when the count stands still.
    pub fn counts_steps(&self) -> bool {
        self.steps > 0
    }

    /// Whether it may be given another attempt.
    pub fn is_open(&self, now: Time) -> bool {
        self.is_open_to(Need::Model, now)
    }

    pub fn is_open_to(&self, need: Need, now: Time) -> bool {
        let is_fit = self.is_ready() || (self.health == Health::Paused && need != Need::Model);
        let is_trusted = !self.doubted && now >= self.retry_at && (self.failures == 0 || self.usage.unanswered == 0);
        is_fit && (is_trusted || self.is_pool()) && self.usage.on_trial == 0
    }

    /// The share of its places that are taken. Above 1, requests queue.
    pub fn fullness(&self) -> f64 {
        self.load() as f64 / self.places() as f64
    }

    pub fn load(&self) -> usize {
        self.others_load.saturating_add(self.usage.attempts)
    }

    pub fn places(&self) -> usize {
        self.capacity.max(1)
    }

    pub fn may_have(&self, name: Key) -> bool {
        self.tells_no_names() || self.names.binary_search(&name).is_ok()
    }

    /// Whether it serves one of these models. Two that tell no names are taken to be alike.
    pub fn shares(&self, names: &[Key]) -> bool {
        *self.names == *names || names.iter().any(|name| self.names.binary_search(name).is_ok())
    }

    pub fn tells_no_names(&self) -> bool {
        self.names.is_empty()
    }
}

impl Occupancy {
    pub fn apply(&mut self, other: Self, apply: fn(&mut usize, usize)) {
        apply(&mut self.attempts, other.attempts);
        apply(&mut self.unanswered, other.unanswered);
        apply(&mut self.prefilling, other.prefilling);
        apply(&mut self.prompt_bytes, other.prompt_bytes);
        apply(&mut self.moves_in, other.moves_in);
        apply(&mut self.on_trial, other.on_trial);
        apply(&mut self.backlog.unread, other.backlog.unread);
        apply(&mut self.backlog.recovering, other.backlog.recovering);
    }
}
