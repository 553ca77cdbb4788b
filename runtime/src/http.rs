//! The two ports, and what every route shares.

mod accepting;
mod admin;
pub mod body;
mod connections;
mod cors;
mod encoding;
pub mod error;
mod grpc;
mod guard;
mod http2;
pub mod large;
mod listeners;
mod metered;
pub mod probes;
pub mod records;
pub mod sse;
mod threads;
mod tls;

use std::sync::{Arc, OnceLock};

use actix::Addr;
pub use connections::Connections;
use lastword_policy::pod::{Owner, Rank, Refusal};
pub use listeners::Listeners;

use crate::{
    answer::{Caller, Failure},
    base::{
        flags::Common,
        keys::Keyring,
        telemetry::{Metrics, Record, Scrapes},
    },
    process::{
        board::Board,
        supervisor::{Door, Supervisor},
        ticket::{Commands, Ticket, Tries, Work},
    },
};

pub struct Core {
    pub options: Common,
    pub keys: Arc<Keyring>,
    /// If not, it is a gateway.
    pub is_pod: bool,
    pub supervisor: Addr<Supervisor>,
    pub door: Door,
    pub board: Arc<Board>,
    pub metrics: Arc<Metrics>,
    pub connections: Connections,
    pub scrapes: Scrapes,
    /// In hex, once the model is found. A gateway has none.
    pub fingerprint: OnceLock<String>,
    /// The kind of a wrapped engine, once it has been ready.
    pub engine: OnceLock<String>,
}

impl Core {
    pub fn has_tls(&self) -> bool {
        self.options.tls.ssl_certfile.is_some()
    }

    /// Asked before a request is tokenised, so that a refusal under overload costs next to nothing.
    pub fn may_admit(&self, rank: Rank, owner: Owner) -> Result<(), Failure> {
        let admits = self.board.read(|pod| match rank {
            Rank::Begun => pod.admits_begun,
            Rank::New if pod.crowding_owners.contains(&owner) => pod.admits_new.and(Err(Refusal::Full)),
            Rank::New => pod.admits_new,
        });
        admits.map_err(|refusal| self.refuse(refusal))
    }

    /// Returns the rank that it queues with. A request that tries again has had its turn, and is not asked twice.
    pub fn may_admit_try(&self, caller: &Caller) -> Result<Rank, Failure> {
        let owner = caller.record.identity().owner;
        if caller.is_trying_again() {
            Ok(Rank::Begun)
        } else {
            self.may_admit(caller.rank, owner).map(|()| caller.rank)
        }
    }

    pub async fn admit(
        &self,
        work: Option<Work>,
        record: Record,
        tries: Option<Tries>,
    ) -> Result<(Ticket, Commands), Failure> {
        Ticket::request(&self.door, work, record, tries).await.map_err(|refusal| self.refuse(refusal))
    }

    /// The same 429 as for a full queue, since a client should do the same about it.
    pub fn refuse_for_lack_of(&self, what: &str) -> Failure {
        Failure { message: format!("the server has reached its limit of {what}"), ..self.refuse(Refusal::Full) }
    }

    pub fn refuse(&self, refusal: Refusal) -> Failure {
        Failure::counted(refusal, &self.metrics)
    }
}
