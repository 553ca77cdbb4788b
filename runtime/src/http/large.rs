//! Sends a large response in slices. actix copies each item of a body whole, on the thread that serves probes and streams.

use std::convert::Infallible;

use actix_web::{HttpResponse, HttpResponseBuilder, body::SizedStream};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};

pub const SLICE: usize = 64 << 10;

pub fn json(mut response: HttpResponseBuilder, body: Bytes) -> HttpResponse {
    response.content_type("application/json");
    if body.len() <= SLICE {
        return response.body(body);
    }
    response.body(SizedStream::new(body.len() as u64, slices(body).map(Ok::<_, Infallible>)))
}

fn slices(rest: Bytes) -> impl Stream<Item = Bytes> {
    stream::unfold(rest, async |mut rest| Some((next_slice(&mut rest).await?, rest)))
}

pub async fn next_slice(rest: &mut Bytes) -> Option<Bytes> {
    if rest.len() > SLICE {
        // A fast reader would otherwise keep the thread to itself.
        tokio::task::yield_now().await;
        return Some(rest.split_to(SLICE));
    }
    Some(std::mem::take(rest)).filter(|last| !last.is_empty())
}
