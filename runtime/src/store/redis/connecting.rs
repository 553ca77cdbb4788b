//! Finds the Redis that `--store` means: one server, a cluster, or the primary that Sentinels name.

use std::{io, sync::Arc, time::Duration};

use anyhow::{Context, ensure};
use futures_util::{FutureExt, future::select_ok};
use parking_lot::Mutex;
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, ConnectionInfo, FromRedisValue, IntoConnectionInfo,
    RedisConnectionInfo, RedisError, RedisResult, TlsMode,
    aio::MultiplexedConnection,
    cluster::ClusterClient,
    cluster_async::ClusterConnection,
    sentinel::{Sentinel, SentinelNodeConnectionInfo},
};
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::{
    base::{
        secret::{ExposeSecret, Secret},
        trust,
    },
    store::CALL_TIMEOUT,
};

const SENTINEL: &str = "+sentinel";
/// A cluster is ready only once each node has answered or timed out, and the call that waits for it has a limit too.
const NODE_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Target {
    /// Each with the URL's user, password and database.
    hosts: Vec<ConnectionInfo>,
    /// If the hosts are Sentinels, the name that they know the primary by.
    primary: Option<String>,
    /// A cluster's, as last heard. The URL's own may be the one that has died.
    nodes: Mutex<Vec<ConnectionInfo>>,
}

#[derive(Clone)]
pub enum Connection {
    One(MultiplexedConnection),
    Cluster(ClusterConnection),
}

impl Target {
    /// No error quotes the URL.
    pub fn new(url: &Secret) -> anyhow::Result<Self> {
        const EXPECTED: &str = "--store must be a URL such as redis://:PASSWORD@HOST:6379/0, or \
            redis+sentinel://:PASSWORD@HOST:26379,HOST:26379/PRIMARY/0";
        let (scheme, rest) = url.expose_secret().split_once("://").context(EXPECTED)?;
        let (authority, mut path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        let (login, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
        let mut primary = None;
        if scheme.ends_with(SENTINEL) {
            let named = path.strip_prefix('/').unwrap_or_default();
            let name;
            (name, path) = named.split_at(named.find(['/', '?', '#']).unwrap_or(named.len()));
            ensure!(!name.is_empty(), EXPECTED);
            primary = Some(name.to_owned());
        }
        let info = |host: &str| {
            let has_port = host.rsplit(']').next().is_some_and(|it| it.contains(':'));
            let port = if primary.is_some() && !has_port { ":26379" } else { "" };
            format!("{}://{login}{}{port}{path}", scheme.trim_end_matches(SENTINEL), host.trim())
                .into_connection_info()
                .ok()
        };
        let hosts = hosts.split(',').map(info).collect::<Option<_>>().context(EXPECTED)?;
        Ok(Self { hosts, primary, nodes: Mutex::default() })
    }

    pub async fn connect(&self) -> RedisResult<Connection> {
        if let Some(name) = &self.primary {
            return connect_to(&self.primary_named(name).await?).await.map(Connection::One);
        }
        let known = Vec::from_iter(self.hosts.iter().cloned().chain(self.nodes.lock().clone()));
        let ask = |info: ConnectionInfo| {
            let asking = async move {
                let mut connection = connect_to(&info).await?;
                let nodes = nodes_of(&mut connection, &info).await?;
                Ok::<_, RedisError>((info, connection, nodes))
            };
            asking.boxed_local()
        };
        let ((info, connection, nodes), _) = select_ok(known.into_iter().map(ask)).await?;
        let Some(nodes) = nodes else {
            if self.hosts.len() > 1 {
                let advice = "--store has several hosts, which are no cluster. For Sentinels, write redis+sentinel://";
                return Err(io::Error::other(advice).into());
            }
            return Ok(Connection::One(connection));
        };
        *self.nodes.lock() = nodes;
        let builder = ClusterClient::builder([info]).connection_timeout(NODE_TIMEOUT).response_timeout(CALL_TIMEOUT);
        // Enough to follow a slot that moves. Our callers try again for anything longer.
        let client = builder.retries(3).min_retry_wait(20).max_retry_wait(200).build()?;
        client.get_async_connection().await.map(Connection::Cluster)
    }

    /// All are asked at once, so that one that is cut off delays nothing. They have the primary's password, or none.
    async fn primary_named(&self, name: &str) -> RedisResult<ConnectionInfo> {
        let settings = self.hosts[0].redis_settings();
        let mut node = SentinelNodeConnectionInfo::default().set_redis_connection_info(settings.clone());
        if let ConnectionAddr::TcpTls { insecure, .. } = self.hosts[0].addr() {
            node = node.set_tls_mode(if *insecure { TlsMode::Insecure } else { TlsMode::Secure });
        }
        let logins =
            settings.password().map(|_| settings.clone().set_db(0)).into_iter().chain([RedisConnectionInfo::default()]);
        let sentinels =
            logins.flat_map(|login| self.hosts.iter().map(move |it| it.clone().set_redis_settings(login.clone())));
        let node = &node;
        let ask =
            |info| async move { Sentinel::build(vec![info])?.async_master_for(name, Some(node)).await }.boxed_local();
        Ok(select_ok(sentinels.map(ask)).await?.0.get_connection_info().clone())
    }
}

impl Connection {
    pub async fn query<T: FromRedisValue>(&mut self, command: &Cmd) -> RedisResult<T> {
        match self {
            Self::One(connection) => command.query_async(connection).await,
            Self::Cluster(connection) => command.query_async(connection).await,
        }
    }

    pub fn is_cluster(&self) -> bool {
        matches!(self, Self::Cluster(_))
    }
}

async fn connect_to(info: &ConnectionInfo) -> RedisResult<MultiplexedConnection> {
    // The caller has a timeout of its own, over the connection and the call together.
    let config = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
    let ConnectionAddr::TcpTls { host, port, insecure: false, .. } = info.addr() else {
        return Client::open(info.clone())?.get_multiplexed_async_connection_with_config(&config).await;
    };
    // The crate's own TLS cannot be given our verifier.
    let name = ServerName::try_from(host.clone()).map_err(io::Error::other)?;
    let socket = TcpStream::connect((host.as_str(), *port)).await?;
    socket.set_nodelay(true)?;
    let socket = TlsConnector::from(Arc::new(trust::system())).connect(name, socket).await?;
    let (connection, driver) = MultiplexedConnection::new_with_config(info.redis_settings(), socket, config).await?;
    actix::spawn(driver);
    Ok(connection)
}

/// `None` if it is in no cluster, or may not say. The store's trial then shows whether it can be used as one server.
async fn nodes_of(
    connection: &mut MultiplexedConnection,
    info: &ConnectionInfo,
) -> RedisResult<Option<Vec<ConnectionInfo>>> {
    let ranges: Vec<Vec<redis::Value>> = match redis::cmd("CLUSTER").arg("SLOTS").query_async(connection).await {
        Err(error) if matches!(error.code(), Some("ERR" | "NOPERM")) => return Ok(None),
        ranges => ranges?,
    };
    let address = |node: &redis::Value| {
        let [host, port, ..] = node.as_sequence()? else { return None };
        Some((String::from_redis_value_ref(host).ok()?, u16::from_redis_value_ref(port).ok()?))
    };
    let mut addresses = Vec::from_iter(ranges.iter().flatten().filter_map(address));
    addresses.sort();
    addresses.dedup();
    let node = |(own_host, own_port)| {
        let mut address = info.addr().clone();
        if let ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } = &mut address {
            (*host, *port) = (own_host, own_port);
        }
        info.clone().set_addr(address)
    };
    Ok(Some(addresses.into_iter().map(node).collect()))
}
