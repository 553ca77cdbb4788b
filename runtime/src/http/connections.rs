//! Shares the process's file descriptors out, so that clients cannot take those that probes, pods and workers need.

use std::{cell::RefCell, rc::Rc, sync::Arc};

use actix_web::{HttpMessage, HttpRequest};
use lastword_policy::pod::Rank;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// For the threads that have yet to start, and the like.
const UNCOUNTED: usize = 64;
const LARGEST_RESERVE: usize = 2048;

pub struct Connections {
    /// One for each connection that may make requests.
    permits: Arc<Semaphore>,
    /// Half of the spare connections, for begun answers that find no permit.
    for_begun_work: Arc<Semaphore>,
    pub for_requests: usize,
    /// A quarter of the reserve. This many more connections are accepted, for probes and to be told 429. As many are
    /// for the admin port, for a gateway's moves, and for the workers or the gateway's own probes.
    pub spare: usize,
}

/// Kept with a connection, or with a request of HTTP/2.
#[derive(Default)]
pub struct Permit(RefCell<Option<OwnedSemaphorePermit>>);

impl Connections {
    pub fn new(free_descriptors: usize, per_request: usize) -> Self {
        let free = free_descriptors.saturating_sub(UNCOUNTED);
        let reserve = (free / 4).min(LARGEST_RESERVE);
        let for_requests = ((free - reserve) / per_request).clamp(1, Semaphore::MAX_PERMITS);
        let spare = (reserve / 4).max(2);
        let [permits, for_begun_work] = [for_requests, spare / 2].map(Semaphore::new).map(Arc::new);
        Self { permits, for_begun_work, for_requests, spare }
    }

    pub fn open(&self) -> Permit {
        Permit(RefCell::new(self.permits.clone().try_acquire_owned().ok()))
    }

    /// For a request that has no connection of its own to count it.
    pub fn take_permit(&self) -> Option<OwnedSemaphorePermit> {
        self.open().0.into_inner()
    }

    /// A connection that came when there was no permit gets one that has been freed since.
    pub fn try_admit(&self, request: &HttpRequest, rank: Rank) -> bool {
        let own = request.extensions().get::<Rc<Permit>>().cloned();
        let Some(Permit(permit)) = request.conn_data().or(own.as_deref()) else { return true };
        let mut permit = permit.borrow_mut();
        if permit.is_none() {
            *permit = self.take_permit();
        }
        if permit.is_none() && rank == Rank::Begun {
            *permit = self.for_begun_work.clone().try_acquire_owned().ok();
        }
        permit.is_some()
    }

    /// If so, a connection is closed after its response, or idle ones could come to hold every permit.
    pub fn is_crowded(&self) -> bool {
        self.permits.available_permits() <= self.for_requests / 2
    }
}
