//! What the translated APIs share. `serving` takes a request in, `draft` builds its chat, `asking` gets the engine to
//! answer that, and its frames become `changes`.

mod asking;
mod changes;
pub mod draft;
mod fitting;
mod scores;
mod serving;
mod translator;

use actix_web::web::Data;
use bytes::Bytes;
pub use changes::{Change, Finish, Item, Progress, Usage};
use fitting::Fitting;
pub use translator::Translator;

use super::Engine;
use crate::{
    answer::{Answer, Caller, Chunk, Failure, Frame, code},
    base::{
        budget::{self, Claim},
        offload,
        telemetry::Record,
    },
    http::{
        Core,
        body::{Body, MEMORY},
    },
};

/// Of changes. A backlog goes on in parts, so that it keeps the thread from nothing else.
const MAX_BATCH: usize = 256;

#[derive(Clone)]
pub struct Chat {
    pub core: Data<Core>,
    pub engine: Engine,
}

/// An answer, read as changes. Dropping it cancels the chat.
pub struct Translation {
    answer: Answer,
    pub translator: Translator,
    /// Of the chunks that the translator is holding back.
    held_resume: String,
    record: Record,
    /// It came behind progress that had to be given first.
    failure: Option<Box<Failure>>,
}

impl Chat {
    /// Counts a chat's body toward the budget, in place of the body that it was made from.
    pub fn body(&self, bytes: Bytes, mut claim: Claim) -> Result<Body, Failure> {
        claim.resize(bytes.len()).map_err(|_| self.core.refuse_for_lack_of(MEMORY))?;
        Ok(Body { bytes, claim })
    }

    /// With `may_truncate`, a chat that is too long loses its oldest turns.
    pub async fn ask(&self, body: Body, may_truncate: bool, caller: Caller) -> Result<Translation, Failure> {
        let (record, answer) = (caller.record.clone(), asking::ask(self.clone(), body, may_truncate, caller).await?);
        Ok(Translation { answer, translator: Translator::default(), held_resume: String::new(), record, failure: None })
    }

    /// Any engine says how long a prompt was once it has run the chat, so the body should ask for one token.
    pub async fn count(&self, Body { bytes, claim }: Body, caller: Caller) -> Result<u64, Failure> {
        let first = Body { bytes: bytes.clone(), claim: budget::REQUESTS.claim() };
        match self.engine.count(&self.core, first, caller.clone()).await {
            Ok(Some(count)) => return Ok(count),
            Err(failure) if !Fitting::may_help(&failure) => return Err(noted(failure, &caller.record)),
            _ => {}
        }
        caller.record.retry();
        match self.ask(Body { bytes, claim }, false, caller).await?.whole().await?.pop() {
            Some(Change::End(Some(usage))) => Ok(usage.input),
            _ => Err(Failure::new(code::ENGINE_ERROR, "the engine does not count tokens")),
        }
    }
}

impl Translation {
    /// It waits for as long as the request is held, and may be cancelled with no loss.
    pub async fn accepted(&mut self) -> Result<(), Failure> {
        self.answer.accepted().await.map_err(|failure| noted(failure, &self.record))
    }

    /// All that is waiting. Not to be called after the last change or an error. It may be cancelled with no loss.
    pub async fn next(&mut self) -> Result<Progress, Failure> {
        let mut progress = Progress::default();
        while self.failure.is_none() && !progress.is_last() && progress.changes.len() < MAX_BATCH {
            let frame = if progress == Progress::default() {
                Some(self.answer.next().await)
            } else {
                self.answer.next_ready().await
            };
            let Some(frame) = frame else { break };
            self.failure = self.take(frame, &mut progress).err().map(Box::new);
        }
        self.failure.take_if(|_| progress == Progress::default()).map_or(Ok(progress), |failure| Err(*failure))
    }

    pub async fn whole(&mut self) -> Result<Vec<Change>, Failure> {
        let response = self.answer.whole().await.map_err(|failure| noted(failure, &self.record))?;
        let size = if let Chunk::Json(json) = &response { json.len() } else { 0 };
        let translate = move || {
            let (mut translator, mut changes) = (Translator::default(), Vec::new());
            translator.take(response.into_content()?, &mut changes)?;
            translator.end(&mut changes).map(|()| changes)
        };
        offload::run_if_large(size, translate).await?.inspect_err(|failure| self.give_up(failure))
    }

    /// For an error that arises between the engine and the client.
    pub fn give_up(&self, failure: &Failure) {
        self.record.give_up(failure.fault, &failure.code);
    }

    fn take(&mut self, frame: Frame, progress: &mut Progress) -> Result<(), Failure> {
        let (translator, changes) = (&mut self.translator, &mut progress.changes);
        let translated = match frame {
            Frame::Accepted(_) => Ok(()),
            Frame::Chunk { resume, chunk } => {
                let taken = chunk.map_or(Ok(()), |chunk| translator.take(chunk.into_content()?, changes));
                self.held_resume += &resume;
                if taken.is_ok() && !translator.is_holding() {
                    progress.resume += &self.held_resume;
                    self.held_resume.clear();
                }
                taken
            }
            Frame::End(Ok(())) => translator.end(changes),
            Frame::End(Err(failure)) => return Err(noted(*failure, &self.record)),
        };
        translated.inspect_err(|failure| self.give_up(failure))
    }
}

fn noted(failure: Failure, record: &Record) -> Failure {
    record.error(&failure.code);
    failure
}
