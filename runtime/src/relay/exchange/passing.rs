//! A response that is passed on as it is. One that is not a stream is read whole first, so that its call can be sent
//! again if it breaks off.

use futures_util::StreamExt;
use lastword_policy::route::{CallKind, Cause, Protocol};
use reqwest::StatusCode;

use super::{Chunks, Exchange, Fault, Received, Step};
use crate::relay::{
    headers,
    upstream::{self, Item, Token},
};

const STREAMS: [&str; 2] = ["text/event-stream", "application/x-ndjson"];
/// As vLLM and SGLang write it. Inside a JSON string its quotes would be escaped.
const ABORTED: &[u8] = br#""finish_reason":"abort""#;

impl Exchange {
    pub(super) async fn receive_passed(&mut self, response: reqwest::Response) -> Result<Step, Fault> {
        let (status, may_repeat) = (response.status(), self.call.kind == CallKind::Repeatable);
        if may_repeat && upstream::is_unavailable(status) {
            return Ok(self.fail(Cause::Refused));
        }
        if status == StatusCode::OK && STREAMS.iter().any(|it| headers::has_type(response.headers(), it)) {
            self.acceptance = Some(Received::Accepted(None, Box::new(headers::of(&response))));
            return Ok(Step::Pass(response.bytes_stream().boxed()));
        }
        let Some(whole) = self.read_whole(response).await? else { return Ok(self.fail(Cause::Lost)) };
        if self.server.profile.protocol == Protocol::Wrapped {
            // `wrap` has made the tests below. Any other 503 than its own may come after the call has run.
            if upstream::is_not_admitted(&whole) {
                return Ok(self.fail(Cause::Refused));
            }
        } else if may_repeat && memchr::memmem::find(&whole.body, ABORTED).is_some() {
            return Ok(self.conclude(upstream::aborted()).await);
        } else if may_repeat && status.is_server_error() {
            return Ok(self.conclude(Item::Interrupted(whole)).await);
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
