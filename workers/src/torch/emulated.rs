//! For tests: `lastword-worker` with the emulator in place of a GPU. It asks a stub of the driver for its card.
//!
//! `EMULATOR_FAULT` injects a fault: see `emulator::Fault`.

#![allow(dead_code, unused_imports, reason = "it shares its modules with the real worker, and leaves out its driver")]

mod batch;
mod cli;
mod cpu;
mod cuda;
mod eager;
mod emulator;
mod kernels;
mod kv_blocks;
mod load;
mod logits;
mod memory;
mod model;
mod plain;
mod shim;
mod twins;
mod weights;

fn main() -> anyhow::Result<()> {
    cli::run::<emulator::Emulator>()
}
