//! An admitted request's place in the pod. Dropping it ends the request, so no count can go wrong.

use actix::Addr;
use tokio::sync::{mpsc, oneshot};
use tracing::Span;

pub use super::affinity::Prefixes;
use super::{
    supervisor::{Arrive, Supervisor, Tell},
    worker::Worker,
};
use crate::pod::{Cut, Event, Move, Outcome, Refusal, RequestId};

pub struct Ticket {
    pub(super) id: RequestId,
    pub(super) supervisor: Addr<Supervisor>,
    pub(super) span: Span,
    /// What is counted when the ticket is dropped.
    pub outcome: Outcome,
}

/// An order of the pod's, with the worker looked up.
pub enum Directive {
    Place(Addr<Worker>),
    Unplace(Move),
    Cut(Cut),
}

pub type Directives = mpsc::UnboundedReceiver<Directive>;
pub type Admission = Result<(Ticket, Directives), Refusal>;

impl Ticket {
    pub async fn request(supervisor: &Addr<Supervisor>, width: usize, prefixes: Prefixes, span: Span) -> Admission {
        // Not `send`: if this future is dropped, the ticket must still be made or not made whole.
        let (reply, admission) = oneshot::channel();
        supervisor.do_send(Arrive { width, prefixes, span, reply });
        admission.await.unwrap_or(Err(Refusal::ShuttingDown))
    }

    pub fn span(&self) -> &Span {
        &self.span
    }

    /// Gives up the place on a worker, while the end of the answer is still on its way to the client.
    pub fn generated(&self) {
        self.supervisor.do_send(Tell(Event::Generated(self.id)));
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let outcome = if std::thread::panicking() { Outcome::Failed } else { self.outcome };
        self.supervisor.do_send(Tell(Event::Ended(self.id, outcome)));
    }
}
