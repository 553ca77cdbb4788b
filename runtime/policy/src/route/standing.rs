//! Whether an upstream that passes its probes is fit to serve, by its trials and by real requests.
//!
//! It is set aside only in favour of a better one, unless it is known to be broken. So a doubt never takes out the last.

use super::{Fitness, Fleet, Health, Key, Limits, News, Time, Upstream};

/// After so many errors in a row, while another upstream serves, it is doubted for this long.
const ERRORS: u8 = 8;
/// The streams that one mishap ends together count as one error.
const ONE_MISHAP: Time = Time::from_millis(10);
const DOUBT: Time = Time::from_secs(30);
const SERVING_LATELY: Time = Time::from_secs(5);

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Standing {
    /// By its trials, and since when.
    pub fitness: Fitness,
    pub since: Time,
    pub is_set_aside: bool,
    errors: u8,
    counts_from: Time,
    doubted_until: Time,
}

impl Standing {
    /// Returns whether that is news.
    pub fn judge(&mut self, fitness: Fitness, now: Time) -> bool {
        let is_news = fitness != self.fitness;
        if is_news {
            (self.fitness, self.since) = (fitness, now);
        }
        is_news
    }

    pub fn succeed(&mut self) {
        self.errors = 0;
    }

    pub fn forgive(&mut self) {
        (self.errors, self.doubted_until) = (0, Time::ZERO);
    }

    /// Once a doubt is over, the next error renews it.
    pub fn fail(&mut self, another_serves: bool, now: Time) {
        if now >= self.counts_from {
            (self.errors, self.counts_from) = (ERRORS.min(self.errors + 1), now + ONE_MISHAP);
        }
        if self.errors == ERRORS && another_serves {
            self.doubted_until = now + DOUBT;
        }
    }

    pub fn keeps_failing(&self, now: Time) -> bool {
        now < self.doubted_until
    }

    pub fn at(&self, now: Time) -> Fitness {
        self.fitness.max(if self.keeps_failing(now) { Fitness::Doubted } else { Fitness::Sound })
    }
}

impl Upstream {
    pub fn should_be_set_aside(&self, fleet: &Fleet, limits: &Limits, now: Time) -> bool {
        match self.standing.at(now) {
            Fitness::Sound => false,
            Fitness::Broken => true,
            Fitness::Untried if now < self.standing.since + limits.trial_patience => true,
            own => {
                let better =
                    || fleet.values().filter(|other| other.could_replace(self) && other.standing.at(now) < own);
                // It may be the last with some adapter.
                let is_covered = |name: &Key| own == Fitness::Failing || better().any(|other| other.shares(&[*name]));
                better().next().is_some() && self.names.iter().all(is_covered)
            }
        }
    }

    /// Whether it has given a token lately.
    pub fn is_streaming(&self, now: Time) -> bool {
        self.token_at.is_some_and(|at| now < at + SERVING_LATELY)
    }

    /// One client's bad requests must not cost the others their streams.
    pub fn is_to_blame_for(&self, news: &News, now: Time) -> bool {
        news.is_an_error() && !(self.is_streaming(now) && matches!(news, News::Refused(_)))
    }

    /// Whether it will get no request for as long as it stays as it is.
    pub fn is_shut_out(&self) -> bool {
        self.standing.is_set_aside && self.standing.fitness >= Fitness::Failing
    }

    pub fn has_a_peer_that_serves(&self, fleet: &Fleet, now: Time) -> bool {
        let serves = |it: &Upstream| it.standing.errors == 0 && now < it.responded_at + SERVING_LATELY;
        fleet.values().any(|other| other.address != self.address && other.could_replace(self) && serves(other))
    }

    fn could_replace(&self, other: &Self) -> bool {
        self.said == Health::Ready && self.health != Health::Silent && self.shares(&other.names)
    }
}
