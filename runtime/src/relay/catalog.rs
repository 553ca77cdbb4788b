//! The names of the models that upstreams have, or have had lately. A request for one of them is worth holding.

use std::{collections::BTreeMap, time::Duration};

use lastword_policy::route::Time;

/// A model that has been gone this long, while others were served, is taken to be gone for good.
const REMEMBERED: Duration = Duration::from_secs(3600);
/// Ready upstreams are probed more often than this, so a longer gap is an outage.
const LONGEST_GAP: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Catalog {
    /// When each was last seen, by `served`. Those that the operator named have `None`, and stay.
    names: BTreeMap<String, Option<Duration>>,
    /// The time during which some upstream was ready. An outage makes it forget nothing.
    served: Duration,
    noted_at: Time,
}

impl Catalog {
    pub fn new(named: &[String]) -> Self {
        Self { names: named.iter().map(|name| (name.clone(), None)).collect(), ..Self::default() }
    }

    /// A ready upstream has these `names`, and has given up those of `had` that are not among them, as it does an
    /// unloaded adapter. Any other that still has one brings it back with its next probe.
    pub fn note(&mut self, had: &[String], names: &[String], now: Time) {
        self.served += (now - self.noted_at).min(LONGEST_GAP);
        self.noted_at = now;
        for name in had.iter().filter(|name| !names.contains(name)) {
            if self.names.get(name).is_some_and(Option::is_some) {
                self.names.remove(name);
            }
        }
        for name in names {
            match self.names.get_mut(name) {
                Some(seen) => *seen = seen.and(Some(self.served)),
                None => drop(self.names.insert(name.clone(), Some(self.served))),
            }
        }
        self.names.retain(|_, seen| seen.is_none_or(|seen| self.served < seen + REMEMBERED));
    }

    pub fn knows(&self, name: &str) -> bool {
        self.names.contains_key(name)
    }

    pub fn names(&self) -> Vec<String> {
        self.names.keys().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn names(text: &str) -> Vec<String> {
        text.split_whitespace().map(String::from).collect()
    }

    #[test]
    fn a_name_outlasts_any_outage_and_is_forgotten_after_an_hour_of_service_without_it() {
        let mut catalog = Catalog::new(&names("named"));
        catalog.note(&[], &names("named old new"), Time::ZERO);
        let a_week_later = |seconds: u64| Time::from_secs(7 * 86_400 + seconds);
        (0..3500).for_each(|second| catalog.note(&[], &names("new"), a_week_later(second)));
        assert_eq!(catalog.names(), names("named new old"));
        (3500..3700).for_each(|second| catalog.note(&[], &names("new"), a_week_later(second)));
        assert_eq!(catalog.names(), names("named new"));
    }

    #[test]
    fn a_name_that_a_running_upstream_gives_up_is_forgotten_at_once() {
        let mut catalog = Catalog::new(&names("named"));
        catalog.note(&[], &names("base adapter named"), Time::ZERO);
        catalog.note(&names("base adapter named"), &names("base"), Time::from_secs(1));
        assert_eq!(catalog.names(), names("base named"));
    }
}
