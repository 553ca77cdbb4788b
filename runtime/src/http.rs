//! The two ports, and what every route shares.

mod admin;
pub mod body;
pub mod error;
mod guard;
mod listeners;
pub mod probes;
pub mod sse;

use std::sync::{Arc, OnceLock};

use actix::Addr;
pub use listeners::Listeners;
use tracing::Span;

use self::error::ApiError;
use crate::{
    actors::{
        board::Board,
        supervisor::Supervisor,
        ticket::{Directives, Prefixes, Ticket},
    },
    cli::Common,
    pod::Refusal,
    telemetry::{Metrics, Scrapes},
};

pub struct Core {
    pub options: Common,
    pub supervisor: Addr<Supervisor>,
    pub board: Arc<Board>,
    pub metrics: Arc<Metrics>,
    pub scrapes: Scrapes,
    /// In hex, once the model is found. A gateway has none.
    pub fingerprint: OnceLock<String>,
}

impl Core {
    /// Asked before a request is tokenised, so that a refusal under overload costs next to nothing.
    pub fn may_admit(&self) -> Result<(), ApiError> {
        self.board.read(|pod| pod.admission).map_err(|refusal| self.refuse(refusal))
    }

    pub async fn admit(&self, width: usize, prefixes: Prefixes, span: Span) -> Result<(Ticket, Directives), ApiError> {
        Ticket::request(&self.supervisor, width, prefixes, span).await.map_err(|refusal| self.refuse(refusal))
    }

    pub fn refuse(&self, refusal: Refusal) -> ApiError {
        self.metrics.refused.with_label_values(&[refusal.reason()]).inc();
        refusal.into()
    }
}
