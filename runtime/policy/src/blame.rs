//! How a request that kills what it runs on is told from the bystanders. Pods use it for workers, and the gateway for
//! pods.
//!
//! A death gives a strike to each request there that had made no progress, and a token clears them all. Two strikes
//! make a suspect. Suspects are put on trial in groups: nothing else is started beside them until each has a token. A
//! death then strikes only that group, and half of it is tried next, until one request is left.

use std::time::Duration;

/// Deaths this close together may be one outage, which a request meets again only because it keeps moving.
const WAVE: Duration = Duration::from_secs(5);
const SUSPECT: u32 = 2;
/// A group that passes costs one prefill and a group that dies costs a restart, so a large batch is not merely halved.
const LARGEST_GROUP: usize = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Strikes {
    count: u32,
    /// At how many of the latest deaths in a row no other request was struck.
    alone: u32,
    last_at: Duration,
}

impl Strikes {
    pub fn add(&mut self, alone: bool, now: Duration) {
        *self = Self { count: self.count + 1, alone: if alone { self.alone + 1 } else { 0 }, last_at: now };
    }

    pub fn count(self) -> u32 {
        self.count
    }

    pub fn is_suspect(self) -> bool {
        self.count >= SUSPECT
    }

    /// One lone death may be chance, so it takes two.
    pub fn is_poison(self, limit: u32) -> bool {
        self.count >= limit && self.alone >= limit.min(2)
    }

    /// Whether one more lone death may be the last.
    pub fn is_near_verdict(self) -> bool {
        self.is_suspect() && self.alone > 0
    }

    /// A trial proves something only where the last death's cause cannot still be at work: on a process that has
    /// started since, or after the wave.
    pub fn trial_from(self, ready_since: Duration) -> Duration {
        if ready_since > self.last_at { ready_since.min(self.wave_ends()) } else { self.wave_ends() }
    }

    pub fn wave_ends(self) -> Duration {
        self.last_at + WAVE
    }
}

/// The next group to try: half of those with the most strikes.
pub fn next_group<Id>(suspects: impl Iterator<Item = (Id, Strikes)>) -> Vec<Id> {
    let mut suspects: Vec<_> = suspects.collect();
    let most = suspects.iter().map(|(_, strikes)| strikes.count).max();
    suspects.retain(|(_, strikes)| Some(strikes.count) == most);
    let size = suspects.len().div_ceil(2).min(LARGEST_GROUP);
    suspects.into_iter().take(size).map(|(id, _)| id).collect()
}

/// Which of the requests that made no progress a death strikes. Each comes with whether it was on trial.
pub fn struck<Id>(present: Vec<(Id, bool)>) -> Vec<Id> {
    let had_trial = present.iter().any(|&(_, on_trial)| on_trial);
    present.into_iter().filter(|&(_, on_trial)| on_trial == had_trial).map(|(id, _)| id).collect()
}
