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
const ASKS_AGAIN_AFTER: Duration = Duration::from_secs(120);

#[derive(Default)]
pub struct Census {
    weights: Arc<OnceLock<Weights>>,
    mixed_at: Option<Instant>,
    had_none_at: Option<Instant>,
}

impl Census {
    /// Returns whether it counts. With no samples the engine tells no scores, unless it has before.
    pub fn take(&mut self, samples: &[Signature], now: Instant) -> bool {
        let found = Weights { files: None, signature: samples.first().cloned() };
        if samples.is_empty() && self.has_scores() {
            return false;
        }
        self.mixed_at.take_if(|at| now >= *at + MIXED_FOR);
        let known = self.weights.get_or_init(|| found.clone()).signature.as_ref();
        let Some(first) = samples.first() else { return true };
        let (is_first, is_new) = (known.is_none(), known.is_some_and(|known| !known.agrees(first)));
        if is_new || samples.iter().any(|it| !it.agrees(first)) {
            self.note_mixed(now);
        }
        if is_first || is_new {
            self.weights = Arc::new(found.into());
        }
        true
    }

    pub fn has_scores(&self) -> bool {
        self.weights.get().is_some_and(|it| it.signature.is_some())
    }

    /// A sample has been refused, or had no scores.
    pub fn note_none(&mut self, now: Instant) {
        self.had_none_at = Some(now);
    }

    pub fn has_just_had_none(&self, now: Instant) -> bool {
        self.had_none_at.is_some_and(|at| now < at + ASKS_AGAIN_AFTER)
    }

    pub fn note_mixed(&mut self, now: Instant) {
        self.mixed_at = Some(now);
    }

    pub fn is_mixed(&self) -> bool {
        self.mixed_at.is_some()
    }

    /// What an answer that begins now has. The cell is empty until the first census.
    pub fn weights(&self) -> Arc<OnceLock<Weights>> {
        if self.is_mixed() { Arc::new(Weights::UNKNOWABLE.into()) } else { self.weights.clone() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::resume::weights::tests::shifted;

    #[test]
    fn a_rollout_is_mixed_from_its_first_sign_until_a_while_after_its_last() {
        let (mut census, began) = (Census::default(), Instant::now());
        let at = |seconds| began + Duration::from_secs(seconds);
        let [old, new] = [0.0, 1.0].map(shifted);
        assert!(census.take(&[], at(0)) && census.take(&[old.clone(), old.clone()], at(0)));
        assert!(!census.take(&[], at(0)), "a census in which every pod failed shows nothing");
        let weights = |census: &Census| census.weights().get().cloned().unwrap();
        let before = weights(&census);
        census.take(&[old, new.clone()], at(10));
        assert_eq!(weights(&census), Weights::UNKNOWABLE);
        census.take(std::slice::from_ref(&new), at(20));
        census.take(std::slice::from_ref(&new), at(45));
        assert_eq!(weights(&census), Weights::UNKNOWABLE);
        census.take(&[], at(51));
        assert_eq!(weights(&census), Weights::UNKNOWABLE, "time alone shows nothing");
        census.take(std::slice::from_ref(&new), at(51));
        assert_eq!(weights(&census).signature, Some(new));
        assert!(!weights(&census).matches(&before));
    }
}
