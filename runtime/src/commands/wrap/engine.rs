//! The actor that owns one process of the engine. It carries out the pod's commands, and reports what the keeper and
//! the router see of the process.

mod watching;

use std::sync::Arc;

use actix::{Actor, AsyncContext, Context, Handler, SpawnHandle, StreamHandler, WrapFuture};
use actix_web::web::Data;
use anyhow::Result;
use bytes::Bytes;
use lastword_policy::{
    pod::{Event, Report, WorkerCommand, WorkerId},
    route::{self, Probe, UpstreamId},
    watchdog::{Stage, TICK, Watchdog},
};
use lastword_protocol::Release;
use tracing::{error, info, warn};
use watching::read_metrics;

use super::{
    Wrapper,
    child::{Keeper, KeeperEvent},
    keeper,
    port::Port,
};
use crate::{
    base::secret::Address,
    http::Core,
    process::{
        board::Process,
        supervisor::{Order, Tell},
    },
    relay::Endpoint,
};

pub struct EngineActor {
    id: WorkerId,
    wrapper: Wrapper,
    core: Data<Core>,
    /// From the spawn until no process is left.
    life: Option<Life>,
}

struct Life {
    keeper: Keeper,
    port: u16,
    _reserved: [Port; 3],
    upstream: UpstreamId,
    endpoint: Arc<Endpoint>,
    metrics: SpawnHandle,
    canary: Option<SpawnHandle>,
    watchdog: Watchdog,
}

impl EngineActor {
    pub fn new(wrapper: Wrapper, core: Data<Core>) -> Self {
        let id = core.board.add_process(wrapper.command.device_name(core.board.processes().len()));
        Self { id, wrapper, core, life: None }
    }

    fn spawn(&mut self, ctx: &mut Context<Self>) -> Result<()> {
        let (launch, dispatcher) = (self.wrapper.command.launch(self.id)?, &self.wrapper.dispatcher);
        let (keeper, news) = Keeper::start(&launch, !self.wrapper.options.no_plugin)?;
        let upstream = dispatcher
            .add(Address::new(&format!("127.0.0.1:{}", launch.port)), launch.grpc_port)
            .inspect_err(|_| keeper.kill())?;
        let endpoint = dispatcher.endpoint(upstream).expect("it is listed");
        ctx.add_stream(news);
        let metrics =
            ctx.spawn(read_metrics(endpoint.clone(), launch.metrics_url, self.core.clone(), self.id).into_actor(self));
        let watchdog = Watchdog::new(self.wrapper.options.start_timeout, self.wrapper.options.stall_timeout);
        let (port, _reserved) = (launch.port, launch.reserved);
        self.life = Some(Life { keeper, port, _reserved, upstream, endpoint, metrics, canary: None, watchdog });
        Ok(())
    }

    fn lose(&mut self, reason: &str) {
        let Some(life) = &self.life else { return };
        let (device, upstream) = (self.wrapper.command.device_name(self.id), life.upstream);
        if life.watchdog.stage == Stage::Starting {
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
        life.watchdog.stage = Stage::Dying;
        life.keeper.kill();
        self.wrapper.dispatcher.feed(route::Event::Unlisted(life.upstream));
    }

    fn gone(&mut self, ctx: &mut Context<Self>) {
        if self.life.as_ref().is_some_and(|life| matches!(life.watchdog.stage, Stage::Starting | Stage::Serving)) {
            self.lose("its keeper was killed");
        }
        let Some(life) = self.life.take() else { return };
        for task in [life.metrics].into_iter().chain(life.canary) {
            ctx.cancel_future(task);
        }
        self.update(|it| (it.pid, it.relayed, it.metrics, it.report) = (None, 0, Bytes::new(), None));
        if let Stage::Releasing { .. } = life.watchdog.stage {
            // With no process left, the driver holds nothing for it.
            self.report(Report::Released(Release { bytes_freed: 0, bytes_held: 0 }));
        }
        self.core.supervisor.do_send(Tell(Event::InUse(self.id, false)));
        self.report(Report::Exited);
    }

    fn update(&self, change: impl FnOnce(&mut Process)) {
        self.core.board.update_process(self.id, change);
    }

    fn report(&self, report: Report) {
        self.core.supervisor.do_send(Tell(Event::Worker(self.id, report)));
    }
}

impl Actor for EngineActor {
    type Context = Context<Self>;

    fn started(&mut self, ctx: &mut Context<Self>) {
        ctx.run_interval(TICK, Self::watch);
    }
}

impl Handler<Order> for EngineActor {
    type Result = ();

    fn handle(&mut self, Order(command): Order, ctx: &mut Context<Self>) {
        match (command, &mut self.life) {
            (WorkerCommand::Spawn, _) => {
                if let Err(error) = self.spawn(ctx) {
                    error!(worker = self.id, error = format!("{error:#}"), "Worker could not be started");
                    [Report::Lost, Report::Exited].into_iter().for_each(|report| self.report(report));
                }
            }
            (WorkerCommand::Kill, _) => self.kill(),
            (WorkerCommand::Release { .. }, Some(life)) if life.watchdog.stage == Stage::Serving => {
                let kill_at = Some(self.core.board.now() + self.wrapper.options.stop_timeout);
                life.watchdog.stage = Stage::Releasing { kill_at };
                self.wrapper.dispatcher.feed(route::Event::Unlisted(life.upstream));
                life.keeper.terminate();
            }
            (WorkerCommand::Release { .. }, _) => {}
        }
    }
}

impl StreamHandler<KeeperEvent> for EngineActor {
    fn handle(&mut self, news: KeeperEvent, ctx: &mut Context<Self>) {
        match news {
            KeeperEvent::Report(keeper::Report::NoPlugin(cause)) => {
                warn!(
                    worker = self.id,
                    cause, "The engine cannot be given the plug-in. Set TMPDIR to a folder that can be written"
                );
            }
            KeeperEvent::Report(keeper::Report::Started(pid)) => {
                info!(worker = self.id, device = self.wrapper.command.device_name(self.id), pid, "Worker starting");
                self.update(|process| process.pid = Some(pid));
            }
            KeeperEvent::Report(keeper::Report::Ended(status)) => {
                match self.life.as_ref().map(|life| life.watchdog.stage) {
                    Some(Stage::Starting | Stage::Serving) => self.lose(&status),
                    _ => info!(worker = self.id, status, "Worker exited"),
                }
            }
            KeeperEvent::Gone => self.gone(ctx),
        }
    }

    /// The default would stop the actor.
    fn finished(&mut self, _: &mut Context<Self>) {}
}
