//! The real device. The runtime shows each worker only its own card, so it is always device 0.

use std::{
    collections::HashMap,
    ffi::{CString, c_void},
    ptr::null_mut,
};

use anyhow::{Context, Result, ensure};
use cudarc::{
    driver::{result, sys},
    nvrtc,
};
use tch::{Device, Kind, Tensor};

use super::Gpu;
use crate::{batch::Prefill, shim};

const KERNELS: [&str; 7] = ["resolve_tokens", "add_norm", "rope_store", "silu_mul", "attend", "merge_splits", "sample"];

pub struct Card {
    pub uuid: String,
    pub free: usize,
    pub total: usize,
    multiprocessors: usize,
    generation: i32,
}

impl Card {
    pub const DEVICE: Device = Device::Cuda(0);

    pub fn open() -> Result<Self> {
        use sys::CUdevice_attribute::*;

        ensure!(tch::Cuda::is_available(), "there is no such GPU, or its driver is older than CUDA 13 needs (580)");
        // Touching the device makes libtorch's context current on this thread, which cudarc relies on.
        drop(Tensor::f_ones([1], (Kind::Float, Self::DEVICE))?);
        let device = result::device::get(0)?;
        // SAFETY: the handle has just come from the driver.
        let attribute = |name| unsafe { result::device::get_attribute(device, name) };
        let hex: String = result::device::get_uuid(device)?.bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        let (free, total) = result::mem_get_info()?;
        Ok(Self {
            uuid: format!("GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]),
            free,
            total,
            multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)? as usize,
            generation: attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
        })
    }
}

pub struct Cuda {
    stream: sys::CUstream,
    functions: HashMap<&'static str, sys::CUfunction>,
    multiprocessors: usize,
}

pub struct Graph(shim::Ptr);

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the shim made it, and this is its only owner.
        unsafe { shim::lw_graph_free(self.0) }
    }
}

impl Cuda {
    /// Needs no GPU.
    pub fn compile(source: &str) -> Result<String> {
        // NVRTC opens this by name, and only this program's own search path leads to it.
        // SAFETY: the name ends in a NUL, and the library holds only data.
        unsafe { libc::dlopen(c"libnvrtc-builtins.so.13.0".as_ptr(), libc::RTLD_LAZY) };
        let options = nvrtc::CompileOptions { arch: Some("compute_80"), ..Default::default() };
        Ok(nvrtc::compile_ptx_with_opts(source, options).context("NVRTC could not compile the kernels")?.to_src())
    }

    pub fn new(card: &Card, source: &str) -> Result<Self> {
        ensure!(card.generation >= 8, "this GPU is older than Ampere, so it needs --plain-kernels");
        let ptx = CString::new(Self::compile(source)?)?;
        tch::Cuda::synchronize(0);
        let (mut stream, mut functions) = (null_mut(), HashMap::new());
        // SAFETY: `ptx` ends in a NUL, `Card::open` made the context current, and the module is never unloaded.
        unsafe {
            shim::lw_use_side_stream(&raw mut stream).result()?;
            let module = result::module::load_data(ptx.as_ptr().cast())?;
            for name in KERNELS {
                functions.insert(name, result::module::get_function(module, CString::new(name)?)?);
            }
        }
        Ok(Self { stream: stream.cast(), functions, multiprocessors: card.multiprocessors })
    }

    /// Returns unused memory to the driver, and says how much is still held.
    pub fn empty_cache(workspaces: bool) -> Result<u64> {
        let mut reserved = 0;
        // SAFETY: the pointer is to a live integer.
        unsafe { shim::lw_empty_cache(workspaces, &raw mut reserved) }.result()?;
        Ok(reserved as u64)
    }
}

impl Gpu for Cuda {
    type Graph = Graph;
    type Fence = sys::CUevent;

    fn device(&self) -> Device {
        Card::DEVICE
    }

    fn multiprocessors(&self) -> usize {
        self.multiprocessors
    }

    unsafe fn launch(&self, kernel: &'static str, [x, y, z]: [usize; 3], threads: usize, arguments: &[i64]) {
        let mut pointers: Vec<*mut c_void> =
            arguments.iter().map(|a| std::ptr::from_ref(a).cast_mut().cast()).collect();
        let (grid, block) = ((x as u32, y as u32, z as u32), (threads as u32, 1, 1));
        // SAFETY: the caller vouches for the arguments, and the driver copies them before it returns.
        let launched =
            unsafe { result::launch_kernel(self.functions[kernel], grid, block, 0, self.stream, &mut pointers) };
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
            pinned = pinned.internal_pin_memory(Card::DEVICE);
        }
        pinned.to_device_(Card::DEVICE, Kind::Int, true, false)
    }

    fn fence(&self) -> sys::CUevent {
        let event = result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING).expect("creating an event");
        // SAFETY: the event is new and the stream is never destroyed.
        unsafe { result::event::record(event, self.stream) }.expect("recording an event");
        event
    }

    fn wait(&self, event: sys::CUevent) {
        // SAFETY: `fence` made the event, and each is waited for once.
        unsafe { result::event::synchronize(event).and_then(|()| result::event::destroy(event)) }
            .expect("a step failed");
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
        // SAFETY: `Graphed` owns the graph and every tensor that it touches.
        unsafe { shim::lw_replay(graph.0) }.result().expect("replaying a graph");
    }

    fn bytes_held() -> u64 {
        tch::Cuda::synchronize(0);
        Self::empty_cache(true).expect("emptying the allocator")
    }
}
