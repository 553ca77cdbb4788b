//! The frames on their way from a relay to its client. Both ends are on one thread.

use std::{
    cell::RefCell,
    collections::VecDeque,
    future::poll_fn,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, Waker},
};

use futures_util::Stream;

use crate::answer::Frame;

/// With so many batches waiting, the relay reads no more.
const FULL: usize = 2;

pub struct Outbox(Rc<RefCell<Shared>>);

/// Dropping it is how the relay learns that its client has gone.
pub struct Frames(Rc<RefCell<Shared>>);

#[derive(PartialEq)]
pub enum Client {
    Reading,
    /// It has yet to have its turn on the thread.
    Behind,
    Paused,
    Gone,
}

#[derive(Default)]
struct Shared {
    frames: VecDeque<Frame>,
    /// How many have been added since it was last empty.
    batches: usize,
    has_had_its_turn: bool,
    /// Either end has been dropped.
    is_closed: bool,
    client: Option<Waker>,
    relay: Option<Waker>,
}

pub fn new() -> (Outbox, Frames) {
    let shared = Rc::default();
    (Outbox(Rc::clone(&shared)), Frames(shared))
}

impl Outbox {
    pub fn push(&self, batch: impl IntoIterator<Item = Frame>) {
        let mut shared = self.0.borrow_mut();
        shared.frames.extend(batch);
        shared.batches += usize::from(!shared.frames.is_empty());
        shared.client.iter().for_each(Waker::wake_by_ref);
    }

    /// The task is woken when this changes.
    pub fn client(&self, cx: &Context) -> Client {
        let mut shared = self.0.borrow_mut();
        remember(&mut shared.relay, cx);
        if shared.is_closed {
            Client::Gone
        } else if shared.batches < FULL {
            Client::Reading
        } else if std::mem::replace(&mut shared.has_had_its_turn, true) {
            Client::Paused
        } else {
            cx.waker().wake_by_ref();
            Client::Behind
        }
    }

    /// Adds the last batch, and waits for the client to go. Returns whether it had got as far as that batch.
    pub async fn finish(self, last: Vec<Frame>) -> bool {
        let (was_there, length) = (!self.0.borrow().is_closed, last.len());
        self.push(last);
        poll_fn(|cx| if self.client(cx) == Client::Gone { Poll::Ready(()) } else { Poll::Pending }).await;
        was_there && self.0.borrow().frames.len() <= length
    }
}

impl Stream for Frames {
    type Item = Frame;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context) -> Poll<Option<Frame>> {
        let mut shared = self.0.borrow_mut();
        let Some(frame) = shared.frames.pop_front() else {
            remember(&mut shared.client, cx);
            return if shared.is_closed { Poll::Ready(None) } else { Poll::Pending };
        };
        if shared.frames.is_empty() {
            shared.relay.iter().filter(|_| shared.batches >= FULL).for_each(Waker::wake_by_ref);
            (shared.batches, shared.has_had_its_turn) = (0, false);
            shared.frames.shrink_to(4);
        }
        Poll::Ready(Some(frame))
    }
}

impl Drop for Outbox {
    fn drop(&mut self) {
        let mut shared = self.0.borrow_mut();
        shared.is_closed = true;
        shared.client.take().into_iter().for_each(Waker::wake);
    }
}

impl Drop for Frames {
    fn drop(&mut self) {
        let mut shared = self.0.borrow_mut();
        (shared.is_closed, shared.client) = (true, None);
        shared.relay.take().into_iter().for_each(Waker::wake);
    }
}

fn remember(slot: &mut Option<Waker>, cx: &Context) {
    if slot.as_ref().is_none_or(|waker| !waker.will_wake(cx.waker())) {
        *slot = Some(cx.waker().clone());
    }
}
