//! `lastword gateway`: holds clients' connections in front of pods, and continues an answer when its pod goes.
//!
//! Of a model it knows only the name and the fingerprint.

#[cfg(feature = "kubernetes")]
mod discovery;
#[cfg(feature = "kubernetes")]
mod kubernetes;

use std::sync::Arc;

use actix_web::web::{Data, ServiceConfig};
use anyhow::Result;
use lastword_policy::{
    pod::{Event, Role},
    route::{Cause, Limits},
};

use super::lifecycle::{self, Service};
use crate::{
    api::{Engine, passthrough},
    base::{flags, telemetry::Subject},
    http::Core,
    process::supervisor::Tell,
    relay::{Dispatcher, FrontEnd, upstream::Hints},
};

#[derive(Clone)]
struct Gateway {
    options: Arc<flags::Gateway>,
    dispatcher: Arc<Dispatcher>,
}

pub fn run(options: flags::Gateway) -> ! {
    let (common, metrics) =
        (options.common.clone(), lifecycle::metrics(Subject::Gateway, &Cause::ALL.map(Cause::name)));
    lifecycle::run(&common, Role::Gateway, metrics, |core| {
        let limits = Limits {
            hold_timeout: options.hold_timeout,
            silence_timeout: options.silence_timeout,
            token_timeout: options.token_timeout,
            max_held: options.max_held as usize,
            max_moves: options.max_moves,
            moves_at_once: options.moves_at_once.into(),
            max_moving: core.connections.spare,
        };
        let ready_paths = options.other_servers.ready_path.clone();
        let hints = Hints {
            ready_paths,
            model_version: String::new(),
            model_names: options.served_model_name.clone(),
            has_several_services: options.service.len() > 1,
            no_affinity: options.other_servers.no_affinity,
            api_key: common.api_keys.first().cloned(),
        };
        let dispatcher = Dispatcher::start(limits, hints, core.metrics.clone(), core.board.clone());
        Gateway { options: Arc::new(options), dispatcher }
    })
}

impl Service for Gateway {
    /// One to the client and one to a pod.
    const DESCRIPTORS_PER_REQUEST: usize = 2;

    fn routes(&self, config: &mut ServiceConfig) -> Engine {
        let front = Arc::new(FrontEnd { dispatcher: self.dispatcher.clone(), is_wrap: false });
        passthrough::routes(config, front.clone(), &self.options.other_servers.pass_route);
        Engine::Relayed(front)
    }

    /// It is ready with no pod, because it then holds requests.
    async fn start(self, core: Data<Core>) -> Result<()> {
        if self.options.service.is_empty() {
            self.dispatcher.list(self.options.backends.iter().filter(|url| !url.is_empty()).cloned().collect());
        } else {
            anyhow::ensure!(cfg!(feature = "kubernetes"), "this quick build has no --service: run `./dev build`");
            #[cfg(feature = "kubernetes")]
            discovery::start(&self.options, self.dispatcher).await?;
        }
        core.supervisor.do_send(Tell(Event::Discovered));
        Ok(())
    }
}
