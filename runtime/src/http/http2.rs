//! HTTP/2 connections, which are told to go elsewhere once the process is leaving.
//!
//! They are hyper's, since actix sends GOAWAY only as it stops, and does not notice a request that its client has reset.

mod actix_types;
mod stall;

use std::{cell::Cell, convert::Infallible, error::Error, pin::Pin, rc::Rc, time::Duration};

pub use actix_types::{request_for_actix, response_for_hyper};
use bytes::Buf;
use http_body_util::BodyExt;
use hyper::{
    Request, Response,
    body::{Body, Frame, Incoming},
    server::conn::http2,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use lastword_policy::pod::{Phase, Refusal};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::{Instant, timeout},
};

use super::{Core, accepting::Socket, listeners::STALLED_PEER};

/// Also the least time that a connection is served, so that a client with nowhere else to go gets its calls through.
const LOOK_EVERY: Duration = Duration::from_millis(200);
const FAREWELL: Duration = Duration::from_secs(5);
const MAX_CALLS_ON_A_CONNECTION: u32 = 10_000;
/// Of a response whose client is not reading.
const MAX_UNSENT_BYTES: usize = 64 << 10;

/// It notes when it ends, since the last of its response is then still on its way.
struct OpenRequest(Rc<Cell<Option<Instant>>>);

/// An empty tail for each piece of a response, which is dropped once hyper has had the window to write the piece.
#[derive(Clone)]
struct Unwritten(#[expect(dead_code, reason = "held to be counted")] Rc<()>);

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
    let mut builder = http2::Builder::new(stall::ThisThread);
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
