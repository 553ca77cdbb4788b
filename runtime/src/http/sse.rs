//! A response of server-sent events, kept alive while it has nothing to say.

use std::{
    convert::Infallible,
    task::{Poll, ready},
    time::Duration,
};

use actix_web::{HttpResponse, HttpResponseBuilder, http::header};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use serde::Serialize;
use tokio::time::{Instant, MissedTickBehavior, interval_at};

use super::large;
use crate::base::doorbell::Doorbell;

/// A stream is never silent for more than twice this. Envoy's default timeout is 15 s.
const HEARTBEAT: Duration = Duration::from_secs(5);
/// A stream's status waits this long for an engine's. Then it is 200, so that comments can keep the connection alive.
const EARLY_200: Duration = Duration::from_secs(5);
/// How much that is already waiting goes out in one write.
pub const BATCH_BYTES: usize = 16 << 10;
const COMMENT: &[u8] = b": keep-alive\n\n";
pub const TYPE: &str = "text/event-stream";
pub const DONE: &[u8] = b"data: [DONE]\n\n";

pub fn named_event(out: &mut Vec<u8>, name: &str, data: &impl Serialize) {
    field(out, "event", name.as_bytes());
    out.extend(b"data: ");
    serde_json::to_writer(&mut *out, data).expect("events hold only plain data");
    out.extend(b"\n\n");
}

/// One field of an event. A value of several lines takes a line of the event for each.
pub fn field(out: &mut Vec<u8>, name: &str, value: &[u8]) {
    let mut start = 0;
    for end in memchr::memchr_iter(b'\n', value).chain([value.len()]) {
        let line = &value[std::mem::replace(&mut start, end + 1)..end];
        for part in [name.as_bytes(), b": ", line.strip_suffix(b"\r").unwrap_or(line), b"\n"] {
            out.extend(part);
        }
    }
}

pub fn data_event(out: &mut Vec<u8>, data: &[u8]) {
    field(out, "data", data);
    out.push(b'\n');
}

/// `None` if the request is still held when its stream has to begin. A refusal then goes out as an event.
pub async fn unless_held<T, E>(accepted: impl Future<Output = Result<T, E>>) -> Result<Option<T>, E> {
    tokio::time::timeout(EARLY_200, accepted).await.ok().transpose()
}

/// The stream has no error item, because one would discard what is buffered: an error goes out as an event.
pub fn respond(response: HttpResponseBuilder, events: impl Stream<Item = Bytes> + 'static) -> HttpResponse {
    respond_with(response, events, || Bytes::from_static(COMMENT))
}

/// For an API that has an event to keep a stream alive with. Some clients' idle timers do not count comments.
pub fn respond_with(
    mut response: HttpResponseBuilder,
    events: impl Stream<Item = Bytes> + 'static,
    keep_alive: impl Fn() -> Bytes + 'static,
) -> HttpResponse {
    let mut ticks = interval_at(Instant::now() + HEARTBEAT, HEARTBEAT);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut events, mut rest, mut spoke) = (Box::pin(events), Bytes::new(), false);
    let bell = Doorbell::default();
    let body = stream::poll_fn(move |cx| {
        while rest.is_empty() {
            match events.poll_next_unpin(cx) {
                Poll::Ready(None) => return Poll::Ready(None),
                // A token may give the client nothing, as in a tool call that is held back.
                Poll::Ready(Some(bytes)) => (spoke, rest) = (spoke || !bytes.is_empty(), bytes),
                Poll::Pending => {
                    ready!(bell.poll(cx, |cx| ticks.poll_tick(cx)));
                    if !spoke {
                        rest = keep_alive();
                    }
                    spoke = false;
                }
            }
        }
        Poll::Ready(Some(Ok::<_, Infallible>(large::take_slice(&mut rest))))
    });
    response
        .content_type(TYPE)
        .insert_header((header::CACHE_CONTROL, "no-cache"))
        .insert_header(("X-Accel-Buffering", "no"))
        // These headers leave before a drain can be foreseen, and a pooled connection would outlive the pod's endpoint.
        .force_close()
        .streaming(body)
}

#[cfg(test)]
mod tests {
    use actix_web::body::to_bytes;

    use super::*;

    #[test]
    fn tokens_that_give_the_client_nothing_do_not_stop_the_keep_alives() {
        let nothing = stream::iter(0..11).then(|_| tokio::time::sleep(HEARTBEAT / 10)).map(|()| Bytes::new());
        let body =
            actix::System::new().block_on(async { to_bytes(respond(HttpResponse::Ok(), nothing).into_body()).await });
        assert!(body.unwrap().starts_with(COMMENT));
    }
}
