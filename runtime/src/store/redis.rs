//! The store that replicas share: Redis or Valkey. `redis.lua` has the layout of its keys.

use std::{cell::RefCell, io, rc::Rc, sync::Arc, time::Duration};

use anyhow::Context;
use async_trait::async_trait;
use bytes::Bytes;
use redis::{
    AsyncConnectionConfig, Client, Cmd, ConnectionAddr, FromRedisValue, Pipeline, RedisError, RedisResult, Script,
    ScriptInvocation, ToRedisArgs, aio::MultiplexedConnection,
};
use rustls::pki_types::ServerName;
use tokio::{
    net::TcpStream,
    sync::{OnceCell, oneshot},
    time::timeout,
};
use tokio_rustls::TlsConnector;

use super::{
    Backend, CALL_TIMEOUT, Entry, FencingToken, Key, LEASE, LeaseRequest, PAGE, Page, Part, Result, State, StoreError,
};
use crate::base::trust;

pub struct Settings {
    client: Client,
    script: Script,
    retention: Duration,
}

pub struct Redis {
    settings: Arc<Settings>,
    /// For appends and renewals, which must not wait behind a long prompt.
    quick: Link,
    bulk: Link,
    /// The appends that wait to be sent.
    batch: RefCell<Batch>,
}

/// An engine's step gives many answers a token at once, so their appends go as one pipeline.
#[derive(Default)]
struct Batch {
    commands: Pipeline,
    replies: Vec<oneshot::Sender<Result<usize>>>,
}

/// A connection that is made when it is needed. The crate's own manager would keep one whose peer has gone silent, or
/// has become a replica.
#[derive(Default)]
struct Link(RefCell<Rc<OnceCell<MultiplexedConnection>>>);

/// Unless it is defused, the link's next call connects afresh.
struct Suspicion<'a>(&'a Link, Option<Rc<OnceCell<MultiplexedConnection>>>);

impl Settings {
    pub fn new(url: &str, retention: Duration) -> anyhow::Result<Self> {
        // The URL is not quoted, because it may hold a password.
        let client = Client::open(url).ok().context("--store must be a URL such as redis://:PASSWORD@HOST:6379/0")?;
        Ok(Self { client, script: Script::new(include_str!("redis.lua")), retention })
    }

    async fn connect(&self) -> RedisResult<MultiplexedConnection> {
        // The caller has a timeout of its own, over the connection and the call together.
        let config = AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let info = self.client.get_connection_info();
        let ConnectionAddr::TcpTls { host, port, insecure: false, .. } = info.addr() else {
            return self.client.get_multiplexed_async_connection_with_config(&config).await;
        };
        // The crate's own TLS cannot be given our verifier.
        let name = ServerName::try_from(host.clone()).map_err(io::Error::other)?;
        let socket = TcpStream::connect((host.as_str(), *port)).await?;
        socket.set_nodelay(true)?;
        let socket = TlsConnector::from(Arc::new(trust::system())).connect(name, socket).await?;
        let (connection, driver) =
            MultiplexedConnection::new_with_config(info.redis_settings(), socket, config).await?;
        actix::spawn(driver);
        Ok(connection)
    }
}

impl Redis {
    pub fn new(settings: Arc<Settings>) -> Rc<Self> {
        Rc::new(Self { settings, quick: Link::default(), bulk: Link::default(), batch: RefCell::default() })
    }

    async fn on<T>(
        &self,
        link: &Link,
        call: impl AsyncFnOnce(&mut MultiplexedConnection) -> RedisResult<T>,
    ) -> Result<T> {
        let cell = link.0.borrow().clone();
        let mut suspicion = Suspicion(link, Some(cell.clone()));
        let connect = async || Box::pin(self.settings.connect()).await;
        let result = async { call(&mut cell.get_or_try_init(connect).await?.clone()).await }.await.map_err(fault);
        if matches!(result, Ok(_) | Err(StoreError::Full)) {
            suspicion.1 = None;
        }
        result
    }

    fn script(&self, operation: &str, arguments: impl ToRedisArgs) -> ScriptInvocation<'_> {
        let mut script = self.settings.script.prepare_invoke();
        script
            .arg(operation)
            .arg(LEASE.as_millis() as u64)
            .arg(self.settings.retention.as_millis() as u64)
            .arg(arguments);
        script
    }

    async fn run<T: FromRedisValue>(&self, link: &Link, script: &ScriptInvocation<'_>) -> Result<T> {
        self.on(link, async |connection| script.invoke_async(connection).await).await
    }

    async fn send_batch(self: Rc<Self>) {
        let Batch { commands, replies } = self.batch.take();
        let call = self.on(&self.quick, async |connection| commands.query_async::<Vec<usize>>(connection).await);
        // Dropping a reply is an error for its caller, whose own timeout has come first anyway.
        let Ok(lengths) = timeout(CALL_TIMEOUT, call).await else { return };
        for (at, reply) in replies.into_iter().enumerate() {
            let _ = reply.send(lengths.as_ref().map(|lengths| lengths[at]).map_err(StoreError::clone));
        }
    }
}

#[async_trait(?Send)]
impl Backend for Rc<Redis> {
    /// No such list exists, so nothing is written. A Redis that is full or read-only refuses it all the same.
    async fn check(&self) -> Result<()> {
        let push = redis::cmd("RPUSHX").arg("lastword:check").arg("").clone();
        self.on(&self.bulk, async |connection| push.exec_async(connection).await).await
    }

    async fn create(&self, key: Key, token: FencingToken, state: State, entry: &Entry) -> Result<()> {
        let state = match state {
            State::Finished => "finished",
            State::Foreground => "foreground",
            State::Background => "background",
        };
        let mut script = self.script("create", (key.to_string(), token, state, &entry.input[..], &entry.request[..]));
        for record in &entry.records {
            script.arg(&record[..]);
        }
        self.run(&self.bulk, &script).await
    }

    async fn append(&self, key: Key, token: FencingToken, record: &[u8]) -> Result<Option<usize>> {
        let (reply, length) = oneshot::channel();
        {
            let mut batch = self.batch.borrow_mut();
            if batch.replies.is_empty() {
                // It runs after every task that is ready now, and so takes their appends too.
                tokio::task::spawn_local(self.clone().send_batch());
            }
            let list = format!("lastword:{key}:{token}");
            let mut push = Cmd::with_capacity(3, "RPUSHX".len() + list.len() + record.len());
            push.arg("RPUSHX").arg(list).arg(record);
            batch.commands.add_command(push);
            batch.replies.push(reply);
        }
        let length = length.await.unwrap_or_else(|_| Err(StoreError::Unavailable("it gave no answer".into())))?;
        Ok(Some(length).filter(|length| *length > 0))
    }

    async fn claim(&self, key: Key, token: FencingToken, claim: LeaseRequest) -> Result<Option<usize>> {
        let mode = match claim {
            LeaseRequest::IfLapsed => "lapsed".into(),
            LeaseRequest::ByForce => "force".into(),
            LeaseRequest::InPlaceOf(old) => old.to_string(),
        };
        self.run(&self.quick, &self.script("claim", (key.to_string(), token, mode))).await
    }

    async fn renew(&self, leases: &[(Key, FencingToken)]) -> Result<Vec<FencingToken>> {
        let leases: Vec<_> = leases.iter().map(|(key, token)| (key.to_string(), token)).collect();
        self.run(&self.quick, &self.script("renew", leases)).await
    }

    async fn release(&self, key: Key, token: FencingToken, state: Option<State>) -> Result<()> {
        let operation = match state {
            Some(State::Finished) => "finish",
            Some(State::Foreground) => "park",
            Some(State::Background) | None => "release",
        };
        self.run(&self.quick, &self.script(operation, (key.to_string(), token))).await
    }

    /// On the quick link, which is thus tried often, and so is sound when an answer needs it.
    async fn lapsed(&self, most: usize) -> Result<Vec<Key>> {
        let keys: Vec<String> = self.run(&self.quick, &self.script("lapsed", most)).await?;
        Ok(keys.iter().filter_map(|key| u128::from_str_radix(key, 16).ok()).map(Key).collect())
    }

    async fn read(&self, key: Key, from: usize) -> Result<Option<Page>> {
        let page: Option<_> =
            self.run(&self.bulk, &self.script("read", (key.to_string(), from, from + PAGE - 1))).await?;
        Ok(page.map(|(records, length, is_held)| Page { records, length, is_held }))
    }

    async fn part(&self, key: Key, part: Part) -> Result<Option<Bytes>> {
        let field = match part {
            Part::Input => "input",
            Part::Request => "request",
        };
        let hash = format!("lastword:{key}");
        self.on(&self.bulk, async |connection| redis::cmd("HGET").arg(hash).arg(field).query_async(connection).await)
            .await
    }

    async fn delete(&self, key: Key) -> Result<bool> {
        self.run(&self.bulk, &self.script("delete", key.to_string())).await
    }
}

impl Drop for Suspicion<'_> {
    fn drop(&mut self) {
        let mut current = self.0.0.borrow_mut();
        if self.1.as_ref().is_some_and(|used| Rc::ptr_eq(used, &current)) {
            *current = Rc::default();
        }
    }
}

/// Before Redis 7, a script's error has its cause only in its text.
fn fault(error: RedisError) -> StoreError {
    let cause = error.to_string();
    if cause.contains("OOM") { StoreError::Full } else { StoreError::Unavailable(cause) }
}
