//! Sends a large response in slices. actix copies each item of a body whole, on the thread that serves probes and
//! streams.

use std::convert::Infallible;

use actix_web::{HttpResponse, HttpResponseBuilder, body::SizedStream};
use bytes::Bytes;
use futures_util::stream;
use reqwest::header::HeaderMap;

use super::error;

const SLICE: usize = 64 << 10;

pub fn json(mut response: HttpResponseBuilder, body: Bytes) -> HttpResponse {
    response.content_type("application/json");
    bytes(response, body)
}

/// With no headers of an engine's, the body is JSON.
pub fn passed(status: u16, headers: &HeaderMap, body: Bytes) -> HttpResponse {
    let response = error::response(status, Some(headers));
    if headers.is_empty() && !body.is_empty() { json(response, body) } else { bytes(response, body) }
}

fn bytes(mut response: HttpResponseBuilder, mut body: Bytes) -> HttpResponse {
    if body.len() <= SLICE {
        return response.body(body);
    }
    let length = body.len() as u64;
    let slices = std::iter::from_fn(move || (!body.is_empty()).then(|| take_slice(&mut body)));
    response.body(SizedStream::new(length, stream::iter(slices.map(Ok::<_, Infallible>))))
}

/// Between slices actix writes to the socket, and tokio then gives other connections their turns.
pub fn take_slice(rest: &mut Bytes) -> Bytes {
    rest.split_to(rest.len().min(SLICE))
}
