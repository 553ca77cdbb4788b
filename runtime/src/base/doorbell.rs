//! Spares a task that is woken for each token from polling what seldom has news, such as a timer or a mailbox.
//!
//! Each such poll reads memory that has long left the processor's cache, and some take a lock.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
};

use futures_util::task::AtomicWaker;

#[derive(Default)]
pub struct Doorbell(Arc<Bell>);

#[derive(Default)]
struct Bell {
    is_quiet: AtomicBool,
    task: AtomicWaker,
}

impl Doorbell {
    /// Calls `poll` unless it was pending the last time, and has woken nobody since.
    pub fn poll<T>(&self, cx: &Context, poll: impl FnOnce(&mut Context) -> Poll<T>) -> Poll<T> {
        self.0.task.register(cx.waker());
        if self.0.is_quiet.swap(true, SeqCst) {
            return Poll::Pending;
        }
        poll(&mut Context::from_waker(&Waker::from(self.0.clone()))).map(|news| {
            self.0.is_quiet.store(false, SeqCst);
            news
        })
    }
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.is_quiet.store(false, SeqCst);
        self.task.wake();
    }
}
