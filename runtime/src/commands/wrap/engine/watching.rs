//! Shows the watchdog what is seen of the engine, and does as it says.

use std::{io, net::TcpListener, sync::Arc, time::Duration};

use actix::{ActorFutureExt, AsyncContext, Context};
use actix_web::web::Data;
use lastword_policy::{
    pod::{Event, Report, WorkerId},
    route::{self, Fitness},
    watchdog::{Action, Observation, Stage, UNFIT},
};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::EngineActor;
use crate::{http::Core, process::supervisor::Tell, relay::Endpoint};

const READ_METRICS_EVERY: Duration = Duration::from_secs(1);
/// An endpoint picker scrapes this often, and would herd requests onto a pod whose figures are a second old.
const READ_METRICS_AT_MOST_EVERY: Duration = Duration::from_millis(50);

impl EngineActor {
    pub(super) fn watch(&mut self, ctx: &mut Context<Self>) {
        let (Some(life), dispatcher) = (&mut self.life, &self.wrapper.dispatcher) else { return };
        let seen = dispatcher.view(life.upstream).map(|view| Observation {
            view,
            has_closed: life.endpoint.refuses_connections(),
            is_stuck: dispatcher.take_stuck(life.upstream),
            is_drained: self.core.board.read(|pod| pod.slots[self.id].drained),
        });
        let (report, stage) = (life.endpoint.report(), life.watchdog.stage);
        let action = life.watchdog.tick(seen, self.core.board.now());
        self.update(|process| match stage {
            Stage::Starting if report.fitness > Fitness::Untried => process.failed_trial = report.cause,
            Stage::Starting if action != Some(Action::Ready) => {}
            Stage::Starting | Stage::Serving => process.report = Some(report),
            Stage::Releasing { .. } | Stage::Dying => process.report = None,
        });
        self.carry_out(action, ctx);
        if let Some(Observation { view, .. }) = seen {
            self.update(|process| {
                (process.relayed, process.steps) = (view.attempts, view.worked_at.as_millis() as u64)
            });
        }
    }

    fn carry_out(&mut self, action: Option<Action>, ctx: &mut Context<Self>) {
        let Some((life, action)) = self.life.as_mut().zip(action) else { return };
        match action {
            Action::Ready => self.ready(),
            Action::Lose(UNFIT) => {
                let cause = life.endpoint.report().cause;
                self.lose(cause.as_deref().unwrap_or(UNFIT));
            }
            Action::Lose(reason) => self.lose(reason),
            Action::Kill => {
                warn!(worker = self.id, "The engine has not obeyed SIGTERM, so it is killed");
                life.keeper.kill();
            }
            Action::Cordon(is_on) => self.wrapper.dispatcher.feed(route::Event::Cordoned(life.upstream, is_on)),
            Action::InUse(in_use) => self.core.supervisor.do_send(Tell(Event::InUse(self.id, in_use))),
            Action::SendCanary => {
                let canary = canary(life.endpoint.clone(), self.wrapper.options.stall_timeout);
                life.canary = Some(ctx.spawn(actix::fut::wrap_future(canary).map(Self::hear_canary)));
            }
        }
    }

    fn hear_canary(is_sound: bool, this: &mut Self, ctx: &mut Context<Self>) {
        let Some(life) = &mut this.life else { return };
        this.wrapper.dispatcher.take_stuck(life.upstream);
        let action = life.watchdog.canary_returned(is_sound, this.wrapper.dispatcher.view(life.upstream));
        this.carry_out(action, ctx);
    }

    fn ready(&mut self) {
        let Some(life) = &self.life else { return };
        let server = life.endpoint.server().expect("it is ready");
        let (engine, promise) = (&server.profile.engine, server.profile.promise.into_str());
        self.core.fingerprint.get_or_init(|| server.profile.model.to_string());
        self.core.engine.get_or_init(|| engine.clone());
        self.core.board.label.set(self.wrapper.options.model_label.clone().or(Some(server.profile.label.clone())));
        self.update(|process| process.failed_trial = None);
        info!(worker = self.id, device = self.wrapper.command.device_name(self.id), engine, promise, "Worker ready");
        // Another address of this machine has the port free, unless the engine listens on them all.
        if TcpListener::bind(("127.0.0.2", life.port)).is_err_and(|error| error.kind() == io::ErrorKind::AddrInUse) {
            warn!(
                worker = self.id,
                "The engine and its admin routes can be reached from outside. Tell it to listen on 127.0.0.1"
            );
        }
        self.core.supervisor.do_send(Tell(Event::InUse(self.id, true)));
        self.report(Report::Ready);
    }
}

/// A sound engine is then left alone for as long again.
async fn canary(endpoint: Arc<Endpoint>, patience: Duration) -> bool {
    let is_sound = timeout(patience, endpoint.is_sound(None)).await.unwrap_or(false);
    if is_sound {
        sleep(patience).await;
    }
    is_sound
}

/// In the background, so that a scrape never waits for the engine.
pub async fn read_metrics(endpoint: Arc<Endpoint>, url: String, core: Data<Core>, worker: WorkerId) {
    let mut is_wanted = false;
    loop {
        if let Some(page) = endpoint.probed_metrics().filter(|_| !is_wanted) {
            core.board.update_process(worker, |process| process.metrics = page);
        } else if endpoint.server().is_some() {
            match endpoint.read(&url).await {
                Ok(page) if page.status.is_success() => core.board.update_process(worker, |it| it.metrics = page.body),
                // It has none, and need not log a 404 each second.
                Ok(page) if page.status.is_client_error() || page.status == 501 => return,
                _ => {}
            }
        }
        let next_scrape = timeout(READ_METRICS_EVERY, core.board.scraped.notified());
        is_wanted = tokio::join!(next_scrape, sleep(READ_METRICS_AT_MOST_EVERY)).0.is_ok();
    }
}
