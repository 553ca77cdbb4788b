//! Opens the API and admin ports, and closes them last.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, ToSocketAddrs},
    sync::Arc,
    time::Duration,
};

use actix_service::{IntoServiceFactory, ServiceFactory};
use actix_web::{
    App,
    dev::AppConfig,
    middleware::from_fn,
    web::{self, Data, ServiceConfig},
};
use anyhow::{Context, Result};
use nix::errno::Errno;
use socket2::{Domain, Socket, TcpKeepalive, Type};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tracing::info;

use super::{Core, accepting::Port, admin, cors, error, guard, probes, records, threads, tls};
use crate::base::offload;

/// actix has no write timeout, so the kernel ends a connection whose peer takes nothing for this long.
pub const STALLED_PEER: Duration = Duration::from_secs(30);

pub struct Listeners {
    stopping: CancellationToken,
    /// Each open connection holds a receiver.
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
        let this = Self { stopping: CancellationToken::new(), connections: watch::Sender::new(()) };
        let (for_requests, spare) = (core.connections.for_requests, core.connections.spare);

        let threads = if core.is_pod { offload::half_the_cores() } else { offload::all_the_cores() };
        let pages = options.cors.clone();
        this.start(api, tls, (threads, for_requests + spare), core, move |config| {
            admin::routes(config, guard::Door::Api);
            // The last to wrap runs first: a browser's preflight has no key.
            let guarded = web::scope("").wrap(from_fn(guard::api)).wrap(from_fn(records::keep));
            config.service(guarded.wrap(cors::middleware(&pages)).configure(routes.clone()));
        })?;
        this.start(admin, None, (1, spare), core, |config| {
            admin::routes(config, guard::Door::Admin);
            admin::page(config);
        })?;
        info!(api = %addresses.0, admin = %addresses.1, "Listening");
        Ok(this)
    }

    /// `limits` are of its threads and of its connections.
    fn start(
        &self,
        listener: TcpListener,
        tls: Option<rustls::ServerConfig>,
        limits: (usize, usize),
        core: &Data<Core>,
        routes: impl Fn(&mut ServiceConfig) + Clone + Send + 'static,
    ) -> Result<()> {
        let tls = tls.map(|mut config| {
            // A client that offers both keeps a connection for each request, which a balancer can spread.
            config.alpn_protocols = vec![b"http/1.1".into(), b"h2".into()];
            Arc::new(config).into()
        });
        let port =
            Port { core: core.clone(), tls, connections: self.connections.clone(), stopping: self.stopping.clone() };
        let prepare = async move |load| {
            let app = App::new().app_data(port.core.clone()).configure(probes::routes).configure(routes.clone());
            let app = app.default_service(web::to(error::no_such_route)).into_factory();
            port.clone()
                .server(app.new_service(AppConfig::default()).await.expect("no route can fail to start"), load)
                .await
        };
        Ok(threads::spawn(listener, limits, self.stopping.clone().cancelled_owned(), prepare)?)
    }

    /// Closes idle connections, and returns when the others have written their last bytes.
    pub async fn close(self) {
        self.stopping.cancel();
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
