//! What a request's headers ask of the resume protocol.

use actix_web::{HttpRequest, http::StatusCode};
use lastword_policy::pod::Rank;

use crate::{base::resume, http::sse};

#[derive(Clone, Copy)]
pub struct Caller {
    /// It wants the resume string piece by piece.
    pub resumable: bool,
    /// If its answer is cut, it can continue elsewhere, so that is no loss.
    pub can_go_on: bool,
    /// It takes events for that, even when the answer itself is to come whole.
    pub takes_events: bool,
    /// Begun if a gateway is moving a request that another pod had taken. A resume string in the body says so too.
    pub rank: Rank,
    pub only_warm_up: bool,
}

impl Caller {
    pub fn of(request: &HttpRequest) -> Self {
        let text = |name: &str| request.headers().get(name).and_then(|value| value.to_str().ok());
        let resumable = text(resume::HEADER).is_some_and(|value| !["", "0", "false"].contains(&value));
        Self {
            resumable,
            can_go_on: resumable,
            takes_events: resumable && text("accept") == Some(sse::TYPE),
            rank: match text(resume::MOVE_HEADER) {
                Some(resume::BEGUN | resume::WARM_UP) => Rank::Begun,
                _ => Rank::New,
            },
            only_warm_up: text(resume::MOVE_HEADER) == Some(resume::WARM_UP),
        }
    }

    pub fn error_event(self, out: &mut Vec<u8>, status: StatusCode, json: &[u8]) {
        if self.resumable {
            sse::field(out, resume::STATUS_FIELD, status.as_str().as_bytes());
        }
        sse::field(out, "data", json);
        out.push(b'\n');
    }
}
