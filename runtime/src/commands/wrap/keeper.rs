//! The keeper: a small process between `wrap` and an engine. It exits only when no process of the engine is left.
//!
//! It is a subreaper, so the engine's orphans become its children, whatever session or group they have made. Its
//! standard input is a socket to `wrap`. A byte there asks for SIGTERM, and its end for SIGKILL, which is how the engine
//! goes when `wrap` itself is killed.

use std::{
    collections::BTreeSet,
    io::{self, Read, Write},
    os::{
        fd::AsFd,
        unix::{net::UnixStream, process::CommandExt},
    },
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::Result;
use nix::{
    errno::Errno,
    sys::{
        prctl,
        signal::{SigSet, Signal, kill},
        wait::{WaitPidFlag, WaitStatus, waitpid},
    },
    unistd::Pid,
};
use serde::{Deserialize, Serialize};

use super::{
    plugin,
    processes::{children, due_a_sigterm},
};

const LOOK_EVERY: Duration = Duration::from_millis(20);
/// What outlives a main process that has crashed gets this long after SIGTERM, to remove its shared memory.
const ORPHANS_TIME: Duration = Duration::from_millis(500);

/// Each is a line of JSON.
#[derive(Serialize, Deserialize)]
pub enum Report {
    NoPlugin(String),
    Started(u32),
    /// The main process has ended, or could not be started.
    Ended(String),
}

pub fn run(words: &[String], with_plugin: bool) -> Result<()> {
    prctl::set_child_subreaper(true)?;
    // So that `pkill lastword` leaves it to do its job.
    prctl::set_name(c"engine-keeper")?;
    let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    socket.set_read_timeout(Some(LOOK_EVERY))?;

    let mut command = Command::new(&words[0]);
    command.args(&words[1..]).stdin(Stdio::null()).process_group(0);
    if !with_plugin {
        // Our wheel installs it in the engine's environment.
        command.env("LASTWORD_NO_PLUGIN", "true");
    }
    let plugin = with_plugin.then(|| plugin::give(&mut command));
    if let Some(Err(error)) = &plugin {
        report(&mut socket, Report::NoPlugin(format!("{error:#}")));
    }
    match command.spawn() {
        Ok(child) => {
            // Only now, since a child would inherit the mask.
            SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]).thread_block()?;
            report(&mut socket, Report::Started(child.id()));
            keep(Pid::from_raw(child.id() as i32), &mut socket);
        }
        Err(error) => report(&mut socket, Report::Ended(format!("`{}` cannot be run: {error}", words[0]))),
    }
    Ok(())
}

fn keep(main: Pid, socket: &mut UnixStream) {
    let (mut main, mut kill_at) = (Some(main), None);
    // Once the engine is to stop: the processes that have had their SIGTERM.
    let mut told: Option<BTreeSet<Pid>> = None;
    loop {
        let ending = match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
            Err(Errno::ECHILD) => return,
            Ok(WaitStatus::Exited(id, status)) if Some(id) == main => Some(format!("it exited with status {status}")),
            Ok(WaitStatus::Signaled(id, signal, _)) if Some(id) == main => Some(format!("it was ended by {signal}")),
            Ok(WaitStatus::StillAlive) => None,
            _ => continue,
        };
        if let Some(ending) = ending {
            report(socket, Report::Ended(ending));
            main = None;
            // If it was told to stop, `wrap` says when the time is up.
            if told.is_none() {
                kill_at.get_or_insert(Instant::now() + ORPHANS_TIME);
            }
            terminate(told.get_or_insert_default());
            continue;
        }
        // Each round brings the next generation of orphans.
        if kill_at.is_some_and(|time| Instant::now() >= time) {
            children().into_iter().for_each(|child| _ = kill(child, Signal::SIGKILL));
            std::thread::sleep(LOOK_EVERY / 4);
            continue;
        }
        match socket.read(&mut [0]) {
            Ok(1..) => terminate(told.get_or_insert_default()),
            Err(error) if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) => {
                told.iter_mut().for_each(terminate);
            }
            Ok(0) | Err(_) => kill_at = Some(Instant::now()),
        }
    }
}

/// A script's commands are told only in the first round. What it starts after that is its own clean-up.
fn terminate(told: &mut BTreeSet<Pid>) {
    for id in due_a_sigterm(told.is_empty()) {
        if told.insert(id) {
            let _ = kill(id, Signal::SIGTERM);
        }
    }
}

/// `wrap` may be gone, and the keeping must go on all the same.
fn report(socket: &mut UnixStream, report: Report) {
    let _ = socket.write_all(&[serde_json::to_vec(&report).expect("it is plain data"), b"\n".into()].concat());
}
