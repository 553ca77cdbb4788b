//! `lastword`: the server, and the commands that control one. This process never loads libtorch.

mod answer;
mod api;
mod base;
mod commands;
mod http;
mod native;
mod process;
mod relay;
mod store;

use std::{io::Write, process::ExitCode};

use base::flags::{Cli, Command};
use commands::{
    control::{self, Part},
    demo, gateway, serve, wrap,
};
use native::grammar_check;

fn main() -> ExitCode {
    let command = Cli::read().command;
    #[expect(deprecated, reason = "aws-lc, the other provider, takes minutes to build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let result = match command {
        Command::Serve(options) => serve::run(*options),
        Command::Wrap(options) => wrap::run(*options),
        Command::Gateway(options) => gateway::run(*options),
        Command::Demo(options) => demo::run(options),
        Command::Status { server, json } => control::run(&server, async |it| it.status(json).await),
        Command::Drain { server, terminating: true, .. } => control::run(&server, async |it| it.terminate().await),
        Command::Drain { server, worker, pod, wait, .. } => {
            control::run(&server, async |it| it.drain(&Part { worker, pod }, wait).await)
        }
        Command::Undrain { server, worker, pod } => {
            control::run(&server, async |it| it.undrain(&Part { worker, pod }).await)
        }
        Command::Shutdown { server } => control::run(&server, async |it| it.shut_down().await),
        Command::VllmPlugin { folder } => wrap::plugin::write(&folder),
        Command::Keep { with_plugin, command } => wrap::keeper::run(&command, with_plugin == "true"),
        Command::TryGrammar { vocab_size } => grammar_check::run(vocab_size),
        Command::Completions { shell } => {
            // Into a buffer, because the generator panics at a closed pipe.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::definition(), "lastword", &mut script);
            std::io::stdout().write_all(&script).map_err(Into::into)
        }
    };
    result.map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
