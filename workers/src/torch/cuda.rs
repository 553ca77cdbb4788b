//! The CUDA back end: fused kernels, flash attention for prefill, graphs for decode, and sampling on the device.
//!
//! Only `driver.rs` needs a GPU. The rest is written against `Gpu`, so tests run it, kernels included, on an emulator.

mod backend;
mod driver;
#[cfg(test)]
pub mod emulator;
mod fused;
mod sample;

use lastword_protocol::model::ModelConfig;
use lastword_worker::BLOCK;
use tch::{Device, Kind, Tensor};

pub use self::{
    backend::Graphed,
    driver::{Card, Cuda},
    fused::Fused,
    sample::Sampler,
};
use crate::batch::Prefill;

pub trait Gpu: 'static {
    type Graph;
    type Fence;

    fn device(&self) -> Device;

    fn multiprocessors(&self) -> usize;

    /// # Safety
    /// The arguments must be the kernel's own, with each tensor as large as the kernel takes it to be.
    unsafe fn launch(&self, kernel: &'static str, grid: [usize; 3], threads: usize, arguments: &[i64]);

    /// `q`, `keys` and `values` are `[tokens, heads, head_dim]`.
    fn flash(&self, q: &Tensor, keys: &Tensor, values: &Tensor, prefill: &Prefill, window: Option<usize>) -> Tensor;

    /// Does not wait for the device.
    fn upload(&self, values: &[i32]) -> Tensor;

    /// Does not wait either: the copy may be read once a later fence has been waited for.
    fn download(&self, tensor: &Tensor) -> Tensor {
        tensor.to_device_(Device::Cpu, tensor.kind(), true, true)
    }

    fn fence(&self) -> Self::Fence;

    fn wait(&self, fence: Self::Fence);

    fn capture(&self, work: Box<dyn Fn()>) -> anyhow::Result<Self::Graph>;

    fn replay(&self, graph: &Self::Graph);

    /// Waits for the device, gives all unused memory back to the driver, and returns the bytes still held.
    fn bytes_held() -> u64;
}

fn address(tensor: &Tensor) -> i64 {
    assert!(tensor.is_contiguous());
    tensor.data_ptr() as i64
}

/// The kernels' source, specialised for one model.
pub fn source(config: &ModelConfig, kind: Kind) -> anyhow::Result<String> {
    let &ModelConfig { hidden, ffn, heads, kv_heads, head_dim, vocab, norm_eps, .. } = config;
    for (name, size) in [("hidden_size", hidden), ("intermediate_size", ffn), ("head_dim", head_dim)] {
        anyhow::ensure!(size % 8 == 0, "{name} {size} is not a multiple of 8, so this model needs --plain-kernels");
    }
    anyhow::ensure!(head_dim <= 256, "head_dim {head_dim} is over 256, so this model needs --plain-kernels");
    let sizes = [
        ("BF16", usize::from(kind == Kind::BFloat16)),
        ("HIDDEN", hidden),
        ("FFN", ffn),
        ("HEADS", heads),
        ("KV_HEADS", kv_heads),
        ("DIM", head_dim),
        ("VOCAB", vocab),
        ("BLOCK", BLOCK),
    ];
    let macros: String = sizes.iter().map(|(name, size)| format!("#define {name} {size}\n")).collect();
    let kernels =
        concat!(include_str!("cuda/forward.cu"), include_str!("cuda/attention.cu"), include_str!("cuda/sample.cu"));
    Ok(format!("{macros}#define EPS {norm_eps:e}f\n{kernels}"))
}
