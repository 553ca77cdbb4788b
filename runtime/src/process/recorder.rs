//! Turns the pod's effects into log lines, counters and the shutdown's trace.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use lastword_policy::pod::{Cause, Cut, Effect, Outcome, Phase, Pod, RequestCommand, WorkerCommand, WorkerId};
use opentelemetry::{
    Context, KeyValue,
    trace::{Span as _, Status, TraceContextExt, Tracer},
};
use opentelemetry_sdk::trace::SdkTracer;
use strum::VariantArray;
use tracing::{Span, error, info, warn};
use tracing_opentelemetry::OpenTelemetrySpanExt;

use super::board::Outcomes;
use crate::base::telemetry::Metrics;

pub struct Recorder {
    metrics: Arc<Metrics>,
    tracer: SdkTracer,
    /// Spans are written at the end, from these, so that a shutdown can take in the phases of a drain before it.
    phases: Vec<(Phase, SystemTime)>,
    releases: Vec<Release>,
    begun: Option<(Cause, SystemTime)>,
    waited_for: Vec<opentelemetry::trace::SpanContext>,
    timed_out: bool,
    /// Of the requests that ended after the shutdown began.
    pub outcomes: Outcomes,
}

struct Release {
    worker: WorkerId,
    ended: SystemTime,
    bytes_held: Option<u64>,
}

impl Recorder {
    pub fn new(metrics: Arc<Metrics>, tracer: SdkTracer) -> Self {
        Self {
            metrics,
            tracer,
            phases: Vec::new(),
            releases: Vec::new(),
            begun: None,
            waited_for: Vec::new(),
            timed_out: false,
            outcomes: Outcomes::default(),
        }
    }

    pub fn record<'a>(&mut self, effect: Effect, pod: &Pod, requests: impl Iterator<Item = &'a Span>) {
        match effect {
            Effect::Begin(cause) => {
                let deadline_seconds = pod.clock().map(|clock| (clock.deadline() - clock.began).as_secs_f64());
                info!(cause = cause.into_str(), deadline_seconds, in_flight = pod.in_flight(), "Shutdown initiated");
                (self.begun, self.outcomes) = (Some((cause, SystemTime::now())), Outcomes::default());
                self.link(requests);
            }
            Effect::Enter(Phase::Done) => {}
            Effect::Enter(phase) => {
                info!(phase = phase.into_str(), "Phase entered");
                self.phases.push((phase, SystemTime::now()));
                match phase {
                    Phase::Serving => self.phases.clear(),
                    Phase::Finish => {
                        Self::progress(pod);
                        self.link(requests);
                    }
                    _ => {}
                }
            }
            Effect::Request(_, RequestCommand::Cut(Cut::Deadline)) if !self.timed_out => {
                self.timed_out = true;
                self.metrics.drain_timeouts.inc();
                warn!(in_flight = pod.in_flight(), "The deadline has passed, so what is left is cut");
            }
            Effect::Count(_, outcome) => {
                self.outcomes.add(outcome);
                self.metrics.outcomes.with_label_values(&[outcome.into_str()]).inc();
                self.metrics.dropped.inc_by((outcome == Outcome::Dropped).into());
            }
            Effect::Worker(worker, WorkerCommand::Spawn) if pod.slots()[worker].is_recovering() => {
                self.metrics.serving.worker_restarts.inc();
            }
            Effect::Released(worker, release) => {
                let (bytes_freed, bytes_held) = release.map(|it| (it.bytes_freed, it.bytes_held)).unzip();
                match bytes_held {
                    Some(0) => info!(worker, bytes_freed, bytes_held, "Worker released"),
                    Some(_) => warn!(worker, bytes_freed, bytes_held, "Worker released"),
                    None => error!(worker, "Worker killed without confirming its release"),
                }
                if self.phases.last().is_some_and(|(phase, _)| *phase == Phase::Release) {
                    self.releases.push(Release { worker, ended: SystemTime::now(), bytes_held });
                }
            }
            Effect::Request(..) | Effect::Worker(..) => {}
        }
    }

    pub fn progress(pod: &Pod) {
        info!(queued = pod.queued(), "Draining connections, in-flight requests: {}", pod.in_flight());
    }

    fn link<'a>(&mut self, requests: impl Iterator<Item = &'a Span>) {
        if self.begun.is_some() {
            let traced = requests.filter(|span| !span.is_disabled());
            self.waited_for.extend(traced.map(|span| span.context().span().span_context().clone()));
            self.waited_for.sort_by_key(|context| context.span_id().to_bytes());
            self.waited_for.dedup_by_key(|context| context.span_id());
        }
    }

    pub fn cause(&self) -> Option<Cause> {
        self.begun.map(|(cause, _)| cause)
    }

    pub fn conclude(self, took: Duration) {
        let Outcomes { completed, cancelled, handed_off, dropped, failed, refused } = self.outcomes;
        let seconds = took.as_secs_f64();
        info!(completed, cancelled, handed_off, dropped, failed, refused, seconds, "Shutdown complete");
        let (Some((cause, begun)), Some(&(_, first))) = (self.begun, self.phases.first()) else { return };

        let now = SystemTime::now();
        let start = |name, at, parent: &Context| {
            self.tracer.span_builder(name).with_start_time(at).start_with_context(&self.tracer, parent)
        };
        let mut root = start("shutdown", first.min(begun), &Context::new());
        let counts = Outcome::VARIANTS.iter().zip([completed, cancelled, handed_off, dropped, failed, refused]);
        root.set_attributes(
            counts.map(|(it, count)| KeyValue::new(format!("lastword.{}", it.into_str()), count as i64)),
        );
        root.set_attribute(KeyValue::new("lastword.cause", cause.into_str()));
        root.set_attribute(KeyValue::new("lastword.timed_out", self.timed_out));
        root.add_event_with_timestamp("Shutdown initiated", begun, Vec::new());
        self.waited_for.iter().for_each(|request| root.add_link(request.clone(), Vec::new()));
        if dropped > 0 {
            root.set_status(Status::error(format!("{dropped} requests were dropped")));
        }
        let root = Context::new().with_span(root);
        let ends = self.phases.iter().skip(1).map(|&(_, at)| at).chain([now]);
        for (&(phase, began), ended) in self.phases.iter().zip(ends).filter(|((phase, _), _)| *phase != Phase::Drained)
        {
            let parent = root.with_span(start(phase.into_str(), began, &root));
            for release in self.releases.iter().filter(|_| phase == Phase::Release) {
                let mut span = start("release_worker", began, &parent);
                span.set_attribute(KeyValue::new("lastword.worker", release.worker as i64));
                match release.bytes_held {
                    Some(bytes) => span.set_attribute(KeyValue::new("lastword.bytes_held", bytes as i64)),
                    None => span.set_status(Status::error("killed without a confirmation")),
                }
                span.end_with_timestamp(release.ended);
            }
            parent.span().end_with_timestamp(ended);
        }
        root.span().end_with_timestamp(now);
    }
}
