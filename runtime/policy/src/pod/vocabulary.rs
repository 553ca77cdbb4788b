//! What the pod is told, and what it asks for.

use lastword_protocol::Release;
use strum::{IntoStaticStr, VariantArray};

use super::Time;
pub use crate::{
    fair::{Owner, RequestId},
    outcome::Outcome,
};

pub type WorkerId = usize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Limits {
    pub grace: Time,
    pub withdraw_delay: Time,
    pub role: Role,
}

/// Where the pod's requests run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Role {
    Engine(WorkerLimits),
    /// On another engine's processes, which have their own queues. The pod starts and stops them, and places nothing.
    Wrapper {
        release_timeout: Time,
    },
    /// On other pods. Only admission and the cascade apply.
    Gateway,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WorkerLimits {
    pub stall_timeout: Time,
    pub max_queue: usize,
    /// For each worker.
    pub max_seqs: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, IntoStaticStr)]
#[strum(const_into_str, serialize_all = "snake_case")]
pub enum Phase {
    Serving,
    Withdraw,
    CloseAdmission,
    Finish,
    /// Where a drain by hand rests.
    Drained,
    Release,
    Flush,
    /// The policy has nothing left to wait for. The process closes its sockets and exits.
    #[strum(serialize = "flush")]
    Done,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Event {
    Tick,
    Loaded {
        workers: usize,
    },
    /// A gateway has its first list of pods.
    Discovered,
    /// A request, other than a probe, reached the API port.
    Traffic,
    /// With no demand, it needs no worker.
    Arrive(RequestId, Option<Demand>),
    /// Another try of a request that is still in flight. It needs no worker, and closed admission does not keep it out.
    Retry(RequestId),
    /// The first token since it was placed.
    Progressed(RequestId),
    /// A choice has finished, and this many are left.
    Narrowed(RequestId, usize),
    /// This worker has its context cached.
    Warmed(RequestId, WorkerId),
    /// The request needs no worker any more, though its client has yet to read the end.
    Generated(RequestId),
    Ended(RequestId, Outcome),
    Worker(WorkerId, Report),
    /// Whether requests that the pod did not place may be on this worker. A drain waits until none can be.
    InUse(WorkerId, bool),
    Shutdown(Cause),
    /// Of one worker, or of the whole pod.
    Drain(Option<WorkerId>),
    Undrain(Option<WorkerId>),
}

/// What a request asks of a worker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Demand {
    /// How many sequences it runs.
    pub width: usize,
    pub rank: Rank,
    pub owner: Owner,
    /// The worker that is likely to have its prompt cached.
    pub prefers: Option<WorkerId>,
}

/// The order of every queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Rank {
    /// It has run before, here or on another pod.
    Begun,
    #[default]
    New,
}

/// Each `Spawn` is answered by at most one `Ready`, then at most one of the next three, then exactly one `Exited`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Report {
    Ready,
    Released(Release),
    /// It said that it cannot load the model.
    Refused,
    /// It died or stalled, and has been sent SIGKILL.
    Lost,
    Exited,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr)]
#[strum(const_into_str, serialize_all = "snake_case")]
pub enum Cause {
    #[strum(serialize = "SIGTERM")]
    Sigterm,
    #[strum(serialize = "SIGINT")]
    Sigint,
    Admin,
    /// A preStop hook, which a SIGTERM will follow.
    #[strum(serialize = "preStop")]
    Hook,
    #[strum(serialize = "fatal error")]
    Fatal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Effect {
    /// A shutdown's clock has started.
    Begin(Cause),
    Enter(Phase),
    Request(RequestId, RequestCommand),
    /// Given exactly once for each admitted request.
    Count(RequestId, Outcome),
    Worker(WorkerId, WorkerCommand),
    /// A release is over. With no figure, the worker gave no confirmation.
    Released(WorkerId, Option<Release>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RequestCommand {
    Place(WorkerId),
    /// Compute the context there, while going on where it is.
    WarmUp(WorkerId),
    Unplace(Move),
    Cut(Cut),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum WorkerCommand {
    Spawn,
    /// It is killed if it has not confirmed in this time.
    Release {
        within: Time,
    },
    Kill,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr, VariantArray)]
#[strum(const_into_str, serialize_all = "snake_case")]
pub enum Move {
    WorkerLost,
    WorkerDrained,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cut {
    Deadline,
    /// During a shutdown, no worker can return.
    Stranded,
    /// Outside a shutdown, no worker can return.
    NoWorker,
    /// Workers died under it, and no other request explains that.
    Poison,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub enum Refusal {
    #[error("the model is loading")]
    Loading,
    #[error("no worker is ready")]
    NoWorker,
    #[error("the queue is full")]
    Full,
    #[error("the server is draining and admits no new requests")]
    Closed,
    #[error("the server is draining")]
    Draining,
    #[error("the server is shutting down")]
    ShuttingDown,
    #[error("there is no such worker")]
    NoSuchWorker,
    #[error("no other worker is ready to take its place: drain the whole server instead")]
    LastWorker,
}
