//! How a request's ending is counted. `judge` alone says which outcome it has, and whether it was lost.

use strum::{IntoStaticStr, VariantArray};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr, VariantArray)]
#[strum(const_into_str, serialize_all = "snake_case")]
pub enum Outcome {
    Completed,
    Cancelled,
    HandedOff,
    Dropped,
    Failed,
    Refused,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    /// The client has taken the whole answer.
    Delivered,
    ClientLeft {
        is_draining: bool,
    },
    Failed(Fault),
    /// The process exits, and whatever ran the request has not said how it ended.
    Abandoned,
}

/// Whose fault an error is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// The request would fail in the same way anywhere.
    Client,
    /// There is no room for it now.
    Busy,
    /// No pod or worker could take it, though one may later.
    Unavailable,
    Engine,
    Shutdown,
}

/// What can go on with an answer that is cut here.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Recourse {
    #[default]
    None,
    /// This process, from its own store.
    ThisProcess,
    /// Any replica, from the client's resume string or a shared store.
    AnyReplica,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Circumstances {
    /// An engine had begun to answer.
    pub was_accepted: bool,
    pub recourse: Recourse,
    pub is_warm_up: bool,
    /// The gateway may yet finish it elsewhere, so the gateway is the one to count a loss.
    pub is_from_gateway: bool,
}

/// Returns the outcome, and whether it is a loss.
pub fn judge(ending: Ending, request: Circumstances) -> (Outcome, bool) {
    let goes_on_elsewhere = request.recourse == Recourse::AnyReplica;
    let (outcome, is_lost) = match ending {
        Ending::Delivered | Ending::ClientLeft { .. } if request.is_warm_up => (Outcome::Cancelled, false),
        Ending::Delivered => (Outcome::Completed, false),
        // A gateway takes a stream off a pod by hanging up.
        Ending::ClientLeft { is_draining: true } if goes_on_elsewhere => (Outcome::HandedOff, false),
        Ending::ClientLeft { .. } => (Outcome::Cancelled, false),
        Ending::Failed(Fault::Client | Fault::Busy) if !request.was_accepted => (Outcome::Refused, false),
        Ending::Failed(Fault::Client | Fault::Busy) => (Outcome::Failed, false),
        Ending::Failed(Fault::Unavailable) => (Outcome::Failed, request.recourse == Recourse::None),
        Ending::Failed(Fault::Engine) => (Outcome::Failed, true),
        Ending::Failed(Fault::Shutdown) if goes_on_elsewhere => (Outcome::HandedOff, false),
        Ending::Failed(Fault::Shutdown) | Ending::Abandoned => (Outcome::Dropped, true),
    };
    (outcome, is_lost && !request.is_from_gateway)
}
