//! Export over OTLP, as the standard `OTEL_*` variables set it.

use std::{
    env,
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use opentelemetry::{
    KeyValue,
    metrics::{Meter, MeterProvider},
    trace::TracerProvider,
};
use opentelemetry_sdk::{
    Resource,
    metrics::SdkMeterProvider,
    trace::{Sampler, SdkTracer, SdkTracerProvider},
};
use prometheus::proto::{MetricFamily, MetricType};
use tokio::runtime::Runtime;
use tracing::warn;

use super::exporters::Signal;

/// The longest that a silent collector delays an exit which has time to spare.
const PATIENCE: Duration = Duration::from_secs(5);
const MAX_LINKS: u32 = 1024;

#[derive(Default)]
pub struct Otlp {
    requests: Option<SdkTracerProvider>,
    /// A queue of its own, so that request spans cannot crowd the shutdown's out, and never sampled away.
    shutdown: Option<SdkTracerProvider>,
    metrics: Option<SdkMeterProvider>,
    /// gRPC's connections live on it. It is never dropped, because that would wait for them.
    _runtime: Option<&'static Runtime>,
}

impl Otlp {
    pub fn from_env() -> Result<Self> {
        let (traces, metrics) = (Signal::from_env("TRACES")?, Signal::from_env("METRICS")?);
        if traces.is_none() && metrics.is_none() {
            return Ok(Self::default());
        }
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let runtime = &*Box::leak(Box::new(runtime));
        let _entered = runtime.enter();
        let provider = |signal: &Signal| -> Result<_> {
            Ok(SdkTracerProvider::builder().with_resource(resource()).with_batch_exporter(signal.span_exporter()?))
        };
        let meters = |signal: Signal| -> Result<_> {
            let builder = SdkMeterProvider::builder().with_resource(resource());
            Ok(builder.with_periodic_exporter(signal.metric_exporter()?).build())
        };
        let traces = || traces.as_ref().map(provider).transpose();
        Ok(Self {
            requests: traces()?.map(|builder| builder.build()),
            shutdown: traces()?.map(|it| it.with_sampler(Sampler::AlwaysOn).with_max_links_per_span(MAX_LINKS).build()),
            metrics: metrics.map(meters).transpose()?,
            _runtime: Some(runtime),
        })
    }

    pub fn request_tracer(&self) -> Option<SdkTracer> {
        Some(self.requests.as_ref()?.tracer("lastword"))
    }

    /// With no collector, a tracer whose spans go nowhere.
    pub fn shutdown_tracer(&self) -> SdkTracer {
        self.shutdown.clone().unwrap_or_default().tracer("lastword")
    }

    /// Sends what is left, and the final metrics. Each goes on a thread of its own, since they block and may hang.
    pub fn finish(self, figures: &[MetricFamily], shutdown_took: Duration, until: Instant) {
        let (done, results) = mpsc::channel();
        for provider in [self.shutdown, self.requests].into_iter().flatten() {
            let done = done.clone();
            thread::spawn(move || done.send(provider.shutdown()));
        }
        if let Some(provider) = self.metrics {
            let (done, meter) = (done.clone(), provider.meter("lastword"));
            figures.iter().for_each(|family| record(&meter, family, shutdown_took));
            thread::spawn(move || done.send(provider.shutdown()));
        }
        drop(done);
        let until = until.min(Instant::now() + PATIENCE);
        loop {
            match results.recv_timeout(until.saturating_duration_since(Instant::now())) {
                Ok(Ok(())) => {}
                Ok(Err(error)) => warn!(%error, "An OTLP export failed"),
                Err(mpsc::RecvTimeoutError::Timeout) => return warn!("The OTLP collector did not answer in time"),
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
            }
        }
    }
}

fn resource() -> Resource {
    let from_env = Resource::builder().build();
    let unset =
        |key: &'static str| from_env.get(&key.into()).is_none_or(|it| it.as_str().starts_with("unknown_service"));
    let instance = env::var("HOSTNAME").map(|name| ("service.instance.id", name));
    let ours = [("service.name", "lastword".into()), ("service.version", lastword_protocol::RELEASE.into())];
    let ours = ours.into_iter().chain(instance).filter(|(key, _)| unset(key));
    Resource::builder().with_attributes(ours.map(|(key, value)| KeyValue::new(key, value))).build()
}

/// Instruments take single observations, so a histogram of many goes out as its sum and count.
fn record(meter: &Meter, family: &MetricFamily, shutdown_took: Duration) {
    // OpenTelemetry's names allow no colon.
    let name = family.name().replace(':', "_");
    for metric in family.get_metric() {
        let labels =
            metric.get_label().iter().map(|label| KeyValue::new(label.name().to_owned(), label.value().to_owned()));
        let labels: Vec<_> = labels.collect();
        let count = |name: String, value| meter.f64_counter(name).build().add(value, &labels);
        match family.get_field_type() {
            MetricType::COUNTER => count(name.clone(), metric.get_counter().get_value()),
            MetricType::GAUGE => meter.f64_gauge(name.clone()).build().record(metric.get_gauge().get_value(), &labels),
            _ if name == super::metrics::SHUTDOWN_DURATION => {
                let histogram =
                    meter.f64_histogram(name.clone()).with_boundaries(super::metrics::SHUTDOWN_BUCKETS.into());
                histogram.build().record(shutdown_took.as_secs_f64(), &labels);
            }
            _ => {
                count(format!("{name}_sum"), metric.get_histogram().get_sample_sum());
                count(format!("{name}_count"), metric.get_histogram().get_sample_count() as f64);
            }
        }
    }
}
