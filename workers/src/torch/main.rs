//! `lastword-worker`: runs a model on one device with libtorch.

mod batch;
mod cli;
mod cpu;
mod cuda;
mod eager;
#[cfg(test)]
mod emulator;
mod kernels;
mod kv_blocks;
mod load;
mod logits;
mod memory;
mod model;
mod plain;
mod shim;
#[cfg(test)]
mod testing;
mod twins;
mod weights;

fn main() -> anyhow::Result<()> {
    cli::run::<cuda::Cuda>()
}
