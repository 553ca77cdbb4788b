//! When an engine counts as ready, as hung and as drained.

use crate::process::supervisor::Tell;
use std::{
    io,
    net::TcpListener,
    sync::Arc,
    time::{Duration, Instant},
};

use actix::{ActorFutureExt, AsyncContext, Context};
use actix_web::web::Data;
use lastword_policy::{
    pod::{Event, Report, WorkerId},
    route::{self, Health, View},
};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::{Engine, Stage};
use crate::{
    http::Core,
    relay::{Endpoint, upstream::Promise},
};

pub const WATCH_EVERY: Duration = Duration::from_millis(50);
const READ_METRICS_EVERY: Duration = Duration::from_secs(1);
/// An engine that has closed its port is on its way out, and vLLM and llama-server can both hang there.
const CLOSED_PORT: Duration = Duration::from_secs(3);

impl Engine {
    pub(super) fn watch(&mut self, ctx: &mut Context<Self>) {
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
        self.core.engine.get_or_init(|| engine.clone());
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
            self.core.supervisor.do_send(Tell(Event::InUse(self.id, in_use)));
        }
    }
}

/// In the background, so that a scrape never waits for the engine.
pub async fn read_metrics(endpoint: Arc<Endpoint>, url: String, core: Data<Core>, worker: WorkerId) {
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
