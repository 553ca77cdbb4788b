//! The worker actor owns one child process: it routes the child's tokens, watches its progress and reports its fate.

mod trying;

use std::{collections::HashMap, io, os::unix::process::ExitStatusExt, process::ExitStatus, sync::Arc, time::Duration};

use actix::{Actor, ActorFutureExt, Addr, AsyncContext, Context, Handler, Message, StreamHandler, WrapFuture};
use futures_util::{StreamExt, stream};
use lastword_policy::pod::{Event, Report, WorkerCommand, WorkerId};
use lastword_protocol::{
    FromWorker, KernelLevel, LoadSpec, RELEASE, SeqId, Sequence, StepReport, ToWorker, WorkerInfo,
};
use nix::libc::SIGKILL;
use tokio::sync::{mpsc, oneshot};
use tracing::{error, info, warn};
use trying::Checkup;

use super::{
    child::{Program, Started},
    request::{Drawn, GrammarFailed, PromptScored, Request},
};
use crate::{
    base::{flags::Trials, telemetry::Metrics},
    native::model::Model,
    process::{
        board::{Board, Process},
        supervisor::{Order, Supervisor, Tell},
    },
};

/// Silence is counted in ticks, not read from a clock, so that a pause of this process is not blamed on the child.
const TICKS: u32 = 10;
/// Before its first frame a child is mapping libtorch, which can be slow on a cold disk.
const FIRST_FRAME: Duration = Duration::from_secs(300);

/// The thread that reads our messages gets this much longer than the step loop, because it also compiles grammars.
const COMPILE_TIME: Duration = Duration::from_secs(5);

pub struct Worker {
    id: WorkerId,
    program: Program,
    /// Its kernels step down for good when they fail a check.
    spec: LoadSpec,
    /// The kernels that the child is checking, or was when it ended.
    checking: Option<KernelLevel>,
    shared: Shared,
    /// Present from the spawn until the child is done or given up on.
    link: Option<Link>,
    lives: u64,
}

#[derive(Clone)]
pub struct Shared {
    pub supervisor: Addr<Supervisor>,
    pub board: Arc<Board>,
    pub metrics: Arc<Metrics>,
    pub model: Arc<Model>,
    pub stall_timeout: Duration,
    pub trials: Trials,
}

struct Link {
    commands: mpsc::UnboundedSender<ToWorker>,
    /// Dropping this sends SIGKILL.
    _alive: oneshot::Sender<()>,
    state: LinkState,
    /// Since the child's step loop, and since its reader, last gave a sign of life.
    quiet_ticks: u32,
    deaf_ticks: u32,
    leases: HashMap<u64, Tenant>,
    checkup: Checkup,
}

#[derive(Clone, Copy, PartialEq)]
enum LinkState {
    /// No frame has come yet.
    Spawned,
    Loading,
    Serving,
    Releasing,
    Released,
}

/// The request that holds a lease.
struct Tenant {
    request: Addr<Request>,
    choices: Vec<u32>,
}

#[derive(Message)]
#[rtype("()")]
pub(super) struct Start {
    pub lease: u64,
    pub sequences: Vec<Sequence>,
    pub request: Addr<Request>,
}

#[derive(Message)]
#[rtype("()")]
pub(super) enum Stop {
    Choice(SeqId),
    Lease(u64),
}

/// What came from the socket of one life. `None` is its end.
struct Heard(u64, Option<io::Result<FromWorker>>);

impl Worker {
    pub fn new(program: Program, spec: LoadSpec, shared: Shared) -> Self {
        let id = shared.board.add_process(spec.device.to_string());
        Self { id, program, spec, checking: None, shared, link: None, lives: 0 }
    }

    fn spawn(&mut self, ctx: &mut Context<Self>) {
        let Started { mut child, commands, reports } = match self.program.start(self.spec.device) {
            Ok(started) => started,
            Err(error) => {
                error!(worker = self.id, %error, "Worker could not be started");
                return [Report::Lost, Report::Exited].into_iter().for_each(|report| self.report(report));
            }
        };
        self.lives += 1;
        self.checking = None;
        let (life, pid) = (self.lives, child.id());
        info!(worker = self.id, device = %self.spec.device, pid, "Worker starting");
        self.update(|process| process.pid = pid);
        let lexicon = self.shared.model.lexicon();
        let _ = commands.send(ToWorker::Load { release: RELEASE.into(), spec: self.spec.clone(), lexicon });
        let (alive, doomed) = oneshot::channel();
        let (state, leases, checkup) = (LinkState::Spawned, HashMap::new(), Checkup::default());
        self.link = Some(Link { commands, _alive: alive, state, quiet_ticks: 0, deaf_ticks: 0, leases, checkup });
        ctx.add_stream(reports.map(Some).chain(stream::iter([None])).map(move |frame| Heard(life, frame)));

        // The link ends only after the socket has been read out, so no last word is overtaken by the exit.
        let exit = async move {
            let _ = doomed.await;
            let _ = child.start_kill();
            child.wait().await
        };
        ctx.spawn(exit.into_actor(self).map(|status, this, _| this.exited(status)));
    }

    fn exited(&mut self, status: io::Result<ExitStatus>) {
        // SIGKILL comes from this actor, an operator or a lack of memory, so it says nothing about the kernels.
        let crashed = status.as_ref().is_ok_and(|status| status.signal() != Some(SIGKILL));
        let status = status.map_or_else(|error| error.to_string(), |status| status.to_string());
        info!(worker = self.id, status, "Worker exited");
        if crashed {
            self.fail_check(&format!("the worker crashed with {status}"));
        }
        self.update(|process| process.pid = None);
        self.report(Report::Exited);
    }

    /// If the child was in a check, its successors get plainer kernels. Returns whether they do.
    fn fail_check(&mut self, cause: &str) -> bool {
        let Some(failed) = self.checking.take() else { return false };
        let Some(plainer) = failed.plainer() else { return false };
        self.spec.kernels = plainer;
        self.note_step_down(plainer, format!("the check of `{}` failed: {cause}", failed.name()));
        true
    }

    fn note_step_down(&self, level: KernelLevel, reason: String) {
        let mut is_news = false;
        self.update(|process| {
            is_news = process.step_down.as_ref() != Some(&reason);
            (process.kernels, process.step_down) = (Some(level), Some(reason.clone()));
        });
        if is_news {
            warn!(worker = self.id, device = %self.spec.device, kernels = level.name(), reason, "Worker stepped down");
        }
    }

    fn hear(&mut self, frame: Option<io::Result<FromWorker>>, ctx: &mut Context<Self>) {
        let Some(link) = &mut self.link else { return };
        match frame {
            Some(Ok(FromWorker::Listening)) => link.deaf_ticks = 0,
            _ => link.quiet_ticks = 0,
        }
        if link.state == LinkState::Spawned {
            link.state = LinkState::Loading;
        }
        match (frame, link.state) {
            (Some(Ok(FromWorker::Alive | FromWorker::Listening)), _) => {}
            (Some(Ok(FromWorker::Step(step))), _) => self.route(step),
            (Some(Ok(FromWorker::Prefixes(news))), _) => super::prefix_log::write(self.id, news),
            (Some(Ok(FromWorker::Ready(info))), _) => {
                link.state = LinkState::Serving;
                self.try_out(Some(info), ctx);
            }
            (Some(Ok(FromWorker::Released(release))), LinkState::Releasing) => {
                link.state = LinkState::Released;
                self.report(Report::Released(release));
            }
            (Some(Ok(FromWorker::Checking(level))), LinkState::Loading) => self.checking = Some(level),
            (Some(Ok(FromWorker::Checked)), LinkState::Loading) => self.checking = None,
            (Some(Ok(FromWorker::Refused(reason))), LinkState::Loading) => self.refused(reason),
            (None | Some(Err(_)), LinkState::Released) => self.unlink(),
            (Some(Err(error)), _) if error.kind() == io::ErrorKind::InvalidData => self.lose("its frames are corrupt"),
            (None | Some(Err(_)), _) => self.lose("its process ended"),
            (Some(Ok(_)), _) => self.lose("it spoke out of turn"),
        }
    }

    fn refused(&mut self, reason: String) {
        self.unlink();
        if self.fail_check(&reason) {
            // Not a refusal, which would end a server that has no other worker: the next start should succeed.
            return self.report(Report::Lost);
        }
        error!(worker = self.id, device = %self.spec.device, reason, "Worker cannot load the model");
        self.update(|process| process.refusal = Some(reason));
        self.report(Report::Refused);
    }

    fn ready(&mut self, info: WorkerInfo) {
        let WorkerInfo { card, uuid, dtype, kernels, instructions, step_down, kv_cache_tokens, load_times, .. } = info;
        if let (Some(level), Some(reason)) = (kernels, step_down) {
            self.note_step_down(level, reason);
        }
        let parts: Vec<_> = load_times.iter().map(|(part, time)| format!("{part} {time:.2?}")).collect();
        info!(
            worker = self.id, device = %self.spec.device, card, uuid, dtype, kernels = kernels.map(KernelLevel::name),
            instructions, kv_cache_tokens, load_times = parts.join(", "), "Worker ready"
        );
        self.update(|process| {
            (process.uuid, process.kernels, process.kv_cache_tokens) = (uuid, kernels, kv_cache_tokens)
        });
        self.report(Report::Ready);
    }

    fn route(&mut self, step: StepReport) {
        self.shared.metrics.step(&step);
        self.update(|process| {
            process.gauges = step.gauges;
            process.steps += u64::from(step.gauges.running > 0 || !step.emitted.is_empty());
        });
        let Some(link) = &self.link else { return };
        link.checkup.hear(&step);
        for (id, logprobs) in step.scored {
            if let Some(lease) = link.leases.get(&id.lease) {
                lease.request.do_send(PromptScored(id, logprobs));
            }
        }
        for emitted in step.emitted {
            if let Some(lease) = link.leases.get(&emitted.id.lease) {
                lease.request.do_send(Drawn(emitted));
            }
        }
        for (id, error) in step.failed {
            if let Some(lease) = link.leases.get(&id.lease) {
                lease.request.do_send(GrammarFailed(id, error));
            }
        }
    }

    fn watch(&mut self) {
        let (tick, stall_timeout) = (self.tick(), self.shared.stall_timeout);
        let Some(link) = &mut self.link else { return };
        let patience = match link.state {
            LinkState::Spawned => stall_timeout.max(FIRST_FRAME),
            LinkState::Loading | LinkState::Serving => stall_timeout,
            // A release has a deadline of the supervisor's.
            LinkState::Releasing | LinkState::Released => return,
        };
        link.quiet_ticks += 1;
        if link.state == LinkState::Serving {
            link.deaf_ticks += 1;
            link.send(ToWorker::Ping);
        }
        if tick * link.quiet_ticks > patience {
            self.lose("it made no progress for the stall timeout");
            self.fail_check("the worker hung");
        } else if tick * link.deaf_ticks > stall_timeout + COMPILE_TIME {
            self.lose("it stopped reading its messages");
        }
    }

    fn lose(&mut self, reason: &str) {
        warn!(worker = self.id, device = %self.spec.device, reason, "Worker lost");
        self.unlink();
        self.report(Report::Lost);
    }

    fn unlink(&mut self) {
        self.link = None;
        self.update(|process| (process.gauges, process.kv_cache_tokens, process.report) = Default::default());
    }

    fn tick(&self) -> Duration {
        self.shared.stall_timeout / TICKS
    }

    fn update(&self, change: impl FnOnce(&mut Process)) {
        self.shared.board.update_process(self.id, change);
    }

    fn report(&self, report: Report) {
        self.shared.supervisor.do_send(Tell(Event::Worker(self.id, report)));
    }
}

impl Link {
    fn is_serving(&self) -> bool {
        self.state == LinkState::Serving
    }

    fn send(&self, command: ToWorker) {
        let _ = self.commands.send(command);
    }

    fn end_lease(&mut self, lease: u64) {
        for choice in self.leases.remove(&lease).into_iter().flat_map(|lease| lease.choices) {
            self.send(ToWorker::Cancel(SeqId { lease, choice }));
        }
    }
}

impl Actor for Worker {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.run_interval(self.tick(), |this, ctx| {
            this.watch();
            this.try_if_due(ctx);
        });
    }
}

impl Handler<Order> for Worker {
    type Result = ();

    fn handle(&mut self, Order(command): Order, ctx: &mut Context<Self>) {
        match (command, &mut self.link) {
            (WorkerCommand::Spawn, _) => self.spawn(ctx),
            (WorkerCommand::Kill, _) => {
                // The child may exit at the end of its socket before the signal lands, which would look like a crash.
                self.checking = None;
                self.unlink();
            }
            (WorkerCommand::Release { within }, Some(link)) => {
                // Requests that were told to leave may not have said so yet.
                link.leases.keys().copied().collect::<Vec<_>>().into_iter().for_each(|lease| link.end_lease(lease));
                link.send(ToWorker::Cancel(SeqId::TRIAL));
                link.state = LinkState::Releasing;
                link.send(ToWorker::Release { within });
            }
            (WorkerCommand::Release { .. }, None) => {}
        }
    }
}

impl Handler<Start> for Worker {
    type Result = ();

    fn handle(&mut self, Start { lease, sequences, request }: Start, _: &mut Context<Self>) {
        // Otherwise the supervisor is about to tell the request to move.
        if let Some(link) = self.link.as_mut().filter(|link| link.is_serving()) {
            link.checkup.is_used = true;
            let choices = sequences.iter().map(|sequence| sequence.id.choice).collect();
            link.leases.insert(lease, Tenant { request, choices });
            sequences.into_iter().for_each(|sequence| link.send(ToWorker::Start(sequence)));
        }
    }
}

impl Handler<Stop> for Worker {
    type Result = ();

    fn handle(&mut self, stop: Stop, _: &mut Context<Self>) {
        let Some(link) = &mut self.link else { return };
        match stop {
            Stop::Lease(lease) => link.end_lease(lease),
            Stop::Choice(id) => {
                if let Some(lease) = link.leases.get_mut(&id.lease) {
                    lease.choices.retain(|&choice| choice != id.choice);
                    link.send(ToWorker::Cancel(id));
                }
            }
        }
    }
}

impl StreamHandler<Heard> for Worker {
    fn handle(&mut self, Heard(life, frame): Heard, ctx: &mut Context<Self>) {
        if life == self.lives {
            self.hear(frame, ctx);
        }
    }

    /// The default would stop the actor.
    fn finished(&mut self, _: &mut Context<Self>) {}
}
