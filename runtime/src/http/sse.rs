//! A response of server-sent events, kept alive while it has nothing to say.

use std::{convert::Infallible, time::Duration};

use actix_web::{
    HttpRequest, HttpResponse, HttpResponseBuilder,
    http::{StatusCode, header},
};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;
use tokio::time::{Instant, MissedTickBehavior, interval_at};

use crate::resume;

/// A stream is never silent for more than twice this. Envoy's default timeout is 15 s.
const HEARTBEAT: Duration = Duration::from_secs(5);
const COMMENT: &[u8] = b": keep-alive\n\n";
pub const TYPE: &str = "text/event-stream";
pub const DONE: &[u8] = b"data: [DONE]\n\n";

pub fn event(out: &mut Vec<u8>, data: &impl Serialize) {
    out.extend(b"data: ");
    serde_json::to_writer(&mut *out, data).expect("events hold only plain data");
    out.extend(b"\n\n");
}

/// One line of an event.
pub fn field<'a>(out: &'a mut Vec<u8>, name: &str, value: &str) -> &'a mut Vec<u8> {
    [name, ": ", value, "\n"].iter().for_each(|part| out.extend(part.as_bytes()));
    out
}

pub fn error(out: &mut Vec<u8>, status: StatusCode, json: &str, resumable: bool) {
    if resumable {
        field(out, resume::STATUS_FIELD, status.as_str());
    }
    field(out, "data", json).push(b'\n');
}

/// Whether the caller wants its resume string piece by piece, and whether it takes events for that even when the
/// answer itself is to come whole.
pub fn wishes(request: &HttpRequest) -> (bool, bool) {
    let text = |name: &str| request.headers().get(name).and_then(|value| value.to_str().ok());
    let resumable = text(resume::HEADER).is_some_and(|value| !["", "0", "false"].contains(&value));
    (resumable, resumable && text("accept") == Some(TYPE))
}

/// The stream has no error item, because one would discard what is buffered: an error goes out as an event.
pub fn respond(mut response: HttpResponseBuilder, events: impl Stream<Item = Bytes> + 'static) -> HttpResponse {
    let mut ticks = interval_at(Instant::now() + HEARTBEAT, HEARTBEAT);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let body = stream::unfold((Box::pin(events), ticks, false), |(mut events, mut ticks, mut spoke)| async move {
        loop {
            tokio::select! {
                biased;
                bytes = events.next() => return Some((Ok::<_, Infallible>(bytes?), (events, ticks, true))),
                _ = ticks.tick() => if !std::mem::take(&mut spoke) {
                    return Some((Ok(Bytes::from_static(COMMENT)), (events, ticks, false)));
                },
            }
        }
    });
    response
        .content_type(TYPE)
        .insert_header((header::CACHE_CONTROL, "no-cache"))
        .insert_header(("X-Accel-Buffering", "no"))
        // These headers leave before a drain can be foreseen, and a pooled connection would outlive the pod's endpoint.
        .force_close()
        .streaming(body)
}
