//! A server process from start to exit status.
use std::{
    fs::OpenOptions,
    io::Write,
    process,
    sync::{Arc, OnceLock, mpsc},
    thread,
    time::Duration,
};

use actix::System;
use actix_web::web::Data;
use anyhow::{Context, Result};
use clap::error::ErrorKind;
use lastword_policy::pod::{Cause, Clock, Event, Limits, Phase, Pod, Role};
use tokio::{sync::oneshot, time::timeout_at};
use tracing::error;

use crate::{
    api::{self, Engine},
    base::{
        flags::Common,
        keys::Keyring,
        telemetry::{self, Metrics, Record, Scrapes},
    },
    http::{Connections, Core, Listeners},
    process::{
        board::{Board, Outcomes},
        recorder::Recorder,
        supervisor::{Supervisor, Tell},
        system::{self, Signals},
    },
    store::Source,
};

const LOST_REQUESTS: i32 = 3;
const FATAL: i32 = 1;

struct Exit {
    outcomes: Outcomes,
    fatal: Option<String>,
    took: Duration,
}

/// `build` gives the engine, and what starts it. That runs once the ports are open, and tells the supervisor when
/// requests can be taken. Its error is fatal.
pub fn run<F>(common: &Common, role: Role, model: Option<&str>, build: impl FnOnce(Data<Core>) -> (Engine, F)) -> !
where
    F: Future<Output = Result<()>> + 'static,
{
    let opened = Source::new(&common.store).and_then(|store| Ok((store, Keyring::open(&common.keys)?)));
    let (store, keys) =
        opened.unwrap_or_else(|cause| clap::Error::raw(ErrorKind::InvalidValue, format!("{cause:#}\n")).exit());
    let system = System::new();
    // First of all: PID 1 has no default handlers, so an earlier signal would be lost.
    let signals = system.block_on(async { Signals::catch() });
    let (otlp, log) = telemetry::start(common.log_format);
    system::raise_file_limit();
    let limits = Limits { grace: common.grace_period, withdraw_delay: common.withdraw_delay, role };
    let (pod, metrics) = (Pod::new(limits), Arc::new(Metrics::new(role, model)));
    let counted = metrics.clone();
    let start_counting = move |keys: &Keyring| keys.accounts().iter().for_each(|it| counted.by_key.add(&it.name));
    start_counting(&keys);
    keys.clone().watch(start_counting);
    let board = Arc::new(Board::new(&pod));
    let (done, over) = oneshot::channel();
    let recorder = Recorder::new(metrics.clone(), otlp.shutdown_tracer());
    let supervisor = Supervisor::new(pod, board.clone(), recorder, done);
    watch_budget(board.clone(), common.clone());

    let ended = system.block_on(async {
        let (door, board, metrics) = (supervisor.open(), board.clone(), metrics.clone());
        let supervisor = door.supervisor.clone();
        actix::spawn(signals?.forward(supervisor.clone()));
        actix::spawn(system::reap_orphans());
        // A relay has one to the client and one to its upstream.
        let descriptors_per_request = if let Role::Engine(_) = role { 1 } else { 2 };
        let core = Data::new(Core {
            options: common.clone(),
            keys,
            is_pod: role != Role::Gateway,
            supervisor,
            door,
            board,
            metrics,
            connections: Connections::new(system::free_descriptors(), descriptors_per_request),
            scrapes: Scrapes::default(),
            fingerprint: OnceLock::new(),
            engine: OnceLock::new(),
        });
        let (engine, start) = build(core.clone());
        live(core, engine, start, store, over).await
    });
    let ending = ended.unwrap_or_else(|error| {
        error!("{error:#}");
        Exit { outcomes: Outcomes::default(), fatal: Some(format!("{error:#}")), took: Duration::ZERO }
    });
    let status = report_ending(common, &ending, Duration::from_secs(1));
    if let Some(clock) = board.read(|pod| pod.clock) {
        otlp.finish(&board.gather(&metrics), ending.took, board.instant(clock.export_by()));
    }
    drop(log);
    // Not a return: a download or a tokenizer may still be running on a thread that would be waited for.
    process::exit(status)
}

async fn live(
    core: Data<Core>,
    engine: Engine,
    start: impl Future<Output = Result<()>> + 'static,
    store: Source,
    over: oneshot::Receiver<Recorder>,
) -> Result<Exit> {
    let (shared, routed) = (core.clone(), engine.clone());
    let listeners = Listeners::open(&core, move |config| api::routes(config, &shared, routed.clone(), &store))?;
    if let Engine::Relayed(front) = engine {
        api::grpc::serve(&listeners, &core, front)?;
    }
    let failure = Arc::new(OnceLock::new());
    actix::spawn({
        let (core, failure) = (core.clone(), failure.clone());
        async move {
            let started = actix::spawn(start).await;
            if let Err(error) = started.unwrap_or_else(|panic| Err(panic.into())) {
                error!("{}", failure.get_or_init(|| format!("{error:#}")));
                core.supervisor.do_send(Tell(Event::Shutdown(Cause::Fatal)));
            }
        }
    });

    let recorder = over.await.context("the supervisor died")?;
    let (board, outcomes) = (&core.board, recorder.outcomes);
    let clock = board.read(|pod| pod.clock).context("the cascade ended with no shutdown")?;
    let linger = board.instant(clock.linger()).into();
    let took = board.now() - clock.began;
    core.metrics.shutdown_duration.observe(took.as_secs_f64());
    let _ = timeout_at(linger, core.scrapes.seen_by_all(core.metrics.losses())).await;
    let _ = timeout_at(linger, listeners.close()).await;

    Record::write_all_open();
    let no_worker = (recorder.cause() == Some(Cause::Fatal)).then(|| board.load_failure());
    recorder.conclude(board.now() - clock.began);
    Ok(Exit { outcomes, fatal: failure.get().cloned().or(no_worker), took })
}

/// Writes the termination message, and returns the exit status.
fn report_ending(common: &Common, Exit { outcomes, fatal, .. }: &Exit, patience: Duration) -> i32 {
    let Outcomes { completed, cancelled, handed_off, dropped, failed, .. } = outcomes;
    let counts = format!(
        "completed={completed} cancelled={cancelled} handed_off={handed_off} dropped={dropped} failed={failed}"
    );
    let (status, message) = match fatal {
        Some(reason) => (FATAL, format!("Fatal error: {reason}")),
        None if *dropped > 0 => (LOST_REQUESTS, format!("Shutdown dropped requests: {counts}")),
        None => (0, format!("Shutdown dropped nothing: {counts}")),
    };
    let (path, (written, wait)) = (common.termination_log.clone(), mpsc::channel());
    // On a thread, because a disk that hangs must not hold up the exit.
    let _ = thread::Builder::new().spawn(move || {
        // The kubelet makes the file. Outside a pod there is none, and none is made.
        if let Ok(mut file) = OpenOptions::new().write(true).truncate(true).open(path) {
            let _ = writeln!(file, "{}", &message[..message.floor_char_boundary(4000)]);
        }
        let _ = written.send(());
    });
    let _ = wait.recv_timeout(patience);
    status
}

/// The last resort, on a thread that shares no runtime and writes no log, since either may be what is stuck.
fn watch_budget(board: Arc<Board>, common: Common) {
    thread::spawn(move || {
        let exit_by = || board.read(|pod| pod.clock.map(Clock::exit_by));
        // A second SIGINT moves the time, so it is read again.
        while let Some(left) = exit_by().map_or(Some(Duration::MAX), |time| time.checked_sub(board.now())) {
            thread::sleep(left.min(Duration::from_millis(250)));
        }
        let mut outcomes = board.read(|pod| pod.outcomes);
        outcomes.dropped += board.read(|pod| if pod.phase == Phase::Done { 0 } else { pod.in_flight as u64 });
        let ending = Exit { outcomes, fatal: None, took: Duration::ZERO };
        process::exit(report_ending(&common, &ending, Duration::from_millis(20)));
    });
}
