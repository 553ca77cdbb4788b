//! A request's span, by OpenTelemetry's conventions for an HTTP server, and its child, by those for generative AI.

use std::{collections::HashMap, time::Duration};

use actix_web::{
    HttpRequest,
    http::{Version, uri::Authority},
};
use opentelemetry::{propagation::TextMapPropagator, trace::TraceContextExt};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing::{Span, field::Empty};
use tracing_opentelemetry::OpenTelemetrySpanExt;

use super::{SPANS_ONLY, TokenCounts};

const KNOWN_METHODS: [&str; 9] = ["CONNECT", "DELETE", "GET", "HEAD", "OPTIONS", "PATCH", "POST", "PUT", "TRACE"];

/// The headers that make a pod's span a child of this one. Empty when spans are off.
pub fn trace_headers(span: &Span) -> HashMap<String, String> {
    let mut headers = HashMap::new();
    TraceContextPropagator::new().inject_context(&span.context(), &mut headers);
    headers
}

pub(super) fn trace_id(span: &Span) -> Option<String> {
    (!span.is_disabled()).then(|| span.context().span().span_context().trace_id().to_string())
}

/// For a stored response that goes on with no request.
pub(super) fn takeover_span(route: &str) -> Span {
    let span = new_span("internal");
    span.record("http.route", route);
    span
}

/// Joined to the caller's `traceparent`.
pub fn request_span(request: &HttpRequest, has_tls: bool) -> Span {
    let span = new_span("server");
    if span.is_disabled() {
        return span;
    }
    let header = |name: &str| request.headers().get(name)?.to_str().ok();
    join(&span, header);

    let method = request.method().as_str();
    let is_known = KNOWN_METHODS.contains(&method);
    let host = header("host").and_then(|host| host.parse::<Authority>().ok());
    let peer = request.peer_addr().map(|peer| peer.ip().to_canonical().to_string());
    // The client's own, where a proxy has passed it on.
    // actix prefers `Forwarded`, which a gateway writes also behind a proxy that sends only the other.
    let is_https = |scheme: &str| scheme.eq_ignore_ascii_case("https");
    let came_by_tls = is_https(request.connection_info().scheme()) || header("x-forwarded-proto").is_some_and(is_https);
    let scheme = if has_tls || came_by_tls { "https" } else { "http" };
    let version = match request.version() {
        Version::HTTP_10 => "1.0",
        Version::HTTP_2 => "2",
        _ => "1.1",
    };
    // The query is left out, since an engine's own route may take a prompt there.
    span.record("http.request.method", if is_known { method } else { "_OTHER" })
        .record("http.request.method_original", (!is_known).then_some(method))
        .record("http.route", request.match_pattern())
        .record("url.path", request.path())
        .record("url.scheme", scheme)
        .record("network.protocol.version", version)
        .record("server.address", host.as_ref().map(|host| host.host().trim_matches(['[', ']'])))
        .record("server.port", host.as_ref().and_then(Authority::port_u16).map(i64::from))
        .record("client.address", peer.as_deref())
        .record("network.peer.address", peer.as_deref())
        .record("network.peer.port", request.peer_addr().map(|peer| i64::from(peer.port())))
        .record("user_agent.original", header("user-agent"));
    span
}

pub(super) fn grpc_span<'a>(path: &str, has_tls: bool, header: impl Fn(&str) -> Option<&'a str>) -> Span {
    let span = new_span("server");
    span.record("http.request.method", "POST").record("url.path", path).record("network.protocol.version", "2");
    span.record("url.scheme", if has_tls { "https" } else { "http" });
    join(&span, header);
    span
}

/// What the inference span is told at the end.
pub(super) struct Inference<'a> {
    pub model: Option<&'a str>,
    pub answering_model: Option<&'a str>,
    pub response_id: Option<&'a str>,
    pub tokens: TokenCounts,
    pub first_token: Option<Duration>,
    pub error: Option<&'a str>,
}

pub(super) fn inference_span(request: &Span, method: Option<&str>, path: &str, runs_a_model: bool) -> Span {
    let asks = !request.is_disabled() && method.is_none_or(|it| it == "POST");
    let Some(operation) = operation(path).filter(|_| asks) else { return Span::none() };
    tracing::info_span!(
        target: SPANS_ONLY,
        parent: request,
        "inference",
        otel.kind = if runs_a_model { "internal" } else { "client" },
        otel.name = operation,
        otel.status_code = Empty,
        "error.type" = Empty,
        gen_ai.operation.name = operation,
        gen_ai.provider.name = "lastword",
        gen_ai.request.model = Empty,
        gen_ai.response.model = Empty,
        gen_ai.response.id = Empty,
        gen_ai.response.time_to_first_chunk = Empty,
        gen_ai.usage.input_tokens = Empty,
        gen_ai.usage.cache_read.input_tokens = Empty,
        gen_ai.usage.output_tokens = Empty,
    )
}

impl Inference<'_> {
    pub fn fill_in(self, span: &Span, path: &str) {
        let count = |tokens: Option<u64>| tokens.map(|tokens| tokens as i64);
        span.record(
            "otel.name",
            operation(path).zip(self.model).map(|(operation, model)| format!("{operation} {model}")),
        )
        .record("otel.status_code", self.error.map(|_| "error"))
        .record("error.type", self.error)
        .record("gen_ai.request.model", self.model)
        .record("gen_ai.response.model", self.answering_model)
        .record("gen_ai.response.id", self.response_id)
        .record("gen_ai.response.time_to_first_chunk", self.first_token.map(|it| it.as_secs_f64()))
        .record("gen_ai.usage.input_tokens", count(self.tokens.input))
        .record("gen_ai.usage.cache_read.input_tokens", count(self.tokens.cached))
        .record("gen_ai.usage.output_tokens", count(self.tokens.output));
    }
}

fn operation(path: &str) -> Option<&'static str> {
    match path.trim_end_matches('/') {
        "/v1/chat/completions" | "/v1/responses" | "/v1/messages" => Some("chat"),
        "/v1/completions" | "/generate" => Some("text_completion"),
        "/v1/embeddings" => Some("embeddings"),
        _ => None,
    }
}

fn join<'a>(span: &Span, header: impl Fn(&str) -> Option<&'a str>) {
    let carried = |name: &str| Some((name.to_owned(), header(name)?.to_owned()));
    let carrier: HashMap<_, _> = ["traceparent", "tracestate"].into_iter().filter_map(carried).collect();
    let _ = span.set_parent(TraceContextPropagator::new().extract(&carrier));
}

fn new_span(kind: &str) -> Span {
    tracing::info_span!(
        target: SPANS_ONLY,
        parent: None,
        "request",
        otel.kind = kind,
        otel.status_code = Empty,
        "error.type" = Empty,
        http.request.method = Empty,
        http.request.method_original = Empty,
        http.response.status_code = Empty,
        http.route = Empty,
        url.path = Empty,
        url.scheme = Empty,
        network.protocol.version = Empty,
        network.peer.address = Empty,
        network.peer.port = Empty,
        server.address = Empty,
        server.port = Empty,
        client.address = Empty,
        user_agent.original = Empty,
        lastword.request_id = Empty,
        lastword.outcome = Empty,
        lastword.moves = Empty,
        gen_ai.request.model = Empty,
        gen_ai.response.id = Empty,
        gen_ai.usage.input_tokens = Empty,
        gen_ai.usage.output_tokens = Empty,
    )
}
