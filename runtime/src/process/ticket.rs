//! An admitted request's place in the pod. Dropping it ends the request, so no count can go wrong.

use crate::process::supervisor::Tell;
use std::sync::Arc;

use actix::Addr;
use lastword_policy::pod::{Event, Outcome, Rank, Refusal, RequestCommand, RequestId, WorkerId};
use tokio::sync::{mpsc, oneshot};

pub use super::affinity::Prefixes;
use super::supervisor::{Arrive, Supervisor};
use crate::{base::telemetry::Record, native::actors::worker::Worker};

pub struct Ticket {
    pub id: RequestId,
    pub(super) supervisor: Addr<Supervisor>,
    pub record: Record,
    /// What is counted when the ticket is dropped.
    pub outcome: Outcome,
}

/// What a request needs of the workers.
pub struct Work {
    pub sequences: usize,
    pub rank: Rank,
    pub prefixes: Prefixes,
}

/// One pointer, since each request's channel keeps room for dozens of commands.
pub type WorkerHandle = Arc<WorkerAddress>;

pub struct WorkerAddress {
    pub id: WorkerId,
    pub address: Addr<Worker>,
}

pub type Commands = mpsc::UnboundedReceiver<RequestCommand<WorkerHandle>>;
pub type Admission = Result<(Ticket, Commands), Refusal>;

impl Ticket {
    pub async fn request(supervisor: &Addr<Supervisor>, work: Option<Work>, record: Record) -> Admission {
        // The supervisor makes the ticket. If the caller has left by then, the ticket is dropped with the reply, and so
        // the request is still counted out.
        let (reply, admission) = oneshot::channel();
        supervisor.do_send(Arrive { work, record, reply });
        admission.await.unwrap_or(Err(Refusal::ShuttingDown))
    }

    pub fn report(&self, event: impl FnOnce(RequestId) -> Event) {
        self.supervisor.do_send(Tell(event(self.id)));
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let outcome = if std::thread::panicking() { Outcome::Failed } else { self.outcome };
        self.report(|id| Event::Ended(id, outcome));
    }
}
