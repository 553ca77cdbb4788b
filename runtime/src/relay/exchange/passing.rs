//! A response that is passed on as it is. One that is not a stream is read whole first, so that its call can be sent
//! again if it breaks off.

use futures_util::StreamExt;
use reqwest::StatusCode;

use super::{Chunks, Exchange, Fault, Received, Step};
use crate::{
    relay::headers,
    route::{CallKind, Cause, Protocol},
    upstream::{self, Token},
};

const STREAMS: [&str; 2] = ["text/event-stream", "application/x-ndjson"];

impl Exchange {
    pub(super) async fn receive_passed(&mut self, response: reqwest::Response) -> Result<Step, Fault> {
        let (status, may_repeat) = (response.status(), self.call.kind == CallKind::Repeatable);
        // After a 502 or a 504, the call may have run.
        if status == StatusCode::SERVICE_UNAVAILABLE || (may_repeat && upstream::is_unavailable(status)) {
            return Ok(self.fail(Cause::Refused));
        }
        if status == StatusCode::OK && STREAMS.iter().any(|it| headers::has_type(response.headers(), it)) {
            self.acceptance = Some(Received::Accepted(None, Box::new(headers::of(&response))));
            return Ok(Step::Pass(response.bytes_stream().boxed()));
        }
        let Some(whole) = self.read_whole(response).await? else { return Ok(self.fail(Cause::Lost)) };
        // `wrap` has already made this test of its engine.
        let is_in_doubt = status.is_server_error() && may_repeat && self.server.profile.protocol == Protocol::Foreign;
        if is_in_doubt && !self.is_sound().await {
            return Ok(self.fail(Cause::Aborted));
        }
        Ok(self.end(Received::Response(Box::new(whole))))
    }

    /// It is accepted only with its first bytes. Until then the client has nothing, and it may be sent again.
    pub(super) async fn pass(&mut self, mut chunks: Chunks) -> Step {
        let Ok(chunk) = chunks.next().await.transpose() else { return self.fail(Cause::Lost) };
        self.news.extend(self.acceptance.take());
        let Some(bytes) = chunk else { return self.end(Received::Done { tail: Vec::new() }) };
        self.news.push_back(Received::Tokens(vec![Token::raw(bytes)]));
        Step::Pass(chunks)
    }
}
