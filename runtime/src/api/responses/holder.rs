//! The task that runs a stored response. It is a task of its own, so that no client can hold it up.

use std::{pin::pin, rc::Rc, time::Duration};

use actix_web::http::StatusCode;
use bytesize::ByteSize;
use lastword_policy::pod::Phase;
use tokio::sync::{OwnedSemaphorePermit, mpsc};
use tracing::{info, warn};

use super::{Responses, stored};
use crate::{
    api::translate::{Change, Origin, Progress, Stream},
    base::telemetry::Record,
    http::error::ApiError,
    store::{Fault, Key, Lease, Lost},
};

/// A response fails once every process that has taken it over for this long has been unable to go on.
const MAX_STALL: Duration = Duration::from_secs(600);

/// A record that is in the store, or why this process stops short.
pub type Delivery = Result<Vec<Change>, Box<ApiError>>;

pub struct Holder {
    pub api: Rc<Responses>,
    pub record: Record,
    pub lease: Lease,
    /// The stream that made the response, for as long as it stays.
    pub client: Option<mpsc::UnboundedSender<Delivery>>,
    pub mode: Mode,
    /// What it takes in the store.
    pub size: usize,
    /// After a takeover, until there is progress.
    pub stall: Option<Stall>,
}

pub enum Mode {
    /// It stops when its client leaves.
    Foreground,
    /// With no connection to count it, it has a permit of its own.
    Background { _permit: OwnedSemaphorePermit },
}

#[derive(PartialEq)]
pub enum Stay {
    Over,
    /// This process could not go on, and had better not try again at once.
    CutShort,
}

pub struct Stall {
    /// The Unix time of the first failed takeover in a row.
    pub since: Option<i64>,
}

enum Stop {
    Ended,
    /// Another process, or this one later, may go on.
    Paused(Option<ApiError>),
    /// Only its client has the key that it needs.
    Parked,
    Lost(Lost),
}

impl Holder {
    pub async fn run(mut self, mut answer: Stream) -> Stay {
        let stop = self.write_all(&mut answer).await;
        // Only then is `answer` dropped, which lets a shutdown go on to the exit.
        Box::pin(self.stop(stop)).await
    }

    /// For a takeover whose chat was refused.
    pub async fn refused(mut self, error: ApiError) -> Stay {
        let stop = self.judge(error).await;
        self.stop(stop).await
    }

    async fn write_all(&mut self, answer: &mut Stream) -> Stop {
        let (board, is_shared) = (self.api.chat.core.board.clone(), self.api.store.is_shared);
        let mut leaving = pin!(board.reached(Phase::Withdraw));
        loop {
            let next = tokio::select! {
                biased;
                () = self.lease.lost() => return Stop::Lost(Lost::Fenced),
                // One with a client stays until the deadline, since few clients come back by themselves.
                () = &mut leaving, if is_shared && self.client.is_none() => return Stop::Paused(None),
                () = left(self.client.as_ref()) => {
                    if matches!(self.mode, Mode::Foreground) {
                        return Stop::Paused(None);
                    }
                    self.client = None;
                    continue;
                }
                next = answer.next() => next,
            };
            let progress = match next.and_then(|progress| check_size(&self.api, self.size).map(|()| progress)) {
                Ok(progress) => progress,
                Err(error) => return Box::pin(self.judge(error)).await,
            };
            self.stall = None;
            if let Some(stop) = self.write(progress).await {
                return stop;
            }
        }
    }

    async fn write(&mut self, progress: Progress) -> Option<Stop> {
        let (record, is_last) = (stored::encode(self.lease.length(), &progress), progress.is_last());
        if let Err(lost) = self.lease.append(&record).await {
            return Some(Stop::Lost(lost));
        }
        self.size += record.len();
        self.tell(Ok(progress.changes));
        is_last.then_some(Stop::Ended)
    }

    async fn judge(&mut self, error: ApiError) -> Stop {
        let now = jiff::Timestamp::now().as_second();
        let may_pass = match error.status.as_u16() {
            408 | 429 | 502..=504 => true,
            // It was taken once, so this process has another model, or lacks the key.
            401 | 403 | 404 | 409 => self.stall.is_some(),
            _ => self.stall.is_some() && error.code == "invalid_resume",
        };
        let change = match self.stall {
            None if may_pass => return Stop::Paused(Some(error)),
            Some(Stall { since: Some(since) }) if may_pass && now - since < MAX_STALL.as_secs() as i64 => {
                return Stop::Paused(Some(error));
            }
            Some(Stall { since: None }) if may_pass => {
                warn!(request_id = self.record.id(), code = %error.code, "Response taken over and put back");
                Change::Stalled(now)
            }
            Some(_) if matches!(error.status.as_u16(), 401 | 403) => return Stop::Parked,
            _ => {
                note_failure(&self.api, &self.record, &error.code);
                if may_pass || error.status.is_server_error() {
                    self.record.lose();
                }
                failure(&error)
            }
        };
        self.write(change.into()).await.unwrap_or(Stop::Paused(Some(error)))
    }

    async fn stop(self, stop: Stop) -> Stay {
        let Self { api, record, lease, client, .. } = self;
        let mut error = None;
        match stop {
            Stop::Ended => lease.finish().await,
            Stop::Parked => lease.park().await,
            Stop::Paused(cause) => {
                lease.release().await;
                error = cause;
            }
            // The client goes on from the store.
            Stop::Lost(Lost::Fenced) => {
                info!(request_id = record.id(), "Response cancelled, taken over or gone from the store")
            }
            Stop::Lost(Lost::Damaged) => discard(&api, &record, lease.key, "response_damaged").await,
            // Running responses fill it, and none could go on while all of them stay.
            Stop::Lost(Lost::Store(Fault::Full)) if !api.store.is_shared => {
                discard(&api, &record, lease.key, "store_full").await;
                let message = "running responses have filled the store, so this one was given up";
                error = Some(ApiError::new(StatusCode::INSUFFICIENT_STORAGE, "store_full", message));
            }
            Stop::Lost(Lost::Store(fault)) => {
                warn!(request_id = record.id(), cause = %fault, "Response paused until the store is back");
                error = Some(fault.into());
                // Only the id is kept: the outage may be long, and the request's line is not to wait for it.
                let id = record.id().to_owned();
                // A damaged log is discarded, or its rest would be made anew and could differ from what its client has.
                actix::spawn(async move {
                    let key = lease.key;
                    if !lease.verify().await {
                        let record = Record::of_background_work(id, super::PATH, api.chat.core.metrics.clone());
                        discard(&api, &record, key, "response_damaged").await;
                    }
                });
            }
        }
        let Some(error) = error else { return Stay::Over };
        if let Some(client) = client {
            let _ = client.send(Err(Box::new(error)));
        }
        Stay::CutShort
    }

    fn tell(&self, delivery: Delivery) {
        if let Some(client) = &self.client {
            let _ = client.send(delivery);
        }
    }
}

async fn discard(api: &Responses, record: &Record, key: Key, code: &str) {
    note_failure(api, record, code);
    record.lose();
    let _ = api.store.delete(key).await;
}

fn note_failure(api: &Responses, record: &Record, code: &str) {
    warn!(request_id = record.id(), code, "Response failed");
    record.error(code);
    api.chat.core.metrics.store.failed.inc();
}

async fn left(client: Option<&mpsc::UnboundedSender<Delivery>>) {
    match client {
        Some(client) => client.closed().await,
        None => std::future::pending().await,
    }
}

/// The API's own codes are few, so ours goes in the message.
pub fn failure(error: &ApiError) -> Change {
    Change::Failed(format!("{error} ({})", error.code))
}

/// A cut loses nothing only if the store outlives this process.
pub fn origin(api: &Responses, mut origin: Origin) -> Origin {
    origin.caller.can_go_on = api.store.is_shared;
    origin
}

pub fn check_size(api: &Responses, size: usize) -> Result<(), ApiError> {
    let limit = api.chat.core.options.store.max_stored_response;
    if size <= limit {
        return Ok(());
    }
    let message =
        format!("a stored response with its input is limited to {}: set store to false", ByteSize(limit as u64));
    Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "response_too_large", message))
}
