//! What the process needs of the operating system: signals, file limits, and the duties of PID 1.

use std::{io, time::Duration};

use actix::Addr;
use lastword_policy::pod::{Cause, Event};
use nix::sys::{
    prctl,
    resource::{Resource, getrlimit, setrlimit},
    wait::{Id, WaitPidFlag, waitid, waitpid},
};
use tokio::signal::unix::{Signal, SignalKind, signal};

use super::supervisor::{Supervisor, Tell};

pub struct Signals {
    terminate: Signal,
    interrupt: Signal,
}

impl Signals {
    /// From here on a signal is kept until it is read.
    pub fn catch() -> io::Result<Self> {
        Ok(Self { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? })
    }

    pub async fn forward(mut self, supervisor: Addr<Supervisor>) {
        loop {
            let cause = tokio::select! {
                _ = self.terminate.recv() => Cause::Sigterm,
                _ = self.interrupt.recv() => Cause::Sigint,
            };
            supervisor.do_send(Tell(Event::Shutdown(cause)));
        }
    }
}

/// Each stream is a socket, and the usual soft limit is 1,024.
pub fn raise_file_limit() {
    let _ = getrlimit(Resource::RLIMIT_NOFILE).and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
}

/// How many more files the process may open.
pub fn free_descriptors() -> usize {
    let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft as usize);
    limit.saturating_sub(std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count))
}

/// PID 1 inherits orphans, and so does `wrap`. A zombie that is still there a moment later is one: tokio reaps our own children at once.
pub async fn reap_orphans() {
    let mut seen = None;
    while std::process::id() == 1 || prctl::get_child_subreaper() == Ok(true) {
        let peek = waitid(Id::All, WaitPidFlag::WEXITED | WaitPidFlag::WNOHANG | WaitPidFlag::WNOWAIT);
        let zombie = peek.ok().and_then(|status| status.pid());
        if zombie.is_some() && zombie == seen {
            let _ = waitpid(zombie, Some(WaitPidFlag::WNOHANG));
        }
        seen = zombie;
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}
