//! The task that runs a stored response. It is a task of its own, so that no client can hold it up.

use std::{pin::pin, rc::Rc};

use bytesize::ByteSize;
use lastword_policy::{
    holding::{Holding, Reaction, Takeover},
    outcome::Fault,
    pod::Phase,
};
use tokio::sync::OwnedSemaphorePermit;
use tracing::{info, warn};

use super::{Responses, ahead::Ahead, feed::Feeder, stored};
use crate::{
    answer::{
        Failure,
        code::{self, Code},
    },
    api::translate::{Change, Progress, Translation},
    base::telemetry::Record,
    store::{Key, Lease, Lost},
};

pub struct Holder {
    pub api: Rc<Responses>,
    pub record: Record,
    pub lease: Lease,
    /// The stream that made the response, for as long as it stays.
    pub client: Option<Feeder>,
    pub holding: Holding,
    /// What it takes in the store.
    pub size: usize,
    /// With no connection to count it, one in the background has a permit of its own.
    pub _permit: Option<OwnedSemaphorePermit>,
}

enum Stop {
    Ended,
    /// Another process, or this one later, may go on.
    Paused(Option<Failure>),
    /// Only its client has the key that it needs.
    Parked,
    Lost(Lost),
}

impl Holder {
    /// Returns whether it was cut short. This process had then better not try again at once.
    pub async fn run(mut self, mut answer: Translation) -> bool {
        let stop = self.write_all(&mut answer).await;
        // Only then is `answer` dropped, which lets a shutdown go on to the exit.
        Box::pin(self.stop(stop)).await
    }

    /// For a takeover whose chat was refused.
    pub async fn refused(mut self, error: Failure) -> bool {
        let stop = self.judge(error).await;
        self.stop(stop).await
    }

    async fn write_all(&mut self, answer: &mut Translation) -> Stop {
        let board = self.api.chat.core.board.clone();
        let (mut leaving, mut ahead) = (pin!(board.reached(Phase::Withdraw)), Ahead::default());
        loop {
            let next = tokio::select! {
                biased;
                () = self.lease.lost() => return Stop::Lost(Lost::Fenced),
                () = &mut leaving, if self.holding.hands_over_at_a_drain() => return Stop::Paused(None),
                () = left(self.client.as_ref()) => {
                    if !self.holding.client_left() {
                        return Stop::Paused(None);
                    }
                    self.client = None;
                    continue;
                }
                next = ahead.next(answer) => next,
            };
            let progress = match next.and_then(|progress| check_size(&self.api, self.size).map(|()| progress)) {
                Ok(progress) => progress,
                Err(error) => return Box::pin(self.judge(error)).await,
            };
            self.holding.stage = Takeover::None;
            let is_last = progress.is_last();
            tokio::select! {
                biased;
                stop = self.write(progress) => if let Some(stop) = stop { return stop },
                never = ahead.read_on(answer), if !is_last => match never {},
            }
        }
    }

    async fn write(&mut self, mut progress: Progress) -> Option<Stop> {
        stored::stamp(&mut progress.changes);
        let (record, is_last) = (stored::encode(self.lease.length(), &progress), progress.is_last());
        if let Err(lost) = self.lease.append(&record).await {
            return Some(Stop::Lost(lost));
        }
        self.size += record.len();
        if let Some(client) = &self.client {
            client.stored(self.lease.length() - 1, progress.changes);
        }
        is_last.then_some(Stop::Ended)
    }

    async fn judge(&mut self, error: Failure) -> Stop {
        let now = jiff::Timestamp::now().as_second();
        let change = match self.holding.failed(error.status, error.is(code::INVALID_RESUME), now) {
            Reaction::Pause => return Stop::Paused(Some(error)),
            Reaction::Park => return Stop::Parked,
            Reaction::MarkStalled => {
                warn!(request_id = self.record.id(), code = %error.code, "Response taken over and put back");
                Change::Stalled(now)
            }
            reaction @ (Reaction::Fail | Reaction::GiveUp) => {
                let fault = if reaction == Reaction::GiveUp { Fault::Engine } else { error.fault };
                note_failure(&self.api, &self.record, fault, &error.code);
                failure(&error)
            }
        };
        self.write(change.into()).await.unwrap_or(Stop::Paused(Some(error)))
    }

    async fn stop(self, stop: Stop) -> bool {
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
            Stop::Lost(Lost::Damaged) => discard(&api, &record, lease.key, code::RESPONSE_DAMAGED).await,
            Stop::Lost(Lost::Store(fault)) => {
                warn!(request_id = record.id(), cause = %fault, "Response paused until the store is back");
                error = Some(fault.into());
                // The record itself is not kept: the outage may be long, and the request's line is not to wait for it.
                let (id, identity) = (record.id().to_owned(), record.identity().clone());
                // A damaged log is discarded, or its rest would be made anew and could differ from what its client has.
                actix::spawn(async move {
                    let key = lease.key;
                    if !lease.verify().await {
                        let record =
                            Record::of_background_work(id, super::PATH, identity, api.chat.core.metrics.clone());
                        discard(&api, &record, key, code::RESPONSE_DAMAGED).await;
                    }
                });
            }
        }
        let is_cut_short = error.is_some();
        if let Some((client, error)) = client.zip(error) {
            client.fail(error);
        }
        is_cut_short
    }
}

async fn discard(api: &Responses, record: &Record, key: Key, code: Code) {
    note_failure(api, record, Fault::Engine, code.0);
    let _ = api.store.delete(key).await;
}

fn note_failure(api: &Responses, record: &Record, fault: Fault, code: &str) {
    warn!(request_id = record.id(), code, "Response failed");
    record.give_up(fault, code);
    api.chat.core.metrics.store.failed.inc();
}

async fn left(client: Option<&Feeder>) {
    match client {
        Some(client) => client.closed().await,
        None => std::future::pending().await,
    }
}

/// The API's own codes are few, so ours goes in the message.
pub fn failure(error: &Failure) -> Change {
    Change::Failed(format!("{error} ({})", error.code))
}

pub fn check_size(api: &Responses, size: usize) -> Result<(), Failure> {
    let limit = api.chat.core.options.store.max_stored_response;
    if size <= limit {
        return Ok(());
    }
    let message =
        format!("a stored response with its input is limited to {}: set store to false", ByteSize(limit as u64));
    Err(Failure::new(code::RESPONSE_TOO_LARGE, message))
}
