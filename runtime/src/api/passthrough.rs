//! The routes of the gateway and of `wrap`. Each request is handed to a relay, and `respond` writes out what that gives.

mod models;
mod routes;

use std::sync::Arc;

use actix_web::{
    HttpRequest, HttpResponse,
    web::{Data, Payload},
};
use lastword_policy::{pod::Rank, route::CallKind};
use reqwest::{
    Method,
    header::{CONTENT_ENCODING, HeaderMap, HeaderName, HeaderValue, ORIGIN},
};
pub(super) use routes::Handling;
pub use routes::routes;
use serde::Deserialize;

use super::chat::Responder;
use crate::{
    answer::caller::Caller,
    base::{
        offload, resume,
        telemetry::{self, Record},
    },
    http::{
        Core,
        body::Body,
        error::{ApiError, no_such_route},
        records::{REQUEST_ID, record_of},
    },
    relay::{
        self, Dispatcher, Job, headers,
        upstream::{Call, CallBody, Checkpoint, Traits},
    },
};

pub struct Front {
    pub dispatcher: Arc<Dispatcher>,
    /// Only there may callers say that they are moving a request. A gateway's clients could jump its queue so.
    pub is_wrap: bool,
}

pub(super) struct Incoming {
    pub method: Method,
    /// With the query.
    pub path: String,
    pub headers: HeaderMap,
    pub body: Body,
}

/// What is read of a body. The upstream checks the rest.
#[derive(Default)]
struct Contents {
    body: CallBody,
    checkpoint: Checkpoint,
    streamed: bool,
    traits: Traits,
    is_in_a_sequence: bool,
}

#[derive(Deserialize)]
struct Named {
    model: Option<String>,
}

async fn forward(
    handling: Handling,
    core: Data<Core>,
    front: Data<Front>,
    request: HttpRequest,
    payload: Payload,
) -> Result<HttpResponse, ApiError> {
    if routes::climbs(request.path()) {
        return Ok(no_such_route(request).await);
    }
    let (record, mut caller) = (record_of(&request), Caller::of(&request));
    if !front.is_wrap {
        (caller.rank, caller.only_warm_up) = (Rank::New, false);
    }
    let mut headers = headers(&core, &request, &record);
    let body = if handling == Handling::Unknown {
        // Nothing is known of the route, so its body goes on as it came.
        if let Some(encoding) = request.headers().get(CONTENT_ENCODING.as_str()).and_then(|it| it.to_str().ok()) {
            set(&mut headers, CONTENT_ENCODING.as_str(), encoding);
        }
        Body::read_as_sent(&core, &request, payload, caller.rank).await?
    } else {
        Body::read(&core, &request, payload, caller.rank).await?
    };
    let method = Method::from_bytes(request.method().as_str().as_bytes()).map_err(ApiError::internal)?;
    let path = request.uri().path_and_query().map_or(request.path(), |path| path.as_str()).into();
    let incoming = Incoming { method, path, headers, body };
    relay(handling, core, &front, incoming, caller, record).await
}

pub(super) async fn relay(
    handling: Handling,
    core: Data<Core>,
    front: &Front,
    Incoming { method, path, mut headers, body }: Incoming,
    caller: Caller,
    record: Record,
) -> Result<HttpResponse, ApiError> {
    core.may_admit(caller.rank)?;
    let handling = match handling {
        Handling::Generate if front.is_wrap || front.dispatcher.has_only_other_engines() => Handling::Pure,
        Handling::Generate => Handling::Generation,
        other => other,
    };
    let route = path.split('?').next().unwrap_or_default().to_owned();
    let contents = offload::run_if_large(body.bytes.len(), move || Contents::of(body, &route, handling)).await??;
    let kind = match handling {
        Handling::Generation | Handling::Generate => CallKind::Generation,
        Handling::Inference if contents.is_in_a_sequence => CallKind::Once,
        Handling::Unknown if !method.is_idempotent() && !headers.contains_key("idempotency-key") => CallKind::Once,
        Handling::Pure | Handling::Inference | Handling::Unknown => CallKind::Repeatable,
    };
    let Contents { body, checkpoint, streamed, traits, .. } = contents;
    traits.model.as_ref().inspect(|name| record.model(name));
    if caller.only_warm_up {
        record.warm_up();
    }
    if !front.is_wrap {
        headers.insert(resume::GATEWAY_HEADER, HeaderValue::from_static("1"));
    }
    let call = Arc::new(Call { method, path, headers, body, kind, streamed, traits });
    let as_events = kind == CallKind::Generation && (streamed || caller.takes_events);
    let job = Job {
        call,
        checkpoint,
        rank: caller.rank,
        // The processes of one wrapped engine all have the same model.
        goes_by_name: !front.is_wrap,
        only_warm_up: caller.only_warm_up && as_events,
        takes_tokens: as_events || kind != CallKind::Generation,
        resumable: caller.can_go_on,
    };
    let outputs = relay::launch(job, core.admit(None, record).await?, front.dispatcher.clone());
    let responder = Responder { core, caller, kind, hold_timeout: front.dispatcher.limits.hold_timeout };
    if as_events { Ok(responder.events(outputs).await) } else { responder.whole(outputs).await }
}

impl Contents {
    fn of(body: Body, route: &str, handling: Handling) -> Result<Self, ApiError> {
        let mut contents = Self::default();
        if handling == Handling::Generation {
            let fields = body.raw_fields()?;
            let resume: Option<String> = fields.get("resume").and_then(|value| serde_json::from_str(value.get()).ok());
            contents.checkpoint = Checkpoint::new(resume.unwrap_or_default().trim().into());
            // vLLM takes both, in quotes too.
            contents.streamed = fields
                .get("stream")
                .is_some_and(|it| ["true", "1"].contains(&&*it.get().trim_matches('"').to_lowercase()));
            (contents.body, contents.traits) = (CallBody::index(&body.bytes, &fields), Traits::of(route, &fields));
        } else if handling == Handling::Inference {
            contents.is_in_a_sequence = memchr::memmem::find(&body.bytes, b"\"sequence_id\"").is_some();
        } else {
            contents.traits.model = serde_json::from_slice::<Named>(&body.bytes).ok().and_then(|it| it.model);
        }
        contents.body.bytes = body.claim.attach(body.bytes);
        Ok(contents)
    }
}

/// The client's own, and ours.
pub(super) fn headers(core: &Core, request: &HttpRequest, record: &Record) -> HeaderMap {
    let mut headers =
        headers::passed_on(request.headers().iter().map(|(name, value)| (name.as_str(), value.as_bytes())));
    // The key may have come as `x-api-key`, which engines do not read.
    if let Some(key) = core.api_key_of(request).filter(|_| !core.options.api_keys.is_empty()) {
        set(&mut headers, "authorization", &format!("Bearer {key}"));
    }
    // Otherwise an engine's own CORS headers could admit a page that our flags do not.
    if core.options.cors.allowed_origins.is_some() {
        headers.remove(ORIGIN);
    }
    // The body has been decoded.
    headers.remove(CONTENT_ENCODING);
    identify(&mut headers, record);
    headers
}

/// Adds the request's id, and our span in place of the client's if we record one.
pub(super) fn identify(headers: &mut HeaderMap, record: &Record) {
    set(headers, REQUEST_ID, record.id());
    telemetry::trace_headers(record.span()).iter().for_each(|(name, value)| set(headers, name, value));
}

fn set(headers: &mut HeaderMap, name: &str, value: &str) {
    if let (Ok(name), Ok(value)) = (HeaderName::try_from(name), HeaderValue::try_from(value)) {
        headers.insert(name, value);
    }
}
