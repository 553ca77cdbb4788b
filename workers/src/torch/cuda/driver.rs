//! The real device. The runtime shows each worker only its own card, so it is always device 0.

use std::{
    collections::HashMap,
    ffi::{CString, c_void},
    ptr::null_mut,
};

use anyhow::{Context, Result, ensure};
use tch::{Device, Kind, Tensor};

use super::{Card, Gpu, Memory, Prefill, Source, library::*, nvrtc};
use crate::shim;

/// `CU_EVENT_DISABLE_TIMING`
const UNTIMED_EVENT: u32 = 2;

pub struct Cuda {
    card: Card,
    stream: Handle,
    functions: HashMap<&'static str, Handle>,
}

pub struct Graph(shim::Ptr);

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the shim made it, and this is its only owner.
        unsafe { shim::lw_graph_free(self.0) }
    }
}

/// Returns the bytes that the allocator still holds.
fn empty_allocator(workspaces_too: bool) -> Result<u64> {
    let mut reserved = 0;
    // SAFETY: the pointer is to a live integer.
    unsafe { shim::lw_empty_cache(workspaces_too, &raw mut reserved) }.result()?;
    Ok(reserved as u64)
}

impl Gpu for Cuda {
    type Graph = Graph;
    type Fence = Handle;
    const DEVICE: Device = Device::Cuda(0);

    fn load_libraries() -> Result<()> {
        // A fault of the driver's is the one to name first.
        Card::first()?;
        shim::lw_load_cuda().result().context("libtorch's CUDA libraries are missing: run `pip install torch==2.11.0`")
    }

    fn open() -> Result<Self> {
        let card = Card::first()?;
        ensure!(tch::Cuda::is_available(), "the driver lists {card}, but libtorch's CUDA runtime cannot start on it");
        // Touching the device makes libtorch's context current on this thread, which the driver's functions rely on.
        drop(Tensor::f_ones([1], (Kind::Float, Self::DEVICE))?);
        tch::Cuda::synchronize(0);
        let mut stream = null_mut();
        // SAFETY: the pointer is to a live handle.
        unsafe { shim::lw_use_side_stream(&raw mut stream) }.result()?;
        Ok(Self { card, stream, functions: HashMap::new() })
    }

    fn card(&self) -> &Card {
        &self.card
    }

    fn memory(&self) -> Result<Memory> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to live integers.
        unsafe { cuMemGetInfo_v2(&raw mut free, &raw mut total) }?;
        Ok(Memory { free, total })
    }

    fn load_kernels(&mut self, source: &Source) -> Result<()> {
        // The driver loads each kernel when it is first used, so the image is kept as long as the module: for good.
        let cubin = nvrtc::compile(&source.text, self.card.capability)?.cubin.leak();
        let mut module = null_mut();
        // SAFETY: the image is whole, and `open` made the context current.
        unsafe { cuModuleLoadData(&raw mut module, cubin.as_ptr().cast()) }?;
        for bounds in &source.kernels {
            let (mut function, name) = (null_mut(), CString::new(bounds.kernel)?);
            // SAFETY: the name ends in a NUL, and the module is never unloaded.
            unsafe { cuModuleGetFunction(&raw mut function, module, name.as_ptr()) }?;
            self.functions.insert(bounds.kernel, function);
        }
        Ok(())
    }

    unsafe fn launch(&self, kernel: &'static str, grid: [usize; 3], threads: usize, arguments: &[i64]) {
        let mut pointers: Vec<*mut c_void> =
            arguments.iter().map(|a| std::ptr::from_ref(a).cast_mut().cast()).collect();
        let (function, [x, y, z], pointers) = (self.functions[kernel], grid.map(|n| n as u32), pointers.as_mut_ptr());
        // SAFETY: the caller vouches for the arguments, and the driver copies them before it returns.
        let launched =
            unsafe { cuLaunchKernel(function, x, y, z, threads as u32, 1, 1, 0, self.stream, pointers, null_mut()) };
        launched.unwrap_or_else(|error| panic!("launching {kernel}: {error}"));
    }

    fn flash(&self, q: &Tensor, keys: &Tensor, values: &Tensor, prefill: &Prefill, window: Option<usize>) -> Tensor {
        let [q, k, v, q_starts, k_starts] =
            [q, keys, values, &prefill.q_starts, &prefill.k_starts].map(|t| t.as_ptr().cast());
        let [max_q, max_k, window] = [prefill.max_q, prefill.max_k, window.unwrap_or(0)].map(|n| n as i64);
        let mut out = null_mut();
        // SAFETY: a tch tensor is a pointer to an `at::Tensor`, and the shim returns a new one for tch to own.
        unsafe {
            shim::lw_flash(q, k, v, q_starts, k_starts, max_q, max_k, window, &raw mut out)
                .result()
                .expect("flash attention");
            Tensor::from_ptr(out.cast())
        }
    }

    fn upload(&self, values: &[i32]) -> Tensor {
        // libtorch keeps a pinned buffer alive until the copy from it has run.
        let mut pinned = Tensor::from_slice(values);
        if !values.is_empty() {
            pinned = pinned.internal_pin_memory(Self::DEVICE);
        }
        pinned.to_device_(Self::DEVICE, Kind::Int, true, false)
    }

    fn fence(&self) -> Handle {
        let mut event = null_mut();
        // SAFETY: the pointer is to a live handle, and the stream is never destroyed.
        unsafe { cuEventCreate(&raw mut event, UNTIMED_EVENT).and_then(|()| cuEventRecord(event, self.stream)) }
            .expect("recording an event");
        event
    }

    fn wait(&self, event: Handle) {
        // SAFETY: `fence` made the event, and each is waited for once.
        unsafe { cuEventSynchronize(event).and_then(|()| cuEventDestroy_v2(event)) }.expect("a step failed");
    }

    fn capture(&self, work: Box<dyn Fn()>) -> Result<Graph> {
        // cuBLAS may set itself up on a first call, which capture forbids.
        work();
        tch::Cuda::synchronize(0);
        let mut graph = Graph(null_mut());
        // SAFETY: the pointer is to a live field, which the shim fills.
        unsafe { shim::lw_capture_begin(&raw mut graph.0) }.result()?;
        work();
        // SAFETY: the graph was made just above.
        unsafe { shim::lw_capture_end(graph.0) }.result()?;
        Ok(graph)
    }

    fn replay(&self, graph: &Graph) {
        // SAFETY: `GpuBackend` owns the graph and every tensor that it touches.
        unsafe { shim::lw_replay(graph.0) }.result().expect("replaying a graph");
    }

    fn empty_cache() -> Result<()> {
        empty_allocator(false).map(drop)
    }

    fn bytes_held() -> u64 {
        tch::Cuda::synchronize(0);
        empty_allocator(true).expect("emptying the allocator")
    }
}
