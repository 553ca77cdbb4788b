//! The processes under this one.

use std::ffi::OsStr;

use nix::{
    sys::signal::Signal,
    unistd::{Pid, getpid},
};
use procfs::process::{FDTarget, Process, Status};

const SHELLS: [&str; 6] = ["sh", "bash", "dash", "ash", "zsh", "busybox"];

/// Zombies included. Only their parent can kill them safely, since only it knows when an id is free again.
pub fn children() -> Vec<Pid> {
    children_of(getpid(), &family())
}

/// Those that nobody else would pass a SIGTERM to: our children, and whatever a shell among them has started.
///
/// An engine is left to stop its own processes in its own order. One that reads another's output, as `tee` does, waits
/// until that has ended, or the engine's last words would break its pipe.
pub fn due_a_sigterm(through_shells: bool) -> Vec<Pid> {
    let family = family();
    let (mut found, mut at) = (children_of(getpid(), &family), 0);
    while let Some(&id) = found.get(at) {
        if through_shells && is_a_shell(id) {
            // A script with a trap passes the signal to its background jobs itself, and a second can cut an engine short.
            let has_trap = status_of(id).is_some_and(|it| has(it.sigcgt, Signal::SIGTERM));
            found.extend(children_of(id, &family).into_iter().filter(|child| !(has_trap && is_in_background(*child))));
        }
        at += 1;
    }
    let written: Vec<_> = found.iter().flat_map(|id| [1, 2].map(|it| pipe_at(*id, it))).flatten().collect();
    found.retain(|id| pipe_at(*id, 0).is_none_or(|read| !written.contains(&read)));
    found
}

/// Each process, with its parent.
fn family() -> Vec<(Pid, Pid)> {
    let all = procfs::process::all_processes().into_iter().flatten().filter_map(|process| process.ok()?.stat().ok());
    all.map(|stat| (Pid::from_raw(stat.pid), Pid::from_raw(stat.ppid))).collect()
}

fn children_of(parent: Pid, family: &[(Pid, Pid)]) -> Vec<Pid> {
    family.iter().filter(|it| it.1 == parent).map(|it| it.0).collect()
}

fn is_a_shell(id: Pid) -> bool {
    let program = Process::new(id.as_raw()).and_then(|process| process.exe()).unwrap_or_default();
    program.file_name().and_then(OsStr::to_str).is_some_and(|name| SHELLS.contains(&name))
}

/// A script starts such a job with SIGQUIT ignored.
fn is_in_background(id: Pid) -> bool {
    let ignores = |id| status_of(id).is_some_and(|it| has(it.sigign, Signal::SIGQUIT));
    ignores(id) && !ignores(getpid())
}

fn status_of(id: Pid) -> Option<Status> {
    Process::new(id.as_raw()).ok()?.status().ok()
}

fn has(mask: u64, signal: Signal) -> bool {
    mask >> (signal as u32 - 1) & 1 == 1
}

fn pipe_at(id: Pid, descriptor: i32) -> Option<u64> {
    let target = Process::new(id.as_raw()).ok()?.fd_from_fd(descriptor).ok()?.target;
    if let FDTarget::Pipe(inode) = target { Some(inode) } else { None }
}
