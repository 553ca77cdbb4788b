//! A `Gpu` for tests, which compiles the real kernels with the C++ compiler and runs them on CPU tensors.
//!
//! It shows that their logic and their callers are right. It says nothing about races, speed or the driver.

use std::{ffi::c_void, process::Command};

use libloading::Library;
use tch::{Device, Kind, Tensor};

use super::Gpu;
use crate::batch::Prefill;

pub struct Emulator(Library);

impl Emulator {
    pub fn new(source: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (cpp, library) = (folder.path().join("kernels.cpp"), folder.path().join("kernels.so"));
        std::fs::write(&cpp, format!("{}\n{source}\nEMULATED_CONVERSIONS", include_str!("emulator.h"))).unwrap();
        let flags = ["-std=c++17", "-O1", "-shared", "-fPIC", "-w", "-fno-strict-aliasing", "-o"];
        assert!(Command::new("c++").args(flags).args([&library, &cpp]).status().unwrap().success());
        // SAFETY: it is the library just built, whose initialisers only make an empty vector.
        Self(unsafe { Library::new(&library) }.unwrap())
    }
}

impl Gpu for Emulator {
    type Graph = Box<dyn Fn()>;
    type Fence = ();

    fn device(&self) -> Device {
        Device::Cpu
    }

    /// Few, so that tests are quick, yet enough that small batches are split.
    fn multiprocessors(&self) -> usize {
        3
    }

    unsafe fn launch(&self, kernel: &'static str, grid: [usize; 3], threads: usize, arguments: &[i64]) {
        type Emulate = unsafe extern "C" fn(*const c_void, *const u32, u32, *const i64) -> bool;
        let (grid, mut words) = (grid.map(|n| n as u32), [0; 9]);
        words[..arguments.len()].copy_from_slice(arguments);
        assert!(!grid.contains(&0) && (1..=1024).contains(&threads), "CUDA would refuse to launch {kernel}");
        // SAFETY: the signatures are those of `emulator.h`, and the caller vouches for the arguments.
        let finished = unsafe {
            let function = *self.0.get::<*const c_void>(kernel).unwrap();
            self.0.get::<Emulate>("emulate").unwrap()(function, grid.as_ptr(), threads as u32, words.as_ptr())
        };
        assert!(finished, "{kernel} deadlocks at a barrier");
    }

    fn flash(&self, q: &Tensor, keys: &Tensor, values: &Tensor, prefill: &Prefill, window: Option<usize>) -> Tensor {
        let part =
            |x: &Tensor, starts: &Tensor, at| x.slice(0, starts.int64_value(&[at]), starts.int64_value(&[at + 1]), 1);
        let sequence = |at| {
            let (keys, values) = (part(keys, &prefill.k_starts, at), part(values, &prefill.k_starts, at));
            let q = part(q, &prefill.q_starts, at);
            assert!(q.size()[0] as usize <= prefill.max_q && keys.size()[0] as usize <= prefill.max_k);
            attention(&q, &keys, &values, window).view_as(&q)
        };
        Tensor::cat(&(0..prefill.q_starts.size()[0] - 1).map(sequence).collect::<Vec<_>>(), 0)
    }

    fn upload(&self, values: &[i32]) -> Tensor {
        Tensor::from_slice(values)
    }

    fn fence(&self) {}

    fn wait(&self, (): ()) {}

    fn capture(&self, work: Box<dyn Fn()>) -> anyhow::Result<Self::Graph> {
        Ok(work)
    }

    fn replay(&self, graph: &Self::Graph) {
        graph();
    }

    fn bytes_held() -> u64 {
        crate::memory::host_bytes_held()
    }
}

/// Causal attention for the last rows of one sequence, given all of its keys and values.
///
/// It is libtorch's, so that it shares no mistake with the plain twin.
fn attention(q: &Tensor, keys: &Tensor, values: &Tensor, window: Option<usize>) -> Tensor {
    let (rows, context, head_dim) = (q.size()[0], keys.size()[0], keys.size()[2]);
    let seen = Tensor::ones([rows, context], (Kind::Bool, q.device())).tril(context - rows);
    let seen = window.map_or(seen.shallow_clone(), |window| seen.triu(context - rows + 1 - window as i64));
    let by_head = |x: &Tensor| x.transpose(0, 1).unsqueeze(0).to_kind(Kind::Float);
    let (queries, keys, values) = (by_head(&q.view([rows, -1, head_dim])), by_head(keys), by_head(values));
    let out = Tensor::scaled_dot_product_attention(&queries, &keys, &values, Some(seen), 0.0, false, None, true);
    out.squeeze_dim(0).transpose(0, 1).reshape([rows, -1]).to_kind(q.kind())
}
