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
use lastword_protocol::{FromWorker, LoadSpec, RELEASE, SeqId, ToWorker, WorkerInfo, frame, grammar::Compiler};

use crate::{backend::Backend, engine::Engine, sequence::Seq};

/// A load that takes longer than this is taken to be hung: the heartbeats stop, and the runtime kills the worker.
const LOAD_LIMIT: Duration = Duration::from_secs(30 * 60);

static LOADING: AtomicBool = AtomicBool::new(true);

pub struct Process {
    commands: Receiver<Command>,
    reports: Sender<FromWorker>,
    writer: JoinHandle<()>,
}

enum Command {
    Start(Box<Seq>),
    Cancel(SeqId),
    Release,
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
        let (spec, lexicon) = match frame::read(&mut socket) {
            Ok(ToWorker::Load { release, spec, lexicon }) if release == RELEASE => (spec, lexicon),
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
        thread::Builder::new()
            .stack_size(8 << 20)
            .spawn(move || read(incoming, &mut Compiler::new(lexicon), &to_loop))?;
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
                (FromWorker::Released(engine.into_backend().release()), 0)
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
                    Command::Start(seq) => engine.add(*seq),
                    Command::Cancel(id) => engine.cancel(id),
                    Command::Release => return,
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

/// Grammars are compiled here, so that a large one holds up no stream that has begun.
fn read(mut socket: BufReader<UnixStream>, compiler: &mut Compiler, commands: &Sender<Command>) {
    loop {
        let command = match frame::read(&mut socket) {
            Ok(ToWorker::Start(sequence)) => Command::Start(Box::new(Seq::from(sequence).guided(compiler))),
            Ok(ToWorker::Cancel(id)) => Command::Cancel(id),
            Ok(ToWorker::Release) => Command::Release,
            Ok(ToWorker::Load { .. }) | Err(_) => break,
        };
        if commands.send(command).is_err() {
            break;
        }
    }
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
