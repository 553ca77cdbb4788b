//! A worker's life as a child process: its socket, its I/O threads and its step loop.

use std::{
    io::{self, BufReader, Write},
    os::{fd::AsFd, unix::net::UnixStream},
    sync::atomic::{AtomicBool, Ordering},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded};
use lastword_protocol::{FromWorker, LoadSpec, RELEASE, ToWorker, WorkerInfo, frame};

use crate::{backend::Backend, engine::Engine};

/// A load that takes longer than this is taken to be hung: the heartbeats stop, and the runtime kills the worker.
const LOAD_LIMIT: Duration = Duration::from_secs(30 * 60);

static LOADING: AtomicBool = AtomicBool::new(true);

pub struct Process {
    commands: Receiver<ToWorker>,
    reports: Sender<FromWorker>,
    writer: JoinHandle<()>,
}

impl Process {
    /// Takes over the socket that the runtime passed as standard input, and reads what to load.
    pub fn attach() -> Result<(Self, LoadSpec)> {
        let mut socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        socket.local_addr().context("this program is started by `lastword serve`, not by hand")?;
        // SAFETY: these calls take no pointers, and ignoring a signal installs no handler.
        unsafe {
            // The supervisor decides when a worker stops, even if a signal goes to every process of the pod.
            libc::signal(libc::SIGTERM, libc::SIG_IGN);
            libc::signal(libc::SIGINT, libc::SIG_IGN);
            // The reader notices a parent's death too, but not while this process is frozen.
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
        }
        let spec = match frame::read(&mut socket) {
            Ok(ToWorker::Load { release, spec }) if release == RELEASE => spec,
            _ => {
                let reason = format!("the worker is from release {RELEASE}, and `lastword` is from another");
                socket.write_all(&frame::encode(&FromWorker::Refused(reason.clone())))?;
                bail!(reason);
            }
        };
        let (to_loop, commands) = bounded(16 * 1024);
        let (reports, from_loop) = bounded(64);
        let incoming = BufReader::new(socket.try_clone()?);
        // Never joined: it ends the process.
        thread::spawn(move || read(incoming, &to_loop));
        let heartbeat = spec.heartbeat;
        let writer = thread::spawn(move || write(socket, &from_loop, heartbeat));
        Ok((Self { commands, reports, writer }, spec))
    }

    /// Reports how loading went, steps until told to release, and exits.
    pub fn serve<B: Backend>(self, spec: &LoadSpec, loaded: Result<(B, WorkerInfo)>) -> ! {
        LOADING.store(false, Ordering::Relaxed);
        let (last, status) = match loaded {
            Ok((backend, info)) => {
                self.send(FromWorker::Ready(info));
                let mut engine = Engine::new(backend, spec.max_num_seqs);
                self.step_until_release(&mut engine, spec.heartbeat);
                (FromWorker::Released { bytes_held: engine.into_backend().release() }, 0)
            }
            Err(error) => (FromWorker::Refused(format!("{error:#}")), 1),
        };
        self.send(last);
        drop(self.reports);
        let _ = self.writer.join();
        exit(status)
    }

    /// Heartbeats come from this loop, so that silence means that it is stuck.
    fn step_until_release<B: Backend>(&self, engine: &mut Engine<B>, heartbeat: Duration) {
        loop {
            let first = if engine.is_idle() { self.commands.recv_timeout(heartbeat).ok() } else { None };
            if first.is_none() && engine.is_idle() {
                self.send(FromWorker::Alive);
                continue;
            }
            for command in first.into_iter().chain(self.commands.try_iter()) {
                match command {
                    ToWorker::Start(sequence) => engine.add(sequence),
                    ToWorker::Cancel(id) => engine.cancel(id),
                    ToWorker::Release => return,
                    ToWorker::Load { .. } => unreachable!("a worker loads once"),
                }
            }
            self.send(FromWorker::Step(engine.step()));
        }
    }

    fn send(&self, report: FromWorker) {
        if self.reports.send(report).is_err() {
            exit(1);
        }
    }
}

fn read(mut socket: BufReader<UnixStream>, commands: &Sender<ToWorker>) {
    while frame::read(&mut socket).is_ok_and(|command| commands.send(command).is_ok()) {}
    exit(1);
}

fn write(mut socket: UnixStream, reports: &Receiver<FromWorker>, heartbeat: Duration) {
    let started = Instant::now();
    let mut next = Some(FromWorker::Alive);
    while next.is_none_or(|report| socket.write_all(&frame::encode(&report)).is_ok()) {
        next = match reports.recv_timeout(heartbeat) {
            Ok(report) => Some(report),
            Err(RecvTimeoutError::Timeout) => {
                (LOADING.load(Ordering::Relaxed) && started.elapsed() < LOAD_LIMIT).then_some(FromWorker::Alive)
            }
            Err(RecvTimeoutError::Disconnected) => return,
        };
    }
}

/// Skips libtorch's static destructors, which are slow and can crash while another thread is in a step.
fn exit(status: i32) -> ! {
    // SAFETY: `_exit` takes no pointers and runs no code of ours.
    unsafe { libc::_exit(status) }
}
