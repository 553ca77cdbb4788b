//! `lastword gateway`: holds clients' connections in front of pods, and continues an answer when its pod goes.
//!
//! Of a model it knows only the name and the fingerprint.

#[cfg(feature = "kubernetes")]
mod discovery;
#[cfg(feature = "kubernetes")]
mod kubernetes;
#[cfg(feature = "kubernetes")]
mod ports;

use std::sync::Arc;

use actix_web::web::Data;
use anyhow::Result;
use lastword_policy::{
    pod::{Event, Role},
    route::Limits,
};

use super::lifecycle;
use crate::{
    api::Engine,
    base::flags,
    http::Core,
    process::supervisor::Tell,
    relay::{Dispatcher, FrontEnd, upstream::Hints},
};

pub fn run(options: flags::Gateway) -> ! {
    lifecycle::run(&options.common.clone(), Role::Gateway, None, |core| {
        let limits = Limits {
            hold_timeout: options.hold_timeout,
            silence_timeout: options.silence_timeout,
            token_timeout: options.token_timeout,
            max_held: options.max_held as usize,
            max_moves: options.max_moves,
            moves_at_once: options.moves_at_once.into(),
            max_moving: core.connections.spare,
            trial_patience: options.silence_timeout,
            continues_on_new_weights: options.continue_on_new_weights,
        };
        let ready_paths = options.other_servers.ready_path.clone();
        let hints = Hints {
            ready_paths,
            model_version: String::new(),
            model_names: options.served_model_name.clone(),
            has_several_services: options.service.len() > 1,
            pools: options.pools,
            has_one_address: options.backends.iter().flatten().count() == 1,
            is_only_caller: false,
            no_affinity: options.other_servers.no_affinity,
            keys: core.keys.clone(),
            engine_key: None,
            trials: options.trials.clone(),
            fingerprinter: None,
        };
        let dispatcher = Dispatcher::start(limits, hints, core.metrics.clone(), core.board.clone());
        let passed_routes = options.other_servers.pass_route.clone();
        let front = FrontEnd { dispatcher: dispatcher.clone(), is_wrap: false, passed_routes, grpc_port: None };
        (Engine::Relayed(Arc::new(front)), start(options, dispatcher, core))
    })
}

/// It is ready with no pod, because it then holds requests.
async fn start(options: flags::Gateway, dispatcher: Arc<Dispatcher>, core: Data<Core>) -> Result<()> {
    if options.service.is_empty() {
        dispatcher.list(options.backends.into_iter().flatten().map(Into::into));
    } else {
        anyhow::ensure!(cfg!(feature = "kubernetes"), "this quick build has no --service: run `./dev build`");
        #[cfg(feature = "kubernetes")]
        discovery::start(&options, dispatcher).await?;
    }
    core.supervisor.do_send(Tell(Event::Discovered));
    Ok(())
}
