//! Carries a generation to its client, whole or as events.

use actix_web::{HttpResponse, HttpResponseBuilder};
use futures_util::stream;

use super::reply::Reply;
use crate::{
    actors::request::{Generation, Interruption, Output},
    http::{error::ApiError, sse},
    pod::Cut,
};

/// How much that is already waiting goes out in one write.
const BATCH_BYTES: usize = 16 << 10;

pub async fn whole(
    mut response: HttpResponseBuilder,
    mut generation: Generation,
    mut reply: Reply,
) -> Result<HttpResponse, ApiError> {
    loop {
        match generation.next().await {
            Output::Piece(piece) => reply.take_in(piece, false, &mut Vec::new()),
            Output::End(Ok(())) => return Ok(response.json(reply.whole())),
            Output::End(Err(why)) => return Err(error(why, &reply)),
        }
    }
}

/// `resumable` callers get the resume string piece by piece.
pub fn events(response: HttpResponseBuilder, generation: Generation, reply: Reply, resumable: bool) -> HttpResponse {
    let events = stream::unfold(Some((generation, reply)), move |state| async move {
        let (mut generation, mut reply) = state?;
        let mut out = Vec::with_capacity(256);
        while out.len() < BATCH_BYTES {
            let output = if out.is_empty() { Some(generation.next().await) } else { generation.next_ready() };
            match output {
                Some(Output::Piece(piece)) => reply.take_in(piece, resumable, &mut out),
                Some(Output::End(end)) => {
                    match end {
                        Ok(()) => reply.end_events(&mut out),
                        Err(why) => {
                            let error = error(why, &reply);
                            sse::error(&mut out, error.status, &error.to_json().to_string(), resumable);
                        }
                    }
                    return Some((out.into(), None));
                }
                None => break,
            }
        }
        Some((out.into(), Some((generation, reply))))
    });
    sse::respond(response, events)
}

fn error(why: Interruption, reply: &Reply) -> ApiError {
    let resume = matches!(why, Interruption::Cut(cut) if cut != Cut::Poison);
    ApiError { resume: resume.then(|| reply.resume_string().into()), ..why.into() }
}
