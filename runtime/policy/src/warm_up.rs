//! When a planned move is ready to switch. Pods use it between workers, and the gateway between pods.
//!
//! A warm-up computes an answer's context in the new place while the old one streams on, so it ends behind by the
//! tokens made meanwhile. The switch would pause for those. Another round computes them too, and is shorter.

/// One KV block. Up to this much is computed at the switch anyway, since only full blocks are cached.
const CLOSE_ENOUGH: u64 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Round {
    /// How many tokens the answer had as the round began.
    began_at: u64,
    /// How far behind the round before it ended.
    last_lag: u64,
}

impl Round {
    pub fn first(tokens: u64) -> Self {
        Self { began_at: tokens, last_lag: u64::MAX }
    }

    /// `None` when it is time to switch: the lag is small, or the last round did not shorten it.
    ///
    /// Any gain is worth another round. With speculation a stream can be nearly as fast as a prefill, so the lag may
    /// shrink slowly while it is still seconds long.
    pub fn next(self, tokens: u64) -> Option<Self> {
        let lag = tokens - self.began_at;
        (lag > CLOSE_ENOUGH && lag < self.last_lag).then_some(Self { began_at: tokens, last_lag: lag })
    }
}
