//! Picks the kernels for a device, loads the model onto it, and warms it up.

use std::{path::Path, rc::Rc, time::Instant};

use anyhow::{Context, Result, anyhow};
use lastword_protocol::{DType, LoadSpec, Sampling, SeqId, Sequence, WorkerInfo, model::ModelConfig};
use lastword_worker::{BLOCK, backend::Capacity, engine::Engine};
use tch::{Device, Kind};

use crate::{
    cpu::{Cpu, Isa},
    cuda::{self, Card, Cuda, Fused, Gpu, Graphed, Sampler},
    eager::{Eager, Inspect},
    kernels::Kernels,
    memory::{self, Budget},
    model::Model,
    plain::{self, Plain},
    twins,
    weights::Weights,
};

/// What to do with a back end, whose type is known only once it is loaded.
pub trait User {
    fn with(&mut self, backend: impl Inspect, info: WorkerInfo) -> Result<()>;
}

pub fn read_config(folder: &Path) -> Result<ModelConfig> {
    let path = folder.join("config.json");
    let read = || ModelConfig::parse(&serde_json::from_slice(&std::fs::read(&path)?)?).map_err(|error| anyhow!(error));
    read().with_context(|| path.display().to_string())
}

pub fn load(spec: &LoadSpec, user: &mut impl User) -> Result<()> {
    let _no_grad = tch::no_grad_guard();
    // The standard library counts a cgroup's CPU limit, which libtorch does not.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let threads = spec.threads.unwrap_or((cores / spec.sharers).max(1));
    let loader =
        Loader { spec, config: read_config(&spec.folder)?, info: WorkerInfo::default(), since: Instant::now() };
    match spec.device {
        lastword_protocol::Device::Cuda(_) => {
            tch::set_num_threads(threads.min(4) as i32);
            loader.on_cuda(user)
        }
        _ => {
            tch::set_num_threads(threads as i32);
            loader.on_cpu(threads, user)
        }
    }
}

struct Loader<'a> {
    spec: &'a LoadSpec,
    config: ModelConfig,
    info: WorkerInfo,
    since: Instant,
}

impl Loader<'_> {
    fn on_cpu(mut self, threads: usize, user: &mut impl User) -> Result<()> {
        let (spec, config) = (self.spec, self.config.clone());
        let weights = self.weights(kind_of(config.dtype).unwrap_or(Kind::BFloat16), Device::Cpu)?;
        // Widening is exact and happens as weights are read, so float32 needs no wider copy of them.
        let weight_kind = kind_of(spec.dtype).filter(|kind| *kind != Kind::Float).unwrap_or(weights.kind()?);
        let isa = Isa::available().first().copied().filter(|_| !spec.plain_kernels);
        let kernels = isa.and_then(|isa| Cpu::new(&config, weight_kind, isa, threads));

        // About a fifth of a second of arithmetic, so that streams keep moving during a prefill.
        let paced = (18_000_000_000 * threads / config.parameters()).clamp(16, 512).next_multiple_of(8);
        let prefill_tokens = spec.max_batched_tokens.unwrap_or(paced);
        let budget = Budget {
            bytes: memory::host_bytes() / spec.sharers,
            working: (512 << 20)
                + if kernels.is_some() { 0 } else { plain::ATTENTION_BYTES }
                + memory::step_bytes(&config, spec, prefill_tokens, 4),
            weight_size: if kernels.is_some() { weight_kind.elt_size_in_bytes() } else { 4 },
            cache_size: 4,
            default_cache: 4 << 30,
        };
        let blocks = budget.blocks(&config, spec)?;
        // Host memory is taken as it is touched, so the prefix cache is kept small.
        let capacity = self.capacity(blocks, 4096 / BLOCK, prefill_tokens);
        match kernels {
            Some(kernels) => {
                twins::check_kernels(&kernels, &config)?;
                self.lap("kernels");
                self.eager(kernels, &weights, capacity, user)
            }
            None => self.eager(Plain { config, options: (Kind::Float, Device::Cpu) }, &weights, capacity, user),
        }
    }

    fn on_cuda(mut self, user: &mut impl User) -> Result<()> {
        let (spec, config) = (self.spec, self.config.clone());
        let card = Card::open().with_context(|| format!("cannot use {}", spec.device))?;
        self.info.uuid = Some(card.uuid.clone());
        self.lap("context");
        let kind =
            kind_of(spec.dtype).unwrap_or(if config.dtype == DType::Float16 { Kind::Half } else { Kind::BFloat16 });
        let (size, context) = (kind.elt_size_in_bytes(), spec.max_model_len);
        let prefill_tokens = spec.max_batched_tokens.unwrap_or(2048);
        let is_plain = spec.plain_kernels || kind == Kind::Float;
        let gathered = context * 2 * config.kv_heads * config.head_dim * size;
        let attention = if is_plain { plain::ATTENTION_BYTES } else { 2 * gathered };
        let share = (card.total as f64 * spec.gpu_memory_utilization) as usize / spec.sharers;
        let budget = Budget {
            bytes: share.min(card.free),
            // The fixed part covers the context, cuBLAS and the graphs.
            working: (1280 << 20) + attention + memory::step_bytes(&config, spec, prefill_tokens, size),
            weight_size: size,
            cache_size: size,
            default_cache: usize::MAX,
        };
        let blocks = budget.blocks(&config, spec)?;
        let capacity = self.capacity(blocks, blocks, prefill_tokens);
        if is_plain {
            let weights = self.weights(kind, Card::DEVICE)?;
            return self.eager(Plain { config, options: (kind, Card::DEVICE) }, &weights, capacity, user);
        }

        let gpu = Rc::new(Cuda::new(&card, &cuda::source(&config, kind)?)?);
        let kernels = Fused::new(gpu.clone(), &config, kind, context);
        twins::check_kernels(&kernels, &config)?;
        twins::check_sampler(&mut Sampler::new(gpu, config.vocab), config.vocab, Card::DEVICE)?;
        Cuda::empty_cache(false)?;
        self.lap("kernels");
        let model = Model::load(kernels, &config, &self.weights(kind, Card::DEVICE)?, context, (blocks + 1) * BLOCK)?;
        Cuda::empty_cache(false)?;
        self.lap("weights");
        let backend = Graphed::new(model, capacity, spec.max_num_seqs, context)?;
        self.lap("graphs");
        self.finish(backend, user)
    }

    fn weights(&self, dummy_kind: Kind, device: Device) -> Result<Weights> {
        if self.spec.dummy_weights { Ok(Weights::Dummy(dummy_kind, device)) } else { Weights::open(&self.spec.folder) }
    }

    fn capacity(&self, blocks: usize, idle_blocks: usize, prefill_tokens: usize) -> Capacity {
        Capacity {
            blocks,
            idle_blocks: if self.spec.prefix_cache { idle_blocks } else { 0 },
            prefill_tokens,
            runs_ahead: false,
        }
    }

    fn eager(
        mut self,
        kernels: impl Kernels,
        weights: &Weights,
        capacity: Capacity,
        user: &mut impl User,
    ) -> Result<()> {
        let model = Model::load(kernels, &self.config, weights, self.spec.max_model_len, capacity.blocks * BLOCK)?;
        self.lap("weights");
        let bytes_held =
            if model.kernels.options().1 == Device::Cpu { memory::host_bytes_held } else { Cuda::bytes_held };
        self.finish(Eager { model, capacity, bytes_held }, user)
    }

    /// Runs a short request, so that the first real one pays for nothing that is set up lazily.
    fn finish(mut self, backend: impl Inspect, user: &mut impl User) -> Result<()> {
        self.info.kv_cache_tokens = backend.capacity().blocks * BLOCK;
        let mut engine = Engine::new(backend, 1);
        let tokens = vec![0; self.spec.max_model_len.saturating_sub(2).clamp(1, 8)];
        let sampling = Sampling::greedy((self.spec.max_model_len - tokens.len()).clamp(1, 2));
        engine.add(Sequence { id: SeqId { lease: 0, choice: 0 }, prompt_len: tokens.len(), tokens, sampling });
        while !engine.is_idle() {
            engine.step();
        }
        self.lap("warm-up");
        user.with(engine.into_backend(), self.info)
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
