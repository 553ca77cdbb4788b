//! HTTP/2 connections, which are told to go elsewhere once the process is leaving.
//!
//! They are hyper's, since actix sends GOAWAY only as it stops, and does not notice a request that its client has reset.

use std::{
    cell::Cell,
    convert::Infallible,
    error::Error,
    io,
    net::SocketAddr,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, ready},
    time::Duration,
};

use actix_http::{
    BoxedPayloadStream, Payload, Version,
    body::{BodySize, BoxBody, MessageBody},
    error::PayloadError,
    header::{self, HeaderName, HeaderValue},
};
use bytes::{Buf, Bytes};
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
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::{Instant, sleep, timeout},
};

use super::{Core, accepting::Socket, connections::Permit, listeners::STALLED_PEER};

/// Also the least time that a connection is served, so that a client with nowhere else to go gets its calls through.
const LOOK_EVERY: Duration = Duration::from_millis(200);
const FAREWELL: Duration = Duration::from_secs(5);
const MAX_CALLS_ON_A_CONNECTION: u32 = 10_000;
/// Of a response whose client is not reading.
const MAX_UNSENT_BYTES: usize = 64 << 10;
const LOOKS_AT_A_STALL: u32 = 10;

tokio::task_local! {
    /// How often the stream's last piece has been found unsent. `None` while hyper waits for a piece.
    static UNSENT: Cell<Option<u32>>;
}

#[derive(Clone)]
struct ThisThread;

/// It notes when it ends, since the last of its response is then still on its way.
struct OpenRequest(Rc<Cell<Option<Instant>>>);

/// An empty tail for each piece of a response, which is dropped once hyper has had the window to write the piece.
#[derive(Clone)]
struct Unwritten(#[expect(dead_code, reason = "held to be counted")] Rc<()>);

pub struct ResponseBody {
    body: BoxBody,
    /// A large piece goes out in parts, so that a slow reader is seen to make progress.
    rest: Bytes,
    _permit: Rc<Permit>,
}

/// It is closed once the process leaves, or `must_go` says so. That is told whether it has no request.
pub async fn serve<F, B>(
    mut socket: Socket,
    core: &Core,
    must_go: impl Fn(bool) -> bool,
    answer: impl Fn(Request<Incoming>) -> F,
) where
    F: Future<Output = Response<B>> + 'static,
    B: Body<Error: Error + Send + Sync> + 'static,
{
    let (ended_at, unwritten) = (Rc::new(Cell::new(None)), Rc::new(()));
    let is_idle = || Rc::strong_count(&ended_at) == 1;
    let may_be_reading = || ended_at.get().is_some_and(|at: Instant| at.elapsed() < STALLED_PEER);
    let service = service_fn(|request| {
        let (response, open) = (answer(request), OpenRequest(ended_at.clone()));
        let counted = Unwritten(unwritten.clone());
        let hold = move |frame: Frame<B::Data>| (frame.map_data(|data| data.chain(counted.clone())), &open).0;
        async move { Ok::<_, Infallible>(response.await.map(|body| body.map_frame(hold))) }
    });
    let mut builder = http2::Builder::new(ThisThread);
    // A held call's body is not read, and must not use up the window of the whole connection.
    builder.max_concurrent_streams(MAX_CALLS_ON_A_CONNECTION).initial_connection_window_size(64 << 20);
    // Calls whose deadlines pass while we are stalled are no attack, and must not end the others.
    builder.max_pending_accept_reset_streams(MAX_CALLS_ON_A_CONNECTION as usize);
    // hyper counts malformed requests over a connection's whole life, and a proxy sends many clients' on one.
    builder.max_local_error_reset_streams(None);
    // As large as over HTTP/1.1.
    builder.max_header_list_size(128 << 10).max_send_buf_size(MAX_UNSENT_BYTES);
    let mut connection = builder.serve_connection(TokioIo::new(&mut socket), service);
    while timeout(LOOK_EVERY, &mut connection).await.is_err() {
        if must_go(is_idle())
            || core.board.read(|pod| pod.phase != Phase::Serving || pod.unready == Some(Refusal::Draining))
        {
            Pin::new(&mut connection).graceful_shutdown();
            // A peer may never answer the GOAWAY, or never have finished its greeting.
            let is_over = || is_idle() && (Rc::strong_count(&unwritten) == 1 || !may_be_reading());
            while timeout(FAREWELL, &mut connection).await.is_err() && !is_over() {}
            break;
        }
    }
    drop(connection);
    if may_be_reading() {
        close(socket).await;
    }
}

/// Waits for the client to close its end. One that is still reading sends window updates, and the kernel would answer
/// those to a closed socket with a reset, which discards what it has yet to send.
async fn close(mut socket: Socket) {
    let _ = timeout(FAREWELL, socket.shutdown()).await;
    while let Ok(Ok(1..)) = timeout(FAREWELL, socket.read(&mut [0; 256])).await {}
}

impl Buf for Unwritten {
    fn remaining(&self) -> usize {
        0
    }

    fn chunk(&self) -> &[u8] {
        &[]
    }

    fn advance(&mut self, _: usize) {}
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        self.0.set(Some(Instant::now()));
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
        UNSENT.with(|looks| looks.set(None));
        if self.rest.is_empty() {
            let Some(next) = ready!(Pin::new(&mut self.body).poll_next(cx)) else { return Poll::Ready(None) };
            self.rest = next.map_err(|_| io::ErrorKind::ConnectionAborted)?;
        }
        UNSENT.with(|looks| looks.set(Some(0)));
        let length = self.rest.len().min(MAX_UNSENT_BYTES);
        Poll::Ready(Some(Ok(Frame::data(self.rest.split_to(length)))))
    }
}

impl<F: Future + 'static> Executor<F> for ThisThread {
    /// Each stream is a task, and is reset if that is dropped.
    fn execute(&self, task: F) {
        let watched = async {
            tokio::select! { biased; _ = task => {}, () = stall() => {} }
        };
        actix::spawn(UNSENT.scope(Cell::new(None), watched));
    }
}

/// Ends once the stream's reader has granted no window for `STALLED_PEER`. The kernel sees only whole connections.
async fn stall() {
    while UNSENT.with(Cell::get).is_none_or(|looks| looks <= LOOKS_AT_A_STALL) {
        sleep(STALLED_PEER / LOOKS_AT_A_STALL).await;
        UNSENT.with(|looks| looks.update(|it| it.map(|looks| looks + 1)));
    }
}
