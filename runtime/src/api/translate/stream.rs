//! Reads a streamed chat as changes, each batch with what continues the answer after it.

use std::{future::poll_fn, pin::Pin};

use actix_web::{
    body::{BoxBody, MessageBody},
    http::StatusCode,
};
use lastword_protocol::sse;
use serde::{Deserialize, Serialize};

use super::{Change, Translator, Usage, engine_error, error_of};
use crate::{base::resume, http::error::ApiError};

/// Dropping it cancels the chat.
pub struct Stream {
    body: BoxBody,
    reader: sse::Reader,
    translator: Translator,
    /// It came behind progress that had to be given first.
    error: Option<Box<ApiError>>,
}

/// The store keeps these, so its fields never change.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// The next piece of the resume string.
    pub resume: String,
    pub changes: Vec<Change>,
}

impl Stream {
    pub(super) fn new(body: BoxBody, translator: Translator) -> Self {
        Self { body, reader: sse::Reader::default(), translator, error: None }
    }

    /// Not to be called after the last change or an error. It may be cancelled with no loss.
    pub async fn next(&mut self) -> Result<Progress, ApiError> {
        loop {
            let mut progress = Progress::default();
            while self.error.is_none()
                && let Some(event) = self.reader.next_event()
            {
                self.error = self.take(&event, &mut progress).err().map(Box::new);
            }
            if progress != Progress::default() {
                return Ok(progress);
            }
            if let Some(error) = self.error.take() {
                return Err(*error);
            }
            match poll_fn(|cx| Pin::new(&mut self.body).poll_next(cx)).await {
                Some(Ok(bytes)) => self.reader.push(&bytes),
                _ => return Err(engine_error("the engine's stream ended before its answer did")),
            }
        }
    }

    /// So far.
    pub fn usage(&self) -> Option<Usage> {
        self.translator.usage
    }

    fn take(&mut self, event: &sse::Event, progress: &mut Progress) -> Result<(), ApiError> {
        let data = event.get("data");
        if let Some(status) = event.get(resume::STATUS_FIELD) {
            let status = StatusCode::from_bytes(&status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
            return Err(error_of(status, &data.unwrap_or_default()));
        }
        match data {
            Some(data) if data == "[DONE]" => self.translator.end(&mut progress.changes)?,
            Some(data) => self.translator.take(&data, &mut progress.changes)?,
            None => {}
        }
        if let Some(piece) = event.get(resume::FIELD) {
            progress.resume += &String::from_utf8_lossy(&piece);
        }
        Ok(())
    }
}

impl Progress {
    pub fn is_last(&self) -> bool {
        self.changes.last().is_some_and(Change::is_last)
    }
}

impl From<Change> for Progress {
    fn from(change: Change) -> Self {
        Self { resume: String::new(), changes: vec![change] }
    }
}
