//! Reads an answer on while a record is on its way to the store. All that comes meanwhile makes the next record, so a
//! distant store delays a stream and does not slow it.

use std::convert::Infallible;

use crate::{
    answer::Failure,
    api::translate::{Progress, Translation},
};

/// Of changes. Past this, a store that is down holds the engine back.
const MOST: usize = 1024;

#[derive(Default)]
pub struct Ahead {
    progress: Progress,
    /// It came behind that.
    failure: Option<Box<Failure>>,
}

impl Ahead {
    /// It may be cancelled with no loss, and so may `read_on`.
    pub async fn next(&mut self, answer: &mut Translation) -> Result<Progress, Failure> {
        if self.progress != Progress::default() {
            return Ok(std::mem::take(&mut self.progress));
        }
        match self.failure.take() {
            Some(failure) => Err(*failure),
            None => answer.next().await,
        }
    }

    pub async fn read_on(&mut self, answer: &mut Translation) -> Infallible {
        while self.failure.is_none() && !self.progress.is_last() && self.progress.changes.len() < MOST {
            match answer.next().await {
                Ok(Progress { resume, changes }) => {
                    self.progress.resume += &resume;
                    self.progress.changes.extend(changes);
                }
                Err(failure) => self.failure = Some(failure.into()),
            }
        }
        std::future::pending().await
    }
}
