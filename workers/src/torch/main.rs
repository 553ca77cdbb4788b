//! `lastword-worker`: runs a model on one device with libtorch.

mod batch;
mod cpu;
mod cuda;
mod eager;
mod kernels;
mod load;
mod logits;
mod memory;
mod model;
mod plain;
mod shim;
mod twins;
mod weights;

use anyhow::Result;
use clap::Parser;
use lastword_protocol::{Device, LoadSpec, WorkerInfo};
use lastword_worker::{process::Process, sim::Sim};

/// The engine that `lastword serve` starts for each device
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Print how many GPUs libtorch can use
    Gpus,
    Logits(logits::Args),
}

fn main() -> Result<()> {
    match Cli::parse().command {
        Some(Command::Gpus) => println!("{}", tch::Cuda::device_count()),
        Some(Command::Logits(args)) => logits::run(&args)?,
        None => {
            let (process, spec) = Process::attach()?;
            if let Device::Sim(step) = spec.device {
                process.serve(&spec, Ok(Sim::load(&spec, step)));
            }
            let mut server = Server { process: Some(process), spec: &spec };
            if let (Err(error), Some(process)) = (load::load(&spec, &mut server), server.process) {
                process.serve::<Sim>(&spec, Err(error));
            }
        }
    }
    Ok(())
}

struct Server<'a> {
    process: Option<Process>,
    spec: &'a LoadSpec,
}

impl load::User for Server<'_> {
    fn with(&mut self, backend: impl eager::Inspect, info: WorkerInfo) -> Result<()> {
        self.process.take().expect("a model is loaded once").serve(self.spec, Ok((backend, info)))
    }
}
