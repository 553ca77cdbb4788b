//! Opens the API and admin ports, and closes them last.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs},
    time::Duration,
};

use actix_web::{
    App, Error, HttpServer,
    body::MessageBody,
    dev::{ServerHandle, ServiceRequest, ServiceResponse},
    http::{ConnectionType, StatusCode},
    middleware::{Next, from_fn},
    web::{self, Data, ServiceConfig},
};
use anyhow::{Context, Result};
use lastword_policy::pod::Phase;
use nix::errno::Errno;
use socket2::{Domain, Socket, TcpKeepalive, Type};
use tokio::sync::watch;
use tracing::info;

use super::{Core, admin, cors, error, guard, probes, records, tls};
use crate::base::offload;

/// Longer than any common proxy keeps a connection (Envoy: an hour), since a server that closes first causes 502s.
const KEEP_ALIVE: Duration = Duration::from_secs(3700);
/// actix has no write timeout, so the kernel ends a connection whose peer takes nothing for this long.
const STALLED_PEER: Duration = Duration::from_secs(30);
pub(super) const HEADER_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Listeners {
    servers: [ServerHandle; 2],
    /// Each open connection holds a receiver. `stop` polls only once a second, which is too slow to wait for.
    pub(super) connections: watch::Sender<()>,
}

impl Listeners {
    pub fn open(core: &Data<Core>, routes: impl Fn(&mut ServiceConfig) + Clone + Send + 'static) -> Result<Self> {
        let options = &core.options;
        let host = host(core);
        let tls = tls::config(&options.tls)?;
        let api = bind((host, options.port)).with_context(|| format!("cannot listen on {host}:{}", options.port))?;
        let admin = bind((Ipv4Addr::LOCALHOST, options.admin_port))
            .with_context(|| format!("cannot listen on --admin-port {}", options.admin_port))?;
        let addresses = (api.local_addr()?, admin.local_addr()?);
        let connections = watch::Sender::new(());
        let (for_requests, spare) = (core.connections.for_requests, core.connections.spare);

        let (threads, pages) = (offload::half_the_cores(), options.cors.clone());
        let api = start(api, tls, threads, for_requests + spare, core, &connections, move |config| {
            admin::routes(config, guard::Door::Api);
            // The last to wrap runs first: a browser's preflight has no key.
            let guarded = web::scope("").wrap(from_fn(guard::api)).wrap(from_fn(records::keep));
            config.service(guarded.wrap(cors::middleware(&pages)).configure(routes.clone()));
        })?;
        let admin = start(admin, None, 1, spare, core, &connections, |config| {
            admin::routes(config, guard::Door::Admin);
            admin::page(config);
        })?;
        info!(api = %addresses.0, admin = %addresses.1, "Listening");
        Ok(Self { servers: [api, admin], connections })
    }

    /// Closes idle connections, and returns when the others have written their last bytes.
    pub async fn close(self) {
        self.servers.iter().for_each(|server| drop(server.stop(true)));
        self.connections.closed().await;
    }
}

pub(super) fn host(core: &Core) -> &str {
    core.options.host.trim().trim_matches(['[', ']'])
}

pub(super) fn bind(address: impl ToSocketAddrs) -> Result<TcpListener> {
    // `localhost` names both families, and more clients try IPv4.
    bind_to(address.to_socket_addrs()?.min_by_key(SocketAddr::is_ipv6).context("the name has no address")?)
}

fn bind_to(address: SocketAddr) -> Result<TcpListener> {
    let is_everywhere = address.ip() == Ipv6Addr::UNSPECIFIED;
    let socket = match Socket::new(Domain::for_address(address), Type::STREAM, None) {
        // One image and one chart then serve clusters of either family, also where the kernel has no IPv6.
        Err(error) if is_everywhere && error.raw_os_error() == Some(Errno::EAFNOSUPPORT as i32) => {
            return bind_to((Ipv4Addr::UNSPECIFIED, address.port()).into());
        }
        socket => socket?,
    };
    if is_everywhere {
        socket.set_only_v6(false)?;
    }
    socket.set_reuse_address(true)?;
    // Accepted sockets inherit these.
    socket.set_tcp_nodelay(true)?;
    socket.set_tcp_user_timeout(Some(STALLED_PEER))?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(2 * STALLED_PEER).with_interval(STALLED_PEER / 3))?;
    socket.bind(&address.into())?;
    socket.listen(4096)?;
    Ok(socket.into())
}

fn start(
    listener: TcpListener,
    tls: Option<rustls::ServerConfig>,
    threads: usize,
    max_connections: usize,
    core: &Data<Core>,
    connections: &watch::Sender<()>,
    routes: impl Fn(&mut ServiceConfig) + Clone + Send + 'static,
) -> Result<ServerHandle> {
    let (core, counted, connections) = (core.clone(), core.clone(), connections.clone());
    let app = move || {
        App::new()
            .app_data(core.clone())
            .wrap(from_fn(close_when_needed))
            .configure(probes::routes)
            .configure(routes.clone())
            .default_service(web::to(error::no_such_route))
    };
    let server = HttpServer::new(app)
        .disable_signals()
        .workers(threads)
        .max_connections(max_connections.div_ceil(threads))
        .worker_max_blocking_threads(offload::threads())
        .keep_alive(KEEP_ALIVE)
        .client_request_timeout(HEADER_TIMEOUT)
        .tls_handshake_timeout(HEADER_TIMEOUT)
        // Otherwise a client that leaves before its response begins goes unnoticed.
        .h1_allow_half_closed(false)
        // The budget bounds the wait instead.
        .shutdown_timeout(u32::MAX.into())
        .on_connect(move |_, data| {
            data.insert(connections.subscribe());
            data.insert(counted.connections.open());
        });
    let server = match tls {
        Some(config) => server.listen_rustls_0_23(listener, config)?.run(),
        None => server.listen(listener)?.run(),
    };
    let handle = server.handle();
    actix::spawn(server);
    Ok(handle)
}

/// So that a client's pool lets go of a pod that is leaving, or that is short of descriptors.
async fn close_when_needed(
    core: Data<Core>,
    request: ServiceRequest,
    next: Next<impl MessageBody>,
) -> Result<ServiceResponse<impl MessageBody>, Error> {
    let mut response = next.call(request).await?;
    let is_needed = core.board.read(|pod| pod.phase != Phase::Serving) || core.connections.is_crowded();
    if is_needed && response.status() != StatusCode::SWITCHING_PROTOCOLS {
        response.response_mut().head_mut().set_connection_type(ConnectionType::Close);
    }
    Ok(response)
}
