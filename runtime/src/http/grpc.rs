//! The gRPC port.

use std::{error::Error, future::pending, sync::Arc};

use actix_web::web::Data;
use anyhow::{Context, Result};
use hyper::{
    Request, Response,
    body::{Body, Incoming},
};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;
use tracing::info;

use super::{Core, Listeners, accepting, http2, listeners, threads, tls};

impl Listeners {
    pub fn open_grpc<F, B>(
        &self,
        core: &Data<Core>,
        port: u16,
        answer: impl Fn(Request<Incoming>) -> F + Clone + Send + 'static,
    ) -> Result<()>
    where
        F: Future<Output = Response<B>> + 'static,
        B: Body<Error: Error + Send + Sync> + 'static,
    {
        let socket = listeners::bind((listeners::host(core), port))
            .with_context(|| format!("cannot listen on --grpc-port {port}"))?;
        let tls = tls::config(&core.options.tls)?.map(|mut config| {
            config.alpn_protocols = vec![b"h2".into()];
            TlsAcceptor::from(Arc::new(config))
        });
        info!(address = %socket.local_addr()?, "Listening for gRPC");
        let (core, open) = (core.clone(), self.connections.clone());
        let serve = move |socket, seat| {
            let Some(permit) = core.connections.take_permit() else { return };
            let (held, tls, core, answer) =
                ((seat, permit, open.subscribe()), tls.clone(), core.clone(), answer.clone());
            actix::spawn(async move {
                if let Some((socket, _)) = accepting::open(socket, tls.as_ref()).await {
                    http2::serve(socket, &core, |_| false, answer).await;
                }
                drop(held);
            });
        };
        Ok(threads::spawn(socket, (1, Semaphore::MAX_PERMITS), pending(), async move |_| serve.clone())?)
    }
}
