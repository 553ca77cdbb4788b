//! Carries a generation to its client, whole or as events. The request's claim on memory lasts until it is sent.

use std::sync::Arc;

use actix_web::{HttpResponse, HttpResponseBuilder};
use bytes::Bytes;
use futures_util::{StreamExt, stream};

use super::{
    actors::generation::{Generation, Interruption, Output},
    writer::Writer,
};
use crate::{
    answer::caller::Caller,
    base::{budget::Claim, offload},
    http::{error::ApiError, large, sse},
};

/// How much that is already waiting goes out in one write.
const BATCH_BYTES: usize = 16 << 10;

pub async fn whole(
    response: HttpResponseBuilder,
    mut generation: Generation,
    mut writer: Writer,
    claim: Arc<Claim>,
) -> Result<HttpResponse, ApiError> {
    loop {
        match generation.next().await {
            Output::Piece(piece) => writer.take_in(piece, false, &mut Vec::new()),
            Output::PromptScores(choice, scores) => writer.take_in_scores(choice, scores),
            Output::End(Ok(())) => break,
            Output::End(Err(why)) => return Err(error(why, &writer)),
        }
    }
    let json = offload::run_if_large(writer.bytes(), move || Box::<str>::from(writer.whole()).into_string()).await?;
    Ok(large::json(response, claim.share_with(json.into())))
}

pub fn events(
    response: HttpResponseBuilder,
    generation: Generation,
    writer: Writer,
    caller: Caller,
    claim: Arc<Claim>,
) -> HttpResponse {
    let events = stream::unfold(Some((generation, writer)), move |state| async move {
        let (mut generation, mut writer) = state?;
        let mut out = Vec::with_capacity(256);
        let mut output = Some(generation.next().await);
        while let Some(next) = output {
            match next {
                Output::Piece(piece) => writer.take_in(piece, caller.resumable, &mut out),
                Output::PromptScores(choice, scores) => writer.take_in_scores(choice, scores),
                // Boxed, because every stream would otherwise keep room for it from the start.
                Output::End(end) => return Some((Box::pin(last_events(out, end, writer, caller)).await, None)),
            }
            if out.len() >= BATCH_BYTES {
                // A backlog for a fast reader would otherwise keep the thread from probes and other streams.
                tokio::task::yield_now().await;
                break;
            }
            output = generation.next_ready();
        }
        Some((out.into(), Some((generation, writer))))
    });
    let claimed = move |bytes: Bytes| if bytes.len() > BATCH_BYTES { claim.clone().share_with(bytes) } else { bytes };
    sse::respond(response, events.map(claimed))
}

async fn last_events(mut out: Vec<u8>, end: Result<(), Interruption>, mut writer: Writer, caller: Caller) -> Bytes {
    let size = writer.bytes();
    let write = move || {
        match end {
            Ok(()) if caller.only_warm_up => out.extend(sse::DONE),
            Ok(()) => writer.end_events(&mut out),
            Err(why) => {
                let error = error(why, &writer);
                caller.error_event(&mut out, error.status, error.to_json().to_string().as_bytes());
            }
        }
        out
    };
    let written = offload::run_if_large(size, write).await.unwrap_or_else(|panic| {
        let (error, mut out) = (ApiError::from(panic), Vec::new());
        caller.error_event(&mut out, error.status, error.to_json().to_string().as_bytes());
        out
    });
    written.into()
}

fn error(why: Interruption, writer: &Writer) -> ApiError {
    let resume = (!why.is_requests_fault()).then(|| writer.resume_string().into());
    ApiError { resume, ..why.into() }
}
