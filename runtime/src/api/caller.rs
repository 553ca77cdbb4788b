//! What a request's headers ask of the resume protocol.

use actix_web::{HttpRequest, http::StatusCode};

use crate::{
    budget::{self, Claim},
    http::sse,
    resume,
};

#[derive(Clone, Copy)]
pub struct Caller {
    /// It wants the resume string piece by piece.
    pub resumable: bool,
    /// It takes events for that, even when the answer itself is to come whole.
    pub takes_events: bool,
    /// It is a gateway, moving a request that another pod had taken.
    pub moves: bool,
    pub only_warm_up: bool,
}

impl Caller {
    pub fn of(request: &HttpRequest) -> Self {
        let text = |name: &str| request.headers().get(name).and_then(|value| value.to_str().ok());
        let resumable = text(resume::HEADER).is_some_and(|value| !["", "0", "false"].contains(&value));
        Self {
            resumable,
            takes_events: resumable && text("accept") == Some(sse::TYPE),
            moves: matches!(text(resume::MOVE_HEADER), Some(resume::BEGUN | resume::WARM_UP)),
            only_warm_up: text(resume::MOVE_HEADER) == Some(resume::WARM_UP),
        }
    }

    /// For the request's body.
    pub fn claim(self) -> Claim {
        if self.moves { budget::REQUESTS.claim_for_begun_work() } else { budget::REQUESTS.claim() }
    }

    pub fn error_event(self, out: &mut Vec<u8>, status: StatusCode, json: &[u8]) {
        if self.resumable {
            sse::field(out, resume::STATUS_FIELD, status.as_str().as_bytes());
        }
        sse::field(out, "data", json);
        out.push(b'\n');
    }
}
