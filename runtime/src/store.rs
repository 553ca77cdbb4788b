//! Keeps responses beyond the connection and the process that began them. It knows bytes, and no API.
//!
//! A response is a log of records. One holder at a time may append to it, by a token that each takeover replaces. So
//! safety rests on the token alone, and the lease's time only says when a takeover is due.

mod embedded;
mod lease;
mod redis;

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    fmt,
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::join_all;
pub use lease::{Lease, Lost};
use sha2::{Digest, Sha256};
use tokio::{sync::Notify, time::timeout};
use tracing::{info, warn};

use crate::base::{flags::StoreOptions, keys::Identity, secret::ExposeSecret, telemetry::StoreMetrics};

pub const LEASE: Duration = Duration::from_secs(2);
const RENEW_EVERY: Duration = Duration::from_millis(500);
/// A store that takes longer over one call counts as down.
const CALL_TIMEOUT: Duration = Duration::from_secs(2);
const UNCONFIRMED: Duration = Duration::from_secs(20);
/// How long an answer that has begun waits for a store that is down or full.
pub const PATIENCE: Duration = Duration::from_secs(10);
pub const RETRY_EVERY: Duration = Duration::from_millis(200);

/// Made of a response's id and its owner, so that no other can name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Key(u128);

type FencingToken = u64;

pub struct Entry {
    /// At least one.
    pub records: Vec<Bytes>,
    pub input: Bytes,
    /// What another process needs to go on. It is dropped when the response finishes.
    pub request: Bytes,
    /// About how large its log will grow. A store that is only this process's keeps that much free for it.
    pub room: usize,
}

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Finished,
    /// With no holder, it waits until someone asks for it.
    Foreground,
    /// With no holder, it is listed as lapsed.
    Background,
}

#[derive(Clone, Copy)]
pub enum Part {
    Input,
    Request,
}

#[derive(Clone, Copy, PartialEq)]
enum LeaseRequest {
    /// The response is then in the background, since someone wants the rest of it.
    IfLapsed,
    ByForce,
    /// A holder replaces its own token. It may say so twice.
    InPlaceOf(FencingToken),
}

pub struct Page {
    pub records: Vec<Bytes>,
    /// Of the whole log.
    pub length: usize,
    pub is_held: bool,
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum StoreError {
    #[error("{0}")]
    Unavailable(String),
    #[error("it is full")]
    Full,
}

pub type Result<T> = std::result::Result<T, StoreError>;

/// Each call is atomic, and may be made twice. One that fails may have taken effect, or may yet.
#[async_trait(?Send)]
trait Backend {
    /// Whether it would take a write.
    async fn check(&self) -> Result<()>;
    /// Does nothing if the key exists.
    async fn create(&self, key: Key, token: FencingToken, state: State, entry: &Entry) -> Result<()>;
    /// Lets a sweep find a new background response as soon as its lease lapses, and not only after `UNCONFIRMED`.
    async fn confirm(&self, _: Key) -> Result<()> {
        Ok(())
    }
    /// It is added only if the log has `index` records. This and `claim` return its length, or `None` if they are refused.
    async fn append(&self, key: Key, token: FencingToken, index: usize, record: &[u8]) -> Result<Option<usize>>;
    async fn claim(&self, key: Key, token: FencingToken, claim: LeaseRequest) -> Result<Option<usize>>;
    /// Returns the tokens that hold nothing any more.
    async fn renew(&self, leases: &[(Key, FencingToken)]) -> Result<Vec<FencingToken>>;
    /// `None` leaves it in the foreground or the background. So does a log that has lost some of its `length`.
    async fn release(&self, key: Key, token: FencingToken, state: Option<State>, length: usize) -> Result<()>;
    /// Those that have waited longest come first.
    async fn lapsed(&self, most: usize) -> Result<Vec<Key>>;
    async fn read(&self, key: Key, from: usize, most: usize) -> Result<Option<Page>>;
    async fn part(&self, key: Key, part: Part) -> Result<Option<Bytes>>;
    async fn delete(&self, key: Key) -> Result<bool>;
}

/// What a process's threads share. Each opens a `Store` of its own, so that a token crosses no thread on its way.
#[derive(Clone)]
pub enum Source {
    Embedded(Arc<embedded::Embedded>),
    Redis(Arc<redis::Settings>),
}

pub struct Store {
    backend: Rc<dyn Backend>,
    /// Whether other processes can take its responses over.
    pub is_shared: bool,
    metrics: StoreMetrics,
    /// The leases to renew, and how to tell a holder that it has lost one.
    held: RefCell<HashMap<FencingToken, (Key, Rc<Notify>)>>,
    was_up: Cell<bool>,
    trial: Cell<Trial>,
    /// The same for every trial, so that a store which cannot delete is left with one.
    trial_key: Key,
}

/// Of every operation, since an ACL or a proxy may refuse any one.
#[derive(Clone, Copy, PartialEq)]
enum Trial {
    Due,
    Failed,
    NotFailed,
}

impl Source {
    pub fn new(options: &StoreOptions) -> anyhow::Result<Self> {
        Ok(match &options.store {
            None => Self::Embedded(Arc::new(embedded::Embedded::new(options.store_retention, options.store_size))),
            Some(url) => Self::Redis(Arc::new(redis::Settings::new(url, options.store_retention)?)),
        })
    }

    pub fn open(&self, metrics: StoreMetrics) -> Rc<Store> {
        match self {
            Self::Embedded(embedded) => Store::start(Rc::new(embedded.clone()), false, metrics),
            Self::Redis(settings) => Store::start(Rc::new(redis::Redis::new(settings.clone())), true, metrics),
        }
    }
}

impl Store {
    fn start(backend: Rc<dyn Backend>, is_shared: bool, metrics: StoreMetrics) -> Rc<Self> {
        let (held, was_up, trial_key) = (RefCell::default(), Cell::new(true), Key(rand::random()));
        let trial = Cell::new(if is_shared { Trial::Due } else { Trial::NotFailed });
        let store = Rc::new(Self { backend, is_shared, metrics, held, was_up, trial, trial_key });
        tokio::task::spawn_local(store.clone().keep_renewing());
        store
    }

    pub async fn check(&self) -> Result<()> {
        let result = match self.trial.get() {
            Trial::NotFailed => self.call(self.backend.check()).await,
            trial => {
                // Requests do not wait for the first.
                self.trial.set(if trial == Trial::Due { Trial::NotFailed } else { trial });
                let result = Box::pin(self.try_everything()).await;
                self.trial.set(if result.is_ok() { Trial::NotFailed } else { Trial::Failed });
                result
            }
        };
        self.metrics.up.set(result.is_ok().into());
        match (&result, self.was_up.replace(result.is_ok())) {
            (Err(cause), true) => warn!(%cause, "Store unavailable"),
            (Ok(()), false) => info!("Store available"),
            _ => {}
        }
        result
    }

    /// It takes a response through its life. Only errors count, since two trials may run at once.
    async fn try_everything(&self) -> Result<()> {
        let (backend, key, [first, second]) = (&self.backend, self.trial_key, rand::random());
        let entry = Entry { records: vec!["trial".into()], input: "trial".into(), request: Bytes::new(), room: 0 };
        self.call(backend.create(key, first, State::Foreground, &entry)).await?;
        self.call(backend.claim(key, second, LeaseRequest::ByForce)).await?;
        // These need no order, so a distant store is asked them at once.
        let leases = [(key, second)];
        tokio::try_join!(
            self.call(backend.append(key, second, 1, b"trial")),
            self.call(backend.renew(&leases)),
            self.call(backend.lapsed(1)),
            self.call(backend.read(key, 0, 1)),
            self.call(backend.part(key, Part::Input)),
            self.call(backend.release(key, second, Some(State::Finished), 0)),
        )?;
        self.call(backend.delete(key)).await.map(drop)
    }

    /// After an error the response may be there all the same, and must not run, since its client was refused. So no
    /// sweep finds it until it is confirmed, or until there has been time to delete it.
    pub async fn create(self: &Rc<Self>, key: Key, state: State, entry: &Entry) -> Result<Lease> {
        let (token, is_background) = (rand::random(), state == State::Background);
        let created = self.call(self.backend.create(key, token, state, entry)).await;
        if is_background && created.as_ref().is_err_and(|error| matches!(error, StoreError::Unavailable(_))) {
            tokio::task::spawn_local(self.clone().withdraw(key));
        }
        let lease = created.map(|()| Lease::new(self.clone(), key, token, entry.records.len()))?;
        if is_background {
            // The lease's first renewal confirms it too.
            let _ = self.call(self.backend.confirm(key)).await;
        }
        Ok(lease)
    }

    /// The write may still be on its way.
    async fn withdraw(self: Rc<Self>, key: Key) {
        let began = tokio::time::Instant::now();
        while !self.delete(key).await.is_ok_and(|was_there| was_there || began.elapsed() > UNCONFIRMED) {
            tokio::time::sleep(RENEW_EVERY).await;
        }
    }

    /// Where a caller's response is, if it is anywhere. It may be from before its key had a name.
    pub async fn find(&self, id: u128, identity: &Identity) -> Result<Key> {
        let keys = Key::all(id, identity);
        for key in keys.iter().filter(|_| keys.len() > 1) {
            if self.read(*key, 0, 0).await?.is_some() {
                return Ok(*key);
            }
        }
        Ok(keys[0])
    }

    /// `None` if it has a holder, has finished or is gone.
    pub async fn take_over(self: &Rc<Self>, key: Key) -> Result<Option<Lease>> {
        self.claim(key, LeaseRequest::IfLapsed).await
    }

    /// The same, from a holder too.
    pub async fn seize(self: &Rc<Self>, key: Key) -> Result<Option<Lease>> {
        self.claim(key, LeaseRequest::ByForce).await
    }

    /// Background responses that have no holder. This thread's own are only late in being renewed.
    pub async fn lapsed(&self, most: usize) -> Result<Vec<Key>> {
        let mut keys = self.call(self.backend.lapsed(most)).await?;
        keys.retain(|key| !self.held.borrow().values().any(|(held, _)| held == key));
        Ok(keys)
    }

    pub async fn read(&self, key: Key, from: usize, most: usize) -> Result<Option<Page>> {
        self.call(self.backend.read(key, from, most)).await
    }

    pub async fn part(&self, key: Key, part: Part) -> Result<Option<Bytes>> {
        self.call(self.backend.part(key, part)).await
    }

    pub async fn delete(&self, key: Key) -> Result<bool> {
        self.call(self.backend.delete(key)).await
    }

    async fn claim(self: &Rc<Self>, key: Key, claim: LeaseRequest) -> Result<Option<Lease>> {
        let token = rand::random();
        let length = self.call(self.backend.claim(key, token, claim)).await?;
        Ok(length.map(|length| Lease::new(self.clone(), key, token, length)))
    }

    /// No renewal waits for another's answer. So they reach the store as often from afar as from nearby.
    async fn keep_renewing(self: Rc<Self>) {
        loop {
            tokio::time::sleep(RENEW_EVERY).await;
            tokio::task::spawn_local(self.clone().renew());
        }
    }

    async fn renew(self: Rc<Self>) {
        let leases: Vec<_> = self.held.borrow().iter().map(|(token, (key, _))| (*key, *token)).collect();
        // In small calls, since every append waits behind one.
        let renew = async |some| {
            let lost = self.call(self.backend.renew(some)).await.unwrap_or_default();
            let held = self.held.borrow();
            lost.iter().filter_map(|token| held.get(token)).for_each(|(_, holder)| holder.notify_one());
        };
        join_all(leases.chunks(100).map(renew)).await;
    }

    async fn call<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let slow = |_| Err(StoreError::Unavailable(format!("it gave no answer in {CALL_TIMEOUT:?}")));
        let result = timeout(CALL_TIMEOUT, call).await.unwrap_or_else(slow);
        if result.is_err() {
            self.metrics.errors.inc();
        }
        result
    }
}

impl Key {
    /// The first is the one for a new response. A name stands in for its keys, behind a byte that no key can have.
    pub fn all(id: u128, identity: &Identity) -> Vec<Self> {
        let Some(account) = identity.account.as_ref().filter(|account| account.is_named) else {
            return vec![Self::new(id, identity.key.as_ref().map_or("", |key| key.expose_secret()))];
        };
        let of_keys = account.keys.iter().map(|key| Self::new(id, key.expose_secret()));
        [Self::new(id, &format!("\0{}", account.name))].into_iter().chain(of_keys).collect()
    }

    fn new(id: u128, owner: &str) -> Self {
        let digest = Sha256::new_with_prefix(id.to_be_bytes()).chain_update(owner).finalize();
        Self(u128::from_be_bytes(*digest.first_chunk().expect("it has 32 bytes")))
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

#[cfg(test)]
mod tests;
