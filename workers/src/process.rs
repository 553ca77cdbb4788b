//! A worker's life as a child process: its socket, its I/O threads and its step loop.

use std::{
    io::{self, BufReader, Write},
    os::{fd::AsFd, unix::net::UnixStream},
    panic::{self, AssertUnwindSafe},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, bail};
use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, bounded};
use lastword_protocol::{
    FromWorker, KernelLevel, LoadSpec, RELEASE, SeqId, ToWorker, WorkerInfo, frame, grammar::Compiler,
};

use crate::{backend::Backend, engine::Engine, saved::Saved, sequence::Seq};

/// A load, or a check within one, that takes longer than this is taken to be hung: the heartbeats stop, and the runtime
/// kills the worker.
const LOAD_LIMIT: Duration = Duration::from_secs(30 * 60);
const CHECK_LIMIT: Duration = Duration::from_secs(5 * 60);

pub struct Process {
    commands: Receiver<Command>,
    reports: Sender<Outgoing>,
    load_by: Instant,
}

enum Outgoing {
    Report(FromWorker),
    /// The writer sends heartbeats of its own until then, because the main thread is busy loading.
    BeatUntil(Instant),
    /// The writer drops this once every report before it is on the socket.
    Flush(Sender<()>),
}

enum Command {
    Start(Box<Seq>),
    Cancel(SeqId),
    Release { by: Instant },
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
        // Neither is joined: each ends the process when the socket closes.
        let (to_writer, guesses) = (reports.clone(), spec.speculative_tokens > 0);
        thread::Builder::new().stack_size(8 << 20).spawn(move || {
            let compiler = Compiler::new(lexicon).with_scouts(guesses);
            // A panic must end the process too: a worker that takes no messages would otherwise look well.
            let _ = panic::catch_unwind(AssertUnwindSafe(|| read(incoming, compiler, &to_loop, &to_writer)));
            exit(1)
        })?;
        let (heartbeat, load_by) = (spec.heartbeat, Instant::now() + LOAD_LIMIT);
        thread::spawn(move || write(socket, &from_loop, heartbeat, load_by));
        let process = Self { commands, reports, load_by };
        process.send(FromWorker::Alive);
        Ok((process, spec))
    }

    /// Runs a check of this level's kernels. If it fails, panics, crashes or hangs, the runtime starts another worker
    /// with plainer ones. This one cannot go on: a CUDA fault poisons its context, and a failed capture its stream.
    pub fn check<T>(&self, level: KernelLevel, check: impl FnOnce() -> Result<T>) -> T {
        self.send(FromWorker::Checking(level));
        self.post(Outgoing::BeatUntil(Instant::now() + CHECK_LIMIT));
        // Otherwise an early crash would be blamed on the previous check.
        self.flush();
        let checked = panic::catch_unwind(AssertUnwindSafe(check)).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
            // libtorch's messages end in a long backtrace, and the panic has already printed it.
            Err(anyhow!("{:.500}", text.unwrap_or("it panicked")))
        });
        let value = checked.unwrap_or_else(|error| self.refuse(&error));
        self.post(Outgoing::BeatUntil(self.load_by));
        self.send(FromWorker::Checked);
        value
    }

    /// Says why the model cannot be loaded, and exits.
    pub fn refuse(&self, error: &anyhow::Error) -> ! {
        self.end(FromWorker::Refused(format!("{error:#}")), 1)
    }

    /// Steps until told to release, and exits.
    pub fn serve(&self, spec: &LoadSpec, backend: impl Backend, info: WorkerInfo) -> ! {
        let mut engine = Engine::new(backend, spec.max_num_seqs);
        let tell = |news| self.send(FromWorker::Prefixes(news));
        let saved = spec.kv_cache_dir.as_ref().map(|dir| Saved::new(dir, &info, engine.cache().1));
        if let Some(saved) = &saved {
            saved.load(&mut engine, tell);
        }
        self.post(Outgoing::BeatUntil(Instant::now()));
        self.send(FromWorker::Ready(info));
        let killed_at = self.step_until_release(&mut engine, spec.heartbeat);
        if let Some(saved) = &saved {
            saved.save(&mut engine, killed_at, tell);
        }
        self.end(FromWorker::Released(engine.into_backend().release()), 0)
    }

    fn end(&self, last: FromWorker, status: i32) -> ! {
        self.send(last);
        self.flush();
        exit(status)
    }

    fn flush(&self) {
        let (written, wait) = bounded(0);
        self.post(Outgoing::Flush(written));
        let _ = wait.recv();
    }

    /// Heartbeats come from this loop, so that silence means that it is stuck. Returns when the release must be over.
    fn step_until_release<B: Backend>(&self, engine: &mut Engine<B>, heartbeat: Duration) -> Instant {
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
                    Command::Release { by } => return by,
                }
            }
            self.send(FromWorker::Step(engine.step()));
        }
    }

    fn send(&self, report: FromWorker) {
        self.post(Outgoing::Report(report));
    }

    fn post(&self, outgoing: Outgoing) {
        if self.reports.send(outgoing).is_err() {
            exit(1);
        }
    }
}

/// Grammars are compiled here, so that a large one holds up no stream that has begun.
fn read(
    mut socket: BufReader<UnixStream>,
    mut compiler: Compiler,
    commands: &Sender<Command>,
    reports: &Sender<Outgoing>,
) {
    let say_listening = || drop(reports.send(Outgoing::Report(FromWorker::Listening)));
    loop {
        let command = match frame::read(&mut socket) {
            Ok(ToWorker::Start(sequence)) => {
                // A ping may be behind a long line of grammars.
                if sequence.sampling.grammar.is_some() {
                    say_listening();
                }
                Command::Start(Box::new(Seq::from(sequence).guided(&mut compiler)))
            }
            Ok(ToWorker::Cancel(id)) => {
                compiler.forget(id.lease);
                Command::Cancel(id)
            }
            Ok(ToWorker::Ping) => {
                say_listening();
                continue;
            }
            Ok(ToWorker::Release { within }) => Command::Release { by: Instant::now() + within },
            Ok(ToWorker::Load { .. }) | Err(_) => return,
        };
        if commands.send(command).is_err() {
            return;
        }
    }
}

fn write(mut socket: UnixStream, outgoing: &Receiver<Outgoing>, heartbeat: Duration, mut beat_until: Instant) {
    loop {
        let report = match outgoing.recv_timeout(heartbeat) {
            Ok(Outgoing::Report(report)) => report,
            Ok(Outgoing::BeatUntil(until)) => {
                beat_until = until;
                continue;
            }
            Ok(Outgoing::Flush(written)) => {
                drop(written);
                continue;
            }
            Err(RecvTimeoutError::Timeout) if Instant::now() < beat_until => FromWorker::Alive,
            Err(RecvTimeoutError::Timeout) => continue,
            Err(RecvTimeoutError::Disconnected) => return,
        };
        if socket.write_all(&frame::encode(&report)).is_err() {
            exit(1);
        }
    }
}

/// Skips libtorch's static destructors, which are slow and can crash while another thread is in a step.
fn exit(status: i32) -> ! {
    // SAFETY: `_exit` takes no pointers and runs no code of ours.
    unsafe { libc::_exit(status) }
}
