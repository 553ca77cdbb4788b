//! An admitted request's place in the pod. Dropping it ends the request, so no count can go wrong.

use actix::Addr;
use lastword_policy::{
    outcome::{Ending, Fault},
    pod::{Event, Outcome, Rank, Refusal, RequestCommand, RequestId},
};
use tokio::sync::{mpsc, oneshot};

pub use super::affinity::Prefixes;
use super::supervisor::{Arrive, Supervisor, Tell};
use crate::base::telemetry::Record;

pub struct Ticket {
    pub id: RequestId,
    pub(super) supervisor: Addr<Supervisor>,
    pub record: Record,
    /// What is counted when the ticket is dropped.
    pub(super) outcome: Option<Outcome>,
}

/// What a request needs of the workers.
pub struct Work {
    pub sequences: usize,
    pub rank: Rank,
    pub prefixes: Prefixes,
}

pub type Commands = mpsc::UnboundedReceiver<RequestCommand>;
pub type Admission = Result<(Ticket, Commands), Refusal>;

impl Ticket {
    pub async fn request(supervisor: &Addr<Supervisor>, work: Option<Work>, record: Record) -> Admission {
        // The supervisor makes the ticket. If the caller has left by then, the ticket is dropped with the reply, and so
        // the request is still counted out.
        let (reply, admission) = oneshot::channel();
        supervisor.do_send(Arrive { work, record, reply });
        admission.await.unwrap_or(Err(Refusal::Closed))
    }

    pub fn end(&mut self, ending: Ending) -> Outcome {
        *self.outcome.insert(self.record.end(ending))
    }

    pub fn report(&self, event: impl FnOnce(RequestId) -> Event) {
        self.supervisor.do_send(Tell(event(self.id)));
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let has_panicked = std::thread::panicking();
        let ending =
            if has_panicked { Ending::Failed(Fault::Engine) } else { Ending::ClientLeft { is_draining: false } };
        let outcome = self.outcome.unwrap_or_else(|| self.record.end(ending));
        self.report(|id| Event::Ended(id, outcome));
    }
}
