//! `lastword wrap`: another engine's processes as supervised workers, with relays in front of them.
//!
//! An `engine` actor owns each process, through a `keeper` process that outlives every part of it.

mod child;
mod command;
mod engine;
mod files;
pub mod keeper;
pub mod plugin;
mod port;
mod processes;

use std::{sync::Arc, time::Duration};

use actix::Actor;
use clap::error::ErrorKind;
use command::Command;
use engine::EngineActor;
use lastword_policy::{pod::Role, route::Limits};

use super::lifecycle;
use crate::{
    api,
    base::flags,
    process::supervisor::Loaded,
    relay::{Dispatcher, FrontEnd, upstream::Hints},
};

/// How long a killed engine may take to be gone. A GPU's memory is freed on the way.
const KILL_TIME: Duration = Duration::from_secs(30);

#[derive(Clone)]
struct Wrapper {
    options: Arc<flags::Wrap>,
    command: Arc<Command>,
    dispatcher: Arc<Dispatcher>,
}

pub fn run(options: flags::Wrap) -> ! {
    let command =
        Command::new(&options).unwrap_or_else(|cause| clap::Error::raw(ErrorKind::InvalidValue, cause + "\n").exit());
    // If a keeper is killed, its engine's processes then come to us and not to PID 1.
    let _ = nix::sys::prctl::set_child_subreaper(true);
    let role = Role::Wrapper { release_timeout: options.stop_timeout + KILL_TIME };
    lifecycle::run(&options.common.clone(), role, None, |core| {
        let limits = Limits {
            hold_timeout: options.hold_timeout,
            silence_timeout: options.stall_timeout,
            token_timeout: options.stall_timeout,
            max_held: options.max_queue,
            // As in `serve`, a request is given up at the third crash.
            max_moves: 2,
            moves_at_once: 4,
            max_moving: core.connections.spare,
            trial_patience: options.start_timeout,
            continues_on_new_weights: false,
        };
        let command = Arc::new(command);
        let given_paths = Some(options.other_servers.ready_path.clone()).filter(|paths| !paths.is_empty());
        let version = [options.model_version.as_deref().map(str::trim), command.revision()];
        let hints = Hints {
            ready_paths: given_paths.unwrap_or_else(|| command.ready_paths()),
            model_version: version.into_iter().flatten().collect::<Vec<_>>().join(" "),
            model_names: Vec::new(),
            has_several_services: false,
            pools: flags::Pools::No,
            has_one_address: false,
            is_only_caller: true,
            no_affinity: options.other_servers.no_affinity,
            keys: core.keys.clone(),
            engine_key: command.api_key(),
            trials: options.trials.clone().allowing_garbage_if(command.has_random_weights()),
            fingerprinter: Some(files::fingerprinter(command.clone())),
        };
        let dispatcher = Dispatcher::start(limits, hints, core.metrics.clone(), core.board.clone());
        let passed_routes = options.other_servers.pass_route.clone();
        let front =
            FrontEnd { dispatcher: dispatcher.clone(), is_wrap: true, passed_routes, grpc_port: options.grpc_port };
        let wrapper = Wrapper { options: Arc::new(options), command, dispatcher };
        (api::Engine::Relayed(Arc::new(front)), async move {
            let start = |_| EngineActor::new(wrapper.clone(), core.clone()).start().recipient();
            core.supervisor.do_send(Loaded((0..wrapper.command.processes()).map(start).collect()));
            Ok(())
        })
    })
}
