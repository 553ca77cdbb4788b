//! What the actors publish, so that probes, status and metrics never wait on a mailbox.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
    time::Instant,
};

use bytes::Bytes;
use lastword_policy::{
    pod::{Clock, Demand, Outcome, Owner, Phase, Pod, Rank, Refusal, RequestId, Slot, Time, WorkerId},
    route::{Health, UpstreamId, View, Wait},
};
use lastword_protocol::{Gauges, KV_BLOCK, KernelLevel};
use parking_lot::{Mutex, RwLock};
use prometheus::proto::MetricFamily;
use serde::{Deserialize, Serialize};
use tokio::sync::{Notify, watch};

use super::status::PodStatus;
use crate::base::{
    fitness::Report,
    resume::ways::{Promise, Ways},
    telemetry::Metrics,
};

pub struct Board {
    epoch: Instant,
    snapshot: RwLock<Snapshot>,
    processes: Mutex<Vec<Process>>,
    upstreams: Mutex<BTreeMap<u64, PodStatus>>,
    /// The names that it serves, or holds requests for.
    pub model_names: Latest<Vec<String>>,
    /// The version of its own model, in words.
    pub label: Latest<Option<String>>,
    pub held: Latest<Option<usize>>,
    /// Its metrics have just been read.
    pub scraped: Notify,
    /// `serve` has none.
    pub fleet: OnceLock<Arc<dyn Fleet>>,
    phase: watch::Sender<Phase>,
}

/// Its lock never leaves it. A guard lives to the end of its statement, so readers of two such values could deadlock.
#[derive(Default)]
pub struct Latest<T>(Mutex<T>);

/// The upstreams of a gateway or of `wrap`, as the admin routes see them.
pub trait Fleet: Send + Sync {
    /// `None` unless it is held.
    fn waits_for(&self, request: RequestId) -> Option<Wait>;

    fn view(&self, upstream: UpstreamId) -> Option<View>;

    fn take_out(&self, url: &str, is_out: bool);

    /// As it is this instant, of the upstreams that have been tried.
    fn fittest(&self) -> Option<Report>;
}

#[derive(Clone)]
pub struct Snapshot {
    pub phase: Phase,
    pub unready: Option<Refusal>,
    /// What a new request of one sequence would be told now, and what a begun one would.
    pub admits_new: Result<(), Refusal>,
    pub admits_begun: Result<(), Refusal>,
    /// Those who would be told that the queue is full, though others would not.
    pub crowding_owners: Vec<Owner>,
    pub needs_restart: bool,
    pub clock: Option<Clock>,
    pub in_flight: usize,
    pub queued: usize,
    pub load: usize,
    pub capacity: usize,
    pub outcomes: Outcomes,
    pub slots: Vec<Slot>,
}

/// What only a worker's own actor knows.
#[derive(Clone, Default)]
pub struct Process {
    pub device: String,
    pub uuid: Option<String>,
    pub pid: Option<u32>,
    pub gauges: Gauges,
    pub kv_cache_tokens: usize,
    /// That ran a sequence, over all its lives.
    pub steps: u64,
    /// Why it last could not load the model.
    pub refusal: Option<String>,
    /// Why it failed the trial of its last start.
    pub failed_trial: Option<String>,
    /// While it serves.
    pub report: Option<Report>,
    pub kernels: Option<KernelLevel>,
    /// Why those are plainer than it was allowed.
    pub step_down: Option<String>,
    /// Of a wrapped engine: the requests on it, and its own metrics page as last read.
    pub relayed: usize,
    pub metrics: Bytes,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Outcomes {
    pub completed: u64,
    pub cancelled: u64,
    pub handed_off: u64,
    pub dropped: u64,
    pub failed: u64,
    pub refused: u64,
}

impl<T: Clone> Latest<T> {
    pub fn get(&self) -> T {
        self.0.lock().clone()
    }

    pub fn set(&self, value: T) {
        *self.0.lock() = value;
    }
}

impl Snapshot {
    fn of(pod: &Pod, outcomes: Outcomes) -> Self {
        let admits = |rank| pod.would_admit(Some(Demand { width: 1, rank, owner: Owner::MAX, prefers: None }));
        Self {
            phase: pod.phase(),
            unready: pod.unready(),
            admits_new: admits(Rank::New),
            admits_begun: admits(Rank::Begun),
            crowding_owners: pod.crowding_owners(),
            needs_restart: pod.needs_restart(),
            clock: pod.clock(),
            in_flight: pod.in_flight(),
            queued: pod.queued(),
            load: pod.load(),
            capacity: pod.capacity(),
            outcomes,
            slots: pod.slots().to_vec(),
        }
    }
}

impl Board {
    pub fn new(pod: &Pod) -> Self {
        Self {
            epoch: Instant::now(),
            snapshot: RwLock::new(Snapshot::of(pod, Outcomes::default())),
            processes: Mutex::default(),
            upstreams: Mutex::default(),
            model_names: Latest::default(),
            label: Latest::default(),
            held: Latest::default(),
            scraped: Notify::new(),
            fleet: OnceLock::new(),
            phase: watch::Sender::new(pod.phase()),
        }
    }

    pub fn now(&self) -> Time {
        self.epoch.elapsed()
    }

    pub fn instant(&self, time: Time) -> Instant {
        self.epoch + time
    }

    pub fn publish(&self, pod: &Pod, outcomes: Outcomes) {
        *self.snapshot.write() = Snapshot::of(pod, outcomes);
        let has_changed = *self.phase.borrow() != pod.phase();
        if has_changed {
            self.phase.send_replace(pod.phase());
        }
    }

    pub fn read<T>(&self, look: impl FnOnce(&Snapshot) -> T) -> T {
        look(&self.snapshot.read())
    }

    /// Returns once the pod is in this phase or a later one.
    pub async fn reached(&self, phase: Phase) {
        let _ = self.phase.subscribe().wait_for(|now| *now >= phase).await;
    }

    pub fn add_process(&self, device: String) -> WorkerId {
        let mut processes = self.processes.lock();
        processes.push(Process { device, ..Default::default() });
        processes.len() - 1
    }

    pub fn update_process(&self, worker: WorkerId, change: impl FnOnce(&mut Process)) {
        change(&mut self.processes.lock()[worker]);
    }

    pub fn set_upstream(&self, id: u64, status: Option<PodStatus>) {
        match status {
            Some(status) => self.upstreams.lock().insert(id, status),
            None => self.upstreams.lock().remove(&id),
        };
    }

    pub fn update_upstream(&self, id: u64, change: impl FnOnce(&mut PodStatus)) {
        self.upstreams.lock().get_mut(&id).map(change);
    }

    /// With their requests as of now. The rest is as of the last probe, which on a pod that hangs is long ago.
    pub fn upstreams(&self) -> Vec<PodStatus> {
        let probed = self.upstreams.lock().clone();
        let counted = |(id, status)| match self.fleet.get().and_then(|fleet| fleet.view(id)) {
            Some(view) => PodStatus { running: view.attempts, load: view.load, ..status },
            None => status,
        };
        probed.into_iter().map(counted).collect()
    }

    /// That of its fittest worker.
    pub fn report(&self) -> Option<Report> {
        let shown = self.processes.lock().iter().filter_map(|it| it.report.clone()).min_by_key(|it| it.fitness)?;
        // A gateway that has got an engine's error asks at once whether it fails everything.
        Some(self.fleet.get().and_then(|it| it.fittest()).filter(|now| now.fitness > shown.fitness).unwrap_or(shown))
    }

    /// The cause, if every worker has failed a trial as it last started.
    pub fn failed_trial(&self) -> Option<String> {
        self.processes.lock().iter().map(|it| it.failed_trial.clone()).min()?
    }

    /// Whether some upstream is paused, and none is ready.
    pub fn is_paused(&self) -> bool {
        let has = |health: Health| self.upstreams.lock().values().any(|it| it.health == health.into_str());
        has(Health::Paused) && !has(Health::Ready)
    }

    fn upstreams_with_closed_ways(&self) -> usize {
        self.upstreams.lock().values().filter(|it| !it.closed.is_empty()).count()
    }

    /// The promise and the ways of a wrapped engine. Its processes are all alike, so any that has been tried will do.
    pub fn engine_promise(&self) -> (Promise, Ways) {
        let upstreams = self.upstreams.lock();
        let promises = upstreams.values().filter_map(|it| Some((it.promise?, it.passed.clone())));
        promises.min_by_key(|(promise, _)| *promise == Promise::Untried).unwrap_or_default()
    }

    pub fn processes(&self) -> Vec<Process> {
        self.processes.lock().clone()
    }

    pub fn steps(&self) -> u64 {
        self.processes.lock().iter().map(|process| process.steps).sum()
    }

    pub fn load_failure(&self) -> String {
        let refusal = self.processes().into_iter().find_map(|process| process.refusal);
        refusal.unwrap_or("every worker died as it started".into())
    }

    /// The metrics, with the gauges as they are now.
    pub fn gather(&self, metrics: &Metrics) -> Vec<MetricFamily> {
        let (pod, processes) = (self.read(Snapshot::clone), self.processes());
        // From 0.0, because the sum of no floats is -0.0.
        let total = |of: fn(&Process) -> f64| processes.iter().map(of).fold(0.0, |sum, it| sum + it);
        let workers_ready = pod.slots.iter().filter(|slot| slot.is_ready()).count() as f64;
        let has_failed =
            |it: &&Process| it.failed_trial.is_some() || it.report.as_ref().is_some_and(|it| it.cause.is_some());
        let unfit = self
            .upstreams
            .lock()
            .values()
            .filter(|it| it.is_unfit())
            .count()
            .max(processes.iter().filter(has_failed).count());
        metrics.pods_with_closed_ways.set(self.upstreams_with_closed_ways() as f64);
        metrics.gather(|now| {
            now.unfit.set(unfit as f64);
            now.in_progress.set(pod.clock.is_some().into());
            now.elapsed.set(pod.clock.map_or(0.0, |clock| (self.now() - clock.began).as_secs_f64()));
            now.deadline.set(pod.clock.map_or(0.0, |clock| (clock.deadline() - clock.began).as_secs_f64()));
            now.draining.set((pod.phase != Phase::Serving).into());
            now.in_flight.set(pod.in_flight as f64);
            now.workers_ready.set(workers_ready);
            for level in [KernelLevel::Fused, KernelLevel::Plain] {
                let workers = processes.iter().filter(|it| it.step_down.is_some() && it.kernels == Some(level));
                now.stepped_down.with_label_values(&[level.name()]).set(workers.count() as f64);
            }
            now.running.set(total(|it| it.gauges.running.into()));
            now.waiting.set(pod.queued as f64 + total(|it| it.gauges.waiting.into()));
            let kv_usage = (total(|it| it.gauges.kv_usage) / workers_ready.max(1.0)).min(1.0);
            now.kv_usage.iter().for_each(|gauge| gauge.set(kv_usage));
            let blocks = total(|it| it.kv_cache_tokens as f64) as usize / KV_BLOCK;
            now.cache_config.reset();
            now.cache_config.with_label_values(&[KV_BLOCK, blocks].map(|it| it.to_string())).set(1.0);
        })
    }
}

impl Outcomes {
    pub fn add(&mut self, outcome: Outcome) {
        *match outcome {
            Outcome::Completed => &mut self.completed,
            Outcome::Cancelled => &mut self.cancelled,
            Outcome::HandedOff => &mut self.handed_off,
            Outcome::Dropped => &mut self.dropped,
            Outcome::Failed => &mut self.failed,
            Outcome::Refused => &mut self.refused,
        } += 1;
    }
}
