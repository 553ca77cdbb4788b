//! The I/O of a pod's trial. It runs beside the pod's requests, and none of them waits for it.

use std::time::{Duration, Instant};

use lastword_protocol::sse;
use reqwest::{
    RequestBuilder,
    header::{self, HeaderValue},
};

use super::{
    Endpoint, headers,
    upstream::{Decoded, Dialogue, Request, Response, Turn, is_unavailable, pool},
};

/// A trial's request may stand in a long queue.
pub const PATIENCE: Duration = Duration::from_secs(300);
/// The longest is a list of a few hundred token ids.
const MAX_RESPONSE_BYTES: usize = 1 << 20;

/// `None` if a request got no whole response.
pub async fn run<T>(endpoint: &Endpoint, mut trial: Dialogue<T>) -> Option<T> {
    loop {
        match trial.next_turn() {
            Turn::Over(verdict) => return Some(verdict),
            Turn::Send(request) => {
                if !matches!(send(endpoint, request).await, Some(Decoded::Answered)) {
                    return None;
                }
            }
        }
    }
}

/// With our own key, unless a client's is given.
pub fn request(endpoint: &Endpoint, path: &str, body: Vec<u8>, key: Option<&HeaderValue>) -> RequestBuilder {
    let request = endpoint.sockets.fresh.post(endpoint.address.join(path)).body(body);
    let request = request.header(header::CONTENT_TYPE, "application/json").header(header::USER_AGENT, "lastword-trial");
    endpoint.with_key(request, key)
}

/// The item that ended the response.
async fn send(endpoint: &Endpoint, Request { path, body, mut decoder, .. }: Request) -> Option<Decoded> {
    let (path, is_pool) = (path?, endpoint.server().is_some_and(|it| it.profile.capabilities.is_pool));
    let ask =
        async || (Instant::now(), request(endpoint, path, body.concat(), None).timeout(PATIENCE).send().await.ok());
    let (mut sent_at, mut response) = ask().await;
    // One pod that is down must not close a way for them all.
    for _ in 1..if is_pool { pool::TRIES } else { 1 } {
        if pool::is_worth_another_try(response.as_ref()?.status(), sent_at) {
            (sent_at, response) = ask().await;
        }
    }
    let mut response = response?;
    if is_pool && is_unavailable(response.status()) {
        return None;
    }
    let (status, is_stream) = (response.status(), headers::has_type(response.headers(), "text/event-stream"));
    let (mut reader, mut whole) = (sse::Reader::default(), Vec::new());
    while let Some(bytes) = response.chunk().await.ok()?.filter(|_| whole.len() < MAX_RESPONSE_BYTES) {
        whole.extend_from_slice(&bytes);
        reader.push(&bytes);
        while let Some(event) = reader.next_event().filter(|_| is_stream) {
            match decoder.decode(event, &mut Vec::new()).ok()? {
                Decoded::Nothing | Decoded::CatchingUp | Decoded::Tail(_) => {}
                last => return Some(last),
            }
        }
    }
    // A stream that just stops is a server that has gone.
    (!is_stream)
        .then(|| decoder.read_whole(Response { status, headers: Default::default(), body: whole.into() }).ok())?
}
