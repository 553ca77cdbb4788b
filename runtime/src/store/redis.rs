//! The store that replicas share: Redis or Valkey. `redis.lua` has the layout of its keys.

mod connecting;
mod link;
mod script;
mod unsharded;

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    rc::Rc,
    sync::Arc,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use bytes::Bytes;
use connecting::{Connection, Target};
use futures_util::future::{join_all, try_join_all};
use link::Link;
use redis::{FromRedisValue, RedisResult, ToRedisArgs, Value};
use script::{Group, Operation};
use tokio::{sync::oneshot, time::timeout};

use super::{
    Backend, CALL_TIMEOUT, Entry, FencingToken, Key, LEASE, LeaseRequest, Page, Part, Result, State, StoreError,
    UNCONFIRMED,
};
use crate::base::secret::Secret;

const REMEMBERED_TOKENS: usize = 1 << 14;
const NOTHING: &[&str] = &[];

pub struct Settings {
    target: Target,
    retention: Duration,
}

pub struct Redis {
    settings: Arc<Settings>,
    /// For appends and renewals, which must not wait behind a long prompt.
    quick: Link,
    bulk: Link,
    /// An engine's step gives many answers a token at once, so their appends go as one call.
    batch: RefCell<Vec<Append>>,
    /// Each response's, as last seen. With a wrong one, a call has to be made twice.
    tokens: RefCell<HashMap<Key, FencingToken>>,
    /// Of the last look for lapsed leases. A lease lasts that much longer, since its renewal may take as long to arrive.
    round_trip: Cell<Duration>,
}

struct Append {
    key: Key,
    token: FencingToken,
    index: usize,
    record: Vec<u8>,
    reply: oneshot::Sender<Result<usize>>,
}

impl Settings {
    pub fn new(url: &Secret, retention: Duration) -> anyhow::Result<Self> {
        Ok(Self { target: Target::new(url)?, retention })
    }
}

impl Redis {
    pub fn new(settings: Arc<Settings>) -> Rc<Self> {
        let (quick, bulk, batch, tokens, round_trip) = Default::default();
        Rc::new(Self { settings, quick, bulk, batch, tokens, round_trip })
    }

    async fn on<T>(&self, link: &Link, call: impl AsyncFn(&mut Connection) -> RedisResult<T>) -> Result<T> {
        link.call(&self.settings.target, call).await
    }

    fn operation<'a>(&self, name: &'a str, responses: &'a [(Key, FencingToken)]) -> Operation<'a> {
        let (lease, retention) = (LEASE + self.round_trip.get(), self.settings.retention);
        Operation { name, lease, retention, responses, new_token: None }
    }

    async fn tell(&self, link: &Link, name: &str, key: Key, token: FencingToken, more: impl ToRedisArgs) -> Result<()> {
        self.on(link, async |connection| {
            let group = Group::of(key, connection);
            self.operation(name, &[(key, token)]).run(connection, group, &more).await
        })
        .await
    }

    /// For an operation that must name the response's list, whoever holds it.
    async fn ask<T: FromRedisValue>(
        &self,
        link: &Link,
        name: &str,
        key: Key,
        new_token: Option<FencingToken>,
        more: impl ToRedisArgs,
    ) -> Result<Option<T>> {
        self.on(link, async |connection| {
            let (mut token, group) = (self.tokens.borrow().get(&key).copied().unwrap_or(0), Group::of(key, connection));
            loop {
                let responses = [(key, token)];
                let operation = Operation { new_token, ..self.operation(name, &responses) };
                match operation.run::<(Option<FencingToken>, Value)>(connection, group, &more).await? {
                    (None, _) if Box::pin(self.move_to_group(connection, key)).await? => {}
                    (None, _) => return Ok(None),
                    (Some(current), result) if current == token => {
                        return Ok(FromRedisValue::from_redis_value(result)?);
                    }
                    (Some(current), _) => token = self.remember(key, current),
                }
            }
        })
        .await
    }

    fn remember(&self, key: Key, token: FencingToken) -> FencingToken {
        let mut tokens = self.tokens.borrow_mut();
        if tokens.len() >= REMEMBERED_TOKENS {
            tokens.clear();
        }
        tokens.insert(key, token);
        token
    }

    async fn create_on(
        &self,
        connection: &mut Connection,
        key: Key,
        token: FencingToken,
        state: State,
        entry: &Entry,
    ) -> RedisResult<()> {
        let state = match state {
            State::Finished => "finished",
            State::Foreground => "foreground",
            State::Background => "background",
        };
        let records = Vec::from_iter(entry.records.iter().map(|record| &record[..]));
        let (group, more) = (
            Group::of(key, connection),
            (state, UNCONFIRMED.as_millis() as u64, &entry.input[..], &entry.request[..], records),
        );
        self.operation("create", &[(key, self.remember(key, token))]).run(connection, group, more).await
    }

    async fn send_batch(self: Rc<Self>) {
        let appends = self.batch.take();
        let call = self.on(&self.quick, async |connection| {
            let send = async |(group, places): (Group, Vec<usize>)| {
                let own = || places.iter().map(|at| &appends[*at]);
                let logs = Vec::from_iter(own().map(|it| group.log(it.key, it.token)));
                let records = Vec::from_iter(own().map(|it| (it.index, &it.record[..])));
                let lengths: Vec<usize> = script::evaluate(&mut connection.clone(), &logs, ("append", records)).await?;
                RedisResult::Ok(places.into_iter().zip(lengths))
            };
            let groups = grouped(appends.iter().map(|it| it.key).zip(0..), connection);
            Ok(HashMap::<_, _>::from_iter(try_join_all(groups.into_iter().map(send)).await?.into_iter().flatten()))
        });
        // Dropping a reply is an error for its caller, whose own timeout has come first anyway.
        let Ok(lengths) = timeout(CALL_TIMEOUT, call).await else { return };
        for (at, append) in appends.into_iter().enumerate() {
            let _ = append.reply.send(lengths.as_ref().map(|lengths| lengths[&at]).map_err(StoreError::clone));
        }
    }
}

#[async_trait(?Send)]
impl Backend for Rc<Redis> {
    /// In a cluster, of any one group.
    async fn check(&self) -> Result<()> {
        self.tell(&self.bulk, "check", Key(rand::random()), 0, NOTHING).await
    }

    async fn create(&self, key: Key, token: FencingToken, state: State, entry: &Entry) -> Result<()> {
        self.on(&self.bulk, async |connection| self.create_on(connection, key, token, state, entry).await).await
    }

    async fn confirm(&self, key: Key) -> Result<()> {
        self.tell(&self.quick, "confirm", key, 0, NOTHING).await
    }

    async fn append(&self, key: Key, token: FencingToken, index: usize, record: &[u8]) -> Result<Option<usize>> {
        let (reply, length) = oneshot::channel();
        if self.batch.borrow().is_empty() {
            // It runs after every task that is ready now, and so takes their appends too.
            tokio::task::spawn_local(self.clone().send_batch());
        }
        self.batch.borrow_mut().push(Append { key, token, index, record: record.into(), reply });
        let length = length.await.unwrap_or_else(|_| Err(StoreError::Unavailable("it gave no answer".into())))?;
        Ok(Some(length).filter(|length| *length > 0))
    }

    async fn claim(&self, key: Key, token: FencingToken, claim: LeaseRequest) -> Result<Option<usize>> {
        let mode = match claim {
            LeaseRequest::IfLapsed => "lapsed".into(),
            LeaseRequest::ByForce => "force".into(),
            LeaseRequest::InPlaceOf(old) => old.to_string(),
        };
        let length = self.ask(&self.quick, "claim", key, Some(token), (mode, token)).await?;
        Ok(length.inspect(|_| _ = self.remember(key, token)))
    }

    async fn renew(&self, leases: &[(Key, FencingToken)]) -> Result<Vec<FencingToken>> {
        self.on(&self.quick, async |connection| {
            let renew = async |(group, leases): (Group, Vec<_>)| {
                self.operation("renew", &leases).run::<Vec<_>>(&mut connection.clone(), group, NOTHING).await
            };
            // To its end for every group, so that a shard that is down takes no other's leases.
            let lost = join_all(grouped(leases.iter().map(|it| (it.0, *it)), connection).into_iter().map(renew)).await;
            Ok(lost.into_iter().collect::<RedisResult<Vec<_>>>()?.concat())
        })
        .await
    }

    async fn release(&self, key: Key, token: FencingToken, state: Option<State>, length: usize) -> Result<()> {
        let operation = match state {
            Some(State::Finished) => "finish",
            Some(State::Foreground) => "park",
            Some(State::Background) | None => "release",
        };
        self.tell(&self.quick, operation, key, token, length).await
    }

    /// On the quick link, which is thus tried often, and so is sound when an answer needs it.
    async fn lapsed(&self, most: usize) -> Result<Vec<Key>> {
        let lists = self.on(&self.quick, async |connection| {
            let (began, operation) = (Instant::now(), self.operation("lapsed", &[]));
            let ask = async |group| operation.run::<Vec<String>>(&mut connection.clone(), group, most).await;
            let lists = try_join_all(Group::all(connection).into_iter().map(ask)).await?;
            self.round_trip.set(began.elapsed());
            Ok(lists)
        });
        let lists = lists.await?;
        let longest = lists.iter().map(Vec::len).max().unwrap_or(0);
        let in_turn = (0..longest).flat_map(|at| lists.iter().filter_map(move |list| list.get(at)));
        Ok(in_turn.filter_map(|key| u128::from_str_radix(key, 16).ok()).map(Key).take(most).collect())
    }

    async fn read(&self, key: Key, from: usize, most: usize) -> Result<Option<Page>> {
        let page = self.ask(&self.bulk, "read", key, None, (from, most)).await?;
        Ok(page.map(|(records, length, is_held)| Page { records, length, is_held }))
    }

    async fn part(&self, key: Key, part: Part) -> Result<Option<Bytes>> {
        let field = match part {
            Part::Input => "input",
            Part::Request => "request",
        };
        self.on(&self.bulk, async |connection| {
            let get = redis::cmd("HGET").arg(Group::of(key, connection).hash(key)).arg(field).clone();
            match connection.query(&get).await? {
                None if Box::pin(self.move_to_group(connection, key)).await? => connection.query(&get).await,
                found => Ok(found),
            }
        })
        .await
    }

    async fn delete(&self, key: Key) -> Result<bool> {
        Ok(self.ask::<bool>(&self.bulk, "delete", key, None, NOTHING).await?.is_some())
    }
}

fn grouped<T>(items: impl Iterator<Item = (Key, T)>, connection: &Connection) -> HashMap<Group, Vec<T>> {
    let mut groups = HashMap::<_, Vec<_>>::new();
    items.for_each(|(key, item)| groups.entry(Group::of(key, connection)).or_default().push(item));
    groups
}
