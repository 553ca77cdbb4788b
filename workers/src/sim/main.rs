//! `lastword-sim`: a worker for the `sim` device that does not load libtorch.

use lastword_protocol::Device;
use lastword_worker::{process::Process, sim::Sim};

fn main() -> anyhow::Result<()> {
    let (process, spec) = Process::attach()?;
    let loaded = match spec.device {
        Device::Sim(step) => Ok(Sim::load(&spec, step)),
        device => Err(anyhow::anyhow!("lastword-sim cannot run on {device}")),
    };
    process.serve(&spec, loaded)
}
