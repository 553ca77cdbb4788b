//! The store of a single process, in its memory. When it is full, the oldest responses that are not running make room.
//!
//! Only a new response can be refused. One that outgrows its room takes the store past its size, until it has ended.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::{Mutex, MutexGuard};
use tokio::time::Instant;

use super::{Backend, Entry, FencingToken, Key, LEASE, LeaseRequest, Page, Part, Result, State, StoreError};

/// About what a response takes in the tables, beside its own bytes.
const OVERHEAD: usize = 512;

pub struct Embedded(Mutex<Tables>);

struct Tables {
    retention: Duration,
    capacity: usize,
    used: usize,
    responses: BTreeMap<Key, Response>,
    by_expiry: BTreeSet<(Instant, Key)>,
    background: BTreeSet<Key>,
}

struct Response {
    token: FencingToken,
    /// `None` once it has finished.
    lease_ends: Option<Instant>,
    expires: Instant,
    input: Bytes,
    request: Bytes,
    /// The records one after another, and where each ends.
    log: Vec<u8>,
    ends: Vec<usize>,
    /// What its log counts for at least, until it has finished.
    room: usize,
}

impl Embedded {
    pub fn new(retention: Duration, capacity: usize) -> Self {
        let (responses, by_expiry, background) = Default::default();
        Self(Mutex::new(Tables { retention, capacity, used: 0, responses, by_expiry, background }))
    }

    /// With nothing in them that has expired.
    fn tables(&self) -> MutexGuard<'_, Tables> {
        let mut tables = self.0.lock();
        while let Some(&(_, key)) = tables.by_expiry.first().filter(|(expires, _)| *expires <= Instant::now()) {
            tables.remove(key);
        }
        tables
    }
}

#[async_trait(?Send)]
impl Backend for Arc<Embedded> {
    async fn check(&self) -> Result<()> {
        self.tables().in_the_way(OVERHEAD).map(drop)
    }

    async fn create(&self, key: Key, token: FencingToken, state: State, entry: &Entry) -> Result<()> {
        let mut tables = self.tables();
        if tables.responses.contains_key(&key) {
            return Ok(());
        }
        let (input, request) = (Bytes::copy_from_slice(&entry.input), Bytes::copy_from_slice(&entry.request));
        let ((log, ends), expires) = (Default::default(), Instant::now());
        // A small store would otherwise refuse, even when empty, what may well be a short answer.
        let room = if state == State::Finished { 0 } else { entry.room.min(tables.capacity / 4) };
        let mut response = Response { token, lease_ends: None, expires, input, request, log, ends, room };
        entry.records.iter().for_each(|record| response.push(record));
        // One that has finished was let in before it ran.
        let going =
            tables.in_the_way(response.size()).or_else(|full| (state == State::Finished).then(Vec::new).ok_or(full));
        going?.into_iter().for_each(|key| _ = tables.remove(key));
        tables.used += response.size();
        tables.responses.insert(key, response);
        tables.set_lease(key, (state != State::Finished).then_some(LEASE));
        if state == State::Background {
            tables.background.insert(key);
        }
        Ok(())
    }

    async fn append(&self, key: Key, token: FencingToken, index: usize, record: &[u8]) -> Result<Option<usize>> {
        let mut tables = self.tables();
        if !tables.is_holder(key, token) {
            return Ok(None);
        }
        if tables.response(key).ends.len() == index {
            tables.resize(key, |response| response.push(record));
        }
        Ok(Some(tables.response(key).ends.len()))
    }

    async fn claim(&self, key: Key, token: FencingToken, claim: LeaseRequest) -> Result<Option<usize>> {
        let mut tables = self.tables();
        let Some(response) = tables.responses.get_mut(&key).filter(|it| it.lease_ends.is_some()) else {
            return Ok(None);
        };
        let is_granted = match claim {
            LeaseRequest::IfLapsed => !response.is_held(),
            LeaseRequest::ByForce => true,
            LeaseRequest::InPlaceOf(old) => [old, token].contains(&response.token),
        };
        if !is_granted {
            return Ok(None);
        }
        response.token = token;
        let length = response.ends.len();
        tables.set_lease(key, Some(LEASE));
        if claim == LeaseRequest::IfLapsed {
            tables.background.insert(key);
        }
        Ok(Some(length))
    }

    async fn renew(&self, leases: &[(Key, FencingToken)]) -> Result<Vec<FencingToken>> {
        let (mut tables, mut lost) = (self.tables(), Vec::new());
        for &(key, token) in leases {
            if tables.is_holder(key, token) {
                tables.set_lease(key, Some(LEASE));
            } else {
                lost.push(token);
            }
        }
        Ok(lost)
    }

    async fn release(&self, key: Key, token: FencingToken, state: Option<State>, _: usize) -> Result<()> {
        let mut tables = self.tables();
        if !tables.is_holder(key, token) {
            return Ok(());
        }
        let is_finished = state == Some(State::Finished);
        tables.set_lease(key, (!is_finished).then_some(Duration::ZERO));
        if is_finished || state == Some(State::Foreground) {
            tables.background.remove(&key);
        }
        if is_finished {
            tables.resize(key, |response| {
                response.log.shrink_to_fit();
                response.ends.shrink_to_fit();
                (response.request, response.room) = (Bytes::new(), 0);
            });
        }
        Ok(())
    }

    async fn lapsed(&self, most: usize) -> Result<Vec<Key>> {
        let tables = self.tables();
        let mut keys: Vec<_> = tables.background.iter().copied().filter(|it| !tables.responses[it].is_held()).collect();
        keys.sort_by_key(|key| tables.responses[key].lease_ends);
        keys.truncate(most);
        Ok(keys)
    }

    async fn read(&self, key: Key, from: usize, most: usize) -> Result<Option<Page>> {
        Ok(self.tables().responses.get(&key).map(|response| {
            let (ends, length) = (&response.ends, response.ends.len());
            let record = |at: usize| &response.log[at.checked_sub(1).map_or(0, |before| ends[before])..ends[at]];
            let records = (from..length).take(most).map(record).map(Bytes::copy_from_slice).collect();
            Page { records, length, is_held: response.is_held() }
        }))
    }

    async fn part(&self, key: Key, part: Part) -> Result<Option<Bytes>> {
        let of = |response: &Response| match part {
            Part::Input => response.input.clone(),
            Part::Request => response.request.clone(),
        };
        Ok(self.tables().responses.get(&key).map(of).filter(|bytes| !bytes.is_empty()))
    }

    async fn delete(&self, key: Key) -> Result<bool> {
        Ok(self.tables().remove(key))
    }
}

impl Tables {
    fn response(&mut self, key: Key) -> &mut Response {
        self.responses.get_mut(&key).expect("the caller has found it")
    }

    fn is_holder(&self, key: Key, token: FencingToken) -> bool {
        self.responses.get(&key).is_some_and(|response| response.token == token && response.lease_ends.is_some())
    }

    /// Retention counts from the end of the lease, so a response never expires while it runs.
    fn set_lease(&mut self, key: Key, lease: Option<Duration>) {
        let (now, retention) = (Instant::now(), self.retention);
        let (response, expires) = (self.response(key), now + lease.unwrap_or_default() + retention);
        response.lease_ends = lease.map(|lease| now + lease);
        let expired = std::mem::replace(&mut response.expires, expires);
        self.by_expiry.remove(&(expired, key));
        self.by_expiry.insert((expires, key));
    }

    fn resize(&mut self, key: Key, change: impl FnOnce(&mut Response)) {
        let response = self.response(key);
        let old = response.size();
        change(response);
        self.used = self.used + self.responses[&key].size() - old;
    }

    /// Those that must go for this many bytes to fit.
    fn in_the_way(&self, size: usize) -> Result<Vec<Key>> {
        let may_go = |key: &Key| !self.background.contains(key) && !self.responses[key].is_held();
        let mut oldest = self.by_expiry.iter().map(|(_, key)| *key).filter(may_go);
        let (mut needed, mut going) = (self.used + size, Vec::new());
        while needed > self.capacity {
            let key = oldest.next().ok_or(StoreError::Full)?;
            needed -= self.responses[&key].size();
            going.push(key);
        }
        Ok(going)
    }

    fn remove(&mut self, key: Key) -> bool {
        let Some(response) = self.responses.remove(&key) else { return false };
        self.by_expiry.remove(&(response.expires, key));
        self.background.remove(&key);
        self.used -= response.size();
        true
    }
}

impl Response {
    fn push(&mut self, record: &[u8]) {
        self.log.extend(record);
        self.ends.push(self.log.len());
    }

    fn is_held(&self) -> bool {
        self.lease_ends.is_some_and(|end| Instant::now() < end)
    }

    fn size(&self) -> usize {
        OVERHEAD + self.input.len() + self.request.len() + self.room.max(self.log.len() + size_of_val(&self.ends[..]))
    }
}
