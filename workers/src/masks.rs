//! Shares a step's time for grammars out between requests.
//!
//! Each choice needs a mask of the allowed tokens before each draw. llguidance bounds the work of one mask, but 128
//! costly ones would hold up every other stream. So a request's choices that are over its share sit the step out.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use crate::sequence::Seq;

const BESIDE_OTHERS: Duration = Duration::from_millis(10);
/// This only bounds the wait of a request that arrives during the step.
const ALONE: Duration = Duration::from_millis(200);

pub struct MaskTime {
    share: Duration,
    /// By lease, which a request's choices have in common.
    spent: HashMap<u64, Duration>,
}

impl MaskTime {
    pub fn for_step(running: &[Seq]) -> Self {
        let alone = running.iter().all(|seq| seq.id.lease == running[0].id.lease);
        Self { share: if alone { ALONE } else { BESIDE_OTHERS }, spent: HashMap::new() }
    }

    /// Computes the sequence's mask if it lacks one and its request has time left. Returns whether it can draw.
    pub fn prepare(&mut self, seq: &mut Seq) -> bool {
        if seq.lacks_mask() {
            let spent = self.spent.entry(seq.id.lease).or_default();
            if *spent < self.share {
                let began = Instant::now();
                seq.compute_mask();
                *spent += began.elapsed();
            }
        }
        !seq.lacks_mask()
    }
}
