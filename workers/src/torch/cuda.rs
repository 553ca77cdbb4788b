//! The CUDA back end: fused kernels, flash attention for prefill, graphs for decode, and sampling on the device.
//!
//! Only `driver.rs` needs a GPU. The rest is written against `Gpu`, so tests run it, kernels included, on an emulator.

mod backend;
mod card;
mod checks;
mod driver;
mod fused;
mod graphs;
mod library;
mod nvrtc;
mod sample;
mod source;
#[cfg(test)]
mod tests;
mod work;

use std::ops::Range;

use anyhow::Result;
use tch::{Device, Tensor};

pub use self::{
    backend::GpuBackend,
    card::{Capability, Card, survey},
    checks::check_all,
    driver::Cuda,
    fused::Fused,
    source::Source,
};

pub trait Gpu: Sized + 'static {
    type Graph;
    type Fence;
    const DEVICE: Device;

    /// Comes before any call to libtorch.
    fn load_libraries() -> Result<()> {
        Ok(())
    }

    fn open() -> Result<Self>;

    fn card(&self) -> &Card;

    fn memory(&self) -> Result<Memory>;

    fn load_kernels(&mut self, source: &Source) -> Result<()>;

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

    fn capture(&self, work: Box<dyn Fn()>) -> Result<Self::Graph>;

    fn replay(&self, graph: &Self::Graph);

    /// Gives the allocator's unused memory back to the driver.
    fn empty_cache() -> Result<()>;

    /// Waits for the device, gives all unused memory back to the driver, and returns the bytes still held.
    fn bytes_held() -> u64;
}

pub struct Memory {
    pub free: usize,
    pub total: usize,
}

/// Spans that go through flash attention together, with their contexts gathered end to end.
pub struct Prefill {
    pub rows: Range<usize>,
    pub slots: Tensor,
    pub q_starts: Tensor,
    pub k_starts: Tensor,
    pub max_q: usize,
    pub max_k: usize,
}

fn address(tensor: &Tensor) -> i64 {
    assert!(tensor.is_contiguous());
    tensor.data_ptr() as i64
}
