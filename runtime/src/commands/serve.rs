//! `lastword serve`: finds the model, starts a worker actor for each device, and offers the OpenAI routes.

mod finding;

use std::{num::NonZeroUsize, path::PathBuf, sync::Arc};

use actix::{Actor, Arbiter};
use actix_web::web::Data;
use anyhow::{Result, ensure};
use clap::error::ErrorKind;
use lastword_policy::pod::{Role, WorkerLimits};
use lastword_protocol::{Device, KvCacheDir, LoadSpec};
use tracing::info;

use super::lifecycle;
use crate::{
    api::Engine,
    base::flags::{LoadFormat, Quantization, Serve, Strictness},
    http::Core,
    native::{
        self,
        actors::{
            Program, devices,
            worker::{Shared, Worker},
        },
    },
    process::supervisor::Loaded,
    relay::upstream::label,
};

pub fn run(options: Serve) -> ! {
    if let Some(message) = options.conflict() {
        clap::Error::raw(ErrorKind::ArgumentConflict, format!("{message}\n")).exit();
    }
    let limits = WorkerLimits {
        stall_timeout: options.stall_timeout,
        max_queue: options.max_queue,
        max_seqs: options.max_num_seqs.get(),
    };
    let names = Some(options.served_model_name.clone()).filter(|names| !names.is_empty());
    let names = names.unwrap_or(vec![options.model.clone()]);
    lifecycle::run(&options.common.clone(), Role::Engine(limits), Some(&names[0].clone()), |core| {
        core.board.model_names.set(names.clone());
        let revision = if options.revision == "main" { "" } else { &options.revision };
        core.board.label.set(options.model_label.clone().or_else(|| Some(label(Some(&options.model), revision))));
        if !options.idle_flags.is_empty() {
            info!(flags = options.idle_flags.join(" "), "These flags of vLLM's change nothing here");
        }
        // Worker and request actors share a thread, so that a token crosses none between them.
        let front = Arc::new(native::FrontEnd::new(names, !options.no_prefix_cache, Arbiter::new().handle()));
        (Engine::Native(front.clone()), start(Arc::new(options), front, core))
    })
}

async fn start(options: Arc<Serve>, front: Arc<native::FrontEnd>, core: Data<Core>) -> Result<()> {
    let devices = if options.devices.0.is_empty() { devices::auto().await? } else { options.devices.0.clone() };
    let is_int8 = options.quantization == Quantization::Int8;
    ensure!(
        !is_int8 || !devices.iter().any(|device| matches!(device, Device::Cuda(_))),
        "--quantization int8 runs only on a CPU: add --devices cpu, or leave it out to use the GPU"
    );
    let program = Program::find(devices[0]).await?;
    let (folder, model) = if matches!(devices[0], Device::Sim(_)) {
        (PathBuf::new(), finding::sim(&options)?)
    } else {
        let options = options.clone();
        // On a thread of its own, so that a slow disk never holds up the supervisor.
        tokio::task::spawn_blocking(move || finding::model(&options)).await??
    };
    let size = |size: Option<NonZeroUsize>| size.map(NonZeroUsize::get);
    let (context, cache, config) = (model.context, size(options.kv_cache_tokens), model.config.clone());
    let fingerprint = core.fingerprint.get_or_init(|| hex::encode(model.fingerprint));
    info!(model = options.model, context, fingerprint, "Model found");
    let model = front.model.get_or_init(|| Arc::new(model)).clone();

    let mut trials = options.trials.clone().allowing_garbage_if(options.load_format == LoadFormat::Dummy);
    if matches!(devices[0], Device::Sim(_)) {
        // It has no weights that could be wrong.
        trials.trial = Strictness::Off;
    }
    let shared = Shared {
        supervisor: core.supervisor.clone(),
        board: core.board.clone(),
        metrics: core.metrics.clone(),
        model,
        stall_timeout: options.stall_timeout,
        trials,
    };
    let worker = |&device: &Device| {
        let spec = LoadSpec {
            model: options.model.clone(),
            folder: folder.clone(),
            config: config.clone(),
            device,
            dtype: options.dtype,
            quantization: is_int8.then_some(lastword_protocol::Quantization::Int8),
            dummy_weights: options.load_format == LoadFormat::Dummy,
            max_model_len: context,
            max_num_seqs: options.max_num_seqs.get(),
            max_batched_tokens: size(options.max_num_batched_tokens),
            kv_cache_tokens: cache,
            prefix_cache: !options.no_prefix_cache,
            kv_cache_dir: options.kv_cache_dir.clone().map(|path| KvCacheDir {
                path,
                max_bytes: options.kv_cache_dir_size as u64,
                model: fingerprint.clone(),
            }),
            speculative_tokens: options.guesses(device),
            kernels: options.kernels(),
            gpu_memory_utilization: options.gpu_memory_utilization,
            sharers: devices.iter().filter(|other| **other == device).count(),
            threads: size(options.threads),
            heartbeat: options.stall_timeout / 4,
        };
        let worker = Worker::new(program.clone(), spec, shared.clone());
        Worker::start_in_arbiter(&front.arbiter, |_| worker)
    };
    let workers = front.workers.get_or_init(|| devices.iter().map(worker).collect());
    core.supervisor.do_send(Loaded(workers.iter().map(|worker| worker.clone().recipient()).collect()));
    Ok(())
}
