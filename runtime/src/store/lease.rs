//! The right to append to one response. Each record goes in exactly once, however the store's answers are lost.

use std::rc::Rc;

use tokio::{
    sync::Notify,
    time::{Instant, sleep},
};

use super::{FencingToken, Key, LeaseRequest, PATIENCE, RETRY_EVERY, State, Store, StoreError};

/// It is renewed until it is dropped, and then lapses.
pub struct Lease {
    store: Rc<Store>,
    pub key: Key,
    token: FencingToken,
    length: usize,
    lost: Rc<Notify>,
}

#[derive(Debug, PartialEq)]
pub enum Lost {
    /// The response was taken over, cancelled or deleted.
    Fenced,
    /// The store has lost records that it had confirmed.
    Damaged,
    Store(StoreError),
}

impl Lease {
    pub(super) fn new(store: Rc<Store>, key: Key, token: FencingToken, length: usize) -> Self {
        store.metrics.held.inc();
        let lease = Self { store, key, token, length, lost: Rc::default() };
        lease.register();
        lease
    }

    /// The index of the next record.
    pub fn length(&self) -> usize {
        self.length
    }

    pub async fn append(&mut self, record: &[u8]) -> Result<(), Lost> {
        let began = Instant::now();
        loop {
            let length =
                match self.store.call(self.store.backend.append(self.key, self.token, self.length, record)).await {
                    Ok(length) => length.ok_or(Lost::Fenced)?,
                    Err(fault) => match Box::pin(self.replace_token(fault, began + PATIENCE)).await? {
                        length if length == self.length => continue,
                        length => length,
                    },
                };
            if length != self.length + 1 {
                return Err(Lost::Damaged);
            }
            self.length = length;
            self.store.metrics.write_time.observe(began.elapsed().as_secs_f64());
            return Ok(());
        }
    }

    /// Returns when a renewal finds that the lease is another's.
    pub async fn lost(&self) {
        self.lost.notified().await;
    }

    /// Lets another take over at once. If the store does not hear of it, the lease lapses.
    pub async fn release(self) {
        self.end(None).await;
    }

    /// The same, but no other is to take over unless a client asks for it.
    pub async fn park(self) {
        self.end(Some(State::Foreground)).await;
    }

    /// If the store does not hear of it, whoever takes over finds the end in the log, and says so again.
    pub async fn finish(self) {
        self.end(Some(State::Finished)).await;
    }

    /// After `Lost::Store`. Returns once the store is back, with whether it still has what it had confirmed.
    pub async fn verify(self) -> bool {
        let (store, key, length) = (self.store.clone(), self.key, self.length);
        drop(self);
        loop {
            match store.read(key, 0, 0).await {
                Ok(page) => return page.is_some_and(|page| page.length >= length),
                Err(_) => sleep(RETRY_EVERY).await,
            }
        }
    }

    async fn end(self, state: Option<State>) {
        self.unregister();
        let _ = self.store.call(self.store.backend.release(self.key, self.token, state, self.length)).await;
    }

    /// An append that failed may still be on its way. With a new token it is shut out, and the length that this returns
    /// says for good whether it went in.
    async fn replace_token(&mut self, mut fault: StoreError, give_up_at: Instant) -> Result<usize, Lost> {
        self.unregister();
        let (token, claim) = (rand::random(), LeaseRequest::InPlaceOf(self.token));
        while Instant::now() < give_up_at {
            sleep(RETRY_EVERY).await;
            match self.store.call(self.store.backend.claim(self.key, token, claim)).await {
                Ok(length) => {
                    self.token = token;
                    self.register();
                    return length.ok_or(Lost::Fenced);
                }
                Err(latest) => fault = latest,
            }
        }
        Err(Lost::Store(fault))
    }

    fn register(&self) {
        self.store.held.borrow_mut().insert(self.token, (self.key, self.lost.clone()));
    }

    fn unregister(&self) {
        self.store.held.borrow_mut().remove(&self.token);
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.unregister();
        self.store.metrics.held.dec();
    }
}
