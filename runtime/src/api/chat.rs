//! Writes an answer for a client of the OpenAI routes: whole, as events, or as the engine's own stream.

use std::{io, time::Duration};

use actix_web::HttpResponse;
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use reqwest::header::{CONTENT_TYPE, HeaderValue};

use crate::{
    answer::{Answer, Chunk, Failure, Frame, Shape},
    base::resume,
    http::{
        Core, error, large,
        sse::{self, BATCH_BYTES},
    },
    relay::headers,
};

/// An error in a body discards what actix has buffered, so the last bytes get this long to leave.
const LAST_BYTES: Duration = Duration::from_millis(100);

struct EventWriter {
    /// `None` once it has ended.
    answer: Option<Answer>,
    wants_resume: bool,
    /// The rest of an event that is too large to copy, last part first.
    parts: Vec<Bytes>,
}

pub async fn respond(core: &Core, mut answer: Answer, wants_resume: bool) -> Result<HttpResponse, Failure> {
    // Comments cannot keep any other connection alive: they would settle its status, and an error would pass for a success.
    let mut response = if answer.shape == Shape::Events {
        sse::unless_held(answer.accepted()).await?;
        let response = error::response(200, Some(&std::mem::take(&mut answer.head.headers)));
        sse::respond(response, events(answer, wants_resume))
    } else if answer.accepted().await.map(|()| answer.shape == Shape::Passed && answer.head.is_stream)? {
        passed_stream(answer)
    } else {
        let body = answer.whole().await?.into_json();
        if answer.head.is_stream {
            // It was built from the engine's stream, whose headers it keeps.
            answer.head.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        }
        large::passed(answer.head.status, &answer.head.headers, body)
    };
    if let Some(model) = core.fingerprint.get().and_then(|model| model.parse().ok()) {
        response.headers_mut().insert(resume::MODEL_HEADER.parse().expect("it is a name"), model);
    }
    Ok(response)
}

pub fn events(answer: Answer, wants_resume: bool) -> impl Stream<Item = Bytes> {
    let writer = EventWriter { answer: Some(answer), wants_resume, parts: Vec::new() };
    stream::unfold(writer, async |mut writer| Some((writer.next().await?, writer)))
}

impl EventWriter {
    /// The events that are waiting, and at least one.
    async fn next(&mut self) -> Option<Bytes> {
        if let Some(part) = self.parts.pop() {
            return Some(part);
        }
        let (mut next, mut out) = (Some(self.answer.as_mut()?.next().await), Vec::with_capacity(384));
        while let Some(frame) = next {
            self.write(frame, &mut out);
            if out.len() >= BATCH_BYTES {
                // A backlog for a fast reader would otherwise keep the thread from probes and other streams.
                tokio::task::yield_now().await;
                break;
            }
            let Some(answer) = self.answer.as_mut().filter(|_| self.parts.is_empty()) else { break };
            next = answer.next_ready().await;
        }
        Some(out.into())
    }

    fn write(&mut self, frame: Frame, out: &mut Vec<u8>) {
        match frame {
            Frame::Accepted(_) => {}
            Frame::Chunk { resume, chunk } => {
                let shows_resume = self.wants_resume && !resume.is_empty();
                if shows_resume {
                    sse::field(out, resume::FIELD, resume.as_bytes());
                }
                match chunk.map(Chunk::into_json) {
                    Some(json) if json.len() > BATCH_BYTES && !json.contains(&b'\n') => {
                        out.extend(b"data: ");
                        self.parts = vec!["\n\n".into(), json];
                    }
                    Some(json) => sse::data_event(out, &json),
                    None if shows_resume => out.push(b'\n'),
                    None => {}
                }
            }
            Frame::End(end) => {
                self.answer = None;
                let Err(failure) = end else { return out.extend(sse::DONE) };
                if self.wants_resume {
                    sse::field(out, resume::STATUS_FIELD, failure.status.to_string().as_bytes());
                }
                sse::data_event(out, &failure.to_event_data());
            }
        }
    }
}

/// Its format is not ours, so only a broken connection is sure to tell the client of a cut.
fn passed_stream(answer: Answer) -> HttpResponse {
    let mut response = error::response(200, Some(&answer.head.headers));
    let has_events = headers::has_type(&answer.head.headers, sse::TYPE);
    let parts = stream::unfold(Some(answer), move |answer| async move {
        let Some(mut answer) = answer else {
            tokio::time::sleep(LAST_BYTES).await;
            return Some((Err(io::Error::from(io::ErrorKind::ConnectionAborted)), None));
        };
        Some(match answer.next().await {
            Frame::Chunk { chunk: Some(chunk), .. } => (Ok(chunk.into_json()), Some(answer)),
            Frame::Accepted(_) | Frame::Chunk { .. } => (Ok(Bytes::new()), Some(answer)),
            Frame::End(Ok(())) => return None,
            Frame::End(Err(_)) if !has_events => (Ok(Bytes::new()), None),
            Frame::End(Err(failure)) => {
                (Ok([&b"\n\nevent: error\ndata: "[..], &failure.to_event_data(), b"\n\n"].concat().into()), None)
            }
        })
    });
    let parts = parts.filter(|part| std::future::ready(!part.as_ref().is_ok_and(Bytes::is_empty)));
    response.insert_header(("X-Accel-Buffering", "no")).force_close().streaming(parts)
}
