//! What a relay gives its client.

use bytes::Bytes;
use lastword_policy::pod::{Cut, Outcome};
use reqwest::{StatusCode, header::HeaderMap};
use tracing::warn;

use super::upstream::{CANNOT_CONTINUE, Response, Token, note_summary};
use crate::base::telemetry::Record;

pub enum Output {
    /// An upstream has taken the request. It comes before any token, with that upstream's headers.
    Committed(Box<HeaderMap>),
    Tokens(Vec<Token>),
    /// The last item, always.
    End(Box<End>),
}

pub enum End {
    /// With the data that follows the last token: the usage, or the whole response.
    Done {
        tail: Vec<Bytes>,
    },
    Response(Box<Response>),
    ForeignError(StatusCode),
    TooManyHeld,
    Poison {
        deaths: u32,
        /// The verdict is only likely, since other gateways' requests are not seen.
        resume: String,
    },
    NoUpstream {
        resume: String,
    },
    /// A replay differed from what the client has.
    Diverged {
        resume: String,
    },
    /// The upstream went away under a call that may not be sent again.
    Broken,
    /// The gateway's own deadline has come.
    Shutdown {
        resume: String,
    },
}

impl End {
    pub fn is_success(&self) -> bool {
        matches!(self, Self::Done { .. }) || matches!(self, Self::Response(response) if response.status.is_success())
    }

    /// `None` at the deadline, where it depends on the caller. A refusal that is passed on in full is no failure of the
    /// gateway's.
    pub(super) fn outcome(&self, committed: bool) -> Option<Outcome> {
        let failed = match self {
            Self::Done { .. } | Self::TooManyHeld => false,
            Self::Response(response) => {
                response.status.is_server_error() || (committed && !response.status.is_success())
            }
            Self::ForeignError(status) => committed || status.is_server_error(),
            Self::Poison { .. } | Self::NoUpstream { .. } | Self::Diverged { .. } | Self::Broken => true,
            Self::Shutdown { .. } => return None,
        };
        Some(if failed { Outcome::Failed } else { Outcome::Completed })
    }

    /// Logs a loss, and tells the request's record how it ends.
    pub(super) fn note(&self, record: &Record, caller_can_go_on: bool) {
        let (request_id, outcome) = (record.id(), "failed");
        let lost = |code| {
            warn!(request_id, code, outcome, "Request lost");
            record.error(code);
        };
        match self {
            Self::Done { tail } => tail.iter().for_each(|data| note_summary(data, record)),
            Self::Response(response) => {
                note_summary(&response.body, record);
                if response.status.is_client_error() {
                    record.excuse();
                }
            }
            Self::ForeignError(_) => record.error("bad_upstream"),
            Self::TooManyHeld => record.error("queue_full"),
            Self::Poison { deaths, .. } => {
                warn!(request_id, code = "too_many_moves", outcome, deaths, "Request given up");
                record.error("too_many_moves");
            }
            Self::NoUpstream { .. } => {
                lost("no_pod");
                if caller_can_go_on {
                    record.excuse();
                }
            }
            Self::Diverged { .. } => lost(CANNOT_CONTINUE),
            Self::Broken => lost("pod_lost"),
            Self::Shutdown { .. } => record.error(Cut::Deadline.code()),
        }
    }
}
