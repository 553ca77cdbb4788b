//! A call's messages, kept until the engine has taken the call. One that it turned away unread can then be sent again.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming};
use parking_lot::Mutex;

use crate::base::budget::{self, Claim};

/// More than can be sent before the engine's refusal comes back.
const MAX_KEPT: usize = 8 << 20;

pub struct Messages(Arc<Mutex<Shared>>);

/// One sending of them.
pub struct Sending {
    shared: Arc<Mutex<Shared>>,
    number: u32,
    next: usize,
}

struct Shared {
    client: Incoming,
    kept: Vec<Bytes>,
    size: usize,
    /// `None` once no more are kept.
    claim: Option<Claim>,
    sendings: u32,
}

impl Messages {
    pub fn new(client: Incoming) -> Self {
        let claim = Some(budget::REQUESTS.claim());
        Self(Arc::new(Mutex::new(Shared { client, kept: Vec::new(), size: 0, claim, sendings: 0 })))
    }

    /// From the start. `None` if they have not all been kept.
    pub fn send(&self) -> Option<Sending> {
        let mut shared = self.0.lock();
        shared.sendings += 1;
        shared.claim.as_ref().map(|_| Sending { shared: self.0.clone(), number: shared.sendings, next: 0 })
    }
}

impl Drop for Messages {
    fn drop(&mut self) {
        self.0.lock().claim = None;
    }
}

impl Body for Sending {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Self { shared, number, next } = self.get_mut();
        let shared = &mut *shared.lock();
        if *number != shared.sendings {
            return Poll::Ready(None);
        }
        if let Some(bytes) = shared.kept.get(*next) {
            *next += 1;
            return Poll::Ready(Some(Ok(Frame::data(bytes.clone()))));
        }
        if shared.claim.is_none() {
            shared.kept = Vec::new();
        }
        let frame = ready!(Pin::new(&mut shared.client).poll_frame(cx));
        if let Some(bytes) = frame.as_ref().and_then(|it| it.as_ref().ok()?.data_ref()) {
            shared.size += bytes.len();
            // A stream may get no response for long, and must not take the budget from other requests.
            shared.claim.take_if(|claim| shared.size > MAX_KEPT || claim.resize(shared.size).is_err());
            shared.kept.extend(shared.claim.as_ref().map(|_| bytes.clone()));
            *next += 1;
        }
        Poll::Ready(frame)
    }
}
