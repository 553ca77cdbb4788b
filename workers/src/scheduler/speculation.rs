//! Adds guessed tokens to a step, where they are likely to pay for their rows.
//!
//! Each gets the very draw that it would get in a step of its own. A guess is kept only if the draw before it gave that
//! token, so guesses decide how many tokens a step yields, and never which.

use super::{Scheduler, step::Share};
use crate::{backend::logit_rows, masks::MaskTime, sequence::Seq};

/// A step reads every weight whatever it holds. That takes about as long as the arithmetic for this many rows.
const FIXED_ROWS: f32 = 3.0;
/// A step of this size is all arithmetic, and no guess could gain anything.
const FULL_ROWS: usize = 32;
const _: () = assert!(FULL_ROWS <= logit_rows(1));

/// A step so far: its rows, and how many of them are expected to be of use.
struct Yield {
    rows: usize,
    useful: f32,
}

impl Yield {
    /// Whether one more row, which is of use with this chance, gives more tokens for the time.
    fn gains_from(&self, chance: f32) -> bool {
        self.rows < FULL_ROWS && chance > self.useful / (self.rows as f32 + FIXED_ROWS)
    }
}

impl Scheduler {
    pub(super) fn speculate(&mut self, shares: &mut [Share], masks: &mut MaskTime) {
        let rows = shares.iter().map(|share| share.count).sum();
        let mut step = Yield { rows, useful: rows as f32 };
        for share in shares {
            if self.max_guesses > 0 && step.rows < FULL_ROWS && self.running[share.at].backlog() == 1 {
                self.add_guesses(share, &mut step, masks);
            }
        }
    }

    fn add_guesses(&mut self, share: &mut Share, step: &mut Yield, masks: &mut MaskTime) {
        // Most steps have no guess that is worth a row, and those copy nothing.
        let mut copy: Option<Seq> = None;
        let mut chance = 1.0;
        while let Some(guess) = copy.as_ref().unwrap_or(&self.running[share.at]).guess() {
            share.guesses.push(guess);
            chance *= self.running[share.at].record.chance(guess);
            if share.guesses.len() > self.max_guesses || !step.gains_from(chance) {
                return;
            }
            copy = copy.or_else(|| self.running[share.at].ahead());
            let Some(ahead) = &mut copy else { return };
            ahead.push(guess.token);
            let can_draw = !ahead.is_finished() && ahead.fault.is_none() && masks.prepare(ahead);
            // A guess takes a block only if one is there: it never has another sequence preempted.
            if !can_draw || !self.grow(share.at, 1 + share.guesses.len()) {
                return;
            }
            share.guessed_draws.push(ahead.draw());
            (step.rows, step.useful) = (step.rows + 1, step.useful + chance);
        }
    }
}
