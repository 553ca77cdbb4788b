//! An admitted request's place in the pod. Dropping it ends the request, so no count can go wrong.

use std::sync::{Arc, OnceLock};

use lastword_policy::{
    outcome::{Ending, Fault},
    pod::{Event, Outcome, Rank, Refusal, RequestCommand, RequestId},
};
use parking_lot::Mutex;
use tokio::sync::mpsc;

pub use super::affinity::Prefixes;
use super::{
    ledger::Applicant,
    supervisor::{Door, Tell},
};
use crate::base::telemetry::Record;

pub struct Ticket {
    pub id: RequestId,
    pub record: Record,
    seat: Arc<Seat>,
    /// What is counted when the ticket is dropped.
    outcome: Option<Outcome>,
}

/// Keeps a request in flight from one try to the next, where an API may ask the engine again. So a pod that has begun
/// to shut down waits for the next try and admits it. Only the last try is counted.
///
/// Our own engine has no use for it, since it refuses a request before it admits it.
#[derive(Clone, Default)]
pub struct Tries(Arc<Mutex<Option<Arc<Seat>>>>);

/// A try is in flight until both its `Ticket` and the `Tries` have let go of this.
struct Seat {
    id: RequestId,
    door: Door,
    has_work: bool,
    outcome: OnceLock<Outcome>,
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
    pub(super) fn new(id: RequestId, door: Door, record: Record, has_work: bool) -> Self {
        Self { id, record, seat: Arc::new(Seat { id, door, has_work, outcome: OnceLock::new() }), outcome: None }
    }

    pub async fn request(door: &Door, work: Option<Work>, record: Record, tries: Option<Tries>) -> Admission {
        let replaces = tries.as_ref().and_then(|tries| Some(tries.0.lock().as_ref()?.id));
        let (ticket, commands) = door.admit(Applicant { work, record, replaces }).await?;
        if let Some(tries) = tries {
            *tries.0.lock() = Some(ticket.seat.clone());
        }
        Ok((ticket, commands))
    }

    pub fn end(&mut self, ending: Ending) -> Outcome {
        *self.outcome.insert(self.record.end(ending))
    }

    pub fn report(&self, event: impl FnOnce(RequestId) -> Event) {
        self.seat.door.supervisor.do_send(Tell(event(self.id)));
    }
}

impl Tries {
    pub fn was_admitted(&self) -> bool {
        self.0.lock().is_some()
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let has_panicked = std::thread::panicking();
        let ending =
            if has_panicked { Ending::Failed(Fault::Engine) } else { Ending::ClientLeft { is_draining: false } };
        self.seat.outcome.get_or_init(|| self.outcome.unwrap_or_else(|| self.record.end(ending)));
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let outcome = *self.outcome.get().expect("its ticket has been dropped");
        self.door.leave(Event::Ended(self.id, outcome), self.has_work);
    }
}
