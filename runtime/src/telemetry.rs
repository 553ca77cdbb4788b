//! Logs, metrics and traces. Prompts and answers are never handed to this module.

mod chronicle;
mod metrics;
mod otlp;
mod scrapes;
mod timings;

use std::{
    collections::HashMap,
    io::{self, IsTerminal},
};

use actix_web::HttpRequest;
pub use chronicle::Chronicle;
pub use metrics::Metrics;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry_sdk::propagation::TraceContextPropagator;
pub use otlp::Otlp;
pub use scrapes::Scrapes;
pub use timings::Timings;
use tracing::{Span, field::Empty, level_filters::LevelFilter};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::{EnvFilter, Layer, filter::Targets, fmt, layer::SubscriberExt, util::SubscriberInitExt};

use crate::cli::LogFormat;

/// The target of what goes to traces and not to the log. With no collector it is switched off, and costs nothing.
pub const SPANS_ONLY: &str = "request";

/// Call it outside any runtime: the HTTP exporter's client blocks.
pub fn start(format: LogFormat) -> Otlp {
    let otlp = Otlp::from_env();
    let wanted = std::env::var("RUST_LOG").unwrap_or_default();
    let filter = EnvFilter::builder().parse_lossy(format!("warn,lastword=info,{wanted},{SPANS_ONLY}=off"));
    let log = fmt::layer().with_writer(io::stderr).with_target(false).log_internal_errors(false);
    let log = match format {
        LogFormat::Text => log.with_ansi(io::stderr().is_terminal()).boxed(),
        LogFormat::Json => log.json().flatten_event(true).with_current_span(false).with_span_list(false).boxed(),
    };
    let spans = otlp.as_ref().ok().and_then(Otlp::request_tracer).map(|tracer| {
        let layer = tracing_opentelemetry::layer().with_tracer(tracer).with_location(false).with_threads(false);
        let only = Targets::new().with_target(SPANS_ONLY, LevelFilter::INFO);
        layer.with_tracked_inactivity(false).with_target(false).with_filter(only)
    });
    tracing_subscriber::registry().with(log.with_filter(filter)).with(spans).init();
    otlp.unwrap_or_else(|error| {
        tracing::error!(error = format!("{error:#}"), "OTLP export is off, because its settings are not valid");
        Otlp::default()
    })
}

/// The headers that make a pod's span a child of this one. Empty when spans are off.
pub fn trace_headers(span: &Span) -> HashMap<String, String> {
    let mut headers = HashMap::new();
    TraceContextPropagator::new().inject_context(&span.context(), &mut headers);
    headers
}

/// Joined to the caller's `traceparent`.
pub fn request_span(request: &HttpRequest) -> Span {
    let span = tracing::info_span!(
        target: SPANS_ONLY,
        parent: None,
        "request",
        otel.kind = "server",
        otel.status_code = Empty,
        http.route = request.match_pattern(),
        lastword.outcome = Empty,
        lastword.moves = Empty,
        gen_ai.response.id = Empty,
        gen_ai.usage.input_tokens = Empty,
        gen_ai.usage.output_tokens = Empty,
    );
    if !span.is_disabled() {
        let header = |name: &str| Some((name.to_owned(), request.headers().get(name)?.to_str().ok()?.to_owned()));
        let carrier: HashMap<_, _> = ["traceparent", "tracestate"].into_iter().filter_map(header).collect();
        let _ = span.set_parent(TraceContextPropagator::new().extract(&carrier));
    }
    span
}
