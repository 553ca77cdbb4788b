//! HTTP/2 connections, which are told to go elsewhere once the process is leaving.
//!
//! They are hyper's, since actix sends GOAWAY only as it stops, and does not notice a request that its client has reset.

use std::{
    convert::Infallible,
    error::Error,
    io,
    net::SocketAddr,
    pin::{Pin, pin},
    rc::Rc,
    task::{Context, Poll},
    time::Duration,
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
    rt::Executor,
    server::conn::http2,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use lastword_policy::pod::{Phase, Refusal};
use tokio::time::timeout;

use super::{Core, accepting::Socket, connections::Permit};

/// Also the least time that a connection is served, so that a client with nowhere else to go gets its calls through.
const LOOK_EVERY: Duration = Duration::from_millis(200);
const FAREWELL: Duration = Duration::from_secs(5);
const MAX_CALLS_ON_A_CONNECTION: u32 = 10_000;
/// Of a response whose client is not reading.
const MAX_UNSENT_BYTES: usize = 64 << 10;

#[derive(Clone)]
struct ThisThread;

pub struct ResponseBody(BoxBody, #[expect(dead_code, reason = "held to be dropped")] Rc<Permit>);

/// It is closed once the process leaves, or `must_go` says so. That is told whether it has no request.
pub async fn serve<F, B>(
    socket: Socket,
    core: &Core,
    must_go: impl Fn(bool) -> bool,
    answer: impl Fn(Request<Incoming>) -> F,
) where
    F: Future<Output = Response<B>> + 'static,
    B: Body<Error: Error + Send + Sync> + 'static,
{
    // Each open request has a copy.
    let requests = Rc::new(());
    let is_idle = || Rc::strong_count(&requests) == 1;
    let service = service_fn(|request| {
        let (response, open) = (answer(request), requests.clone());
        let hold = move |frame| (frame, &open).0;
        async move { Ok::<_, Infallible>(response.await.map(|body| body.map_frame(hold))) }
    });
    let mut builder = http2::Builder::new(ThisThread);
    // A held call's body is not read, and must not use up the window of the whole connection.
    builder.max_concurrent_streams(MAX_CALLS_ON_A_CONNECTION).initial_connection_window_size(64 << 20);
    // Calls whose deadlines pass while we are stalled are no attack, and must not end the others.
    builder.max_pending_accept_reset_streams(MAX_CALLS_ON_A_CONNECTION as usize);
    // As large as over HTTP/1.1.
    builder.max_header_list_size(128 << 10).max_send_buf_size(MAX_UNSENT_BYTES);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(socket), service));
    while timeout(LOOK_EVERY, &mut connection).await.is_err() {
        if must_go(is_idle())
            || core.board.read(|pod| pod.phase != Phase::Serving || pod.unready == Some(Refusal::Draining))
        {
            connection.as_mut().graceful_shutdown();
            // A peer may never answer the GOAWAY, or never have finished its greeting.
            let mut was_idle = is_idle();
            while timeout(FAREWELL, &mut connection).await.is_err()
                && !(std::mem::replace(&mut was_idle, is_idle()) && is_idle())
            {}
            return;
        }
    }
}

/// The two libraries have different releases of the same types.
pub fn request_for_actix(request: Request<Incoming>, peer: Option<SocketAddr>) -> Option<actix_http::Request> {
    let (given, body) = request.into_parts();
    let payload: BoxedPayloadStream =
        Box::pin(body.into_data_stream().map_err(|it| PayloadError::Io(io::Error::other(it))));
    let mut request = actix_http::Request::with_payload(Payload::from(payload));
    let head = request.head_mut();
    (head.version, head.peer_addr) = (Version::HTTP_2, peer);
    head.method = given.method.as_str().parse().ok()?;
    head.uri = given.uri.path_and_query()?.as_str().parse().ok()?;
    for (name, value) in &given.headers {
        head.headers.append(HeaderName::try_from(name.as_str()).ok()?, HeaderValue::from_bytes(value.as_bytes()).ok()?);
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
    builder.body(ResponseBody(body, permit)).expect("both libraries take the same heads")
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        let next = Pin::new(&mut self.0).poll_next(cx);
        next.map_ok(Frame::data).map_err(|_| io::ErrorKind::ConnectionAborted.into())
    }
}

impl<F: Future + 'static> Executor<F> for ThisThread {
    fn execute(&self, task: F) {
        actix::spawn(task);
    }
}
