//! One stay of a request on one pod: the call, and the events that come back.

use std::time::Instant;

use actix_web::{HttpRequest, HttpResponse, http::StatusCode};
use bytes::{Bytes, BytesMut};
use reqwest::header::{self, HeaderMap, HeaderName, HeaderValue};
use serde_json::Value;
use tokio::sync::OwnedSemaphorePermit;
use tracing::Span;

use super::backend::{Health, PROBE_EVERY, Stay};
use crate::{
    http::{body::Body, error::ApiError, probes::MODEL_HEADER, sse},
    resume, telemetry,
};

/// The client's request, as each pod gets it.
pub struct Call {
    path: String,
    headers: HeaderMap,
    /// A JSON object, or nothing for a GET.
    body: Option<Bytes>,
    /// The string so far, which starts as the client's own if it sent one.
    pub resume: String,
    /// Whether the client takes events.
    pub streamed: bool,
    /// Whether it asked for the resume string piece by piece.
    pub resumable: bool,
}

pub struct Leg {
    pub stay: Stay,
    pub model: Option<String>,
    pub pacing: Option<OwnedSemaphorePermit>,
    response: reqwest::Response,
    unread: BytesMut,
    /// How much of `unread` is known to hold no end of an event.
    scanned: usize,
    heard: Instant,
}

pub enum Opened {
    Events(Box<Leg>),
    Reply(Reply),
    Failed(Cause),
}

/// A whole response, or an error that ends a stream.
pub struct Reply(pub StatusCode, pub Bytes);

/// Why a request leaves its pod.
#[derive(Clone, Copy, PartialEq)]
pub enum Cause {
    Draining,
    HandedBack,
    Refused,
    Lost,
    Silent,
}

/// The fields of one server-sent event.
#[derive(Default)]
pub struct Event<'a> {
    pub resume: Option<&'a str>,
    pub status: Option<StatusCode>,
    pub data: Option<&'a str>,
}

impl Call {
    pub fn new(request: &HttpRequest, span: &Span) -> Self {
        let passed_on = ["authorization", "traceparent", "tracestate"].into_iter();
        let passed_on =
            passed_on.filter_map(|name| Some((name.into(), request.headers().get(name)?.as_bytes().into())));
        let traced = telemetry::trace_headers(span).into_iter().map(|(name, value)| (name, value.into_bytes()));
        let mut headers = HeaderMap::new();
        for (name, value) in passed_on.chain::<_>(traced).collect::<Vec<(String, Vec<u8>)>>() {
            if let (Ok(name), Ok(value)) = (HeaderName::try_from(name), HeaderValue::try_from(value)) {
                headers.insert(name, value);
            }
        }
        let (resumable, streamed) = sse::wishes(request);
        Self { path: request.path().into(), headers, body: None, resume: String::new(), streamed, resumable }
    }

    pub fn with_body(self, body: &Body) -> Result<Self, ApiError> {
        let json = body.parse()?;
        Ok(Self {
            body: Some(Bytes::copy_from_slice(body.checked()?.trim_ascii())),
            resume: json["resume"].as_str().unwrap_or_default().trim().into(),
            streamed: self.streamed || json["stream"] == true,
            ..self
        })
    }

    /// Of two equal keys a pod takes the last, so the client's bytes need not be written again.
    fn body(&self) -> Option<Bytes> {
        let body = self.body.clone()?;
        if self.resume.is_empty() {
            return Some(body);
        }
        let last = format!(",\"resume\":{}}}", Value::from(self.resume.as_str()));
        Some([&body[..body.len() - 1], last.as_bytes()].concat().into())
    }

    pub async fn open(&self, stay: Stay) -> Opened {
        let backend = stay.0.clone();
        let url = format!("{}{}", backend.url, self.path);
        let request = self.body().map_or(backend.client.get(&url), |body| backend.client.post(&url).body(body));
        let request = request.headers(self.headers.clone()).header(resume::HEADER, "1");
        let request = request.header(header::ACCEPT, sse::TYPE).header(header::CONTENT_TYPE, "application/json");
        let open = async {
            let response = request.send().await?;
            let text = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
            if text("content-type") == Some(sse::TYPE) {
                let (model, unread) = (text(MODEL_HEADER).map(String::from), BytesMut::new());
                let leg = Leg { stay, model, pacing: None, response, unread, scanned: 0, heard: Instant::now() };
                return Ok(Opened::Events(Box::new(leg)));
            }
            reqwest::Result::Ok(match StatusCode::from_u16(response.status().as_u16()).unwrap_or_default() {
                // The first and last are a sidecar's.
                status if (502..=504).contains(&status.as_u16()) => Opened::Failed(Cause::Refused),
                status => Opened::Reply(Reply(status, response.bytes().await?)),
            })
        };
        let mut health = backend.health.subscribe();
        // Boxed, because every stream would otherwise keep room for it to the end.
        let opened = tokio::select! {
            opened = Box::pin(open) => opened.unwrap_or_else(|error| Opened::Failed(Cause::of(&error))),
            _ = health.wait_for(|health| *health == Health::Silent) => Opened::Failed(Cause::Silent),
        };
        if matches!(opened, Opened::Failed(_)) {
            backend.distrust();
        }
        opened
    }
}

impl Leg {
    /// Returns when more has come, and now and then while the pod is not ready, so that the caller can look around.
    pub async fn receive(&mut self, silence: std::time::Duration) -> Result<(), Cause> {
        let mut health = self.stay.0.health.subscribe();
        let troubled = async {
            let _ = health.wait_for(|health| *health != Health::Ready).await;
            tokio::time::sleep(PROBE_EVERY).await;
        };
        tokio::select! {
            biased;
            chunk = self.response.chunk() => {
                self.unread.extend(chunk.map_err(|error| Cause::of(&error))?.ok_or(Cause::Lost)?);
                self.heard = Instant::now();
            }
            // Both, because a busy pod can be late for its probes, and a quiet stream may only be queued.
            () = troubled => if self.stay.0.is(Health::Silent) && self.heard.elapsed() >= silence {
                return Err(Cause::Silent);
            },
        }
        Ok(())
    }

    /// The next event that has come whole. A part of one is never passed on.
    pub fn event(&mut self) -> Option<BytesMut> {
        let from = std::mem::replace(&mut self.scanned, self.unread.len().saturating_sub(1));
        let at = self.unread[from..].windows(2).position(|pair| pair == b"\n\n")?;
        self.scanned = 0;
        Some(self.unread.split_to(from + at + 2))
    }
}

impl<'a> Event<'a> {
    pub fn parse(bytes: &'a [u8]) -> Self {
        let mut event = Self::default();
        for field in str::from_utf8(bytes).unwrap_or_default().split('\n').filter_map(|line| line.split_once(": ")) {
            match field {
                (resume::FIELD, value) => event.resume = Some(value),
                (resume::STATUS_FIELD, value) => event.status = value.parse().ok(),
                ("data", value) => event.data = Some(value),
                _ => {}
            }
        }
        event
    }
}

impl Reply {
    pub fn of(status: StatusCode, data: Option<&str>) -> Self {
        Self(status, Bytes::copy_from_slice(data.unwrap_or_default().as_bytes()))
    }
}

impl From<ApiError> for Reply {
    fn from(error: ApiError) -> Self {
        Self(error.status, error.to_json().to_string().into())
    }
}

impl From<Reply> for HttpResponse {
    fn from(Reply(status, body): Reply) -> Self {
        crate::http::error::response(status).content_type("application/json").body(body)
    }
}

impl Cause {
    pub const ALL: [Self; 5] = [Self::Draining, Self::HandedBack, Self::Refused, Self::Lost, Self::Silent];

    fn of(error: &reqwest::Error) -> Self {
        match (error.is_connect(), error.is_timeout()) {
            (true, _) => Self::Refused,
            (_, true) => Self::Silent,
            _ => Self::Lost,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Draining => "pod_draining",
            Self::HandedBack => "handed_back",
            Self::Refused => "pod_refused",
            Self::Lost => "pod_lost",
            Self::Silent => "pod_silent",
        }
    }
}
