//! The gRPC port: HTTP/2 connections, which are told to go elsewhere once the process is leaving.

use std::{convert::Infallible, error::Error, pin::pin, sync::Arc, time::Duration};

use actix::Arbiter;
use actix_web::web::Data;
use anyhow::{Context, Result};
use hyper::{
    Request, Response,
    body::{Body, Incoming},
    server::conn::http2,
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use lastword_policy::pod::{Phase, Refusal};
use tokio::{
    net::{TcpListener, TcpStream},
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;
use tracing::info;

use super::{
    Core, Listeners,
    listeners::{self, HEADER_TIMEOUT},
    tls,
};

/// Also the least time that a connection is served, so that a client with nowhere else to go gets its calls through.
const LOOK_EVERY: Duration = Duration::from_millis(200);
const MAX_CALLS_ON_A_CONNECTION: u32 = 10_000;

impl Listeners {
    pub fn open_grpc<F, B>(
        &self,
        core: &Data<Core>,
        port: u16,
        answer: impl Fn(Request<Incoming>) -> F + Clone + Send + 'static,
    ) -> Result<()>
    where
        F: Future<Output = Response<B>> + Send + 'static,
        B: Body<Data: Send, Error: Error + Send + Sync> + Send + 'static,
    {
        let socket = listeners::bind((listeners::host(core), port))
            .with_context(|| format!("cannot listen on --grpc-port {port}"))?;
        socket.set_nonblocking(true)?;
        let tls = tls::config(&core.options.tls)?.map(|mut config| {
            config.alpn_protocols = vec![b"h2".into()];
            TlsAcceptor::from(Arc::new(config))
        });
        info!(address = %socket.local_addr()?, "Listening for gRPC");
        let (core, open) = (core.clone(), self.connections.clone());
        Arbiter::new().spawn(async move {
            let socket = TcpListener::from_std(socket).expect("the thread has a runtime");
            loop {
                match socket.accept().await {
                    Ok((socket, _)) => {
                        let Some(permit) = core.connections.take_permit() else { continue };
                        let (held, served) =
                            ((permit, open.subscribe()), serve(socket, tls.clone(), core.clone(), answer.clone()));
                        tokio::spawn(async move { drop((served.await, held)) });
                    }
                    Err(_) => sleep(LOOK_EVERY).await,
                }
            }
        });
        Ok(())
    }
}

async fn serve<F, B>(
    socket: TcpStream,
    tls: Option<TlsAcceptor>,
    core: Data<Core>,
    answer: impl Fn(Request<Incoming>) -> F,
) -> Option<()>
where
    F: Future<Output = Response<B>> + Send + 'static,
    B: Body<Data: Send, Error: Error + Send + Sync> + Send + 'static,
{
    let socket = match tls {
        Some(tls) => Either::Left(timeout(HEADER_TIMEOUT, tls.accept(socket)).await.ok()?.ok()?),
        None => Either::Right(socket),
    };
    let service = service_fn(move |request| {
        let response = answer(request);
        async move { Ok::<_, Infallible>(response.await) }
    });
    let mut builder = http2::Builder::new(TokioExecutor::new());
    // A held call's body is not read, and must not use up the window of the whole connection.
    builder.max_concurrent_streams(MAX_CALLS_ON_A_CONNECTION).initial_connection_window_size(64 << 20);
    // Calls whose deadlines pass while we are stalled are no attack, and must not end the others.
    builder.max_pending_accept_reset_streams(MAX_CALLS_ON_A_CONNECTION as usize);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(socket), service));
    loop {
        if let Ok(ended) = timeout(LOOK_EVERY, &mut connection).await {
            return ended.ok();
        }
        if core.board.read(|pod| pod.phase != Phase::Serving || pod.unready == Some(Refusal::Draining)) {
            connection.as_mut().graceful_shutdown();
            return connection.await.ok();
        }
    }
}
