//! Carries a generation to its client, whole or as events.

use actix_web::{HttpResponse, HttpResponseBuilder};
use futures_util::stream;

use super::writer::Writer;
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
    mut writer: Writer,
) -> Result<HttpResponse, ApiError> {
    loop {
        match generation.next().await {
            Output::Piece(piece) => writer.take_in(piece, false, &mut Vec::new()),
            Output::End(Ok(())) => return Ok(response.json(writer.whole())),
            Output::End(Err(why)) => return Err(error(why, &writer)),
        }
    }
}

/// `resumable` callers get the resume string piece by piece.
pub fn events(response: HttpResponseBuilder, generation: Generation, writer: Writer, resumable: bool) -> HttpResponse {
    let events = stream::unfold(Some((generation, writer)), move |state| async move {
        let (mut generation, mut writer) = state?;
        let mut out = Vec::with_capacity(256);
        while out.len() < BATCH_BYTES {
            let output = if out.is_empty() { Some(generation.next().await) } else { generation.next_ready() };
            match output {
                Some(Output::Piece(piece)) => writer.take_in(piece, resumable, &mut out),
                Some(Output::End(end)) => {
                    match end {
                        Ok(()) => writer.end_events(&mut out),
                        Err(why) => {
                            let error = error(why, &writer);
                            sse::error(&mut out, error.status, &error.to_json().to_string(), resumable);
                        }
                    }
                    return Some((out.into(), None));
                }
                None => break,
            }
        }
        Some((out.into(), Some((generation, writer))))
    });
    sse::respond(response, events)
}

fn error(why: Interruption, writer: &Writer) -> ApiError {
    let resume = matches!(why, Interruption::Cut(cut) if cut != Cut::Poison);
    ApiError { resume: resume.then(|| writer.resume_string().into()), ..why.into() }
}
