//! The half of a worker that needs no libtorch: scheduling, the KV block pool, sampling and the step loop.
//!
//! `lastword-worker` adds the models on libtorch. `lastword-sim` adds nothing, so it starts in milliseconds.

pub mod backend;
mod blocks;
pub mod engine;
mod guess;
mod masks;
pub mod process;
pub mod sampler;
mod saved;
mod scheduler;
pub mod sequence;
pub mod sim;

pub use blocks::BLOCK;
