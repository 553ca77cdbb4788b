//! What it means that an upstream's response has ended in a certain way.

use super::{Cause, News, Refusal};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ResponseEnd {
    /// A stream ran to its end.
    Finished,
    /// A success in place of a stream.
    Whole,
    /// An error in place of a stream, which another upstream would give too.
    ErrorStatus(u16),
    /// The same, in a stream.
    ErrorEvent(u16),
    /// An error whose body shows that the server itself did not write it.
    ProxyError(u16),
    /// An error that may be the request's fault, or a sign that the server is dying.
    Interrupted,
    /// The stream is not the answer that the client has a part of.
    Diverged,
    /// The upstream cannot go on, and another can.
    HandedBack,
    Unreachable,
    Broken,
    Garbled,
    OverBudget,
    NoSocket,
}

/// What came before that end.
#[derive(Clone, Copy, Debug, Default)]
pub struct AttemptSoFar {
    /// Some upstream had accepted the request before this attempt.
    pub was_committed: bool,
    pub is_accepted: bool,
    pub has_tokens: bool,
    pub is_supervised: bool,
}

impl ResponseEnd {
    /// If the fault is the request's own, it comes again on the next attempt, and before any token.
    pub fn needs_canary(self, attempt: AttemptSoFar) -> bool {
        self == Self::Interrupted && !attempt.has_tokens
    }

    pub fn news(self, attempt: AttemptSoFar, passed_canary: bool) -> News {
        match self {
            Self::Finished => News::Finished,
            // It answers a second request of the attempt, and cannot take the place of the stream that has begun.
            Self::Whole | Self::ErrorStatus(_) | Self::ProxyError(_) if attempt.is_accepted => {
                News::Failed(Cause::Refused)
            }
            Self::Whole => News::Finished,
            Self::ErrorEvent(_) if attempt.is_accepted => News::Aborted,
            // A proxy's refusal of what a pod has taken before may pass, unless it is of the size.
            Self::ProxyError(status) if attempt.was_committed && status != 413 => News::Refused(Refusal::ServerError),
            // Each process hears of a key's rotation in its own time.
            Self::ErrorStatus(401) if attempt.was_committed => News::Refused(Refusal::ServerError),
            Self::ErrorStatus(status) | Self::ErrorEvent(status) | Self::ProxyError(status) => {
                News::Refused(match status {
                    404 | 409 => Refusal::OtherModel,
                    429 => Refusal::Full,
                    408 | 500.. => Refusal::ServerError,
                    _ => Refusal::Invalid,
                })
            }
            Self::Interrupted if passed_canary => News::Refused(Refusal::Faulty),
            Self::Interrupted => News::Failed(Cause::Aborted),
            Self::Diverged => News::Refused(Refusal::Diverged),
            Self::HandedBack => News::Failed(Cause::HandedBack),
            Self::Unreachable => News::Failed(Cause::Refused),
            Self::Broken => News::Failed(Cause::Lost),
            // Another engine's shapes may never be what we expect, and asking again would then have no end.
            Self::Garbled if !attempt.is_supervised && !attempt.has_tokens => News::Refused(Refusal::Faulty),
            Self::Garbled => News::Failed(Cause::Garbled),
            Self::OverBudget => News::Failed(Cause::OverBudget),
            Self::NoSocket => News::Failed(Cause::NoSocket),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{ResponseEnd::*, *};

    #[test]
    fn the_same_end_means_more_the_further_the_answer_has_come() {
        let new = AttemptSoFar::default();
        let moved = AttemptSoFar { was_committed: true, ..new };
        let streaming = AttemptSoFar { is_accepted: true, has_tokens: true, ..new };
        let [invalid, faulty] = [Refusal::Invalid, Refusal::Faulty].map(News::Refused);
        let refused = News::Failed(Cause::Refused);
        for (end, wanted) in [
            (Whole, [&News::Finished, &News::Finished, &refused]),
            (ErrorStatus(400), [&invalid, &invalid, &refused]),
            (ErrorStatus(401), [&invalid, &News::Refused(Refusal::ServerError), &refused]),
            (ErrorEvent(400), [&invalid, &invalid, &News::Aborted]),
            (ProxyError(403), [&invalid, &News::Refused(Refusal::ServerError), &refused]),
            (ProxyError(413), [&invalid, &invalid, &refused]),
            (Interrupted, [&faulty, &faulty, &News::Failed(Cause::Aborted)]),
            (Garbled, [&faulty, &faulty, &News::Failed(Cause::Garbled)]),
        ] {
            assert_eq!([new, moved, streaming].map(|it| end.news(it, end.needs_canary(it))).each_ref(), wanted);
        }
        assert_eq!(Interrupted.news(new, false), News::Failed(Cause::Aborted));
    }
}
