//! Whether an upstream has fallen silent. It is judged as a whole: any probe's answer or any response is a sign of life.

use super::{Limits, Time};

/// For how long an upstream is excused a silence like one that it has come back from.
const REMEMBERED: Time = Time::from_secs(600);

/// For each byte of a prompt. That is about 10,000 tokens a second, as a large model prefills.
const PREFILL_TIME: Time = Time::from_micros(25);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Hearing {
    /// Its last sign of life.
    pub heard_at: Time,
    answered_at: Time,
    /// The last probe that it answered was sent after this.
    pub asked_after: Time,
    /// When it last answered one after it had left one unanswered.
    pub back_at: Time,
    probes: Probes,
    /// The longest silence that it has come back from, and when it last had one much like that.
    longest: (Time, Time),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Probes {
    Answered,
    /// Its port takes connections, as that of a busy server does.
    Late,
    /// Its host is there, so its open connections would have been reset if it had died.
    Refused,
    Failing,
}

impl Hearing {
    pub fn new(now: Time) -> Self {
        let longest = (Time::ZERO, Time::ZERO);
        Self { heard_at: now, answered_at: now, asked_after: now, back_at: now, probes: Probes::Answered, longest }
    }

    pub fn hear(&mut self, now: Time) {
        let (silence, known) = (now - self.heard_at, self.known_silence(now));
        if self.probes == Probes::Late && silence > known / 2 {
            self.longest = (silence.max(known), now);
        }
        self.heard_at = now;
    }

    pub fn probe_was_answered(&mut self, now: Time) {
        self.hear(now);
        if !self.answers_probes() {
            self.back_at = now;
        }
        (self.probes, self.asked_after, self.answered_at) = (Probes::Answered, self.answered_at, now);
    }

    pub fn probe_is_late(&mut self) {
        if self.answers_probes() {
            self.probes = Probes::Late;
        }
    }

    pub fn probe_has_failed(&mut self, was_refused: bool) {
        self.probes = if was_refused { Probes::Refused } else { Probes::Failing };
    }

    pub fn has_closed_its_port(&self) -> bool {
        self.probes == Probes::Refused
    }

    pub fn answers_probes(&self) -> bool {
        self.probes == Probes::Answered
    }

    /// An engine may be deaf as it tokenises or prefills, and comes with the bytes of the prompts that it has yet to
    /// answer. Starting its requests elsewhere each time would double the work of a fleet that is busy already.
    pub fn is_silent(&self, engine_has: Option<usize>, limits: &Limits, now: Time) -> bool {
        let excused = match (self.probes, engine_has) {
            (Probes::Answered, _) => return false,
            (Probes::Late, Some(bytes)) => {
                let prefills = PREFILL_TIME * bytes.try_into().unwrap_or(u32::MAX);
                limits.token_timeout.min(prefills.max(2 * self.known_silence(now)))
            }
            (Probes::Late | Probes::Refused | Probes::Failing, _) => Time::ZERO,
        };
        now >= self.heard_at + limits.silence_timeout.max(excused)
    }

    fn known_silence(&self, now: Time) -> Time {
        let (silence, at) = self.longest;
        if now < at + REMEMBERED { silence } else { Time::ZERO }
    }
}
