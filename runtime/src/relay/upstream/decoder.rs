//! The interface of whatever reads an upstream's response, and what it finds there.

use bytes::Bytes;
use lastword_policy::{outcome::Fault, route::ResponseEnd};
use lastword_protocol::sse;
use reqwest::{StatusCode, header::HeaderMap};

use super::{Piece, Prepared, outline::Summary};
use crate::answer::{Chunk, Failure, code};

/// Reads one response. It must fail on anything that could leave the answer short or spliced.
pub trait Decoder: Send {
    /// Adds what the client may now be given to `tokens`. They come before the item.
    fn decode(&mut self, event: sse::Event, tokens: &mut Vec<Increment>) -> Result<Decoded, Garbled>;

    /// The same for whole events at the start of these bytes, if it can tell at a glance that they are ordinary tokens.
    /// Returns how many bytes it has taken.
    fn skim(&mut self, _bytes: &[u8], _tokens: &mut Vec<Increment>) -> usize {
        0
    }

    /// Reads what came in place of a stream.
    fn read_whole(&mut self, response: Response) -> Result<Decoded, Garbled>;

    /// At a clean end of the body with no `[DONE]`. Returns whether the answer is whole all the same.
    fn ends_well(&mut self, _: &mut Vec<Increment>) -> bool {
        false
    }

    fn state(&self) -> DecoderState {
        DecoderState::default()
    }
}

#[derive(Default)]
pub struct DecoderState {
    /// The stream is not yet known to go on from the checkpoint, so a planned move keeps its source.
    pub is_behind: bool,
    /// It will end the attempt, and can no longer give `Decoded::Answered`.
    pub is_final: bool,
    /// The response is not the answer, and only helps to ask for it.
    pub is_preparing: bool,
    /// The size of what it holds back.
    pub held_bytes: usize,
}

pub enum Decoded {
    Nothing,
    /// The engine has worked, and there is nothing for the client yet.
    CatchingUp,
    /// What the resume string does not account for: the usage, or a whole response. Another upstream would send it
    /// again, so it is passed on only with `Done`.
    Tail(Increment),
    Done,
    Whole(Response),
    /// What the end means is for the policy. The failure is what the client gets if the request ends here.
    Failed(ResponseEnd, Box<Failure>),
    /// Hang up, and send this to the same upstream.
    Instead(Prepared),
    /// The response was for a `Dialogue`, which has it now.
    Answered,
}

/// What an answer grows by. It becomes a frame once the router says to deliver it.
#[derive(Default)]
pub struct Increment {
    pub resume: Piece,
    pub chunk: Option<Chunk>,
    /// How many of the model's tokens it stands for. A chunk of text with no ids counts as one.
    pub count: u32,
    /// The length of the prompt, if it is told here.
    pub prompt_tokens: Option<u32>,
    /// Of a response's first chunk, and of its tail.
    pub summary: Option<Box<Summary>>,
    /// Choices in that chunk, each with whether it finishes there. One that only goes on may be left out.
    pub(super) choices: Vec<(usize, bool)>,
}

/// A page that was probed, or what came in place of a stream.
#[derive(Clone)]
pub struct Response {
    pub status: StatusCode,
    /// To pass on. With no content type among them, the body is JSON.
    pub headers: HeaderMap,
    pub body: Bytes,
}

/// What was wrong, for the log. It never quotes the stream.
pub struct Garbled(pub &'static str);

impl Decoded {
    pub fn lost(end: ResponseEnd) -> Self {
        Self::Failed(end, pod_lost().into())
    }

    pub fn diverged() -> Self {
        let message = "the engine went away in mid-answer, and no other could go on from what was sent so far";
        Self::Failed(ResponseEnd::Diverged, Failure::new(code::CANNOT_CONTINUE, message).into())
    }

    pub fn aborted() -> Self {
        let message = "the engine aborted this request each time that it was tried";
        Self::Failed(ResponseEnd::Interrupted, Failure::new(code::ABORTED, message).into())
    }

    pub fn proxy_error(status: StatusCode) -> Self {
        let message = format!("something between the gateway and a pod answered {status}");
        let failure = Failure { code: code::BAD_UPSTREAM.0.into(), ..Failure::of_status(status.as_u16(), message) };
        Self::Failed(ResponseEnd::ProxyError(failure.status), failure.into())
    }

    /// For an error that ends a stream, or that is ours.
    pub fn error_event(failure: Failure) -> Self {
        Self::Failed(ResponseEnd::ErrorEvent(failure.status), failure.into())
    }
}

impl Increment {
    pub fn of(chunk: Option<Chunk>) -> Self {
        Self { chunk, ..Self::default() }
    }

    /// JSON that another server wrote, outside the resume string's count of tokens.
    pub fn verbatim(json: Bytes) -> Self {
        Self { summary: Summary::of_json(&json), ..Self::of(Some(Chunk::Json(json))) }
    }
}

impl Response {
    pub fn refused(self) -> Decoded {
        let end = ResponseEnd::ErrorStatus(self.status.as_u16());
        self.failed(end)
    }

    pub fn failed(self, end: ResponseEnd) -> Decoded {
        let failure = Failure::of_upstream(self.status.as_u16(), self.headers, self.body);
        // A 500 that only turns the request down is no reason to try another server, or to doubt this one.
        let is_refusal = failure.status == 500 && failure.fault == Fault::Client;
        Decoded::Failed(if is_refusal { ResponseEnd::ErrorStatus(400) } else { end }, failure.into())
    }
}

pub fn pod_lost() -> Failure {
    Failure::new(code::POD_LOST, "the engine went away under this call")
}
