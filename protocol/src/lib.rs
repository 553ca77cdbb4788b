//! What the runtime and its workers say to each other, and what else several of the programs must agree on.
//!
//! Both ends always come from one release, so these types may change freely. Nothing here is stored.

pub mod frame;
pub mod grammar;
mod load;
mod message;
pub mod model;
mod sampling;
pub mod sim;
pub mod sse;

pub use load::{DType, Device, Gpus, KernelLevel, KvCacheDir, LoadSpec, Quantization, WorkerInfo};
pub use message::{
    Emitted, FinishReason, FromWorker, Gauges, Guesses, Logprobs, PrefixNews, Release, SeqId, Sequence, StepReport,
    ToWorker,
};
pub use sampling::{Sampling, mix};

/// An index into the model's vocabulary.
pub type Token = u32;

/// Sequences share cached blocks only if they have the same one. 0 is none.
pub type Salt = u128;

/// Sent first, so that a worker left over from another release is refused by name.
pub const RELEASE: &str = env!("CARGO_PKG_VERSION");
/// Tokens in a block of the KV cache. The CPU attention kernel reads a block's keys as one vector, so this is its width.
pub const KV_BLOCK: usize = 16;
