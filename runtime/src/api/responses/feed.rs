//! Hands a holder's records to the stream that made the response. It keeps only a few, and a client that has fallen
//! behind gets the rest from the store. So an unread answer is not held twice.

use std::{cell::Cell, rc::Rc};

use tokio::sync::mpsc;

use crate::{answer::Failure, api::translate::Change};

const KEPT: usize = 8;

/// A record's index in the log, and its changes.
type Record = (usize, Vec<Change>);

pub struct Feeder(mpsc::Sender<Record>, Rc<Shared>);

pub struct Feed(mpsc::Receiver<Record>, Rc<Shared>);

#[derive(Default)]
struct Shared {
    /// How many records are in the store.
    length: Cell<usize>,
    failure: Cell<Option<Box<Failure>>>,
}

pub enum Next {
    Changes(Vec<Change>),
    InTheStore,
    /// The holder has let go, and says why if no other is about to go on.
    Stopped(Option<Box<Failure>>),
}

pub fn pair() -> (Feeder, Feed) {
    let ((sender, receiver), shared) = (mpsc::channel(KEPT), Rc::<Shared>::default());
    (Feeder(sender, shared.clone()), Feed(receiver, shared))
}

impl Feeder {
    pub fn stored(&self, index: usize, changes: Vec<Change>) {
        self.1.length.set(index + 1);
        let _ = self.0.try_send((index, changes));
    }

    pub fn fail(self, failure: Failure) {
        self.1.failure.set(Some(failure.into()));
    }

    pub async fn closed(&self) {
        self.0.closed().await;
    }
}

impl Feed {
    pub async fn next(&mut self, index: usize) -> Next {
        loop {
            if self.0.is_empty() && index < self.1.length.get() {
                return Next::InTheStore;
            }
            match self.0.recv().await {
                Some((at, changes)) if at == index => return Next::Changes(changes),
                Some(_) => {}
                None => return Next::Stopped(self.1.failure.take()),
            }
        }
    }
}
