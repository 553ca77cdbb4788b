//! Whether all the pods of a pool have the same weights, by samples. It does no I/O.
//!
//! A stock engine does not say which weights gave a stream, and a router does not let us choose a pod. So its answer
//! goes on only if no sample has shown two sets of weights, from shortly before it began until after it was cut.

use std::{
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use crate::base::resume::weights::{Signature, Weights};

/// A pool that has shown two sets of weights is taken to have both for this long, and then until a census finds one.
pub const MIXED_FOR: Duration = Duration::from_secs(30);
/// After a second sample with no scores. An engine may fail every such request, and a router takes a pod out after ten errors.
const FIRST_REST: Duration = Duration::from_secs(10);
const LONGEST_REST: Duration = Duration::from_secs(160);

#[derive(Default)]
pub struct Census {
    weights: Arc<OnceLock<Weights>>,
    mixed_at: Option<Instant>,
    /// From when, and for how long.
    rest: Option<(Instant, Duration)>,
}

impl Census {
    /// Also for a sample that comes after its census has ended.
    pub fn note(&mut self, sample: &Signature, now: Instant) {
        let found = Weights { files: None, signature: Some(sample.clone()) };
        let agrees = self.weights.get_or_init(|| found.clone()).signature.as_ref().map(|known| known.agrees(sample));
        if agrees == Some(false) {
            self.note_mixed(now);
        }
        if agrees != Some(true) {
            self.weights = Arc::new(found.into());
        }
        self.rest = None;
    }

    /// A sample has been refused, or had no scores.
    pub fn note_none(&mut self, now: Instant) {
        let length = self.rest.map_or(Duration::ZERO, |(_, last)| (2 * last).clamp(FIRST_REST, LONGEST_REST));
        self.rest = Some((now, length));
    }

    pub fn is_resting(&self, now: Instant) -> bool {
        self.rest.is_some_and(|(since, length)| now < since + length)
    }

    /// Returns whether the census counts. With no scores the engine tells none, unless it has before.
    pub fn conclude(&mut self, has_scores: bool, now: Instant) -> bool {
        let counts = has_scores || self.weights.get_or_init(Weights::default).signature.is_none();
        self.mixed_at.take_if(|at| counts && now >= *at + MIXED_FOR);
        counts
    }

    pub fn note_mixed(&mut self, now: Instant) {
        self.mixed_at = Some(now);
    }

    pub fn is_mixed(&self) -> bool {
        self.mixed_at.is_some()
    }

    /// What an answer that begins now has. The cell is empty until the first sample.
    pub fn weights(&self) -> Arc<OnceLock<Weights>> {
        if self.is_mixed() { Arc::new(Weights::UNKNOWABLE.into()) } else { self.weights.clone() }
    }

    /// Whether the samples so far show other weights than an answer's.
    pub fn rules_out(&self, theirs: &Weights) -> bool {
        self.is_mixed() || *theirs == Weights::UNKNOWABLE || self.weights.get().is_some_and(|it| !theirs.matches(it))
    }

    /// Scores on only one side show nothing, as when samples failed before or after a rollout.
    pub fn can_compare(&self, theirs: &Weights) -> bool {
        self.weights.get().is_some_and(|ours| ours.signature.is_some() == theirs.signature.is_some())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::resume::weights::tests::shifted;

    #[test]
    fn a_rollout_is_mixed_from_its_first_sign_until_a_census_a_while_after_its_last() {
        let (mut census, began) = (Census::default(), Instant::now());
        let at = |seconds| began + Duration::from_secs(seconds);
        let [old, new] = [0.0, 1.0].map(shifted);
        let mut take = |samples: &[&Signature], seconds| {
            samples.iter().for_each(|it| census.note(it, at(seconds)));
            (census.conclude(!samples.is_empty(), at(seconds)), census.weights().get().cloned().unwrap())
        };
        assert_eq!(take(&[], 0), (true, Weights::default()));
        let (_, before) = take(&[&old, &old], 0);
        assert_eq!(take(&[&new, &old], 10), (true, Weights::UNKNOWABLE));
        assert_eq!(take(&[&new], 20), (true, Weights::UNKNOWABLE));
        assert_eq!(take(&[&new], 45), (true, Weights::UNKNOWABLE));
        assert_eq!(take(&[], 51), (false, Weights::UNKNOWABLE), "time alone shows nothing");
        let (_, after) = take(&[&new], 52);
        assert_eq!([&before, &after].map(|it| census.rules_out(it)), [true, false]);
        assert_eq!([&Weights::default(), &after].map(|it| census.can_compare(it)), [false, true]);
    }

    #[test]
    fn samples_that_fail_come_ever_more_seldom_until_one_works() {
        let (mut census, began) = (Census::default(), Instant::now());
        let mut asked_at = Vec::new();
        for (seconds, now) in (0..500).map(|it| (it, began + Duration::from_secs(it))) {
            if !census.is_resting(now) {
                census.note_none(now);
                asked_at.push(seconds);
            }
        }
        assert_eq!(asked_at, [0, 1, 11, 31, 71, 151, 311, 471]);
        census.note(&shifted(0.0), began);
        assert!(!census.is_resting(began));
    }
}
