//! Writes what a relay gives as a response: whole, as events, or as the upstream's own stream.

use std::{io, time::Duration};

use actix_web::{HttpResponse, HttpResponseBuilder, http::StatusCode, web::Data};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use lastword_policy::{
    pod::{Cut, Refusal},
    route::CallKind,
};
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use serde::{Deserialize, de::IgnoredAny};
use tokio::sync::mpsc::Receiver;

use crate::{
    answer::caller::Caller,
    base::resume,
    http::{
        Core,
        error::{self, ApiError},
        large, sse,
    },
    native::actors::generation::Interruption,
    relay::{
        End, Output, headers,
        upstream::{CANNOT_CONTINUE, Response},
    },
};

/// A stream's status waits this long for a pod's. Then it is 200, so that comments can keep the connection alive.
const COMMIT_AFTER: Duration = Duration::from_secs(5);
/// An error in a body discards what actix has buffered, so the last bytes get this long to leave.
const LAST_BYTES: Duration = Duration::from_millis(100);
/// Room for what an event has beside its values.
const FIELD_NAMES: usize = 24;

pub struct Responder {
    pub core: Data<Core>,
    pub caller: Caller,
    pub kind: CallKind,
    pub hold_timeout: Duration,
}

#[derive(Deserialize)]
struct HasError {
    #[serde(rename = "error")]
    _error: IgnoredAny,
}

impl Responder {
    /// Comments cannot keep this connection alive: they would settle its status, and an error would then pass for a
    /// success.
    pub async fn whole(self, mut outputs: Receiver<Output>) -> Result<HttpResponse, ApiError> {
        let mut of_stream = HeaderMap::new();
        while let Some(output) = outputs.recv().await {
            match output {
                Output::End(end) => match *end {
                    // It was built from another engine's stream, whose headers it keeps.
                    End::Done { mut tail } if !of_stream.is_empty() => {
                        of_stream.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
                        return Ok(large::bytes(self.head(StatusCode::OK, &of_stream), tail.pop().unwrap_or_default()));
                    }
                    end => return Ok(self.at_once(end)),
                },
                Output::Committed(headers) if self.kind != CallKind::Generation => {
                    return Ok(self.passed_stream(&headers, outputs));
                }
                Output::Committed(headers) => of_stream = *headers,
                Output::Tokens(_) => {}
            }
        }
        Err(vanished())
    }

    pub async fn events(self, mut outputs: Receiver<Output>) -> HttpResponse {
        let (headers, first) = match tokio::time::timeout(COMMIT_AFTER, outputs.recv()).await {
            Ok(Some(Output::Committed(headers))) => (*headers, None),
            Ok(Some(Output::End(end))) if !end.is_success() => return self.at_once(*end),
            Ok(first) => (HeaderMap::new(), Some(first)),
            Err(_) => (HeaderMap::new(), None),
        };
        let response = self.head(StatusCode::OK, &headers);
        sse::respond(response, until_the_end(first, outputs).flat_map(move |output| stream::iter(self.write(output))))
    }

    /// Its format is not ours, so only a broken connection is sure to tell the client of a cut.
    fn passed_stream(self, headers: &HeaderMap, outputs: Receiver<Output>) -> HttpResponse {
        let (mut response, has_events) = (self.head(StatusCode::OK, headers), headers::has_type(headers, sse::TYPE));
        let parts = until_the_end(None, outputs).flat_map(move |output| {
            stream::iter(match output {
                Some(Output::Tokens(tokens)) => tokens.into_iter().filter_map(|token| token.data).map(Some).collect(),
                Some(Output::End(end)) if !end.is_success() && has_events => {
                    let error = [&b"\n\nevent: error\ndata: "[..], &self.response(*end).body, b"\n\n"].concat();
                    vec![Some(error.into()), None]
                }
                Some(Output::End(end)) if !end.is_success() => vec![None],
                Some(Output::End(_) | Output::Committed(_)) => Vec::new(),
                None => vec![None],
            })
        });
        let body = parts.then(async |part: Option<Bytes>| {
            if part.is_none() {
                tokio::time::sleep(LAST_BYTES).await;
            }
            part.ok_or(io::Error::from(io::ErrorKind::ConnectionAborted))
        });
        response.insert_header(("X-Accel-Buffering", "no")).force_close().streaming(body)
    }

    fn at_once(&self, end: End) -> HttpResponse {
        let Response { status, headers, body } = self.response(end);
        let response = self.head(ours(status), &headers);
        if headers.is_empty() && !body.is_empty() { large::json(response, body) } else { large::bytes(response, body) }
    }

    fn head(&self, status: StatusCode, headers: &HeaderMap) -> HttpResponseBuilder {
        let mut response = error::response(status);
        for name in headers.keys() {
            let mut values = headers.get_all(name).iter().map(|value| (name.as_str(), value.as_bytes()));
            if let Some(first) = values.next() {
                response.insert_header(first);
            }
            for more in values {
                response.append_header(more);
            }
        }
        if let Some(model) = self.core.fingerprint.get() {
            response.insert_header((resume::MODEL_HEADER, model.as_str()));
        }
        response
    }

    /// The bytes of an output's events. A large part is not copied.
    fn write(&self, output: Option<Output>) -> Vec<Bytes> {
        let (mut parts, mut out, resumable) = (Vec::new(), Vec::new(), self.caller.resumable);
        match output {
            Some(Output::Committed(_)) => {}
            Some(Output::Tokens(tokens)) => {
                for token in tokens.into_iter().filter(|token| resumable || token.data.is_some()) {
                    out.reserve(token.resume.len() + token.data.as_ref().map_or(0, Bytes::len) + FIELD_NAMES);
                    if resumable {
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
                End::Response(response) if response.status.is_success() => {
                    parts.extend(sse::data_event(response.body));
                    out.extend(sse::DONE);
                }
                end => self.write_error(self.response(end), &mut out),
            },
            None => self.write_error(render(vanished()), &mut out),
        }
        parts.push(out.into());
        parts
    }

    /// An event is an error only by its `error` field, which not every engine's has.
    fn write_error(&self, Response { status, mut body, .. }: Response, out: &mut Vec<u8>) {
        if serde_json::from_slice::<HasError>(&body).is_err() {
            body = render(ApiError::new(ours(status), "engine_error", String::from_utf8_lossy(&body))).body;
        }
        self.caller.error_event(out, ours(status), &body);
    }

    fn response(&self, end: End) -> Response {
        let with =
            |resume: String, error: ApiError| ApiError { resume: Some(resume).filter(|it| !it.is_empty()), ..error };
        let failed = StatusCode::INTERNAL_SERVER_ERROR;
        render(match end {
            End::Done { mut tail } => return Response::json(reqwest::StatusCode::OK, tail.pop().unwrap_or_default()),
            End::Response(response) => return *response,
            End::ForeignError(status) => ApiError::new(
                ours(status),
                "bad_upstream",
                format!("something between the gateway and a pod answered {status}"),
            ),
            End::TooManyHeld => self.core.refuse(Refusal::Full),
            End::Poison { deaths, resume } => {
                let message = format!("{deaths} pods in a row died as they ran this request, so it is given up");
                with(resume, ApiError::new(failed, "too_many_moves", message))
            }
            End::NoUpstream { resume } => {
                let wanted = if resume.is_empty() { "" } else { "with this answer's model " };
                let message = format!("no pod {wanted}took the request within {:?}", self.hold_timeout);
                with(resume, ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "no_pod", message))
            }
            End::Diverged { resume } => {
                let message = "the engine went away in mid-answer, and no other could go on from what was sent so far";
                with(resume, ApiError::new(failed, CANNOT_CONTINUE, message))
            }
            End::Broken => ApiError::new(StatusCode::BAD_GATEWAY, "pod_lost", "the engine went away under this call"),
            // A 503 would tell a gateway that the call never ran.
            End::Shutdown { .. } if self.kind == CallKind::Once => {
                ApiError { status: StatusCode::BAD_GATEWAY, ..Interruption::Cut(Cut::Deadline).into() }
            }
            End::Shutdown { resume } => with(resume, Interruption::Cut(Cut::Deadline).into()),
        })
    }
}

/// `None` is a relay that ended with no last item. The receiver is dropped at the end, which tells the relay.
fn until_the_end(first: Option<Option<Output>>, outputs: Receiver<Output>) -> impl Stream<Item = Option<Output>> {
    stream::unfold(Some((first, outputs)), async |state| {
        let (first, mut outputs) = state?;
        let output = match first {
            Some(output) => output,
            None => outputs.recv().await,
        };
        let goes_on = matches!(output, Some(Output::Committed(_) | Output::Tokens(_)));
        Some((output, goes_on.then_some((None, outputs))))
    })
}

fn vanished() -> ApiError {
    ApiError::internal("the relay vanished")
}

fn ours(status: reqwest::StatusCode) -> StatusCode {
    StatusCode::from_u16(status.as_u16()).expect("both take the same range")
}

fn render(error: ApiError) -> Response {
    let status = reqwest::StatusCode::from_u16(error.status.as_u16()).expect("both take the same range");
    Response::json(status, error.to_json().to_string().into())
}
