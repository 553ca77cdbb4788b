//! What the process that runs a stored response does when its client leaves, it drains, or its engine fails.

/// A response fails once every process that has taken it over for this many seconds has been unable to go on.
const MAX_STALL: i64 = 600;

pub struct Holding {
    /// If not, it stops when its client leaves.
    pub is_background: bool,
    pub has_client: bool,
    /// Other replicas read the same store.
    pub is_shared: bool,
    pub stage: Takeover,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Takeover {
    /// It began here, or has made progress here.
    None,
    /// It has been taken over. `stalled_since` is the Unix time of the first failed takeover in a row.
    Pending { stalled_since: Option<i64> },
}

#[derive(Debug, PartialEq)]
pub enum Reaction {
    /// Give the lease back. Another process, or this one later, may go on.
    Pause,
    /// The same, after storing the time.
    MarkStalled,
    /// Only its client has the key that it needs, so no sweep is to take it.
    Park,
    /// End it with the engine's error.
    Fail,
    /// End it, though the error might have passed.
    GiveUp,
}

impl Holding {
    /// One with a client stays until the deadline, since few clients come back by themselves.
    pub fn hands_over_at_a_drain(&self) -> bool {
        self.is_shared && !self.has_client
    }

    /// Returns whether the answer goes on.
    pub fn client_left(&mut self) -> bool {
        self.has_client = false;
        self.is_background
    }

    pub fn failed(&self, status: u16, refuses_resume_string: bool, unix_time: i64) -> Reaction {
        let may_pass = matches!(status, 408 | 429 | 502..=504);
        let Takeover::Pending { stalled_since } = self.stage else {
            return if may_pass { Reaction::Pause } else { Reaction::Fail };
        };
        // It was accepted once, so this process lacks its key or has another model.
        let lacks_key = matches!(status, 401 | 403);
        match stalled_since {
            _ if !(may_pass || lacks_key || matches!(status, 404 | 409) || refuses_resume_string) => Reaction::Fail,
            None => Reaction::MarkStalled,
            Some(since) if unix_time - since < MAX_STALL => Reaction::Pause,
            Some(_) if lacks_key => Reaction::Park,
            Some(_) => Reaction::GiveUp,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Reaction::*, *};

    fn holding(stage: Takeover) -> Holding {
        Holding { is_background: true, has_client: true, is_shared: true, stage }
    }

    #[test]
    fn an_error_that_may_pass_ends_a_response_only_after_ten_minutes_of_takeovers() {
        let stalled = Takeover::Pending { stalled_since: Some(1000) };
        let stages =
            [(Takeover::None, 0), (Takeover::Pending { stalled_since: None }, 0), (stalled, 1599), (stalled, 1600)];
        for (status, refuses_string, wanted) in [
            (503, false, [Pause, MarkStalled, Pause, GiveUp]),
            (429, false, [Pause, MarkStalled, Pause, GiveUp]),
            (409, false, [Fail, MarkStalled, Pause, GiveUp]),
            (400, true, [Fail, MarkStalled, Pause, GiveUp]),
            (401, false, [Fail, MarkStalled, Pause, Park]),
            (400, false, [Fail, Fail, Fail, Fail]),
            (500, false, [Fail, Fail, Fail, Fail]),
        ] {
            assert_eq!(stages.map(|(stage, now)| holding(stage).failed(status, refuses_string, now)), wanted);
        }
    }

    #[test]
    fn a_drain_hands_over_only_what_has_no_client_and_another_replica_can_read() {
        let mut shared = holding(Takeover::None);
        assert!(!shared.hands_over_at_a_drain());
        assert!(shared.client_left() && shared.hands_over_at_a_drain());
        assert!(!Holding { is_shared: false, ..shared }.hands_over_at_a_drain());
        assert!(!Holding { is_background: false, ..shared }.client_left());
    }
}
