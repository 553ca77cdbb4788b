//! A response of server-sent events, kept alive while it has nothing to say.

use std::{convert::Infallible, time::Duration};

use actix_web::{HttpResponse, HttpResponseBuilder, http::header};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;
use tokio::time::{Instant, MissedTickBehavior, interval_at};

/// A stream is never silent for more than twice this. Envoy's default timeout is 15 s.
const HEARTBEAT: Duration = Duration::from_secs(5);
const COMMENT: &[u8] = b": keep-alive\n\n";
pub const DONE: &[u8] = b"data: [DONE]\n\n";

pub fn event(out: &mut Vec<u8>, data: &impl Serialize) {
    out.extend(b"data: ");
    serde_json::to_writer(&mut *out, data).expect("events hold only plain data");
    out.extend(b"\n\n");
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
        .content_type("text/event-stream")
        .insert_header((header::CACHE_CONTROL, "no-cache"))
        .insert_header(("X-Accel-Buffering", "no"))
        // These headers leave before a drain can be foreseen, and a pooled connection would outlive the pod's endpoint.
        .force_close()
        .streaming(body)
}
