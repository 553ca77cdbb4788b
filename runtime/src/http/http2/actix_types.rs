//! Requests and responses between hyper and actix, which have different releases of the same types.

use std::{
    io,
    net::SocketAddr,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
};

use actix_http::{
    BoxedPayloadStream, Payload, Version,
    body::{BodySize, BoxBody, MessageBody},
    error::PayloadError,
    header::{self, HeaderName, HeaderValue},
};
use bytes::Bytes;
use futures_util::TryStreamExt;
use http_body_util::BodyExt;
use hyper::{
    Request, Response,
    body::{Body, Frame, Incoming},
};

use super::{MAX_UNSENT_BYTES, stall};
use crate::http::connections::Permit;

pub struct ResponseBody {
    body: BoxBody,
    /// A large piece goes out in parts, so that a slow reader is seen to make progress.
    rest: Bytes,
    _permit: Rc<Permit>,
}

pub fn request_for_actix(request: Request<Incoming>, peer: Option<SocketAddr>) -> Option<actix_http::Request> {
    let (given, body) = request.into_parts();
    let payload: BoxedPayloadStream =
        Box::pin(body.into_data_stream().map_err(|it| PayloadError::Io(io::Error::other(it))));
    let mut request = actix_http::Request::with_payload(Payload::from(payload));
    let head = request.head_mut();
    (head.version, head.peer_addr) = (Version::HTTP_2, peer);
    head.method = given.method.as_str().parse().ok()?;
    head.uri = given.uri.path_and_query()?.as_str().parse().ok()?;
    for (name, value) in given.headers.iter().filter(|(name, _)| *name != "cookie") {
        head.headers.append(HeaderName::try_from(name.as_str()).ok()?, HeaderValue::from_bytes(value.as_bytes()).ok()?);
    }
    // HTTP/2 gives each cookie a header of its own, and HTTP/1.1 allows only one.
    let cookies: Vec<_> = given.headers.get_all("cookie").iter().map(|it| it.as_bytes()).collect();
    if !cookies.is_empty() {
        head.headers.insert(header::COOKIE, HeaderValue::from_bytes(&cookies.join(&b"; "[..])).ok()?);
    }
    if let Some(authority) = given.uri.authority() {
        head.headers.insert(header::HOST, authority.as_str().parse().ok()?);
    }
    Some(request)
}

pub fn response_for_hyper(
    response: actix_http::Response<BoxBody>,
    is_head: bool,
    permit: Rc<Permit>,
) -> Response<ResponseBody> {
    let mut builder = Response::builder().status(response.status().as_u16());
    for (name, value) in response.headers().iter().filter(|(name, _)| *name != header::CONTENT_LENGTH) {
        builder = builder.header(name.as_str(), value.as_bytes());
    }
    if let BodySize::Sized(length) = response.body().size() {
        builder = builder.header("content-length", length);
    }
    let body = if is_head { BoxBody::new(()) } else { response.into_body() };
    builder
        .body(ResponseBody { body, rest: Bytes::new(), _permit: permit })
        .expect("both libraries take the same heads")
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        stall::note_sent();
        if self.rest.is_empty() {
            let Some(next) = ready!(Pin::new(&mut self.body).poll_next(cx)) else { return Poll::Ready(None) };
            self.rest = next.map_err(|_| io::ErrorKind::ConnectionAborted)?;
        }
        stall::note_unsent();
        let length = self.rest.len().min(MAX_UNSENT_BYTES);
        Poll::Ready(Some(Ok(Frame::data(self.rest.split_to(length)))))
    }
}
