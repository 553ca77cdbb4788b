//! Starts a keeper, and carries orders to it and reports from it.

use std::{
    collections::BTreeSet,
    env,
    io::{self, Write},
    net::Shutdown,
    os::{fd::OwnedFd, unix::net::UnixStream},
    time::Duration,
};

use futures_util::{Stream, StreamExt, stream};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use parking_lot::Mutex;
use tokio::process::{Child, Command};
use tokio_util::codec::{FramedRead, LinesCodec};

use super::{command::Launch, keeper::Report, processes::children};

/// Every other child of this process is an orphan.
static KEEPERS: Mutex<BTreeSet<Pid>> = Mutex::new(BTreeSet::new());

pub struct Keeper(UnixStream);

pub enum KeeperEvent {
    Report(Report),
    /// The last item: no process of the engine is left.
    Gone,
}

impl Keeper {
    pub fn start(launch: &Launch, with_plugin: bool) -> io::Result<(Self, impl Stream<Item = KeeperEvent> + use<>)> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        let lines = FramedRead::new(tokio::net::UnixStream::from_std(ours.try_clone()?)?, LinesCodec::new());
        // This path stays right when the file is replaced by a newer release.
        let mut command = Command::new("/proc/self/exe");
        command.arg0("engine-keeper").args(["keep", &with_plugin.to_string(), "--"]).args(&launch.words);
        // They are our flags, and some are secrets.
        for (name, _) in env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"LASTWORD_")) {
            command.env_remove(name);
        }
        command.envs(launch.cards.iter().map(|cards| ("CUDA_VISIBLE_DEVICES", cards)));

        let mut keepers = KEEPERS.lock();
        // A group of its own keeps a terminal's Ctrl-C from it.
        let child = command.stdin(OwnedFd::from(theirs)).process_group(0).spawn()?;
        let id = Pid::from_raw(child.id().expect("it has not been waited for") as i32);
        keepers.insert(id);
        let reports = lines.filter_map(async |line| serde_json::from_str(&line.ok()?).ok().map(KeeperEvent::Report));
        Ok((Self(ours), reports.chain(stream::once(see_out(child, id)))))
    }

    pub fn terminate(&self) {
        let _ = (&self.0).write(&[0]);
    }

    pub fn kill(&self) {
        let _ = self.0.shutdown(Shutdown::Write);
    }
}

async fn see_out(mut keeper: Child, id: Pid) -> KeeperEvent {
    let did_its_job = keeper.wait().await.is_ok_and(|status| status.success());
    KEEPERS.lock().remove(&id);
    // `system::reap_orphans` would take a quarter of a second for each.
    while !did_its_job && kill_orphans() > 0 {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    KeeperEvent::Gone
}

/// Returns how many there were.
fn kill_orphans() -> usize {
    let keepers = KEEPERS.lock();
    let orphans: Vec<_> = children().into_iter().filter(|child| !keepers.contains(child)).collect();
    for &orphan in &orphans {
        let _ = kill(orphan, Signal::SIGKILL);
        let _ = nix::sys::wait::waitpid(orphan, Some(nix::sys::wait::WaitPidFlag::WNOHANG));
    }
    orphans.len()
}
