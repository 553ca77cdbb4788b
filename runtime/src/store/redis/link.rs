//! A connection that is made when it is needed. The crate's own manager would keep one whose peer has gone silent, or
//! has become a replica.

use std::{cell::RefCell, rc::Rc};

use redis::{RedisError, RedisResult};
use tokio::sync::OnceCell;

use super::connecting::{Connection, Target};
use crate::store::{Result, StoreError};

#[derive(Default)]
pub struct Link(RefCell<Rc<OnceCell<Connection>>>);

/// Unless it is defused, the link's next call connects afresh.
struct Suspicion<'a>(&'a Link, Option<Rc<OnceCell<Connection>>>);

impl Link {
    /// Redis and proxies close connections that are idle, and so does a failover. So a call that fails on an old one is
    /// made again on a new one.
    pub async fn call<T>(&self, target: &Target, call: impl AsyncFn(&mut Connection) -> RedisResult<T>) -> Result<T> {
        let is_old = self.0.borrow().initialized();
        match self.try_once(target, &call).await {
            Err(StoreError::Unavailable(_)) if is_old => Box::pin(self.try_once(target, &call)).await,
            result => result,
        }
    }

    async fn try_once<T>(&self, target: &Target, call: &impl AsyncFn(&mut Connection) -> RedisResult<T>) -> Result<T> {
        let cell = self.0.borrow().clone();
        let mut suspicion = Suspicion(self, Some(cell.clone()));
        let connect = async || Box::pin(target.connect()).await;
        let result = async { call(&mut cell.get_or_try_init(connect).await?.clone()).await }.await.map_err(fault);
        if matches!(result, Ok(_) | Err(StoreError::Full)) {
            suspicion.1 = None;
        }
        result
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
