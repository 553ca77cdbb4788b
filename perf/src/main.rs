//! `lastword-perf`: measures any OpenAI-compatible server from the client's side.

mod chats;
mod client;
mod compare;
mod drill;
mod engine;
mod load;
mod stats;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// Load generator and rollout drills for OpenAI-compatible servers
#[derive(Parser)]
#[command(version, max_term_width = 120)]
enum Command {
    Load(load::Args),
    Compare(compare::Args),
    Drill(Box<drill::Args>),
    #[command(hide = true)]
    Chats(chats::Args),
    #[command(hide = true)]
    Engine(engine::Args),
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<ExitCode> {
    let command = Command::parse();
    #[expect(deprecated, reason = "aws-lc, the other provider, takes minutes to build")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    // Each stream is a socket, and the usual soft limit is 1,024.
    let _ = getrlimit(Resource::RLIMIT_NOFILE).and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
    let passed = match command {
        Command::Load(args) => load::run(args).await?,
        Command::Compare(args) => compare::run(args).await?,
        Command::Drill(args) => drill::run(*args).await?,
        Command::Chats(args) => chats::run(args).await?,
        Command::Engine(args) => engine::run(args).await?,
    };
    Ok(if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
