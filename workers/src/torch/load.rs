//! Picks the kernels for a device, loads the model onto it, and warms it up.

mod on_cpu;
mod on_gpu;

use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};
use lastword_protocol::{DType, KernelLevel, LoadSpec, Sampling, SeqId, Sequence, WorkerInfo, model::ModelConfig};
use lastword_worker::{
    BLOCK,
    backend::{Backend, Capacity},
    engine::Engine,
};
use tch::{Device, Kind};

use crate::{
    cuda::Gpu,
    eager::{Eager, Inspect},
    kernels::Kernels,
    model::Model,
    weights::Weights,
};

/// Whoever a model is loaded for.
pub trait User {
    /// Runs something that fails if kernels of this level do not work here.
    fn check<T>(&self, level: KernelLevel, check: impl FnOnce() -> Result<T>) -> Result<T>;

    /// Takes the back end, whose type is known only once it is loaded.
    fn with(self, backend: impl Inspect, info: WorkerInfo) -> Result<()>;
}

pub fn parse_config(json: &str) -> Result<ModelConfig> {
    ModelConfig::parse(&serde_json::from_str(json)?).map_err(|error| anyhow!("config.json: {error}"))
}

pub fn load<G: Gpu>(spec: &LoadSpec, user: impl User) -> Result<()> {
    if matches!(spec.device, lastword_protocol::Device::Cuda(_)) {
        G::load_libraries().with_context(|| format!("cannot use {}", spec.device))?;
    }
    let _no_grad = tch::no_grad_guard();
    // The standard library counts a cgroup's CPU limit, which libtorch does not.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let threads = spec.threads.unwrap_or((cores / spec.sharers).max(1));
    let config = parse_config(&spec.config)?;
    let loader = Loader { spec, config, user, info: WorkerInfo::default(), since: Instant::now() };
    match spec.device {
        lastword_protocol::Device::Cuda(_) => {
            tch::set_num_threads(threads.min(4) as i32);
            loader.on_gpu::<G>()
        }
        _ => loader.on_cpu(threads),
    }
}

struct Loader<'a, U> {
    spec: &'a LoadSpec,
    config: ModelConfig,
    user: U,
    info: WorkerInfo,
    since: Instant,
}

impl<U: User> Loader<'_, U> {
    /// `None` when the plain kernels are to serve: because they were asked for, or for the reason that `fused` gives.
    fn fused_if_possible<T>(&mut self, fused: Result<T>) -> Option<T> {
        if self.spec.kernels == KernelLevel::Plain {
            return None;
        }
        self.info.step_down = fused.as_ref().err().map(|error| format!("{error:#}"));
        fused.ok()
    }

    fn weights(&self, dummy_kind: Kind, device: Device) -> Result<Weights> {
        if self.spec.dummy_weights {
            Ok(Weights::Dummy(dummy_kind, device))
        } else {
            Weights::open(&self.spec.folder, self.spec.kv_cache_dir.is_some())
        }
    }

    fn capacity(&self, blocks: usize, idle_blocks: usize, prefill_tokens: usize) -> Capacity {
        let idle_blocks = if self.spec.prefix_cache { idle_blocks } else { 0 };
        let guesses = self.spec.speculative_tokens;
        Capacity { blocks, idle_blocks, prefill_tokens, row_tile: 1, runs_ahead: false, guesses }
    }

    fn model<K: Kernels>(&mut self, kernels: K, weights: &Weights, blocks: usize) -> Result<Model<K>> {
        let (kind, device) = kernels.options();
        let dtype = if self.spec.quantization.is_some() { "int8" } else { name_of(kind) };
        let [weights_in, cache_in] = [kernels.weight_options().0, kernels.cache_options().0].map(name_of);
        let device = if device.is_cuda() { "cuda" } else { "cpu" };
        self.info.dtype = Some(dtype.into());
        self.info.number_format = format!("{device}, {dtype}, weights from {weights_in}, cache in {cache_in}");
        let model = Model::load(kernels, &self.config, weights, self.spec.max_model_len, blocks * BLOCK)?;
        self.info.weights_checksum = weights.checksum();
        self.lap("weights");
        Ok(model)
    }

    fn eager(mut self, backend: Eager<impl Kernels>, level: KernelLevel) -> Result<()> {
        let backend = self.warm_up(backend, level)?;
        self.finish(backend, level)
    }

    /// Runs a short request, so that the first real one pays for nothing that is set up lazily.
    fn warm_up<B: Backend>(&mut self, backend: B, level: KernelLevel) -> Result<B> {
        let tokens = vec![0; self.spec.max_model_len.saturating_sub(2).clamp(1, 8)];
        let sampling =
            Sampling { logprobs: Some(0), ..Sampling::greedy((self.spec.max_model_len - tokens.len()).clamp(1, 2)) };
        let dtype = self.info.dtype.as_deref().unwrap_or_default();
        let backend = self.user.check(level, || {
            let mut engine = Engine::new(backend, 1);
            engine.add(Sequence {
                id: SeqId { lease: 0, choice: 0 },
                prompt_len: tokens.len(),
                tokens,
                sampling,
                salt: 0,
                owner: 0,
                warm_up: false,
            });
            while !engine.is_idle() {
                // The plain kernels have no twin, so this is all that stops them from serving noise.
                for logprobs in engine.step().emitted.into_iter().filter_map(|emitted| emitted.logprobs) {
                    ensure!(
                        logprobs.chosen.is_finite(),
                        "the model's logits are not numbers in {dtype}: its weights are damaged, or it needs a --dtype \
                         with a wider range"
                    );
                }
            }
            Ok(engine.into_backend())
        })?;
        self.lap("warm-up");
        Ok(backend)
    }

    fn finish(mut self, backend: impl Inspect, level: KernelLevel) -> Result<()> {
        self.info.kv_cache_tokens = backend.capacity().blocks * BLOCK;
        self.info.kernels = Some(level);
        self.info.number_format += if level == KernelLevel::Plain { ", plain" } else { ", fused" };
        self.user.with(backend, self.info)
    }

    fn lap(&mut self, part: &str) {
        self.info.load_times.push((part.into(), self.since.elapsed()));
        self.since = Instant::now();
    }
}

fn kind_of(dtype: DType) -> Option<Kind> {
    match dtype {
        DType::Auto => None,
        DType::Float32 => Some(Kind::Float),
        DType::BFloat16 => Some(Kind::BFloat16),
        DType::Float16 => Some(Kind::Half),
    }
}

fn name_of(kind: Kind) -> &'static str {
    match kind {
        Kind::BFloat16 => "bfloat16",
        Kind::Half => "float16",
        _ => "float32",
    }
}
