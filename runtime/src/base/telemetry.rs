//! Logs, metrics and traces. Prompts and answers are never handed to this module.

pub mod engines;
mod exporters;
mod log;
mod metrics;
mod otlp;
mod picker;
mod record;
mod scrapes;
mod spans;

pub use metrics::{Metrics, StoreMetrics};
pub use otlp::Otlp;
pub use record::{OpenRequest, Opening, Place, Record, TokenCounts};
pub use scrapes::Scrapes;
pub use spans::{request_span, trace_headers};
use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::WorkerGuard;
use tracing_subscriber::{Layer, filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

use super::flags::LogFormat;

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
    // The log's own filter only hides spans. They would still be made. The most that any layer takes is what
    // libraries are told to log.
    let most = log.max_level_hint().unwrap_or(LevelFilter::TRACE);
    let no_spans = Targets::new().with_default(most).with_target(SPANS_ONLY, LevelFilter::OFF);
    let no_spans = spans.is_none().then_some(no_spans);
    tracing_subscriber::registry().with(log).with(spans).with(no_spans).init();
    let otlp = otlp.unwrap_or_else(|error| {
        tracing::error!(error = format!("{error:#}"), "OTLP export is off, because its settings are not valid");
        Otlp::default()
    });
    (otlp, log_guard)
}
