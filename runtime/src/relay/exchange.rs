//! The I/O of one attempt: sends the request, and reads what comes back within the budget.

use std::{convert::Infallible, sync::Arc};

use bytes::Bytes;
use futures_util::{
    Stream, StreamExt,
    stream::{self, BoxStream},
};
use lastword_protocol::sse;
use reqwest::{RequestBuilder, StatusCode, header};
use serde::de::IgnoredAny;
use tracing::warn;

use super::endpoint::Endpoint;
use crate::{
    budget::{self, Claim},
    offload,
    route::{Cause, Model, Purpose},
    upstream::{self, Call, Checkpoint, Decoder, Garbled, Item, Response, Token},
};

/// An error event holds a resume string.
const MAX_EVENT_BYTES: usize = 16 << 20;
const MAX_WHOLE_BYTES: usize = 256 << 20;

pub enum Received {
    Accepted(Option<Model>),
    KeepAlive,
    Tokens(Vec<Token>),
    /// The rest are last items.
    Done {
        tail: Vec<Bytes>,
    },
    Aborted(Response),
    /// In place of a stream.
    Response(Response),
    /// An error's status with a body that is not JSON, which is a proxy's.
    ForeignError(StatusCode),
    Failed(Cause),
}

struct Exchange {
    endpoint: Arc<Endpoint>,
    generates: bool,
    max_bytes: usize,
    /// `None` only while a thread has it.
    decoder: Option<Box<dyn Decoder>>,
    reader: sse::Reader,
    tail: Vec<Bytes>,
    tail_bytes: usize,
    claim: Claim,
}

enum Fault {
    Garbled(&'static str),
    OverBudget,
}

type Chunks = BoxStream<'static, reqwest::Result<Bytes>>;

enum Step {
    Send(Box<RequestBuilder>),
    /// The body alone, since the headers would keep the buffer that they came in.
    Read(Chunks),
    /// What came behind tokens that have yet to be passed on.
    Last(Received),
}

pub fn open(
    endpoint: Arc<Endpoint>,
    call: &Call,
    from: &Checkpoint,
    purpose: Purpose,
) -> impl Stream<Item = Received> + use<> {
    let (outgoing, decoder) = endpoint.kind.request(call, from, purpose);
    let url = format!("{}{}", endpoint.url, call.path);
    let mut request = match outgoing.body {
        None => endpoint.client.get(url),
        Some(parts) => {
            let length: usize = parts.iter().map(Bytes::len).sum();
            let body = reqwest::Body::wrap_stream(stream::iter(parts).map(Ok::<_, Infallible>));
            endpoint.client.post(url).header(header::CONTENT_LENGTH, length).body(body)
        }
    };
    request = request.headers(call.headers.clone());
    for (name, value) in outgoing.headers {
        request = request.header(name, value);
    }
    let exchange = Box::new(Exchange {
        endpoint,
        generates: call.generates,
        max_bytes: if call.streamed && call.generates { MAX_EVENT_BYTES } else { MAX_WHOLE_BYTES },
        decoder: Some(decoder),
        reader: sse::Reader::default(),
        tail: Vec::new(),
        tail_bytes: 0,
        claim: budget::RESPONSES.claim(),
    });
    stream::unfold((exchange, Some(Step::Send(Box::new(request)))), async |(mut exchange, step)| {
        let (received, next) = match step? {
            // Boxed, because every stream would otherwise keep room for it to the end.
            Step::Send(request) => Box::pin(exchange.send(*request)).await,
            Step::Read(chunks) => exchange.read(chunks).await,
            Step::Last(received) => (received, None),
        };
        Some((received, (exchange, next)))
    })
}

impl Exchange {
    async fn send(&mut self, request: RequestBuilder) -> (Received, Option<Step>) {
        let response = match request.send().await {
            Ok(response) => response,
            Err(error) if error.is_connect() => return (Received::Failed(Cause::Refused), None),
            Err(_) => return (Received::Failed(Cause::Lost), None),
        };
        let content_type = response.headers().get(header::CONTENT_TYPE).and_then(|value| value.to_str().ok());
        let media_type = content_type.and_then(|value| value.split(';').next()).unwrap_or_default().trim();
        let (status, is_stream) = (response.status(), media_type.eq_ignore_ascii_case("text/event-stream"));
        let last = if status.is_success() && is_stream && self.generates {
            let model = self.endpoint.kind.model(response.headers());
            return (Received::Accepted(model), Some(Step::Read(response.bytes_stream().boxed())));
        } else if upstream::is_unavailable(status) {
            Ok(Received::Failed(Cause::Refused))
        } else if status.as_u16() >= 400 || (status.is_success() && !self.generates) {
            self.read_whole(response).await
        } else {
            Err(Fault::Garbled("the response is neither an answer nor an error"))
        };
        (last.unwrap_or_else(|fault| self.reject(fault)), None)
    }

    async fn read_whole(&mut self, mut response: reqwest::Response) -> Result<Received, Fault> {
        let (status, mut body) = (response.status(), Vec::new());
        loop {
            match response.chunk().await {
                Ok(Some(chunk)) => body.extend_from_slice(&chunk),
                Ok(None) => break,
                Err(_) => return Ok(Received::Failed(Cause::Lost)),
            }
            self.account_for(body.len())?;
        }
        let body = self.take_claim().attach(body.into());
        let (size, text) = (body.len(), body.clone());
        let is_json = move || str::from_utf8(&text).is_ok_and(|text| serde_json::from_str::<IgnoredAny>(text).is_ok());
        if offload::run_if_large(size, is_json).await.unwrap_or(false) {
            Ok(Received::Response(Response { status, body }))
        } else if status.is_success() {
            Err(Fault::Garbled("the response is not JSON"))
        } else {
            Ok(Received::ForeignError(status))
        }
    }

    async fn read(&mut self, mut chunks: Chunks) -> (Received, Option<Step>) {
        let Some(Ok(chunk)) = chunks.next().await else { return (Received::Failed(Cause::Lost), None) };
        self.reader.push(&chunk);
        let mut tokens = Vec::new();
        let last = self.take_events(&mut tokens).await.unwrap_or_else(|fault| Some(self.reject(fault)));
        match (tokens.is_empty(), last) {
            (true, None) => (Received::KeepAlive, Some(Step::Read(chunks))),
            (true, Some(last)) => (last, None),
            (false, None) => (Received::Tokens(tokens), Some(Step::Read(chunks))),
            (false, Some(last)) => (Received::Tokens(tokens), Some(Step::Last(last))),
        }
    }

    /// Takes in the events that have come whole, and returns the last item if it is among them.
    async fn take_events(&mut self, tokens: &mut Vec<Token>) -> Result<Option<Received>, Fault> {
        while let Some(event) = self.reader.next_event() {
            let size = event.size();
            match self.decode(event).await.map_err(|Garbled(reason)| Fault::Garbled(reason))? {
                Item::Token(token) => tokens.push(token),
                Item::Tail(data) => {
                    self.tail_bytes += size;
                    self.tail.push(data);
                }
                Item::Done => {
                    let mut tail = std::mem::take(&mut self.tail);
                    let last = tail.pop().map(|last| self.take_claim().attach(last));
                    tail.extend(last);
                    return Ok(Some(Received::Done { tail }));
                }
                Item::HandedBack => return Ok(Some(Received::Failed(Cause::HandedBack))),
                Item::Error(response) => return Ok(Some(Received::Aborted(response))),
                Item::Nothing => {}
            }
        }
        self.account_for(self.reader.buffered() + self.tail_bytes).map(|()| None)
    }

    async fn decode(&mut self, event: sse::Event) -> Result<Item, Garbled> {
        let (size, mut decoder) = (event.size(), self.decoder.take().expect("it is put back below"));
        let decode = move || (decoder.decode(event), decoder);
        let (item, decoder) = match size {
            ..=offload::SMALL => decode(),
            _ => Box::pin(offload::run(size, decode)).await.map_err(|_| Garbled("an event could not be decoded"))?,
        };
        self.decoder = Some(decoder);
        item
    }

    fn account_for(&mut self, bytes: usize) -> Result<(), Fault> {
        if bytes > self.max_bytes {
            return Err(Fault::Garbled("an event or a response is over its limit"));
        }
        self.claim.resize(bytes).map_err(|_| Fault::OverBudget)
    }

    fn take_claim(&mut self) -> Claim {
        std::mem::replace(&mut self.claim, budget::RESPONSES.claim())
    }

    fn reject(&self, fault: Fault) -> Received {
        let (cause, reason) = match fault {
            Fault::Garbled(reason) => (Cause::Garbled, reason),
            Fault::OverBudget => (Cause::OverBudget, "the gateway's memory for responses is used up"),
        };
        warn!(pod = self.endpoint.url, reason, "A pod's response cannot be used");
        Received::Failed(cause)
    }
}
