//! The worker's command line. With no command, it serves the runtime that started it.

use anyhow::Result;
use clap::Parser;
use lastword_protocol::{Device, KernelLevel, LoadSpec, WorkerInfo};
use lastword_worker::{process::Process, sim::Sim};

use crate::{
    cuda::{self, Gpu},
    eager::Inspect,
    load, logits,
};

/// The engine that `lastword serve` starts for each device
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Print how many GPUs can be used, and on standard error why any cannot
    Gpus {
        /// Print both as JSON
        #[arg(long)]
        json: bool,
    },
    Logits(logits::Args),
}

pub fn run<G: Gpu>() -> Result<()> {
    match Cli::parse().command {
        Some(Command::Gpus { json: true }) => println!("{}", serde_json::to_string(&cuda::survey())?),
        Some(Command::Gpus { json: false }) => {
            let gpus = cuda::survey();
            gpus.problems.iter().for_each(|problem| eprintln!("{problem}"));
            println!("{}", gpus.usable.len());
        }
        Some(Command::Logits(args)) => logits::run::<G>(&args)?,
        None => {
            let (process, spec) = Process::attach()?;
            if let Device::Sim(step) = spec.device {
                let (sim, info) = Sim::load(&spec, step);
                process.serve(&spec, sim, info);
            }
            if let Err(error) = load::load::<G>(&spec, Server { process: &process, spec: &spec }) {
                process.refuse(&error);
            }
        }
    }
    Ok(())
}

struct Server<'a> {
    process: &'a Process,
    spec: &'a LoadSpec,
}

impl load::User for Server<'_> {
    fn check<T>(&self, level: KernelLevel, check: impl FnOnce() -> Result<T>) -> Result<T> {
        Ok(self.process.check(level, check))
    }

    fn with(self, backend: impl Inspect, info: WorkerInfo) -> Result<()> {
        self.process.serve(self.spec, backend, info)
    }
}
