//! What the actors publish, so that probes, status and metrics never wait on a mailbox.

use std::{collections::BTreeMap, time::Instant};

use bytes::Bytes;
use lastword_policy::{
    pod::{Clock, Demand, Outcome, Owner, Phase, Pod, Rank, Refusal, Slot, State, Time, WorkerId},
    route::Health,
};
use lastword_protocol::{Gauges, KV_BLOCK, KernelLevel};
use parking_lot::{Mutex, RwLock};
use prometheus::proto::MetricFamily;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use crate::base::{
    resume::ways::{Promise, Ways},
    telemetry::Metrics,
};

pub struct Board {
    epoch: Instant,
    snapshot: RwLock<Snapshot>,
    processes: Mutex<Vec<Process>>,
    upstreams: Mutex<BTreeMap<u64, PodStatus>>,
    /// The names that it serves, or holds requests for.
    pub model_names: Mutex<Vec<String>>,
    pub held: Mutex<Option<usize>>,
    phase: watch::Sender<Phase>,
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

/// The body of `GET /v1/status`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub phase: String,
    pub ready: bool,
    pub in_flight: usize,
    pub queued: usize,
    pub outcomes: Outcomes,
    pub shutdown: Option<ShutdownStatus>,
    pub workers: Vec<WorkerStatus>,
    /// A gateway's pods, or the processes of a wrapped engine.
    pub pods: Vec<PodStatus>,
    /// Requests that wait for one of those. `serve` has none.
    pub held: Option<usize>,
    /// The names that it serves, or holds requests for.
    pub models: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PodStatus {
    pub url: String,
    pub health: String,
    /// Why it has that health.
    pub reason: String,
    /// This process's requests.
    pub running: usize,
    /// Everybody's, as of the last probe.
    pub load: usize,
    /// The rest are known once it has been ready.
    pub names: Vec<String>,
    pub engine: Option<String>,
    pub promise: Option<Promise>,
    /// The ways of continuing an answer that it has passed a trial of.
    pub passed: Ways,
    /// Those that it should have, and has failed.
    pub closed: Ways,
    pub model: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ShutdownStatus {
    pub elapsed_seconds: f64,
    pub deadline_seconds: f64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct WorkerStatus {
    pub id: WorkerId,
    pub device: String,
    pub uuid: Option<String>,
    pub pid: Option<u32>,
    pub state: String,
    pub running: usize,
    pub restarts: u32,
    pub kv_cache_usage: f64,
    pub kernels: Option<String>,
    pub step_down: Option<String>,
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
            model_names: Mutex::default(),
            held: Mutex::default(),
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

    pub fn set_health(&self, id: u64, health: Health, reason: String) {
        if let Some(status) = self.upstreams.lock().get_mut(&id) {
            (status.health, status.reason) = (health.into_str().into(), reason);
        }
    }

    /// Whether some upstream is paused, and none is ready.
    pub fn is_paused(&self) -> bool {
        let has = |health: Health| self.upstreams.lock().values().any(|it| it.health == health.into_str());
        has(Health::Paused) && !has(Health::Ready)
    }

    pub fn upstreams_with_closed_ways(&self) -> usize {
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
        metrics.gather(|now| {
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

    pub fn status(&self) -> Status {
        let snapshot = self.read(Snapshot::clone);
        let worker = |(slot, process): (&Slot, Process)| WorkerStatus {
            id: slot.id,
            device: process.device,
            uuid: process.uuid,
            pid: process.pid,
            state: state_name(slot, snapshot.phase).into(),
            running: slot.load + process.relayed,
            restarts: slot.restarts,
            kv_cache_usage: process.gauges.kv_usage,
            kernels: process.kernels.map(|level| level.name().into()),
            step_down: process.step_down,
        };
        Status {
            phase: if snapshot.unready == Some(Refusal::Loading) { "loading" } else { snapshot.phase.into_str() }
                .into(),
            ready: snapshot.unready.is_none(),
            in_flight: snapshot.in_flight,
            queued: snapshot.queued,
            outcomes: snapshot.outcomes,
            shutdown: snapshot.clock.map(|clock| ShutdownStatus {
                elapsed_seconds: (self.now() - clock.began).as_secs_f64(),
                deadline_seconds: (clock.deadline() - clock.began).as_secs_f64(),
            }),
            workers: snapshot.slots.iter().zip(self.processes()).map(worker).collect(),
            pods: self.upstreams.lock().values().cloned().collect(),
            held: *self.held.lock(),
            models: self.model_names.lock().clone(),
        }
    }
}

fn state_name(slot: &Slot, phase: Phase) -> &'static str {
    match slot.state {
        State::Ready { .. } if !slot.drained => "ready",
        State::Down { .. } if slot.drained => "drained",
        State::Down { .. } if phase >= Phase::Release => "stopped",
        _ if slot.drained || phase >= Phase::Release => "releasing",
        _ if slot.is_recovering() => "restarting",
        _ => "starting",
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
