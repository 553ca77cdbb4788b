//! Lets several requests to one server be written as one `async` function, though nothing here does I/O.
//!
//! The function is polled by hand. Each time it waits, it has left a `Request`. Whoever drives it sends that, and feeds
//! the response to the request's decoder until it gives `Decoded::Answered`. Then the function can go on.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use lastword_policy::route::ResponseEnd;
use lastword_protocol::sse;
use parking_lot::Mutex;
use reqwest::StatusCode;
use serde_json::Value;
use tokio::sync::oneshot;

use super::{Decoded, Decoder, DecoderState, Garbled, Increment, Prepared, Request, Response, chunks};

/// The function's side.
#[derive(Clone, Default)]
pub struct Line {
    request: Arc<Mutex<Option<Request>>>,
    /// For requests that name none, if the driver has no call of its own.
    path: Option<&'static str>,
    has_met_a_fault: Arc<AtomicBool>,
}

/// The driver's side.
pub struct Dialogue<T> {
    line: Line,
    function: BoxFuture<'static, T>,
}

pub enum Turn<T> {
    Send(Request),
    Over(T),
}

/// How a decoder hands its result to the function.
pub struct Reply<T> {
    sender: Option<oneshot::Sender<T>>,
    has_met_a_fault: Arc<AtomicBool>,
}

/// A response that is for the function, and not for the client.
pub struct Heard {
    pub status: StatusCode,
    /// Its body, or each of its chunks.
    parts: Vec<Bytes>,
}

struct Listener {
    parts: Vec<Bytes>,
    reply: Reply<Heard>,
}

/// Gives the function its next turn once the request's own decoder has answered it.
struct Driven {
    decoder: Box<dyn Decoder>,
    dialogue: Option<Dialogue<Prepared>>,
}

impl<T> Dialogue<T> {
    pub fn new<F: Future<Output = T> + Send + 'static>(function: impl FnOnce(Line) -> F) -> Self {
        let line = Line::default();
        Self { function: function(line.clone()).boxed(), line }
    }

    pub fn next_turn(&mut self) -> Turn<T> {
        // Tokio's channels would otherwise pretend to be empty now and then, to make a busy task yield.
        match tokio::task::unconstrained(&mut self.function).now_or_never() {
            Some(result) => Turn::Over(result),
            None => Turn::Send(self.line.request.lock().take().expect("the function waits only for its own request")),
        }
    }
}

impl Dialogue<Prepared> {
    /// As a chain of requests, for an exchange. The last is the one that the function returns.
    pub fn into_request(mut self) -> Prepared {
        match self.next_turn() {
            Turn::Over(last) => last,
            Turn::Send(request) => Prepared::Send(Request {
                decoder: Box::new(Driven { decoder: request.decoder, dialogue: Some(self) }),
                ..request
            }),
        }
    }
}

impl Line {
    pub fn to(&self, path: &'static str) -> Self {
        Self { path: Some(path), ..self.clone() }
    }

    /// Whether a request has failed by the server's fault, and not because it does not suit the server.
    pub fn has_met_a_fault(&self) -> bool {
        self.has_met_a_fault.load(Relaxed)
    }

    /// If the decoder ends the attempt and gives no reply, this never returns.
    pub async fn send<T>(&self, request: impl FnOnce(Reply<T>) -> Request) -> T {
        let (sender, receiver) = oneshot::channel();
        let request = request(Reply { sender: Some(sender), has_met_a_fault: self.has_met_a_fault.clone() });
        *self.request.lock() = Some(Request { path: request.path.or(self.path), ..request });
        receiver.await.expect("the function goes on only after a reply")
    }

    pub async fn listen(&self, path: Option<&'static str>, body: Vec<Bytes>) -> Heard {
        self.send(|reply| Request::json(path, body, Listener { parts: Vec::new(), reply })).await
    }

    /// The response's body, if it is a success.
    pub async fn ask(&self, path: &'static str, body: Vec<Bytes>) -> Option<Bytes> {
        Some(self.listen(Some(path), body).await).filter(|heard| heard.status.is_success())?.parts.pop()
    }
}

impl Heard {
    pub fn into_success(self) -> Option<Vec<Value>> {
        self.status.is_success().then(|| self.parts.iter().filter_map(|it| serde_json::from_slice(it).ok()).collect())
    }
}

impl<T> Reply<T> {
    pub fn note_fault_if(&self, is_one: bool) {
        self.has_met_a_fault.fetch_or(is_one, Relaxed);
    }

    pub fn give(&mut self, result: T) -> Decoded {
        if let Some(sender) = self.sender.take() {
            let _ = sender.send(result);
        }
        Decoded::Answered
    }
}

impl Listener {
    fn end(&mut self, status: StatusCode) -> Decoded {
        self.reply.note_fault_if(status.is_server_error() && status != StatusCode::NOT_IMPLEMENTED);
        self.reply.give(Heard { status, parts: std::mem::take(&mut self.parts) })
    }
}

impl Decoder for Listener {
    fn decode(&mut self, event: sse::Event, _: &mut Vec<Increment>) -> Result<Decoded, Garbled> {
        let data = event.get("data");
        Ok(match chunks::read_event(event) {
            Ok(Ok(_)) => {
                self.parts.extend(data);
                Decoded::CatchingUp
            }
            Ok(Err(Decoded::Nothing)) => Decoded::Nothing,
            Ok(Err(Decoded::Done)) => self.end(StatusCode::OK),
            Ok(Err(Decoded::Failed(ResponseEnd::ErrorEvent(status), _))) => {
                self.end(status.try_into().unwrap_or_default())
            }
            Ok(Err(_)) | Err(_) => self.end(StatusCode::INTERNAL_SERVER_ERROR),
        })
    }

    fn read_whole(&mut self, response: Response) -> Result<Decoded, Garbled> {
        // A full server has closed no way, so the request waits for it or goes to another.
        if response.status == StatusCode::TOO_MANY_REQUESTS {
            return chunks::read_in_place_of_stream(response);
        }
        self.parts.push(response.body);
        Ok(self.end(response.status))
    }

    fn state(&self) -> DecoderState {
        DecoderState { is_behind: true, is_preparing: true, ..DecoderState::default() }
    }
}

impl Driven {
    fn go_on(&mut self, item: Decoded) -> Decoded {
        if let Some(dialogue) = self.dialogue.take_if(|_| matches!(item, Decoded::Answered)) {
            return Decoded::Instead(dialogue.into_request());
        }
        // It holds the whole prompt, which a long stream should not keep.
        self.dialogue.take_if(|_| self.decoder.state().is_final);
        item
    }
}

impl Decoder for Driven {
    fn decode(&mut self, event: sse::Event, tokens: &mut Vec<Increment>) -> Result<Decoded, Garbled> {
        self.decoder.decode(event, tokens).map(|item| self.go_on(item))
    }

    fn read_whole(&mut self, response: Response) -> Result<Decoded, Garbled> {
        self.decoder.read_whole(response).map(|item| self.go_on(item))
    }

    fn skim(&mut self, bytes: &[u8], tokens: &mut Vec<Increment>) -> usize {
        self.decoder.skim(bytes, tokens)
    }

    fn ends_well(&mut self, tokens: &mut Vec<Increment>) -> bool {
        self.decoder.ends_well(tokens)
    }

    fn state(&self) -> DecoderState {
        self.decoder.state()
    }
}
