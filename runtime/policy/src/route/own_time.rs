//! The router's clock. It stands still while this process does, so that our own stall is no upstream's silence.

use super::Time;

/// Ticks come several times as often as this.
const LONGEST_STEP: Time = Time::from_millis(300);

#[derive(Default)]
pub struct OwnTime {
    real: Time,
    own: Time,
}

impl OwnTime {
    pub fn advance_to(&mut self, real: Time) -> Time {
        self.own += real.saturating_sub(self.real).min(LONGEST_STEP);
        self.real = real;
        self.own
    }
}
