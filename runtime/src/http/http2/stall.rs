//! Resets a stream whose reader has stopped. The kernel sees only whole connections.

use std::cell::Cell;

use hyper::rt::Executor;
use tokio::time::sleep;

use crate::http::listeners::STALLED_PEER;

const LOOKS_AT_A_STALL: u32 = 10;

tokio::task_local! {
    /// How often the stream's last piece has been found unsent. `None` while hyper waits for a piece.
    static UNSENT: Cell<Option<u32>>;
}

#[derive(Clone)]
pub struct ThisThread;

impl<F: Future + 'static> Executor<F> for ThisThread {
    /// Each stream is a task, and is reset if that is dropped.
    fn execute(&self, task: F) {
        let watched = async {
            tokio::select! { biased; _ = task => {}, () = stall() => {} }
        };
        actix::spawn(UNSENT.scope(Cell::new(None), watched));
    }
}

/// Of the stream whose task this is.
pub fn note_unsent() {
    UNSENT.with(|looks| looks.set(Some(0)));
}

pub fn note_sent() {
    UNSENT.with(|looks| looks.set(None));
}

/// Ends once the stream's reader has granted no window for `STALLED_PEER`.
async fn stall() {
    while UNSENT.with(Cell::get).is_none_or(|looks| looks <= LOOKS_AT_A_STALL) {
        sleep(STALLED_PEER / LOOKS_AT_A_STALL).await;
        UNSENT.with(|looks| looks.update(|it| it.map(|looks| looks + 1)));
    }
}
