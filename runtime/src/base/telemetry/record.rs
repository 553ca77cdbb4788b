//! What is known of one request. Whoever works on it adds to the record, and its log line is written when the last of
//! them lets go.

use std::{
    collections::HashMap,
    fmt::{self, Write},
    sync::{Arc, LazyLock, Weak},
    time::{Duration, Instant},
};

use lastword_policy::{
    outcome::{self, Circumstances, Ending, Fault, Outcome, Recourse},
    pod::RequestId,
};
use parking_lot::Mutex;
use tracing::{Level, Span, event, info};

use super::{Metrics, SPANS_ONLY, spans};
use crate::base::keys::Identity;

const MAX_ID_BYTES: usize = 200;
/// `RUST_LOG=lastword::requests=warn` keeps only the lines of losses.
const TARGET: &str = "lastword::requests";
/// Of a path, a name or an id, which a client or an engine chose.
const MAX_TEXT: usize = 200;
/// Later moves are only counted. A request that is held may be refused thousands of times.
const MOVES_TOLD: u32 = 32;
/// nginx's status for a client that left before its response began.
const CLIENT_LEFT: u16 = 499;

/// By address. A client that has stopped reading keeps its record open until the exit.
static OPEN: LazyLock<Mutex<HashMap<usize, Weak<Shared>>>> = LazyLock::new(Mutex::default);

#[derive(Clone)]
pub struct Record(Arc<Shared>);

pub struct Opening<'a> {
    pub id: String,
    /// `None` for a stored response that goes on with no request.
    pub method: Option<&'a str>,
    pub path: &'a str,
    pub span: Span,
    pub identity: Identity,
}

/// Where a request runs.
#[derive(Clone)]
pub enum Place {
    Pod(Arc<str>),
    Worker(usize),
}

#[derive(Clone, Copy, Default)]
pub struct TokenCounts {
    pub input: Option<u64>,
    pub cached: Option<u64>,
    pub output: Option<u64>,
    pub reasoning: Option<u64>,
}

/// A request in flight, as status shows it.
pub struct OpenRequest {
    pub ticket: RequestId,
    pub id: String,
    pub route: String,
    pub key_name: Option<String>,
    pub model: Option<String>,
    pub age: Duration,
    pub output_tokens: u64,
    pub moves: u32,
    pub place: Option<Place>,
}

struct Shared {
    id: String,
    method: Option<Box<str>>,
    path: Box<str>,
    span: Span,
    /// Its child, on a route that runs a model.
    inference: Span,
    identity: Identity,
    metrics: Arc<Metrics>,
    began: Instant,
    facts: Mutex<Facts>,
}

#[derive(Default)]
struct Facts {
    response_id: Option<Box<str>>,
    model: Option<Box<str>>,
    /// As the answer names it.
    answering_model: Option<Box<str>>,
    /// Its number with the supervisor, while it is in flight.
    ticket: Option<RequestId>,
    status: Option<u16>,
    is_sent: bool,
    /// As the supervisor has counted it. `None` if it was not admitted.
    outcome: Option<Outcome>,
    /// It stands, however the engine then sees the request end.
    given_up: Option<Outcome>,
    /// What kept it from being translated, if it went to the engine's own route.
    untranslated: Option<Box<str>>,
    circumstances: Circumstances,
    error: Option<Box<str>>,
    is_lost: bool,
    tokens: TokenCounts,
    first_token: Option<Duration>,
    place: Option<Place>,
    waiting_since: Option<Instant>,
    waited: Duration,
    moves: u32,
    moved_from: String,
    is_written: bool,
}

impl Record {
    pub fn open(Opening { id, method, path, span, identity }: Opening, metrics: Arc<Metrics>) -> Self {
        span.record("lastword.request_id", &id);
        let circumstances = Circumstances { is_from_gateway: identity.is_gateway, ..Circumstances::default() };
        let facts = Mutex::new(Facts { circumstances, ..Facts::default() });
        let (method, path, began) = (method.map(cut), cut(path), Instant::now());
        let inference = spans::inference_span(&span, method.as_deref(), &path, metrics.runs_a_model);
        let shared = Arc::new(Shared { id, method, path, span, inference, identity, metrics, began, facts });
        OPEN.lock().insert(Arc::as_ptr(&shared).addr(), Arc::downgrade(&shared));
        Self(shared)
    }

    /// For a stored response that goes on with no request.
    pub fn of_background_work(id: String, path: &str, identity: Identity, metrics: Arc<Metrics>) -> Self {
        let span = spans::takeover_span(path);
        Self::open(Opening { id, method: None, path, span, identity }, metrics)
    }

    pub fn of_grpc<'a>(
        path: &str,
        header: impl Fn(&str) -> Option<&'a str>,
        identity: Identity,
        has_tls: bool,
        metrics: Arc<Metrics>,
    ) -> Self {
        let (id, span) = (Self::id_from(header("x-request-id")), spans::grpc_span(path, has_tls, header));
        Self::open(Opening { id, method: Some("POST"), path, span, identity }, metrics)
    }

    /// The client's, if it will do.
    pub fn id_from(given: Option<&str>) -> String {
        given.filter(|id| (1..=MAX_ID_BYTES).contains(&id.len())).map_or_else(Self::new_id, String::from)
    }

    pub fn new_id() -> String {
        format!("{:032x}", rand::random::<u128>())
    }

    /// For the exit.
    pub fn write_all_open() {
        let open: Vec<_> = OPEN.lock().values().filter_map(Weak::upgrade).collect();
        open.iter().for_each(|shared| shared.write());
    }

    /// The oldest of those that wait for a place, and then of those that run.
    pub fn in_flight(most: usize) -> Vec<OpenRequest> {
        let mut open: Vec<_> = OPEN.lock().values().filter_map(Weak::upgrade).collect();
        open.sort_by_cached_key(|it| (it.facts.lock().place.is_some(), it.began));
        open.iter().filter_map(|it| it.if_in_flight()).take(most).collect()
    }

    pub fn id(&self) -> &str {
        &self.0.id
    }

    pub fn identity(&self) -> &Identity {
        &self.0.identity
    }

    pub fn span(&self) -> &Span {
        &self.0.span
    }

    /// The first stands: a stored response has its id before the chat that runs it has one.
    pub fn response_id(&self, id: &str) {
        self.0.facts.lock().response_id.get_or_insert_with(|| cut(id));
    }

    /// The first stands.
    pub fn model(&self, name: &str) {
        self.0.facts.lock().model.get_or_insert_with(|| cut(name));
    }

    pub fn answered_by(&self, name: &str) {
        self.model(name);
        self.0.facts.lock().answering_model = Some(cut(name));
    }

    pub fn admitted(&self, ticket: RequestId) {
        self.runs_on(None);
        self.0.facts.lock().ticket = Some(ticket);
    }

    pub fn warm_up(&self) {
        self.0.facts.lock().circumstances.is_warm_up = true;
    }

    pub fn responded(&self, status: u16) {
        self.0.facts.lock().status = Some(status);
        self.0.metrics.count_response(status);
    }

    /// The response's last byte has been given to the connection.
    pub fn sent(&self) {
        self.0.facts.lock().is_sent = true;
    }

    pub fn error(&self, code: &str) {
        self.0.facts.lock().error = Some(cut(code));
    }

    /// Counts that are `None` stay as they were.
    pub fn tokens(&self, new: TokenCounts) {
        let known = &mut self.0.facts.lock().tokens;
        (known.input, known.cached, known.output) =
            (new.input.or(known.input), new.cached.or(known.cached), new.output.or(known.output));
    }

    pub fn generated(&self, count: u64) {
        let mut facts = self.0.facts.lock();
        *facts.tokens.output.get_or_insert(0) += count;
        facts.first_token.get_or_insert_with(|| self.0.began.elapsed());
    }

    /// With `None`, it waits for a place.
    pub fn runs_on(&self, place: Option<Place>) {
        let mut facts = self.0.facts.lock();
        facts.stop_waiting();
        facts.waiting_since = place.is_none().then(Instant::now);
        facts.place = place;
    }

    /// It leaves the place that it runs on.
    pub fn moved(&self, cause: &'static str) {
        let mut facts = self.0.facts.lock();
        let from = facts.place.as_ref().map_or("the queue".into(), Place::to_string);
        let (seconds, tokens) = (self.0.began.elapsed().as_secs_f64(), facts.tokens.output.unwrap_or(0));
        facts.moves += 1;
        if facts.moves <= MOVES_TOLD {
            let gap = if facts.moves > 1 { "; " } else { "" };
            let _ = write!(facts.moved_from, "{gap}{from} ({cause} at {seconds:.3} s, after {tokens} tokens)");
        }
        drop(facts);
        self.0.metrics.moves.with_label_values(&[cause]).inc();
        if !self.0.span.is_disabled() {
            info!(target: SPANS_ONLY, parent: &self.0.span, cause, from, "moved");
        }
    }

    pub fn accepted(&self) {
        self.0.facts.lock().circumstances.was_accepted = true;
    }

    /// An API asks the engine again, after a refusal that its client never hears of.
    pub fn retry(&self) {
        let mut facts = self.0.facts.lock();
        (facts.error, facts.given_up) = (None, None);
    }

    pub fn untranslated(&self, cause: &str) {
        self.0.facts.lock().untranslated = Some(cut(cause));
    }

    pub fn set_recourse(&self, recourse: Recourse) {
        self.0.facts.lock().circumstances.recourse = recourse;
    }

    /// Returns the outcome. A loss counts at once, since the line may wait for a client.
    pub fn end(&self, ending: Ending) -> Outcome {
        let mut facts = self.0.facts.lock();
        let (outcome, is_lost) = outcome::judge(ending, facts.circumstances);
        if is_lost && !std::mem::replace(&mut facts.is_lost, true) {
            self.0.metrics.lost.inc();
            self.0.identity.name().inspect(|name| self.0.metrics.by_key.count_loss(name));
        }
        facts.given_up.unwrap_or(outcome)
    }

    /// For an API that ends a request itself, because it cannot translate or store the answer.
    pub fn give_up(&self, fault: Fault, code: &str) {
        let outcome = self.end(Ending::Failed(fault));
        self.error(code);
        self.0.facts.lock().given_up = Some(outcome);
    }

    pub fn counted(&self, outcome: Outcome) {
        let mut facts = self.0.facts.lock();
        facts.stop_waiting();
        (facts.outcome, facts.ticket) = (Some(outcome), None);
    }
}

impl Facts {
    fn stop_waiting(&mut self) {
        self.waited += self.waiting_since.take().map_or(Duration::ZERO, |since| since.elapsed());
    }

    fn outcome(&self) -> Outcome {
        self.given_up.or(self.outcome).unwrap_or(match self.status {
            Some(400..) => Outcome::Refused,
            _ if self.is_sent => Outcome::Completed,
            _ => Outcome::Cancelled,
        })
    }
}

impl Shared {
    fn if_in_flight(&self) -> Option<OpenRequest> {
        let facts = self.facts.lock();
        Some(OpenRequest {
            ticket: facts.ticket?,
            id: self.id.clone(),
            route: self.path.to_string(),
            key_name: self.identity.name().map(String::from),
            model: facts.model.as_deref().map(String::from),
            age: self.began.elapsed(),
            output_tokens: facts.tokens.output.unwrap_or(0),
            moves: facts.moves,
            place: facts.place.clone(),
        })
    }

    fn write(&self) {
        let mut facts = self.facts.lock();
        if std::mem::replace(&mut facts.is_written, true) {
            return;
        }
        if self.method.is_some() && facts.status.is_none() {
            self.metrics.count_response(CLIENT_LEFT);
        }
        let is_own_work = facts.circumstances.is_warm_up && self.identity.is_trusted;
        if let Some(name) = self.identity.name().filter(|_| !is_own_work) {
            self.metrics.by_key.count(name, facts.outcome(), facts.tokens);
        }
        if !self.span.is_disabled() {
            self.fill_in_span(&facts);
        }
        let seconds = |time: Duration| time.as_micros() as f64 / 1e6;
        let (pod, worker) = match &facts.place {
            Some(Place::Pod(url)) => (Some(&**url), None),
            Some(Place::Worker(worker)) => (None, Some(*worker)),
            None => (None, None),
        };
        macro_rules! line {
            ($level:expr) => {
                event!(
                    target: TARGET,
                    $level,
                    request_id = self.id,
                    response_id = facts.response_id.as_deref(),
                    trace_id = spans::trace_id(&self.span),
                    method = self.method.as_deref(),
                    route = &*self.path,
                    status = self.method.as_ref().map(|_| facts.status.unwrap_or(CLIENT_LEFT)),
                    key_name = self.identity.name(),
                    model = facts.model.as_deref(),
                    outcome = facts.outcome().into_str(),
                    error = facts.error.as_deref(),
                    lost = facts.is_lost.then_some(true),
                    warm_up = facts.circumstances.is_warm_up.then_some(true),
                    untranslated = facts.untranslated.as_deref(),
                    input_tokens = facts.tokens.input,
                    cached_tokens = facts.tokens.cached,
                    output_tokens = facts.tokens.output,
                    seconds = seconds(self.began.elapsed()),
                    first_token_seconds = facts.first_token.map(seconds),
                    waited_seconds = facts.outcome.map(|_| seconds(facts.waited)),
                    moves = facts.outcome.map(|_| facts.moves),
                    moved_from = (facts.moves > 0).then_some(&*facts.moved_from),
                    pod,
                    worker,
                    "Request ended"
                )
            };
        }
        if facts.is_lost { line!(Level::WARN) } else { line!(Level::INFO) }
    }

    fn fill_in_span(&self, facts: &Facts) {
        let (span, count) = (&self.span, |tokens: Option<u64>| tokens.map(|tokens| tokens as i64));
        span.record("http.response.status_code", facts.status.map(i64::from))
            .record("lastword.outcome", facts.outcome().into_str())
            .record("lastword.moves", facts.outcome.map(|_| i64::from(facts.moves)))
            .record("gen_ai.request.model", facts.model.as_deref())
            .record("gen_ai.response.id", facts.response_id.as_deref())
            .record("gen_ai.usage.input_tokens", count(facts.tokens.input))
            .record("gen_ai.usage.output_tokens", count(facts.tokens.output));
        let inference = spans::Inference {
            model: facts.model.as_deref(),
            answering_model: facts.answering_model.as_deref(),
            response_id: facts.response_id.as_deref(),
            tokens: facts.tokens,
            first_token: facts.first_token,
            error: facts.error.as_deref(),
        };
        inference.fill_in(&self.inference, &self.path);
        // By OpenTelemetry's rules a 4xx is no error of a server's.
        if let Some(status @ 500..) = facts.status {
            span.record("otel.status_code", "error").record("error.type", status.to_string());
        } else if matches!(facts.outcome(), Outcome::Dropped | Outcome::Failed) {
            span.record("otel.status_code", "error").record("error.type", facts.error.as_deref().unwrap_or("_OTHER"));
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        OPEN.lock().remove(&std::ptr::from_ref(self).addr());
        self.write();
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pod(url) => f.write_str(url),
            Self::Worker(worker) => write!(f, "worker {worker}"),
        }
    }
}

fn cut(text: &str) -> Box<str> {
    text[..text.floor_char_boundary(MAX_TEXT)].into()
}
