//! Logs, metrics and traces. Prompts and answers are never handed to this module.

pub mod engines;
mod exporters;
mod log;
mod metrics;
mod otlp;
mod scrapes;

use std::collections::HashMap;

use actix_web::HttpRequest;
pub use log::LogFormat;
pub use metrics::{Labels, Metrics, Readings, StoreMetrics, Subject};
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry_sdk::propagation::TraceContextPropagator;
pub use otlp::Otlp;
pub use scrapes::Scrapes;
use tracing::{Span, field::Empty, level_filters::LevelFilter};
use tracing_appender::non_blocking::WorkerGuard;
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::{Layer, filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

/// The target of what goes to traces and not to the log. With no collector it is switched off, and costs nothing.
pub const SPANS_ONLY: &str = "request";

/// Call it outside any runtime: the HTTP exporter's client blocks. Drop the guard just before the exit.
pub fn start(format: LogFormat) -> (Otlp, WorkerGuard) {
    let otlp = Otlp::from_env();
    let (log, log_guard) = log::layer(format);
    let spans = otlp.as_ref().ok().and_then(Otlp::request_tracer).map(|tracer| {
        let layer = tracing_opentelemetry::layer().with_tracer(tracer).with_location(false).with_threads(false);
        let only = Targets::new().with_target(SPANS_ONLY, LevelFilter::INFO);
        layer.with_tracked_inactivity(false).with_target(false).with_filter(only)
    });
    tracing_subscriber::registry().with(log).with(spans).init();
    let otlp = otlp.unwrap_or_else(|error| {
        tracing::error!(error = format!("{error:#}"), "OTLP export is off, because its settings are not valid");
        Otlp::default()
    });
    (otlp, log_guard)
}

/// The headers that make a pod's span a child of this one. Empty when spans are off.
pub fn trace_headers(span: &Span) -> HashMap<String, String> {
    let mut headers = HashMap::new();
    TraceContextPropagator::new().inject_context(&span.context(), &mut headers);
    headers
}

/// For a stored response that goes on with no request.
pub fn takeover_span() -> Span {
    new_span(Some("/v1/responses".into()))
}

fn new_span(route: Option<String>) -> Span {
    tracing::info_span!(
        target: SPANS_ONLY,
        parent: None,
        "request",
        otel.kind = "server",
        otel.status_code = Empty,
        http.route = route,
        lastword.outcome = Empty,
        lastword.moves = Empty,
        gen_ai.response.id = Empty,
        gen_ai.usage.input_tokens = Empty,
        gen_ai.usage.output_tokens = Empty,
    )
}

/// Joined to the caller's `traceparent`.
pub fn request_span(request: &HttpRequest) -> Span {
    let span = new_span(request.match_pattern());
    if !span.is_disabled() {
        let header = |name: &str| Some((name.to_owned(), request.headers().get(name)?.to_str().ok()?.to_owned()));
        let carrier: HashMap<_, _> = ["traceparent", "tracestate"].into_iter().filter_map(header).collect();
        let _ = span.set_parent(TraceContextPropagator::new().extract(&carrier));
    }
    span
}
