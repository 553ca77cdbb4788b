//! The I/O of one attempt: sends the request, and reads what comes back within the budget. `passing` does the same
//! for a call that is passed on as it is.

mod passing;

use std::{collections::VecDeque, convert::Infallible, sync::Arc};

use bytes::Bytes;
use futures_util::{
    Stream, StreamExt,
    stream::{self, BoxStream},
};
use lastword_policy::route::{CallKind, Cause, Model, Protocol, Purpose};
use lastword_protocol::sse;
use reqwest::{
    RequestBuilder, StatusCode,
    header::{self, HeaderMap, HeaderValue},
};
use tracing::warn;

use super::{
    endpoint::{Endpoint, Server},
    headers,
    upstream::{self, Asked, Call, Checkpoint, Decoder, Garbled, Item, Needless, Response, Token},
};
use crate::base::{
    budget::{self, Claim},
    offload, resume,
};

/// An error event holds a resume string.
const MAX_EVENT_BYTES: usize = 16 << 20;
const MAX_WHOLE_BYTES: usize = 256 << 20;

pub enum Received {
    Accepted(Option<Model>, Box<HeaderMap>),
    KeepAlive,
    CatchingUp,
    Tokens(Vec<Token>),
    /// The rest are last items.
    Done {
        tail: Vec<Bytes>,
    },
    Aborted(Box<Response>),
    /// In place of a stream.
    Response(Box<Response>),
    /// An error from a server that has shown itself to be sound.
    Faulty(Box<Response>),
    /// An error's status with a body that is not JSON, which is a proxy's.
    ForeignError(StatusCode),
    Diverged,
    Failed(Cause),
}

struct Exchange {
    endpoint: Arc<Endpoint>,
    server: Arc<Server>,
    call: Arc<Call>,
    /// `None` while a thread has it, and for a call that is passed on.
    decoder: Option<Box<dyn Decoder>>,
    reader: sse::Reader,
    /// What to report once the stream has caught up.
    acceptance: Option<Received>,
    is_accepted: bool,
    has_tokens: bool,
    /// From a header, until it goes with the first token.
    prompt_tokens: Option<u32>,
    tail: Vec<Bytes>,
    tail_bytes: usize,
    claim: Claim,
    /// What has been found out, and has yet to be reported.
    news: VecDeque<Received>,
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
    Pass(Chunks),
    Over,
}

pub fn open(
    endpoint: Arc<Endpoint>,
    call: &Arc<Call>,
    from: &Checkpoint,
    purpose: Purpose,
) -> impl Stream<Item = Received> + use<> {
    let mut exchange = Box::new(Exchange {
        server: endpoint.server().expect("the router opens only upstreams that have been ready"),
        endpoint,
        call: call.clone(),
        decoder: None,
        reader: sse::Reader::default(),
        acceptance: None,
        is_accepted: false,
        has_tokens: false,
        prompt_tokens: None,
        tail: Vec::new(),
        tail_bytes: 0,
        claim: budget::RESPONSES.claim(),
        news: VecDeque::new(),
    });
    let server = exchange.server.clone();
    let first = if call.kind != CallKind::Generation && server.profile.protocol != Protocol::Native {
        exchange.build(None, &[], vec![call.body.bytes.clone()])
    } else {
        exchange.prepare(server.kind.request(&server.profile, call, from, purpose))
    };
    stream::unfold((exchange, first), async |(mut exchange, mut step)| {
        while exchange.news.is_empty() {
            let next = match step {
                // Boxed, because every stream would otherwise keep room for it to the end.
                Step::Send(request) => Box::pin(exchange.send(*request)).await,
                Step::Read(chunks) => exchange.read(chunks).await,
                Step::Pass(chunks) => Ok(exchange.pass(chunks).await),
                Step::Over => return None,
            };
            step = next.unwrap_or_else(|fault| exchange.reject(fault));
        }
        Some((exchange.news.pop_front()?, (exchange, step)))
    })
}

impl Exchange {
    fn prepare(&mut self, asked: Asked) -> Step {
        let request = match asked {
            Ok(request) => request,
            Err(Needless::Refused(refusal)) => return self.end(Received::Response(refusal)),
            Err(Needless::Finished(tail)) => {
                self.news.push_back(Received::Accepted(Some(self.server.profile.model.clone()), Box::default()));
                return self.end(Received::Done { tail: tail.into_iter().map(Bytes::from).collect() });
            }
        };
        (self.decoder, self.reader) = (Some(request.decoder), sse::Reader::default());
        (self.tail, self.tail_bytes) = (Vec::new(), 0);
        self.build(request.path, &request.headers, request.body)
    }

    fn build(&self, path: Option<&str>, own_headers: &[(&'static str, &'static str)], body: Vec<Bytes>) -> Step {
        let mut headers = self.call.headers.clone();
        for &(name, value) in own_headers {
            headers.insert(name, HeaderValue::from_static(value));
        }
        let url = format!("{}{}", self.endpoint.url, path.unwrap_or(&self.call.path));
        let mut request = self.endpoint.client.request(self.call.method.clone(), url).headers(headers);
        let length: usize = body.iter().map(Bytes::len).sum();
        if length > 0 || !self.call.method.is_safe() {
            let parts = body.into_iter().filter(|part| !part.is_empty());
            let body = reqwest::Body::wrap_stream(stream::iter(parts).map(Ok::<_, Infallible>));
            request = request.header(header::CONTENT_LENGTH, length).body(body);
        }
        Step::Send(Box::new(request))
    }

    async fn send(&mut self, request: RequestBuilder) -> Result<Step, Fault> {
        let response = match request.send().await {
            Ok(response) => response,
            Err(error) => return Ok(self.fail(if error.is_connect() { Cause::Refused } else { Cause::Lost })),
        };
        if self.decoder.is_none() {
            return self.receive_passed(response).await;
        }
        let status = response.status();
        if status.is_success()
            && self.call.kind == CallKind::Generation
            && headers::has_type(response.headers(), "text/event-stream")
        {
            let model = match self.server.profile.protocol {
                // The client has nothing of such an answer, so it may start over on other weights.
                Protocol::Foreign | Protocol::Wrapped if !self.call.streamed => None,
                Protocol::Foreign => Some(self.server.profile.model.clone()),
                _ => response.headers().get(resume::MODEL_HEADER).and_then(|it| Some(it.to_str().ok()?.into())),
            };
            self.prompt_tokens =
                response.headers().get(resume::PROMPT_TOKENS_HEADER).and_then(|it| it.to_str().ok()?.parse().ok());
            self.acceptance = Some(Received::Accepted(model, Box::new(self.headers_of(&response))));
            self.accept_if_caught_up();
            return Ok(Step::Read(response.bytes_stream().boxed()));
        }
        if upstream::is_unavailable(status) {
            return Ok(self.fail(Cause::Refused));
        }
        let Some(whole) = self.read_whole(response).await? else { return Ok(self.fail(Cause::Lost)) };
        let item = self.decode(whole.body.len(), |decoder| decoder.read_whole(whole)).await?;
        Ok(self.conclude(item).await)
    }

    /// A server of ours sets none that the client would not get anyway.
    fn headers_of(&self, response: &reqwest::Response) -> HeaderMap {
        if self.server.profile.protocol == Protocol::Native { HeaderMap::new() } else { headers::of(response) }
    }

    fn accept_if_caught_up(&mut self) {
        let has_caught_up = self.decoder.as_ref().is_some_and(|decoder| decoder.has_caught_up());
        if let Some(acceptance) = self.acceptance.take_if(|_| has_caught_up && !self.is_accepted) {
            self.is_accepted = true;
            self.news.push_back(acceptance);
        }
    }

    /// `None` if the connection breaks.
    async fn read_whole(&mut self, mut response: reqwest::Response) -> Result<Option<Response>, Fault> {
        let (status, headers, mut body) = (response.status(), self.headers_of(&response), Vec::new());
        loop {
            match response.chunk().await {
                Ok(Some(chunk)) => body.extend_from_slice(&chunk),
                Ok(None) => return Ok(Some(Response { status, headers, body: self.take_claim().attach(body.into()) })),
                Err(_) => return Ok(None),
            }
            self.account_for(body.len())?;
        }
    }

    async fn read(&mut self, mut chunks: Chunks) -> Result<Step, Fault> {
        let Ok(chunk) = chunks.next().await.transpose() else { return Ok(self.fail(Cause::Lost)) };
        let (mut tokens, mut news) = (Vec::new(), Received::KeepAlive);
        let last = if let Some(chunk) = chunk {
            self.reader.push(&chunk);
            drop(chunk);
            self.take_events(&mut tokens, &mut news).await
        } else if self.reader.buffered() == 0 && self.decoder.as_mut().is_some_and(|it| it.ends_well(&mut tokens)) {
            Ok(Some(Item::Done))
        } else {
            return Ok(self.fail(Cause::Lost));
        };
        if let Some(first) = tokens.first_mut() {
            first.prompt_tokens = first.prompt_tokens.or(self.prompt_tokens.take());
        }
        if !tokens.is_empty() || matches!(last, Ok(None | Some(Item::Done))) {
            self.accept_if_caught_up();
            self.has_tokens |= !tokens.is_empty();
            self.news.push_back(if tokens.is_empty() { news } else { Received::Tokens(tokens) });
        }
        Ok(match last? {
            Some(item) => Box::pin(self.conclude(item)).await,
            None => Step::Read(chunks),
        })
    }

    /// Takes in the events that have come whole, and returns the last item if it is among them.
    async fn take_events(&mut self, tokens: &mut Vec<Token>, news: &mut Received) -> Result<Option<Item>, Fault> {
        while let Some(event) = self.reader.next_event() {
            let (size, mut found) = (event.size(), Vec::new());
            let decode = move |decoder: &mut dyn Decoder| Ok((decoder.decode(event, &mut found)?, found));
            let (item, found) = self.decode(size, decode).await?;
            tokens.extend(found);
            match item {
                Item::Nothing => {}
                Item::CatchingUp => *news = Received::CatchingUp,
                Item::Tail(data) => {
                    self.tail_bytes += size;
                    self.tail.push(data);
                }
                last => return Ok(Some(last)),
            }
        }
        let held = self.decoder.as_ref().map_or(0, |decoder| decoder.held_bytes());
        self.account_for(self.reader.buffered() + self.tail_bytes + held).map(|()| None)
    }

    async fn conclude(&mut self, item: Item) -> Step {
        let last = match item {
            Item::Instead(asked) => return self.prepare(asked),
            Item::Done => {
                let mut tail = std::mem::take(&mut self.tail);
                let last = tail.pop().map(|last| self.take_claim().attach(last));
                tail.extend(last);
                Received::Done { tail }
            }
            Item::HandedBack => Received::Failed(Cause::HandedBack),
            // Only a second request of this attempt can be refused after the first was accepted.
            Item::Response(response) if self.is_accepted && !response.headers.is_empty() => {
                Received::Failed(Cause::Refused)
            }
            Item::ForeignError(_) if self.is_accepted => Received::Failed(Cause::Refused),
            Item::Response(response) if self.is_accepted => Received::Aborted(Box::new(response)),
            Item::Response(response) => Received::Response(Box::new(response)),
            Item::ForeignError(status) => Received::ForeignError(status),
            // If the fault is the request's own, it comes again on the next attempt, and before any token.
            Item::Interrupted(response) if !self.has_tokens && self.is_sound().await => {
                Received::Faulty(Box::new(response))
            }
            Item::Interrupted(_) => Received::Failed(Cause::Aborted),
            Item::Diverged => Received::Diverged,
            Item::Nothing | Item::CatchingUp | Item::Tail(_) | Item::Answered => unreachable!("they end no attempt"),
        };
        self.end(last)
    }

    async fn is_sound(&self) -> bool {
        self.endpoint.is_sound(Some(&self.call)).await
    }

    async fn decode<T: Send + 'static>(
        &mut self,
        size: usize,
        job: impl FnOnce(&mut dyn Decoder) -> Result<T, Garbled> + Send + 'static,
    ) -> Result<T, Fault> {
        let mut decoder = self.decoder.take().expect("it is put back below");
        let decode = move || (job(&mut *decoder), decoder);
        let (result, decoder) = match size {
            ..=offload::SMALL => decode(),
            _ => Box::pin(offload::run(size, decode))
                .await
                .map_err(|_| Fault::Garbled("an event could not be decoded"))?,
        };
        self.decoder = Some(decoder);
        result.map_err(|Garbled(reason)| Fault::Garbled(reason))
    }

    fn account_for(&mut self, bytes: usize) -> Result<(), Fault> {
        if bytes > if self.call.streamed { MAX_EVENT_BYTES } else { MAX_WHOLE_BYTES } {
            return Err(Fault::Garbled("an event or a response is over its limit"));
        }
        self.claim.resize(bytes).map_err(|_| Fault::OverBudget)
    }

    fn take_claim(&mut self) -> Claim {
        std::mem::replace(&mut self.claim, budget::RESPONSES.claim())
    }

    fn reject(&mut self, fault: Fault) -> Step {
        let (cause, reason) = match fault {
            Fault::Garbled(reason) => (Cause::Garbled, reason),
            Fault::OverBudget => (Cause::OverBudget, "the gateway's memory for responses is used up"),
        };
        let request_id = self.call.headers.get("x-request-id").and_then(|id| id.to_str().ok());
        warn!(request_id, pod = &*self.endpoint.url, reason, "A pod's response cannot be used");
        // Another engine's shapes may never be what we expect, and asking again would then have no end.
        if cause == Cause::Garbled && self.server.profile.protocol == Protocol::Foreign && !self.has_tokens {
            let error = Response::error(StatusCode::INTERNAL_SERVER_ERROR, "engine_error", reason);
            return self.end(Received::Faulty(Box::new(error)));
        }
        self.fail(cause)
    }

    fn fail(&mut self, cause: Cause) -> Step {
        self.end(Received::Failed(cause))
    }

    fn end(&mut self, last: Received) -> Step {
        self.news.push_back(last);
        Step::Over
    }
}
