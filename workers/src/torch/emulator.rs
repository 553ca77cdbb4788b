//! A `Gpu` for tests, which compiles the real kernels with the C++ compiler and runs them on CPU tensors.
//!
//! It shows that their logic, their barriers and their callers are right. It says nothing about speed, the driver,
//! cuBLAS, flash attention or real graphs.

use std::{cell::Cell, env, ffi::c_void, process::Command};

use anyhow::{Result, bail, ensure};
use libloading::Library;
use tch::{Device, Kind, Tensor};

use crate::cuda::{Card, Gpu, Memory, Prefill, Source};

pub struct Emulator {
    card: Card,
    fault: Option<Fault>,
    /// The kernels, and the most threads that each may be launched with.
    loaded: Option<(Library, Vec<(&'static str, usize)>)>,
    in_graph: Cell<bool>,
    /// Whether blocks, warps and lanes run last first.
    pub reversed: Cell<bool>,
}

#[derive(PartialEq)]
enum Fault {
    /// `OLD=>NEW` changes the kernels' source.
    Edit(String, String),
    /// `launch-fails`, as after an illegal address.
    LaunchFails,
    /// `wrong-flash`
    WrongFlash,
    /// `capture-fails`
    CaptureFails,
    /// `capture-aborts` ends the process, as a C++ exception in a destructor does.
    CaptureAborts,
    /// `capture-freezes` stops the process.
    CaptureFreezes,
    /// `idle-graphs` do nothing when they are replayed.
    IdleGraphs,
}

impl Emulator {
    pub fn new(card: Card) -> Self {
        Self { card, fault: None, loaded: None, in_graph: Cell::new(false), reversed: Cell::new(false) }
    }

    /// How many tensor-core products each thread block of the grid has made, over all launches.
    pub fn products(&self) -> Vec<u64> {
        // SAFETY: `emulator.h` defines an array of this size, and no launch is running.
        unsafe { (**self.loaded.as_ref().unwrap().0.get::<*const [u64; 4096]>("products").unwrap()).into() }
    }
}

impl Fault {
    fn parse(text: &str) -> Result<Self> {
        Ok(match (text, text.split_once("=>")) {
            (_, Some((old, new))) => Self::Edit(old.into(), new.into()),
            ("launch-fails", _) => Self::LaunchFails,
            ("wrong-flash", _) => Self::WrongFlash,
            ("capture-fails", _) => Self::CaptureFails,
            ("capture-aborts", _) => Self::CaptureAborts,
            ("capture-freezes", _) => Self::CaptureFreezes,
            ("idle-graphs", _) => Self::IdleGraphs,
            _ => bail!("there is no fault {text:?}"),
        })
    }
}

impl Gpu for Emulator {
    type Graph = Box<dyn Fn()>;
    type Fence = ();
    const DEVICE: Device = Device::Cpu;

    fn open() -> Result<Self> {
        let fault = env::var("EMULATOR_FAULT").ok().as_deref().map(Fault::parse).transpose()?;
        Ok(Self { fault, ..Self::new(Card::first()?) })
    }

    fn card(&self) -> &Card {
        &self.card
    }

    /// Only the pages that are touched take any of the machine's.
    fn memory(&self) -> Result<Memory> {
        Ok(Memory { free: 15 << 30, total: 16 << 30 })
    }

    fn load_kernels(&mut self, source: &Source) -> Result<()> {
        let text = match &self.fault {
            Some(Fault::Edit(old, new)) => source.text.replace(old, new),
            _ => source.text.clone(),
        };
        let folder = tempfile::tempdir()?;
        let (cpp, library) = (folder.path().join("kernels.cpp"), folder.path().join("kernels.so"));
        std::fs::write(&cpp, format!("{}\n{text}\nEMULATED_CONVERSIONS", include_str!("emulator.h")))?;
        // Fortified, `longjmp` refuses to change stacks. Unique symbols would be shared by every model's kernels.
        let flags =
            "-std=c++17 -O1 -march=native -shared -fPIC -w -fno-strict-aliasing -U_FORTIFY_SOURCE -fno-gnu-unique -o";
        let built = Command::new("c++").args(flags.split(' ')).args([&library, &cpp]).output()?;
        ensure!(built.status.success(), "the kernels do not compile: {}", String::from_utf8_lossy(&built.stderr));
        let bounds = source.kernels.iter().map(|bounds| (bounds.kernel, bounds.threads)).collect();
        // SAFETY: it is the library just built, which has no initialisers.
        self.loaded = Some((unsafe { Library::new(&library) }?, bounds));
        Ok(())
    }

    unsafe fn launch(&self, kernel: &'static str, grid: [usize; 3], threads: usize, arguments: &[i64]) {
        type Emulate = unsafe extern "C" fn(*const c_void, *const u32, u32, *const i64, bool) -> bool;
        assert!(self.fault != Some(Fault::LaunchFails), "launching {kernel}: an illegal memory access was encountered");
        let (library, bounds) = self.loaded.as_ref().expect("the kernels are loaded");
        let fits = bounds.iter().any(|&(name, most)| name == kernel && (1..=most).contains(&threads));
        assert!(fits && !grid.contains(&0) && grid[1].max(grid[2]) < 1 << 16, "CUDA would refuse to launch {kernel}");
        let (grid, mut words) = (grid.map(|n| n as u32), [0; 9]);
        words[..arguments.len()].copy_from_slice(arguments);
        // SAFETY: the signatures are those of `emulator.h`, and the caller vouches for the arguments.
        let finished = unsafe {
            let (emulate, function) =
                (library.get::<Emulate>("emulate").unwrap(), library.get::<*const c_void>(kernel).unwrap());
            emulate(*function, grid.as_ptr(), threads as u32, words.as_ptr(), self.reversed.get())
        };
        assert!(finished, "{kernel} deadlocks at a barrier");
    }

    fn flash(&self, q: &Tensor, keys: &Tensor, values: &Tensor, prefill: &Prefill, window: Option<usize>) -> Tensor {
        assert!(self.card.is_ampere_or_later(), "flash attention needs Ampere");
        let window = if self.fault == Some(Fault::WrongFlash) { Some(2) } else { window };
        let part =
            |x: &Tensor, starts: &Tensor, at| x.slice(0, starts.int64_value(&[at]), starts.int64_value(&[at + 1]), 1);
        let sequence = |at| {
            let (keys, values) = (part(keys, &prefill.k_starts, at), part(values, &prefill.k_starts, at));
            let q = part(q, &prefill.q_starts, at);
            assert!(q.size()[0] as usize <= prefill.max_q && keys.size()[0] as usize <= prefill.max_k);
            whole_attention(&q, &keys, &values, window).view_as(&q)
        };
        Tensor::cat(&(0..prefill.q_starts.size()[0] - 1).map(sequence).collect::<Vec<_>>(), 0)
    }

    fn upload(&self, values: &[i32]) -> Tensor {
        assert!(!self.in_graph.get(), "a graph would go on copying from memory that has been freed");
        Tensor::from_slice(values)
    }

    fn fence(&self) {}

    fn wait(&self, (): ()) {}

    fn capture(&self, work: Box<dyn Fn()>) -> Result<Self::Graph> {
        match self.fault {
            Some(Fault::CaptureFails) => bail!("operation not permitted when stream is capturing"),
            Some(Fault::CaptureAborts) => std::process::abort(),
            // SAFETY: `raise` takes no pointers.
            Some(Fault::CaptureFreezes) => _ = unsafe { libc::raise(libc::SIGSTOP) },
            _ => {}
        }
        Ok(work)
    }

    fn replay(&self, graph: &Self::Graph) {
        if self.fault != Some(Fault::IdleGraphs) {
            self.in_graph.set(true);
            graph();
            self.in_graph.set(false);
        }
    }

    fn empty_cache() -> Result<()> {
        Ok(())
    }

    fn bytes_held() -> u64 {
        crate::memory::host_bytes_held()
    }
}

/// Causal attention for the last rows of one sequence, given all of its keys and values.
///
/// It is libtorch's, so that it shares no mistake with the plain twin.
pub fn whole_attention(q: &Tensor, keys: &Tensor, values: &Tensor, window: Option<usize>) -> Tensor {
    let (rows, context, head_dim) = (q.size()[0], keys.size()[0], keys.size()[2]);
    let seen = Tensor::ones([rows, context], (Kind::Bool, q.device())).tril(context - rows);
    let seen = window.map_or(seen.shallow_clone(), |window| seen.triu(context - rows + 1 - window as i64));
    let by_head = |x: &Tensor| x.transpose(0, 1).unsqueeze(0).to_kind(Kind::Float);
    let (queries, keys, values) = (by_head(&q.view([rows, -1, head_dim])), by_head(keys), by_head(values));
    let out = Tensor::scaled_dot_product_attention(&queries, &keys, &values, Some(seen), 0.0, false, None, true);
    out.squeeze_dim(0).transpose(0, 1).reshape([rows, -1]).to_kind(q.kind())
}
