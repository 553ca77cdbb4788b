//! Every time of a shutdown, derived from the grace period.

/// Time since the process started.
pub type Time = std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Clock {
    pub began: Time,
    deadline: Time,
    /// What the budget keeps back after the deadline, for release and flush.
    reserve: Time,
}

impl Clock {
    pub fn start(now: Time, grace: Time) -> Self {
        let reserve = (grace / 10).clamp(Time::from_millis(800), Time::from_secs(5));
        Self { began: now, deadline: now + (grace * 4 / 5).saturating_sub(reserve), reserve }
    }

    pub fn hurry(&mut self, now: Time) {
        self.deadline = self.deadline.min(now);
    }

    pub fn withdraw_by(self) -> Time {
        (self.began + (self.deadline + self.reserve - self.began) * 2 / 5).min(self.deadline)
    }

    /// What is unfinished is cut.
    pub fn deadline(self) -> Time {
        self.deadline
    }

    /// A worker that has not confirmed is killed.
    pub fn release_by(self) -> Time {
        self.into_reserve(50)
    }

    /// A killed worker that has not exited is left to the kernel.
    pub fn reap_by(self) -> Time {
        self.into_reserve(60)
    }

    /// Clients, a last scrape and the SIGTERM after a hook are no longer waited for.
    pub fn linger(self) -> Time {
        self.into_reserve(75)
    }

    /// The collector is no longer waited for.
    pub fn export_by(self) -> Time {
        self.into_reserve(88)
    }

    /// The process exits whatever it is doing. The rest of the budget is for the kernel to take it down.
    pub fn exit_by(self) -> Time {
        self.into_reserve(92)
    }

    fn into_reserve(self, percent: u32) -> Time {
        self.deadline + self.reserve * percent / 100
    }
}
