//! The I/O of one attempt: sends the request, and reads what comes back within the budget.

mod asking;

use std::{collections::VecDeque, sync::Arc, time::Duration};

use asking::WeightsCheck;
use bytes::Bytes;
use futures_util::{Stream, stream};
use hyper::Request;
use lastword_policy::route::{AttemptSoFar, CallKind, Model, News, Purpose, ResponseEnd};
use lastword_protocol::sse;
use reqwest::{
    StatusCode,
    header::{ACCEPT, AUTHORIZATION, HeaderMap, HeaderValue},
};
use tokio::sync::OwnedSemaphorePermit;
use tracing::warn;

use super::{
    endpoint::Endpoint,
    headers,
    upstream::{self, Call, Checkpoint, Decoded, Decoder, Garbled, Increment, Prepared, Response, Server, pool},
    wire,
};
use crate::{
    answer::{Chunk, Failure, Head, code},
    base::{
        budget::{self, Claim},
        offload, resume,
    },
};

/// An error event holds a resume string.
const MAX_EVENT_BYTES: usize = 16 << 20;
const MAX_WHOLE_BYTES: usize = 256 << 20;
/// How long after its last event a body may end, for its connection to be reused.
const BODY_END: Duration = Duration::from_millis(250);
const PASSED_STREAMS: [&str; 2] = ["text/event-stream", "application/x-ndjson"];

/// The news is for the router. The relay keeps the rest until it is told what to do with it.
pub type AttemptReport = (News, Option<Payload>);

pub enum Payload {
    Head(Box<Head>),
    Increments(Vec<Increment>),
    /// With the head of a response that was no stream, and what follows the last token.
    Finished(Option<Box<Head>>, Vec<Increment>),
    Failed(Box<Failure>),
}

struct Exchange {
    endpoint: Arc<Endpoint>,
    server: Arc<Server>,
    call: Arc<Call>,
    /// `None` while a thread has it, and for a call that is passed on.
    decoder: Option<Box<dyn Decoder>>,
    reader: sse::Reader,
    /// What to report once the stream has caught up.
    acceptance: Option<(Option<Model>, Box<Head>)>,
    so_far: AttemptSoFar,
    /// From a header, until it goes with the first token.
    prompt_tokens: Option<u32>,
    weights_check: WeightsCheck,
    /// An earlier request of this attempt has had its response.
    is_under_way: bool,
    room_to_prepare: Option<OwnedSemaphorePermit>,
    tail: Vec<Increment>,
    tail_bytes: usize,
    claim: Claim,
    reports: VecDeque<AttemptReport>,
}

type Body = Box<wire::Body>;

enum Step {
    Send(Box<Request<Vec<Bytes>>>),
    Read(Body),
    Pass(Body),
    Conclude(Box<Decoded>),
    Over,
}

pub fn open(
    endpoint: Arc<Endpoint>,
    call: &Arc<Call>,
    from: &Checkpoint,
    purpose: Purpose,
    was_committed: bool,
) -> impl Stream<Item = AttemptReport> + use<> {
    let server = endpoint.server().expect("the router opens only upstreams that have been ready");
    let (is_pool, call) = (server.profile.capabilities.is_pool, server.isolated(call, &endpoint.hints));
    let call = &if is_pool { pool::fitted(call) } else { call };
    let weights_check = WeightsCheck::of(&server.profile, call, from);
    let (prepared, is_supervised) =
        (server.request(&endpoint.weights(), call, from, purpose), server.profile.capabilities.is_supervised);
    endpoint.note_call(call);
    let mut exchange = Box::new(Exchange {
        server,
        endpoint,
        call: call.clone(),
        decoder: None,
        reader: sse::Reader::default(),
        acceptance: None,
        so_far: AttemptSoFar { was_committed, is_supervised, ..AttemptSoFar::default() },
        prompt_tokens: None,
        weights_check,
        is_under_way: false,
        room_to_prepare: None,
        tail: Vec::new(),
        tail_bytes: 0,
        claim: budget::RESPONSES.claim(),
        reports: VecDeque::new(),
    });
    let first = match prepared {
        Some(prepared) => exchange.prepare(prepared),
        None => exchange.build(None, &[], call.body.as_passed()),
    };
    stream::unfold((exchange, first), async |(mut exchange, mut step)| {
        while exchange.reports.is_empty() {
            let next = match step {
                // Boxed, because every stream would otherwise keep room for these to the end.
                Step::Send(request) => Box::pin(exchange.send(*request)).await,
                Step::Conclude(last) => Ok(Box::pin(exchange.conclude(*last)).await),
                Step::Read(body) => exchange.read(body).await,
                Step::Pass(body) => exchange.pass(body).await,
                Step::Over => return None,
            };
            step = next.unwrap_or_else(Step::Conclude);
        }
        Some((exchange.reports.pop_front()?, (exchange, step)))
    })
}

/// Where these give an error, it is what ends the response.
impl Exchange {
    fn prepare(&mut self, prepared: Prepared) -> Step {
        (self.tail, self.tail_bytes) = (Vec::new(), 0);
        match prepared {
            Prepared::Send(request) => {
                (self.decoder, self.reader) = (Some(request.decoder), sse::Reader::default());
                self.build(request.path, &request.headers, request.body)
            }
            Prepared::Refuse(failure) => Step::Conclude(Decoded::error_event(*failure).into()),
            Prepared::TryAgain => Step::Conclude(Decoded::lost(ResponseEnd::Unreachable).into()),
            Prepared::AlreadyComplete(tail) => {
                let model = Some(self.server.profile.model.clone());
                self.reports.push_back((News::Accepted(model), Some(Payload::Head(Box::default()))));
                self.tail = tail.into_iter().map(|json| Increment::verbatim(json.into())).collect();
                Step::Conclude(Decoded::Done.into())
            }
        }
    }

    fn build(&self, path: Option<&str>, own_headers: &[(&'static str, &'static str)], body: Vec<Bytes>) -> Step {
        let mut headers = self.endpoint.headers_for(self.call.headers.clone(), &self.call.identity);
        for &(name, value) in own_headers {
            headers.insert(name, HeaderValue::from_static(value));
        }
        if self.is_pool() {
            headers::mirror(&mut headers);
        }
        headers.entry(ACCEPT).or_insert(HeaderValue::from_static("*/*"));
        if let Some(login) = self.endpoint.address.login() {
            headers.entry(AUTHORIZATION).or_insert(login);
        }
        let request = Request::builder().method(self.call.method.clone());
        match request.uri([&*self.endpoint.url, path.unwrap_or(&self.call.path)].concat()).body(body) {
            Ok(mut request) => {
                *request.headers_mut() = headers;
                Step::Send(request.into())
            }
            Err(_) => Step::Conclude(Decoded::error_event(Failure::invalid("", "the path cannot be passed on")).into()),
        }
    }

    async fn send(&mut self, request: Request<Vec<Bytes>>) -> Result<Step, Box<Decoded>> {
        let mut response = self.ask(request).await?;
        let (status, is_passed) = (response.status(), self.decoder.is_none());
        let has_type = |wanted| headers::has_type(response.headers(), wanted);
        let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
        let headers =
            if self.server.profile.has_our_routes { HeaderMap::new() } else { headers::of(response.headers()) };
        if is_passed && status == StatusCode::OK && PASSED_STREAMS.into_iter().any(has_type) {
            self.acceptance = Some((None, Head { status: 200, headers, is_stream: true }.into()));
            return Ok(Step::Pass(response.into_body().into()));
        }
        if status.is_success() && self.call.kind == CallKind::Resumable && has_type("text/event-stream") {
            self.objection_to_pod(response.headers()).map_or(Ok(()), Err)?;
            let model = self.server.model_of_stream(&self.call, header(resume::MODEL_HEADER));
            self.prompt_tokens = header(resume::PROMPT_TOKENS_HEADER).and_then(|count| count.parse().ok());
            self.acceptance = Some((model, Head { status: 200, headers, is_stream: true }.into()));
            self.accept_if_caught_up();
            if self.reports.is_empty() {
                self.reports.push_back((News::KeepAlive, None));
            }
            return Ok(Step::Read(response.into_body().into()));
        }
        if upstream::is_unavailable(status) && !(is_passed && self.call.kind == CallKind::Once) {
            return Err(Decoded::lost(ResponseEnd::Unreachable).into());
        }
        // It is read whole first, so that its call can be sent again if it breaks off.
        let mut body = Vec::new();
        while response.body_mut().read(|bytes| body.extend_from_slice(bytes)).await.map_err(broken)?.is_some() {
            self.account_for(body.len())?;
        }
        if self.is_pool() && self.call.kind != CallKind::Once && pool::has_reached_none(status, &body) {
            return Err(Decoded::lost(ResponseEnd::Unreachable).into());
        }
        let whole = Response { status, headers, body: self.take_claim().attach(body.into()) };
        Err(Box::new(if is_passed {
            let (size, server, call) = (whole.body.len(), self.server.clone(), self.call.clone());
            offload::run_if_large(size, move || upstream::read_passed(&server.profile, &call, whole))
                .await
                .map_err(broken)?
        } else {
            self.decode(whole.body.len(), |decoder| decoder.read_whole(whole)).await?
        }))
    }

    fn accept_if_caught_up(&mut self) {
        let has_caught_up = self.decoder.as_ref().is_none_or(|decoder| !decoder.state().is_behind);
        if let Some((model, head)) = self.acceptance.take_if(|_| has_caught_up && !self.so_far.is_accepted) {
            self.so_far.is_accepted = true;
            self.reports.push_back((News::Accepted(model), Some(Payload::Head(head))));
        }
    }

    /// It is accepted only with its first bytes. Until then the client has nothing, and it may be sent again.
    async fn pass(&mut self, mut body: Body) -> Result<Step, Box<Decoded>> {
        let bytes = body.read(Bytes::copy_from_slice).await.map_err(broken)?;
        self.accept_if_caught_up();
        let chunk = Some(Chunk::Json(bytes.ok_or(Decoded::Done)?));
        self.reports.push_back((News::Tokens(1), Some(Payload::Increments(vec![Increment::of(chunk)]))));
        Ok(Step::Pass(body))
    }

    async fn read(&mut self, mut body: Body) -> Result<Step, Box<Decoded>> {
        let (mut tokens, mut news) = (Vec::new(), News::KeepAlive);
        let (reader, decoder) = (&mut self.reader, &mut self.decoder);
        let take = |bytes: &[u8]| {
            let skimmed =
                decoder.as_mut().filter(|_| reader.buffered() == 0).map_or(0, |it| it.skim(bytes, &mut tokens));
            reader.push(&bytes[skimmed..]);
        };
        let taken = if body.read(take).await.map_err(broken)?.is_some() {
            self.take_events(&mut tokens, &mut news).await
        } else if self.reader.buffered() == 0 && self.decoder.as_mut().is_some_and(|it| it.ends_well(&mut tokens)) {
            Err(Decoded::Done.into())
        } else {
            Err(broken(()))
        };
        if let Some(first) = tokens.first_mut() {
            self.objection_to_tokens().map_or(Ok(()), Err)?;
            first.prompt_tokens = first.prompt_tokens.or(self.prompt_tokens.take());
            if let WeightsCheck::Learn(Some(files)) = self.weights_check {
                first.resume.stamp(files);
            }
            self.accept_if_caught_up();
            self.so_far.has_tokens = true;
            self.reports.push_back((News::Tokens(tokens.len() as u64), Some(Payload::Increments(tokens))));
        } else if taken.as_ref().err().is_none_or(|last| matches!(**last, Decoded::Done)) {
            self.accept_if_caught_up();
            self.reports.push_back((news, None));
        }
        match taken {
            Ok(()) => Ok(Step::Read(body)),
            Err(last) => {
                if matches!(*last, Decoded::Done | Decoded::Instead(_)) && !body.has_ended() {
                    // If more data comes instead, this hangs up.
                    actix::spawn(async move { drop(tokio::time::timeout(BODY_END, body.read(|_| ())).await) });
                }
                Err(last)
            }
        }
    }

    /// Takes in the events that have come whole.
    async fn take_events(&mut self, tokens: &mut Vec<Increment>, news: &mut News) -> Result<(), Box<Decoded>> {
        while let Some(event) = self.reader.next_event() {
            let (size, mut found) = (event.size(), Vec::new());
            let decode = move |decoder: &mut dyn Decoder| Ok((decoder.decode(event, &mut found)?, found));
            let (decoded, found) = self.decode(size, decode).await?;
            tokens.extend(found);
            match decoded {
                Decoded::Nothing => {}
                Decoded::CatchingUp => *news = News::CatchingUp,
                Decoded::Tail(increment) => {
                    self.tail_bytes += size;
                    self.tail.push(increment);
                }
                last => return Err(last.into()),
            }
        }
        let held = self.decoder.as_ref().map_or(0, |decoder| decoder.state().held_bytes);
        self.account_for(self.reader.buffered() + self.tail_bytes + held)
    }

    async fn conclude(&mut self, last: Decoded) -> Step {
        let (end, payload) = match last {
            Decoded::Instead(prepared) => return self.prepare(prepared),
            Decoded::Done => {
                let mut tail = std::mem::take(&mut self.tail);
                if let Some(Increment { chunk: Some(Chunk::Json(json)), .. }) = tail.last_mut() {
                    *json = self.take_claim().attach(std::mem::take(json));
                }
                (ResponseEnd::Finished, Payload::Finished(None, tail))
            }
            Decoded::Whole(Response { status, headers, body }) => {
                let head = Head { status: status.as_u16(), headers, is_stream: false };
                (ResponseEnd::Whole, Payload::Finished(Some(head.into()), vec![Increment::verbatim(body)]))
            }
            Decoded::Failed(end, failure) => (end, Payload::Failed(failure)),
            Decoded::Nothing | Decoded::CatchingUp | Decoded::Tail(_) | Decoded::Answered => {
                unreachable!("they end no attempt")
            }
        };
        let passed_canary = end.needs_canary(self.so_far) && self.endpoint.is_sound(Some(&self.call)).await;
        let is_its_engines = self.so_far.is_supervised
            && !self.is_pool()
            && matches!(end, ResponseEnd::ErrorStatus(500) | ResponseEnd::ErrorEvent(500))
            && self.endpoint.says_that_it_fails().await;
        let news = if is_its_engines { ResponseEnd::Interrupted } else { end }.news(self.so_far, passed_canary);
        if let Payload::Failed(failure) = &payload
            && news.is_an_error()
        {
            self.endpoint.note_error(&self.call, failure);
        } else if matches!(end, ResponseEnd::Unreachable | ResponseEnd::Broken) {
            self.endpoint.note_unavailable(&self.call);
        }
        self.room_to_prepare = None;
        self.reports.push_back((news, Some(payload)));
        Step::Over
    }

    async fn decode<T: Send + 'static>(
        &mut self,
        size: usize,
        job: impl FnOnce(&mut dyn Decoder) -> Result<T, Garbled> + Send + 'static,
    ) -> Result<T, Box<Decoded>> {
        let mut decoder = self.decoder.take().expect("it is put back below");
        let decode = move || (job(&mut *decoder), decoder);
        let done = if size <= offload::SMALL { Ok(decode()) } else { Box::pin(offload::run(size, decode)).await };
        let (result, decoder) = done.map_err(|_| self.reject(ResponseEnd::Garbled, "an event could not be decoded"))?;
        self.decoder = Some(decoder);
        result.map_err(|Garbled(reason)| self.reject(ResponseEnd::Garbled, reason))
    }

    fn account_for(&mut self, bytes: usize) -> Result<(), Box<Decoded>> {
        if bytes > MAX_EVENT_BYTES && (self.call.streamed || bytes > MAX_WHOLE_BYTES) {
            return Err(self.reject(ResponseEnd::Garbled, "an event or a response is over its limit"));
        }
        let used_up = "the gateway's memory for responses is used up";
        self.claim.resize(bytes).map_err(|_| self.reject(ResponseEnd::OverBudget, used_up))
    }

    fn take_claim(&mut self) -> Claim {
        std::mem::replace(&mut self.claim, budget::RESPONSES.claim())
    }

    fn reject(&self, end: ResponseEnd, reason: &str) -> Box<Decoded> {
        let request_id = self.call.headers.get("x-request-id").and_then(|id| id.to_str().ok());
        warn!(request_id, pod = &*self.endpoint.url, reason, "A pod's response cannot be used");
        Decoded::Failed(end, Failure::new(code::ENGINE_ERROR, reason).into()).into()
    }
}

fn broken<E>(_: E) -> Box<Decoded> {
    Decoded::lost(ResponseEnd::Broken).into()
}
