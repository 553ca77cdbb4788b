//! How fast an upstream is given work: new requests as fast as it takes them in, and begun answers as fast as it shows
//! their first tokens. The rest queue here, where they cost it nothing and can still go to another.

use super::{Arrival, Attempt, CallKind, Limits, Purpose, Rank, Time, Upstream};

/// So many ordinary requests may be on their way into one upstream. A small pod's streams then all move at once.
pub const BURST: usize = 64;
/// So many begun answers may wait for their first tokens on one upstream, before it has shown any. It is about a batch.
pub const FIRST_WAVE: usize = 256;
/// A body counts as one more request for each of these, since it takes that much longer to parse and tokenise.
const BYTES_OF_A_REQUEST: usize = 64 << 10;

/// A request needs this long to be sent, so that a probe does not overtake it.
const HEAD_START: Time = Time::from_millis(25);

/// What an attempt counts for, until its upstream has dealt with it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Backlog {
    /// In ordinary requests.
    pub unread: usize,
    /// Begun answers that have yet to go on.
    pub recovering: usize,
}

impl Backlog {
    pub fn of(arrival: Arrival, purpose: Purpose) -> Self {
        let is_recovering = arrival.kind == CallKind::Resumable && purpose == Purpose::Answer(Rank::Begun);
        Self { unread: 1 + arrival.bytes / BYTES_OF_A_REQUEST, recovering: is_recovering.into() }
    }
}

impl Attempt {
    /// A probe waits its turn in a server's event loop, so its answer shows that what came before it has been read.
    /// That is the only sign for a whole response, or for a stream whose first token is hidden or queued.
    pub fn review_backlog(&mut self, upstream: &Upstream, limits: &Limits) {
        let is_answered_after = |wait: Time| upstream.hearing.asked_after > self.opened_at + wait;
        if is_answered_after(limits.silence_timeout) {
            self.backlog = Backlog::default();
        } else if is_answered_after(HEAD_START) {
            self.backlog.unread = 0;
        }
    }
}

impl Upstream {
    pub fn has_room(&self) -> bool {
        self.usage.backlog.unread < BURST && self.usage.backlog.recovering < FIRST_WAVE + self.recovered
    }
}
