//! This process's own children. Only their parent can signal them safely, since only it knows when an id is free again.

use nix::unistd::{Pid, getpid};

/// Zombies included.
pub fn children() -> Vec<Pid> {
    let all = procfs::process::all_processes().into_iter().flatten().filter_map(|process| process.ok()?.stat().ok());
    let own_id = getpid().as_raw();
    all.filter(|stat| stat.ppid == own_id).map(|stat| Pid::from_raw(stat.pid)).collect()
}
