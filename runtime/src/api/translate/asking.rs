//! Asks the engine for a chat, and asks again for as long as `fitting` can mend what it refuses.

use bytes::Bytes;
use futures_util::stream;

use super::{Chat, draft, fitting::Fitting};
use crate::{
    answer::{Answer, Caller, Failure, Frame},
    api::Engine,
    base::{
        budget::Claim,
        numbers::{self, Keep},
        offload,
    },
    http::body::Body,
};

struct Asking {
    chat: Chat,
    /// As it was translated. It is dropped once no refusal can come any more.
    request: Option<(Bytes, Caller)>,
    fitting: Fitting,
    /// What the first piece of the resume string has yet to be given.
    owes_prefix: bool,
}

/// A refusal that comes late, as after a hold, is mended just as one that comes at once.
pub async fn ask(chat: Chat, body: Body, may_truncate: bool, mut caller: Caller) -> Result<Answer, Failure> {
    caller.tries.get_or_insert_default();
    let bytes = body.claim.attach(body.bytes);
    let request = Some((bytes.clone(), caller.clone()));
    let mut asking = Asking { chat, request, fitting: Fitting::new(may_truncate), owes_prefix: true };
    let first = asking.resumed(bytes, caller.claim()).await?;
    let answer = match asking.chat.engine.chat(&asking.chat.core, first, caller).await {
        Ok(answer) => answer,
        Err(failure) => asking.again(failure).await?,
    };
    if matches!(asking.chat.engine, Engine::Native(_)) {
        // It has checked all of the request by now.
        asking.request = None;
    }
    let shape = answer.shape;
    let frames = stream::unfold(Box::new((asking, answer)), async |mut state| {
        let (asking, answer) = &mut *state;
        Some((asking.next(answer).await, state))
    });
    Ok(Answer::new(shape, frames))
}

impl Asking {
    async fn resumed(&mut self, bytes: Bytes, claim: Claim) -> Result<Body, Failure> {
        if !Fitting::may_be_named_in(&bytes) {
            // They are counted already.
            return Ok(Body { bytes, claim });
        }
        let size = bytes.len();
        let fit = move || {
            let mut chat = numbers::parse(&bytes, Keep::All).map_err(Failure::internal)?;
            Ok::<_, Failure>((Fitting::named_in(&mut chat), draft::to_bytes(&chat)))
        };
        let (fitting, bytes) = offload::run_if_large(size, fit).await??;
        if !fitting.prefix().is_empty() {
            (self.fitting, self.owes_prefix) = (fitting, false);
        }
        self.chat.body(bytes, claim)
    }

    async fn next(&mut self, answer: &mut Answer) -> Frame {
        loop {
            match answer.next().await {
                Frame::Chunk { mut resume, chunk } => {
                    self.request = None;
                    if !resume.is_empty() && std::mem::take(&mut self.owes_prefix) {
                        resume.insert_str(0, &self.fitting.prefix());
                    }
                    return Frame::Chunk { resume, chunk };
                }
                // Boxed, because every stream would otherwise keep room for it from the start.
                Frame::End(Err(failure)) => match Box::pin(self.again(*failure)).await {
                    Ok(other) => *answer = other,
                    Err(mut failure) => {
                        failure.resume = failure.resume.map(|resume| self.fitting.prefix() + &resume);
                        return Frame::End(Err(failure.into()));
                    }
                },
                frame => return frame,
            }
        }
    }

    async fn again(&mut self, mut failure: Failure) -> Result<Answer, Failure> {
        while let Some((bytes, caller)) = self.request.clone().filter(|_| Fitting::may_help(&failure)) {
            let (size, fitting) = (bytes.len(), self.fitting.clone());
            let fit = move || {
                let chat = numbers::parse(&bytes, Keep::All).ok();
                let fitted = chat.and_then(|chat| fitting.after(&failure, chat));
                fitted.map(|(fitting, chat)| (fitting, draft::to_bytes(&chat))).ok_or(failure)
            };
            let bytes;
            (self.fitting, bytes) = offload::run_if_large(size, fit).await??;
            caller.record.retry();
            let asked = async {
                let body = self.chat.body(bytes, caller.claim())?;
                self.chat.engine.chat(&self.chat.core, body, caller.clone()).await
            };
            match asked.await {
                Ok(answer) => return Ok(answer),
                Err(next) => failure = next,
            }
            // The client may have its 200 already, and no ticket is left to say how the request ended.
            caller.record.give_up(failure.fault, &failure.code);
        }
        Err(failure)
    }
}
