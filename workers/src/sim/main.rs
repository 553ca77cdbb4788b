//! `lastword-sim`: a worker for the `sim` device that does not load libtorch.

use lastword_protocol::Device;
use lastword_worker::{process::Process, sim::Sim};

fn main() -> anyhow::Result<()> {
    let (process, spec) = Process::attach()?;
    let Device::Sim(step) = spec.device else {
        process.refuse(&anyhow::anyhow!("lastword-sim cannot run on {}", spec.device));
    };
    let (sim, info) = Sim::load(&spec, step);
    process.serve(&spec, sim, info)
}
