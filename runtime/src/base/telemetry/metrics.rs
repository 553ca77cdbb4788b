//! Every metric's name, in one place. Serving metrics take vLLM's, so that its dashboards and autoscalers work.

use std::time::SystemTime;

use lastword_policy::{
    outcome::Outcome,
    pod::{Move, Role},
    route,
};
use lastword_protocol::StepReport;
use parking_lot::Mutex;
use prometheus::{
    Gauge, GaugeVec, Histogram, HistogramOpts, IntCounter, IntCounterVec, Opts, Registry, core::Collector,
    proto::MetricFamily,
};
use strum::VariantArray;

use super::TokenCounts;

pub const SHUTDOWN_DURATION: &str = "shutdown_duration_seconds";
pub const SHUTDOWN_BUCKETS: &[f64] =
    &[0.1, 0.5, 1.0, 2.5, 5.0, 10.0, 15.0, 30.0, 45.0, 60.0, 90.0, 120.0, 300.0, 600.0];
const TOKEN_BUCKETS: &[f64] =
    &[0.001, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 1.0, 2.5, 5.0, 10.0, 20.0, 40.0, 80.0];
const WRITE_BUCKETS: &[f64] = &[0.0001, 0.00025, 0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.1, 0.5, 2.0, 10.0];
const REQUEST_BUCKETS: &[f64] =
    &[0.1, 0.3, 0.5, 0.8, 1.0, 1.5, 2.0, 2.5, 5.0, 10.0, 15.0, 20.0, 30.0, 40.0, 60.0, 120.0, 240.0, 480.0, 960.0];
const LENGTH_BUCKETS: &[f64] = &[1e0, 2e0, 5e0, 1e1, 2e1, 5e1, 1e2, 2e2, 5e2, 1e3, 2e3, 5e3, 1e4, 2e4, 5e4, 1e5, 2e5];
/// Those that lastword itself gives. Any other's series starts when an engine first gives it.
const STATUSES: &[&str] = &["200", "400", "401", "404", "408", "409", "413", "429", "499", "500", "502", "503", "507"];
const REFUSALS: &[&str] = &["loading", "no_worker", "queue_full", "admission_closed"];

pub struct Metrics {
    registry: Registry,
    /// If not, this process asks another for its answers.
    pub(super) runs_a_model: bool,
    /// The lock keeps two scrapes from mixing their readings.
    scraped: Mutex<Scraped>,
    pub shutdown_duration: Histogram,
    pub dropped: IntCounter,
    pub lost: IntCounter,
    responses: IntCounterVec,
    pub drain_timeouts: IntCounter,
    pub outcomes: IntCounterVec,
    pub refused: IntCounterVec,
    pub moves: IntCounterVec,
    pub move_pause: Histogram,
    pub pods_with_closed_ways: Gauge,
    pub trials_failed: IntCounter,
    pub trial_tokens: IntCounter,
    pub serving: Serving,
    pub pods_ready: Gauge,
    pub held: Gauge,
    pub store: StoreMetrics,
    pub by_key: KeyMetrics,
}

/// By the names of API keys. The operator chooses those, so no client can add a series.
pub struct KeyMetrics {
    requests: IntCounterVec,
    tokens: IntCounterVec,
    lost: IntCounterVec,
}

#[derive(Clone)]
pub struct StoreMetrics {
    pub up: Gauge,
    pub errors: IntCounter,
    pub write_time: Histogram,
    pub held: Gauge,
    pub taken_over: IntCounter,
    pub failed: IntCounter,
}

/// What only a process that runs a model has.
pub struct Serving {
    pub worker_restarts: IntCounter,
    pub prompt_tokens: IntCounter,
    pub generation_tokens: IntCounter,
    pub successes: IntCounterVec,
    preemptions: IntCounter,
    prefix_queries: IntCounter,
    prefix_hits: IntCounter,
    drafts: IntCounter,
    guessed_tokens: IntCounter,
    accepted_tokens: IntCounter,
    pub first_token: Histogram,
    pub token_gap: Histogram,
    pub latency: Histogram,
    pub queue_time: Histogram,
    pub prefill_time: Histogram,
    pub decode_time: Histogram,
    pub inference_time: Histogram,
    pub time_per_token: Histogram,
    pub longest_answer: Histogram,
    pub prompt_length: Histogram,
    pub answer_length: Histogram,
}

/// What is set at each scrape.
pub struct Scraped {
    log_lines_dropped: IntCounter,
    pub in_progress: Gauge,
    pub elapsed: Gauge,
    pub deadline: Gauge,
    pub draining: Gauge,
    pub in_flight: Gauge,
    pub unfit: Gauge,
    pub workers_ready: Gauge,
    pub stepped_down: GaugeVec,
    pub running: Gauge,
    pub waiting: Gauge,
    pub kv_usage: [Gauge; 2],
    pub cache_config: GaugeVec,
}

#[derive(Clone, Copy)]
struct Maker<'a> {
    registry: Option<&'a Registry>,
    model: Option<&'a str>,
}

impl Metrics {
    /// Only a process that serves a model of its own has serving metrics. A wrapped engine brings its own.
    pub fn new(role: Role, model: Option<&str>) -> Self {
        let registry = Registry::new();
        let own = Maker { registry: Some(&registry), model: None };
        let workers = Maker { registry: own.registry.filter(|_| role != Role::Gateway), model: None };
        let vllm = Maker { registry: model.and(own.registry), model };
        let scraped = Scraped {
            log_lines_dropped: own
                .counter("lastword_log_lines_dropped_total", "Lines lost to a blocked standard error."),
            in_progress: own.gauge("shutdown_in_progress", "1 once a shutdown has begun."),
            elapsed: own.gauge("shutdown_elapsed_seconds", "Time since the shutdown began, or 0."),
            deadline: own.gauge("shutdown_deadline_seconds", "Time from the shutdown's start to its deadline, or 0."),
            draining: own.gauge("lastword_draining", "1 during a drain by hand or a shutdown."),
            in_flight: own.gauge("lastword_requests_in_flight", "Admitted requests that have not ended."),
            unfit: own.gauge("lastword_unfit", "Pods or workers that fail their trial generations, or their requests."),
            workers_ready: workers.gauge("lastword_workers_ready", "Workers that can serve."),
            stepped_down: workers.gauges(
                "lastword_workers_stepped_down",
                "Workers on plainer kernels than they were allowed.",
                &["kernels"],
            ),
            running: vllm.gauge("vllm:num_requests_running", "Sequences in the workers' batches."),
            waiting: vllm.gauge("vllm:num_requests_waiting", "Requests waiting for a place or for KV blocks."),
            // The second is its older name, which older routers and dashboards read.
            kv_usage: ["vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"]
                .map(|name| vllm.gauge(name, "Share of the KV cache in use, from 0 to 1.")),
            cache_config: vllm.gauges(
                "vllm:cache_config_info",
                "The KV cache's size.",
                &["block_size", "num_gpu_blocks"],
            ),
        };
        let [per_token, per_request, length] = [TOKEN_BUCKETS, REQUEST_BUCKETS, LENGTH_BUCKETS]
            .map(|buckets| move |name, help| vllm.histogram(name, help, buckets));
        let serving = Serving {
            worker_restarts: workers.counter("lastword_worker_restarts_total", "Workers started again after a fault."),
            prompt_tokens: vllm.counter("vllm:prompt_tokens_total", "Prompt tokens processed."),
            generation_tokens: vllm.counter("vllm:generation_tokens_total", "Tokens generated."),
            successes: vllm.counters(
                "vllm:request_success_total",
                "Finished answers.",
                "finished_reason",
                &["stop", "length"],
            ),
            preemptions: vllm.counter("vllm:num_preemptions_total", "Sequences preempted for lack of KV blocks."),
            prefix_queries: vllm.counter("vllm:prefix_cache_queries_total", "Tokens looked up in the prefix cache."),
            prefix_hits: vllm.counter("vllm:prefix_cache_hits_total", "Tokens found in the prefix cache."),
            drafts: vllm.counter("vllm:spec_decode_num_drafts_total", "Steps of a sequence that had guesses."),
            guessed_tokens: vllm.counter("vllm:spec_decode_num_draft_tokens_total", "Tokens guessed."),
            accepted_tokens: vllm.counter("vllm:spec_decode_num_accepted_tokens_total", "Tokens guessed right."),
            first_token: per_token("vllm:time_to_first_token_seconds", "Time to the first token."),
            token_gap: per_token("vllm:inter_token_latency_seconds", "Time between tokens."),
            latency: per_request("vllm:e2e_request_latency_seconds", "Time to the end of an answer."),
            queue_time: per_request("vllm:request_queue_time_seconds", "Time to a first placement."),
            prefill_time: per_request("vllm:request_prefill_time_seconds", "Placement to first token."),
            decode_time: per_request("vllm:request_decode_time_seconds", "First token to last."),
            inference_time: per_request("vllm:request_inference_time_seconds", "Placement to last token."),
            time_per_token: per_token(
                "vllm:request_time_per_output_token_seconds",
                "An answer's mean time between tokens.",
            ),
            longest_answer: length("vllm:request_max_num_generation_tokens", "Tokens in a request's longest answer."),
            prompt_length: length("vllm:request_prompt_tokens", "Tokens in a prompt."),
            answer_length: length("vllm:request_generation_tokens", "Tokens in an answer."),
        };
        let gateways = Maker { registry: own.registry.filter(|_| model.is_none()), model: None };
        let store = StoreMetrics {
            up: own.gauge("lastword_store_up", "1 while the store of responses takes writes."),
            errors: own.counter("lastword_store_errors_total", "Calls to the store that failed."),
            write_time: own.histogram("lastword_store_write_seconds", "Time to store a token.", WRITE_BUCKETS),
            held: own.gauge("lastword_responses_held", "Stored responses that this process is running."),
            taken_over: own.counter("lastword_responses_taken_over_total", "Responses taken up from the store."),
            failed: own.counter("lastword_responses_failed_total", "Stored responses that failed or were lost."),
        };
        let by = |name, help, labels: &[&str]| own.add(IntCounterVec::new(own.opts(name, help), labels));
        let by_key = KeyMetrics {
            requests: by("lastword_key_requests_total", "Ended requests of an API key.", &["key_name", "outcome"]),
            tokens: by("lastword_key_tokens_total", "Tokens of an API key's requests.", &["key_name", "kind"]),
            lost: by("lastword_key_requests_lost_total", "Lost requests of an API key.", &["key_name"]),
        };
        let outcomes = &names(Outcome::VARIANTS);
        let causes = &if model.is_some() { names(Move::VARIANTS) } else { names(route::Cause::VARIANTS) };
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        own.gauge("lastword_start_time_seconds", "When the process started, in Unix time.").set(now.as_secs_f64());
        Self {
            runs_a_model: model.is_some(),
            store,
            by_key,
            lost: own.counter("lastword_requests_lost_total", "Requests that were taken and not seen through."),
            responses: own.counters("lastword_http_responses_total", "Responses of API routes.", "status", STATUSES),
            scraped: Mutex::new(scraped),
            shutdown_duration: own.histogram(SHUTDOWN_DURATION, "How long the shutdown took.", SHUTDOWN_BUCKETS),
            dropped: own.counter("requests_dropped_total", "Requests that a shutdown cut and did not hand off."),
            drain_timeouts: own.counter("drain_timeout_total", "Shutdowns that met their deadline with work left."),
            outcomes: own.counters("lastword_requests_total", "Ended requests.", "outcome", outcomes),
            refused: own.counters("requests_refused_total", "Requests that were not admitted.", "reason", REFUSALS),
            moves: own.counters("lastword_moves_total", "Requests moved to another worker or pod.", "cause", causes),
            move_pause: own.histogram("lastword_move_pause_seconds", "From a move to the next token.", TOKEN_BUCKETS),
            pods_with_closed_ways: gateways.gauge(
                "lastword_pods_with_closed_ways",
                "Pods that have failed their trial of a way of continuing answers.",
            ),
            trials_failed: own.counter("lastword_trials_failed_total", "Times that a pod or worker was found unfit."),
            trial_tokens: own.counter("lastword_trial_tokens_total", "Tokens read and made in trial generations."),
            serving,
            pods_ready: gateways.gauge("lastword_gateway_pods_ready", "Pods that the gateway can send requests to."),
            held: gateways.gauge("lastword_gateway_requests_held", "Requests that wait for a pod."),
            registry,
        }
    }

    pub(super) fn count_response(&self, status: u16) {
        self.responses.with_label_values(&[status.to_string()]).inc();
    }

    pub fn all_moves(&self) -> u64 {
        self.moves
            .collect()
            .iter()
            .flat_map(MetricFamily::get_metric)
            .map(|it| it.get_counter().get_value() as u64)
            .sum()
    }

    /// A count that rises with anything that a scraper must see before the exit.
    pub fn losses(&self) -> u64 {
        self.dropped.get() + self.lost.get()
    }

    pub fn step(&self, step: &StepReport) {
        self.serving.preemptions.inc_by(step.preemptions.into());
        self.serving.prefix_queries.inc_by(step.prefix_queries);
        self.serving.prefix_hits.inc_by(step.prefix_hits);
        self.serving.drafts.inc_by(step.guesses.drafts);
        self.serving.guessed_tokens.inc_by(step.guesses.tokens);
        self.serving.accepted_tokens.inc_by(step.guesses.accepted);
    }

    pub fn gather(&self, read: impl FnOnce(&Scraped)) -> Vec<MetricFamily> {
        let scraped = self.scraped.lock();
        scraped.log_lines_dropped.inc_by(super::log::dropped_lines() - scraped.log_lines_dropped.get());
        read(&scraped);
        self.registry.gather()
    }
}

impl KeyMetrics {
    /// Starts a name's series at 0.
    pub fn add(&self, name: &str) {
        Outcome::VARIANTS.iter().for_each(|it| drop(self.requests.with_label_values(&[name, it.into_str()])));
        self.count_tokens(name, TokenCounts::default());
        self.lost.with_label_values(&[name]);
    }

    pub(super) fn count(&self, name: &str, outcome: Outcome, tokens: TokenCounts) {
        self.requests.with_label_values(&[name, outcome.into_str()]).inc();
        if outcome != Outcome::Refused {
            self.count_tokens(name, tokens);
        }
    }

    pub(super) fn count_loss(&self, name: &str) {
        self.lost.with_label_values(&[name]).inc();
    }

    fn count_tokens(&self, name: &str, tokens: TokenCounts) {
        for (kind, count) in [("input", tokens.input), ("cached", tokens.cached), ("output", tokens.output)] {
            self.tokens.with_label_values(&[name, kind]).inc_by(count.unwrap_or(0));
        }
    }
}

impl Maker<'_> {
    fn gauge(&self, name: &str, help: &str) -> Gauge {
        self.add(Gauge::with_opts(self.opts(name, help)))
    }

    fn gauges(&self, name: &str, help: &str, labels: &[&str]) -> GaugeVec {
        self.add(GaugeVec::new(self.opts(name, help), labels))
    }

    fn counter(&self, name: &str, help: &str) -> IntCounter {
        self.add(IntCounter::with_opts(self.opts(name, help)))
    }

    /// Every series starts at 0, since `increase` cannot see one that is born above it.
    fn counters(&self, name: &str, help: &str, label: &str, values: &[&str]) -> IntCounterVec {
        let counters = self.add(IntCounterVec::new(self.opts(name, help), &[label]));
        values.iter().for_each(|value| drop(counters.with_label_values(&[value])));
        counters
    }

    fn histogram(&self, name: &str, help: &str, buckets: &[f64]) -> Histogram {
        self.add(Histogram::with_opts(HistogramOpts::from(self.opts(name, help)).buckets(buckets.into())))
    }

    fn opts(&self, name: &str, help: &str) -> Opts {
        match self.model {
            Some(model) => Opts::new(name, help).const_label("model_name", model),
            None => Opts::new(name, help),
        }
    }

    fn add<C: Collector + Clone + 'static>(&self, made: prometheus::Result<C>) -> C {
        let collector = made.expect("names are literals");
        if let Some(registry) = self.registry {
            registry.register(Box::new(collector.clone())).expect("names are unique");
        }
        collector
    }
}

fn names<T: Copy + Into<&'static str>>(variants: &[T]) -> Vec<&'static str> {
    variants.iter().map(|&variant| variant.into()).collect()
}
