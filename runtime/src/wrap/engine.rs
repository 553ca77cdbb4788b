//! The actor that owns one process of the engine. It carries out the pod's commands, and reports what the keeper and
//! the router see of the process.

use std::{
    io,
    net::TcpListener,
    sync::Arc,
    time::{Duration, Instant},
};

use actix::{Actor, ActorFutureExt, AsyncContext, Context, Handler, SpawnHandle, StreamHandler, WrapFuture};
use actix_web::web::Data;
use anyhow::Result;
use bytes::Bytes;
use lastword_protocol::Release;
use tokio::time::{sleep, timeout};
use tracing::{error, info, warn};

use super::{
    Wrapper,
    child::{Keeper, News},
    keeper,
};
use crate::{
    actors::board::Process,
    http::{self, Core},
    pod::{Event, Report, WorkerCommand, WorkerId},
    relay::Endpoint,
    route::{self, Health, Probe, UpstreamId, View},
    upstream::Promise,
};

const WATCH_EVERY: Duration = Duration::from_millis(50);
const READ_METRICS_EVERY: Duration = Duration::from_secs(1);
/// An engine that has closed its port is on its way out, and vLLM and llama-server can both hang there.
const CLOSED_PORT: Duration = Duration::from_secs(3);

pub struct Engine {
    id: WorkerId,
    wrapper: Wrapper,
    core: Data<Core>,
    /// From the spawn until no process is left.
    life: Option<Life>,
}

struct Life {
    keeper: Keeper,
    port: u16,
    upstream: UpstreamId,
    endpoint: Arc<Endpoint>,
    metrics: SpawnHandle,
    canary: Option<SpawnHandle>,
    stage: Stage,
    /// Since it was started, and then since it was last seen ready. In ticks, so that a pause of this process is not
    /// blamed on the engine.
    unready_ticks: u32,
    is_cordoned: bool,
    in_use: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Starting,
    Serving,
    Releasing {
        kill_at: Option<Instant>,
    },
    /// The pod knows, and waits only for the exit.
    Dying,
}

impl Engine {
    pub fn new(wrapper: Wrapper, core: Data<Core>) -> Self {
        let id = core.board.add_process(wrapper.command.device_name(core.board.processes().len()));
        Self { id, wrapper, core, life: None }
    }

    fn spawn(&mut self, ctx: &mut Context<Self>) -> Result<()> {
        let (launch, dispatcher) = (self.wrapper.command.launch(self.id)?, &self.wrapper.dispatcher);
        let (keeper, news) = Keeper::start(&launch, !self.wrapper.options.no_plugin)?;
        let upstream = dispatcher.add(format!("http://127.0.0.1:{}", launch.port)).inspect_err(|_| keeper.kill())?;
        let endpoint = dispatcher.endpoint(upstream).expect("it is listed");
        ctx.add_stream(news);
        let metrics =
            ctx.spawn(read_metrics(endpoint.clone(), launch.metrics_url, self.core.clone(), self.id).into_actor(self));
        let stage = Stage::Starting;
        self.life = Some(Life {
            keeper,
            port: launch.port,
            upstream,
            endpoint,
            metrics,
            canary: None,
            stage,
            unready_ticks: 0,
            is_cordoned: false,
            in_use: false,
        });
        Ok(())
    }

    fn watch(&mut self, ctx: &mut Context<Self>) {
        let Some(life) = &mut self.life else { return };
        if matches!(life.stage, Stage::Releasing { kill_at: Some(time) } if Instant::now() >= time) {
            warn!(worker = self.id, "The engine has not obeyed SIGTERM, so it is killed");
            life.stage = Stage::Releasing { kill_at: None };
            life.keeper.kill();
        }
        let Some(view) = self.wrapper.dispatcher.view(life.upstream) else { return };
        let is_ready = view.health == Health::Ready || (view.health == Health::Leaving && life.is_cordoned);
        life.unready_ticks = if is_ready { 0 } else { life.unready_ticks + 1 };
        let (unready_for, options) = (WATCH_EVERY * life.unready_ticks, &self.wrapper.options);
        // Triton closes its port and finishes its calls.
        let drains = life.endpoint.server().is_some_and(|server| server.profile.promise == Promise::Drain);
        let has_closed = !drains && life.endpoint.refuses_connections() && unready_for >= CLOSED_PORT;
        // Not at once: after a pause of this process, the next probe may find it well.
        let is_silent = view.health == Health::Silent && unready_for >= CLOSED_PORT;
        match life.stage {
            Stage::Starting if is_ready => self.ready(),
            Stage::Starting if unready_for >= options.start_timeout => {
                self.lose("it was not ready within the start timeout")
            }
            Stage::Serving if view.health == Health::NoWorker => self.lose("its health check says that it is dead"),
            Stage::Serving if has_closed => self.lose("it closed its port"),
            Stage::Serving if is_silent || unready_for >= options.stall_timeout => {
                self.lose("it was not ready for the stall timeout");
            }
            Stage::Serving if life.canary.is_none() && self.wrapper.dispatcher.take_stuck(life.upstream) => {
                self.send_canary(view, ctx);
            }
            Stage::Serving => self.follow_drain(view),
            Stage::Starting | Stage::Releasing { .. } | Stage::Dying => {}
        }
        self.update(|process| (process.relayed, process.steps) = (view.attempts, view.worked_at.as_millis() as u64));
    }

    /// A quiet engine may only be holding a long tool call back, so it is restarted only if it fails a new request too.
    fn send_canary(&mut self, before: View, ctx: &mut Context<Self>) {
        let Some(life) = &mut self.life else { return };
        let (endpoint, upstream, patience) = (life.endpoint.clone(), life.upstream, self.wrapper.options.stall_timeout);
        let canary = async move {
            let is_sound = timeout(patience, endpoint.is_sound(None)).await.unwrap_or(false);
            if is_sound {
                sleep(patience).await;
            }
            is_sound
        };
        life.canary = Some(ctx.spawn(actix::fut::wrap_future(canary).map(move |is_sound, this: &mut Self, _| {
            let Some(life) = this.life.as_mut().filter(|life| life.stage == Stage::Serving) else { return };
            life.canary = None;
            this.wrapper.dispatcher.take_stuck(upstream);
            let has_worked = this.wrapper.dispatcher.view(upstream).is_none_or(|now| now.worked_at > before.worked_at);
            if !is_sound && !has_worked {
                this.lose("it made no progress for the stall timeout");
            }
        })));
    }

    fn ready(&mut self) {
        let Some(life) = &mut self.life else { return };
        let server = life.endpoint.server().expect("it is ready");
        (life.stage, life.in_use) = (Stage::Serving, true);
        let (engine, promise) = (&server.profile.engine, server.profile.promise.name());
        self.core.fingerprint.get_or_init(|| server.profile.model.to_string());
        self.core.engine.get_or_init(|| http::Engine { name: engine.clone(), promise });
        info!(worker = self.id, device = self.wrapper.command.device_name(self.id), engine, promise, "Worker ready");
        // Another address of this machine has the port free, unless the engine listens on them all.
        if TcpListener::bind(("127.0.0.2", life.port)).is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse) {
            warn!(
                worker = self.id,
                "The engine and its admin routes can be reached from outside. Tell it to listen on 127.0.0.1"
            );
        }
        self.core.supervisor.do_send(Event::InUse(self.id, true));
        self.report(Report::Ready);
    }

    /// A drained worker gets no new request, and the pod releases it once its own have moved or ended.
    fn follow_drain(&mut self, view: View) {
        let Some(life) = &mut self.life else { return };
        let is_drained = self.core.board.read(|pod| pod.slots[self.id].drained);
        // By the last tick's cordon, since the view is from before this one's.
        let in_use = !(is_drained && life.is_cordoned && view.attempts == 0);
        if is_drained != life.is_cordoned {
            life.is_cordoned = is_drained;
            self.wrapper.dispatcher.feed(route::Event::Cordoned(life.upstream, is_drained));
        }
        if in_use != life.in_use {
            life.in_use = in_use;
            self.core.supervisor.do_send(Event::InUse(self.id, in_use));
        }
    }

    fn lose(&mut self, reason: &str) {
        let Some(life) = &self.life else { return };
        let (device, upstream) = (self.wrapper.command.device_name(self.id), life.upstream);
        if life.stage == Stage::Starting {
            error!(worker = self.id, device, reason, "The engine did not start");
            self.update(|process| process.refusal = Some(format!("the engine did not start: {reason}")));
            self.report(Report::Refused);
        } else {
            warn!(worker = self.id, device, reason, "Worker lost");
            // Before it is unlisted, or the router would take it to be leaving, and blame no request for the death.
            self.wrapper.dispatcher.feed(route::Event::Probed(upstream, Probe::NoWorker));
            self.report(Report::Lost);
        }
        self.kill();
    }

    fn kill(&mut self) {
        let Some(life) = &mut self.life else { return };
        life.stage = Stage::Dying;
        life.keeper.kill();
        self.wrapper.dispatcher.feed(route::Event::Unlisted(life.upstream));
    }

    fn gone(&mut self, ctx: &mut Context<Self>) {
        if self.life.as_ref().is_some_and(|life| matches!(life.stage, Stage::Starting | Stage::Serving)) {
            self.lose("its keeper was killed");
        }
        let Some(life) = self.life.take() else { return };
        for task in [life.metrics].into_iter().chain(life.canary) {
            ctx.cancel_future(task);
        }
        self.update(|process| (process.pid, process.relayed, process.metrics) = (None, 0, Bytes::new()));
        if let Stage::Releasing { .. } = life.stage {
            // With no process left, the driver holds nothing for it.
            self.report(Report::Released(Release { bytes_freed: 0, bytes_held: 0 }));
        }
        self.core.supervisor.do_send(Event::InUse(self.id, false));
        self.report(Report::Exited);
    }

    fn update(&self, change: impl FnOnce(&mut Process)) {
        self.core.board.update_process(self.id, change);
    }

    fn report(&self, report: Report) {
        self.core.supervisor.do_send(Event::Worker(self.id, report));
    }
}

/// In the background, so that a scrape never waits for the engine.
async fn read_metrics(endpoint: Arc<Endpoint>, url: String, core: Data<Core>, worker: WorkerId) {
    loop {
        if let Some(page) = endpoint.probed_metrics() {
            core.board.update_process(worker, |process| process.metrics = page);
        } else if endpoint.server().is_some() {
            match endpoint.read(&url).await {
                Ok(page) if page.status.is_success() => core.board.update_process(worker, |it| it.metrics = page.body),
                // It has none, and need not log a 404 each second.
                Ok(page) if page.status.is_client_error() || page.status == 501 => return,
                _ => {}
            }
        }
        sleep(READ_METRICS_EVERY).await;
    }
}

impl Actor for Engine {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.run_interval(WATCH_EVERY, Self::watch);
    }
}

impl Handler<WorkerCommand> for Engine {
    type Result = ();

    fn handle(&mut self, command: WorkerCommand, ctx: &mut Context<Self>) {
        match (command, &mut self.life) {
            (WorkerCommand::Spawn, _) => {
                if let Err(error) = self.spawn(ctx) {
                    error!(worker = self.id, error = format!("{error:#}"), "Worker could not be started");
                    [Report::Lost, Report::Exited].into_iter().for_each(|report| self.report(report));
                }
            }
            (WorkerCommand::Kill, _) => self.kill(),
            (WorkerCommand::Release, Some(life)) if life.stage == Stage::Serving => {
                life.stage = Stage::Releasing { kill_at: Some(Instant::now() + self.wrapper.options.stop_timeout) };
                self.wrapper.dispatcher.feed(route::Event::Unlisted(life.upstream));
                life.keeper.terminate();
            }
            (WorkerCommand::Release, _) => {}
        }
    }
}

impl StreamHandler<News> for Engine {
    fn handle(&mut self, news: News, ctx: &mut Context<Self>) {
        match news {
            News::Report(keeper::Report::NoPlugin(cause)) => {
                warn!(
                    worker = self.id,
                    cause, "vLLM cannot be given the plug-in. Set TMPDIR to a folder that can be written"
                );
            }
            News::Report(keeper::Report::Started(pid)) => {
                info!(worker = self.id, device = self.wrapper.command.device_name(self.id), pid, "Worker starting");
                self.update(|process| process.pid = Some(pid));
            }
            News::Report(keeper::Report::Ended(status)) => match self.life.as_ref().map(|life| life.stage) {
                Some(Stage::Starting | Stage::Serving) => self.lose(&status),
                _ => info!(worker = self.id, status, "Worker exited"),
            },
            News::Gone => self.gone(ctx),
        }
    }

    /// The default would stop the actor.
    fn finished(&mut self, _: &mut Context<Self>) {}
}
