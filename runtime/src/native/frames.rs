//! Turns a generation into frames. The request's claim on memory lasts until the last of them is sent.

use std::sync::Arc;

use futures_util::{Stream, StreamExt, stream};
use lastword_policy::outcome::Fault;

use super::{
    actors::generation::{Generation, Output},
    writer::Writer,
};
use crate::{
    answer::{Chunk, Failure, Frame, Head, code},
    base::{budget::Claim, offload},
};

pub fn of(
    head: Box<Head>,
    generation: Generation,
    writer: Writer,
    claim: Arc<Claim>,
    only_warm_up: bool,
) -> impl Stream<Item = Frame> {
    // The writer is gone once it has written the last chunk. The generation stays, since its drop ends the request.
    let frames = stream::unfold(Box::new((generation, Some(writer))), move |mut state| async move {
        let (generation, slot) = &mut *state;
        let frame = loop {
            let Some(writer) = slot else { break Frame::End(Ok(())) };
            match generation.next().await {
                Output::Piece(piece) => {
                    if let Some(frame) = writer.take_in(piece) {
                        break frame;
                    }
                }
                Output::PromptScores(choice, scores) => writer.take_in_scores(choice, scores),
                Output::End(Ok(())) if only_warm_up => *slot = None,
                // Boxed, because every stream would otherwise keep room for it from the start.
                Output::End(Ok(())) => break Box::pin(last_chunk(slot.take()?)).await,
                Output::End(Err(mut failure)) => {
                    // Those would end the same way anywhere else.
                    let may_go_on = failure.fault != Fault::Client && !failure.is(code::WORKER_CRASHED);
                    failure.resume = may_go_on.then(|| writer.resume_string().into());
                    break Frame::End(Err(failure));
                }
            }
        };
        Some((frame, state))
    });
    stream::iter([Frame::Accepted(head)]).chain(frames).map(move |frame| match frame {
        Frame::Chunk { resume, chunk: Some(Chunk::Json(json)) } if json.len() > offload::SMALL => {
            Frame::Chunk { resume, chunk: Some(Chunk::Json(claim.clone().share_with(json))) }
        }
        frame => frame,
    })
}

async fn last_chunk(mut writer: Writer) -> Frame {
    match offload::run_if_large(writer.bytes(), move || writer.last_chunk()).await {
        Ok(chunk) => Frame::Chunk { resume: String::new(), chunk },
        Err(panic) => Frame::End(Err(Failure::from(panic).into())),
    }
}
