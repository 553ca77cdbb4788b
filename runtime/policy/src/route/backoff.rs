//! How long to wait before trying again.

use lastword_protocol::mix;

use super::Time;

const FIRST: Time = Time::from_millis(100);
const LONGEST: Time = Time::from_secs(2);

/// Doubles with each failure. Up to half is taken off, by a hash of `who`, so that those who failed together do not
/// come back together.
pub fn delay(failures: u32, who: u64) -> Time {
    let full = (FIRST * 2u32.pow(failures.clamp(1, 16) - 1)).min(LONGEST);
    full - part_of(full / 2, who, failures)
}

/// Anything up to the longest delay.
pub fn spread(who: u64, turn: u32) -> Time {
    part_of(LONGEST, who, turn)
}

fn part_of(time: Time, who: u64, turn: u32) -> Time {
    time * (mix(mix(who) ^ u64::from(turn)) % 1024) as u32 / 1024
}
