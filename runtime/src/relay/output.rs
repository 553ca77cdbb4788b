//! What a relay gives its client.

use bytes::Bytes;
use reqwest::{StatusCode, header::HeaderMap};
use tracing::warn;

use crate::{
    pod::Outcome,
    upstream::{CANNOT_CONTINUE, Response, Token},
};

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

    pub(super) fn log(&self) {
        match self {
            Self::Poison { deaths, .. } => {
                warn!(code = "too_many_moves", outcome = "failed", deaths, "Request given up")
            }
            Self::NoUpstream { .. } => warn!(code = "no_pod", outcome = "failed", "Request lost"),
            Self::Diverged { .. } => warn!(code = CANNOT_CONTINUE, outcome = "failed", "Request lost"),
            Self::Broken => warn!(code = "pod_lost", outcome = "failed", "Request lost"),
            _ => {}
        }
    }
}
