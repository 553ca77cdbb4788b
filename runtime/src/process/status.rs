//! What `GET /v1/status` shows.

use lastword_policy::{
    pod::{Phase, Refusal, Slot, State, WorkerId},
    route::Fitness,
};
use serde::{Deserialize, Serialize};

use super::board::{Board, Outcomes, Process, Snapshot};
use crate::base::{
    resume::ways::{Promise, Ways},
    telemetry::{Metrics, OpenRequest, Place, Record},
};

const REQUESTS_SHOWN: usize = 100;

/// The command reads that of another release too, so what is missing has a default.
#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub phase: String,
    pub ready: bool,
    pub in_flight: usize,
    pub queued: usize,
    pub outcomes: Outcomes,
    #[serde(default)]
    pub moves: u64,
    #[serde(default)]
    pub lost: u64,
    pub shutdown: Option<ShutdownStatus>,
    pub workers: Vec<WorkerStatus>,
    /// A gateway's pods, or the processes of a wrapped engine.
    pub pods: Vec<PodStatus>,
    /// Requests that wait for one of those. `serve` has none.
    pub held: Option<usize>,
    /// The names that it serves, or holds requests for.
    pub models: Vec<String>,
    /// Of its own model, in words.
    pub version: Option<String>,
    /// The oldest of those that wait for a place, and then of those that run.
    #[serde(default)]
    pub requests: Vec<RequestStatus>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PodStatus {
    pub url: String,
    /// In Kubernetes.
    pub name: Option<String>,
    pub node: Option<String>,
    pub health: String,
    /// By its trial generations and its errors.
    pub fitness: String,
    /// By hand.
    pub taken_out: bool,
    /// Why it has that health.
    pub reason: String,
    /// This process's requests.
    pub running: usize,
    /// Everybody's, as of the last probe.
    pub load: usize,
    /// Those that it has given this process's requests, and that were not the client's fault.
    pub errors: u64,
    pub last_error: Option<LastError>,
    /// The rest are known once it has been ready.
    pub names: Vec<String>,
    pub engine: Option<String>,
    pub promise: Option<Promise>,
    /// The ways of continuing an answer that it has passed a trial of.
    pub passed: Ways,
    /// Those that it should have, and has failed.
    pub closed: Ways,
    pub model: Option<String>,
    /// In words.
    pub version: Option<String>,
    /// The fingerprint of its model's files.
    pub files: Option<String>,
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
    pub failed_trial: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LastError {
    pub message: String,
    pub seconds_ago: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RequestStatus {
    pub id: String,
    pub route: String,
    pub key_name: Option<String>,
    pub model: Option<String>,
    pub age_seconds: f64,
    pub output_tokens: u64,
    pub moves: u32,
    /// The pod or worker that runs it. With none, it is held or queued.
    pub place: Option<String>,
    pub waits_for: String,
}

impl Status {
    pub fn of(board: &Board, metrics: &Metrics) -> Self {
        let (snapshot, pods) = (board.read(Snapshot::clone), board.upstreams());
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
            failed_trial: process.failed_trial.or(process.report.and_then(|it| it.cause)),
        };
        let request = |it: OpenRequest| {
            let held_for = board.fleet.get().and_then(|fleet| fleet.waits_for(it.ticket));
            let waits_for = match (held_for, &it.place) {
                (Some(wait), _) => wait.into_str(),
                (None, None) => "a place on a worker",
                _ if it.output_tokens == 0 => "its first token",
                _ => "its next token",
            };
            let name_of = |place: Place| {
                let shown = place.to_string();
                pods.iter().find(|pod| pod.url == shown).and_then(|pod| pod.name.clone()).unwrap_or(shown)
            };
            let OpenRequest { id, route, key_name, model, output_tokens, moves, .. } = it;
            let (age_seconds, place, waits_for) = (it.age.as_secs_f64(), it.place.map(name_of), waits_for.into());
            RequestStatus { id, route, key_name, model, age_seconds, output_tokens, moves, place, waits_for }
        };
        Self {
            phase: if snapshot.unready == Some(Refusal::Loading) { "loading" } else { snapshot.phase.into_str() }
                .into(),
            ready: snapshot.unready.is_none(),
            in_flight: snapshot.in_flight,
            queued: snapshot.queued,
            outcomes: snapshot.outcomes,
            moves: metrics.all_moves(),
            lost: metrics.lost.get(),
            shutdown: snapshot.clock.map(|clock| ShutdownStatus {
                elapsed_seconds: (board.now() - clock.began).as_secs_f64(),
                deadline_seconds: (clock.deadline() - clock.began).as_secs_f64(),
            }),
            workers: snapshot.slots.iter().zip(board.processes()).map(worker).collect(),
            requests: Record::in_flight(REQUESTS_SHOWN).into_iter().map(request).collect(),
            pods,
            held: board.held.get(),
            models: board.model_names.get(),
            version: board.label.get(),
        }
    }
}

impl PodStatus {
    /// By its name in Kubernetes, or by its address with or without the scheme.
    pub fn is_called(&self, text: &str) -> bool {
        let text = text.trim().trim_end_matches('/');
        self.name.as_deref() == Some(text)
            || self.url == text
            || self.url.split_once("://").is_some_and(|it| it.1 == text)
    }

    pub fn is_unfit(&self) -> bool {
        self.fitness.parse().is_ok_and(|it: Fitness| it > Fitness::Untried)
    }

    pub fn shown(&self) -> &str {
        self.name.as_ref().unwrap_or(&self.url)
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
