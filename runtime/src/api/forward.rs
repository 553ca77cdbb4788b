//! The gateway's routes: each request is handed to a relay, and what that gives is written out as a pod would.

use std::time::Duration;

use actix_web::{
    HttpRequest, HttpResponse,
    http::StatusCode,
    web::{Data, Payload, ServiceConfig},
};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use tracing::Span;

use super::{caller::Caller, openai::Route};
use crate::{
    actors::generation::Interruption,
    http::{
        Core,
        body::Body,
        error::{self, ApiError, no_such_route, resource},
        large, sse,
    },
    offload,
    pod::{Cut, Rank, Refusal},
    relay::{self, Dispatcher, End, Job, Output},
    resume, telemetry,
    upstream::{Call, Checkpoint, JsonBody, Response},
};

/// A stream's status waits this long for a pod's. Then it is 200, so that comments can keep the connection alive.
const COMMIT_AFTER: Duration = Duration::from_secs(5);

/// What the gateway reads of a body. The pod checks the rest.
#[derive(Default)]
struct Fields {
    body: Option<JsonBody>,
    checkpoint: Checkpoint,
    streamed: bool,
}

pub fn routes(config: &mut ServiceConfig) {
    for path in Route::ALL.map(Route::path).into_iter().chain(["/tokenize", "/detokenize"]) {
        config.service(resource(path, "POST").post(forward));
    }
    for path in ["/v1/models", "/openapi.json"] {
        config.service(resource(path, "GET").get(forward));
    }
    config.service(resource("/v1/models/{name:.+}", "GET").get(forward_model));
}

async fn forward_model(
    core: Data<Core>,
    dispatcher: Data<Dispatcher>,
    request: HttpRequest,
    payload: Payload,
) -> Result<HttpResponse, ApiError> {
    // reqwest would resolve `..` in a model's name, and so reach any route of a pod.
    let resolved = reqwest::Url::parse(&format!("http://pod{}", request.path()));
    if !resolved.is_ok_and(|url| url.path().starts_with("/v1/models/")) {
        return no_such_route(request).await;
    }
    forward(core, dispatcher, request, payload).await
}

async fn forward(
    core: Data<Core>,
    dispatcher: Data<Dispatcher>,
    request: HttpRequest,
    payload: Payload,
) -> Result<HttpResponse, ApiError> {
    let (span, caller) = (telemetry::request_span(&request), Caller::of(&request));
    let body = Body::read(&core, &request, payload, Rank::New).await?;
    core.may_admit(Rank::New)?;
    let Fields { body, checkpoint, streamed } = match *request.method() {
        actix_web::http::Method::POST => offload::run_if_large(body.bytes.len(), || Fields::of(body)).await??,
        _ => Fields::default(),
    };
    let generates = Route::ALL.iter().any(|route| request.match_pattern().as_deref() == Some(route.path()));
    let call = Call { path: request.path().into(), headers: headers(&request, &span), body, generates, streamed };
    let as_events = generates && (streamed || caller.takes_events);
    let job = Job { call, checkpoint, takes_tokens: as_events, resumable: caller.resumable };
    let (hold_timeout, admitted) = (dispatcher.limits.hold_timeout, core.admit(None, span).await?);
    let mut outputs = relay::launch(job, admitted, dispatcher.into_inner());
    let respond = move |end| response(end, &core, hold_timeout);
    if !as_events {
        // Comments cannot keep this connection alive: they would settle its status, and an error would then pass for
        // a success.
        while let Some(output) = outputs.recv().await {
            if let Output::End(end) = output {
                return Ok(whole(respond(*end)));
            }
        }
        return Err(ApiError::internal("the relay vanished"));
    }
    if let Ok(Some(Output::End(end))) = tokio::time::timeout(COMMIT_AFTER, outputs.recv()).await {
        return Ok(whole(respond(*end)));
    }
    let events = stream::unfold(Some(outputs), async |outputs| {
        let mut outputs = outputs?;
        let output = outputs.recv().await;
        let goes_on = matches!(output, Some(Output::Committed | Output::Tokens(_)));
        Some((output, goes_on.then_some(outputs)))
    });
    Ok(sse::respond(HttpResponse::Ok(), events.flat_map(move |output| stream::iter(write(output, caller, &respond)))))
}

impl Fields {
    fn of(body: Body) -> Result<Self, ApiError> {
        let fields = body.raw_fields()?;
        let streamed = fields.get("stream").is_some_and(|value| value.get() == "true");
        let written = fields.get("resume").map(|value| value.get());
        let resume: String = written.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default();
        // The raw value borrows from the body, so its address gives its place there.
        let start = |text: &str| text.as_ptr().addr() - body.bytes.as_ptr().addr();
        let resume_at = written.map(|text| start(text)..start(text) + text.len());
        let bytes = body.claim.attach(body.bytes);
        Ok(Self {
            body: Some(JsonBody { bytes, resume_at }),
            checkpoint: Checkpoint::new(resume.trim().into()),
            streamed,
        })
    }
}

/// The client's key, and the trace: the gateway's own span if it records one, and otherwise the client's.
fn headers(request: &HttpRequest, span: &Span) -> HeaderMap {
    let mut headers = HeaderMap::new();
    for name in ["authorization", "traceparent", "tracestate"] {
        if let Some(Ok(value)) = request.headers().get(name).map(|value| HeaderValue::from_bytes(value.as_bytes())) {
            headers.insert(name, value);
        }
    }
    for (name, value) in telemetry::trace_headers(span) {
        if let (Ok(name), Ok(value)) = (HeaderName::try_from(name), HeaderValue::try_from(value)) {
            headers.insert(name, value);
        }
    }
    headers
}

/// The bytes of an output's events. A large part is not copied.
fn write(output: Option<Output>, caller: Caller, respond: &impl Fn(End) -> (StatusCode, Bytes)) -> Vec<Bytes> {
    let (mut parts, mut out) = (Vec::new(), Vec::new());
    match output {
        Some(Output::Committed) => {}
        Some(Output::Tokens(tokens)) => {
            for token in tokens.into_iter().filter(|token| caller.resumable || token.data.is_some()) {
                if caller.resumable {
                    sse::field(&mut out, resume::FIELD, token.resume.as_bytes());
                }
                if let Some(data) = token.data {
                    sse::field(&mut out, "data", &data);
                }
                out.push(b'\n');
            }
        }
        Some(Output::End(end)) => match *end {
            End::Done { tail } => {
                parts.extend(tail.into_iter().flat_map(sse::data_event));
                out.extend(sse::DONE);
            }
            end => {
                let (status, json) = respond(end);
                caller.error_event(&mut out, status, &json);
            }
        },
        None => {
            let (status, json) = render(ApiError::internal("the relay vanished"));
            caller.error_event(&mut out, status, &json);
        }
    }
    parts.push(out.into());
    parts
}

fn whole((status, json): (StatusCode, Bytes)) -> HttpResponse {
    large::json(error::response(status), json)
}

fn response(end: End, core: &Core, hold_timeout: Duration) -> (StatusCode, Bytes) {
    let ours = |status: reqwest::StatusCode| StatusCode::from_u16(status.as_u16()).expect("both take the same range");
    let with = |resume: String, error: ApiError| ApiError { resume: Some(resume).filter(|it| !it.is_empty()), ..error };
    render(match end {
        End::Done { mut tail } => return (StatusCode::OK, tail.pop().unwrap_or_default()),
        End::Response(Response { status, body }) => return (ours(status), body),
        End::ForeignError(status) => ApiError::new(
            ours(status),
            "bad_upstream",
            format!("something between the gateway and a pod answered {status}"),
        ),
        End::TooManyHeld => core.refuse(Refusal::Full),
        End::Poison { deaths, resume } => {
            let message = format!("{deaths} pods in a row died as they ran this request, so it is given up");
            with(resume, ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "too_many_moves", message))
        }
        End::NoUpstream { resume } => {
            let wanted = if resume.is_empty() { "" } else { "with this answer's model " };
            let message = format!("no pod {wanted}took the request within {hold_timeout:?}");
            with(resume, ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "no_pod", message))
        }
        End::Shutdown { resume } => with(resume, Interruption::Cut(Cut::Deadline).into()),
    })
}

fn render(error: ApiError) -> (StatusCode, Bytes) {
    (error.status, error.to_json().to_string().into())
}
