use std::rc::Rc;

use anyhow::{Context, Result};
use lastword_protocol::{DType, KernelLevel};
use tch::Kind;

use super::{Loader, User, kind_of};
use crate::{
    cuda::{self, Fused, Gpu, GpuBackend, Source},
    eager::Eager,
    memory::{self, Budget},
    plain::{self, Plain},
};

/// For the CUDA context, cuBLAS and the graphs.
const FIXED_BYTES: usize = 1280 << 20;

impl<U: User> Loader<'_, U> {
    pub(super) fn on_gpu<G: Gpu>(mut self) -> Result<()> {
        let (spec, config, context) = (self.spec, self.config.clone(), self.spec.max_model_len);
        let mut gpu = G::open().with_context(|| format!("cannot use {}", spec.device))?;
        let (card, memory) = (gpu.card().clone(), gpu.memory()?);
        (self.info.card, self.info.uuid) = (Some(card.to_string()), Some(card.uuid.clone()));
        self.lap("context");
        let takes_bfloat16 = card.is_ampere_or_later() && config.dtype != DType::Float16;
        let kind = kind_of(spec.dtype).unwrap_or(if takes_bfloat16 { Kind::BFloat16 } else { Kind::Half });
        let source = self.fused_if_possible(Source::new(&config, kind, &card));

        let (size, prefill_tokens) = (kind.elt_size_in_bytes(), spec.max_batched_tokens.unwrap_or(2048));
        let uses_flash = source.is_some() && card.is_ampere_or_later();
        // Flash attention needs a whole context's keys and values gathered, and as much again is the allocator's slack.
        let gathered = context * 2 * config.kv_heads * config.head_dim * size;
        let attention = if uses_flash { 2 * gathered } else { plain::ATTENTION_BYTES };
        let share = (memory.total as f64 * spec.gpu_memory_utilization) as usize / spec.sharers;
        let budget = Budget {
            bytes: share.min(memory.free),
            working: FIXED_BYTES + attention + memory::step_bytes(&config, spec.max_num_seqs, prefill_tokens, size),
            weights: config.parameters().saturating_mul(size),
            cache_size: size,
            default_cache: usize::MAX,
        };
        let blocks = budget.blocks(&config, spec)?;
        let (capacity, weights) = (self.capacity(blocks, blocks, prefill_tokens), self.weights(kind, G::DEVICE)?);
        let Some(source) = source else {
            let model = self.model(Plain { config, options: (kind, G::DEVICE) }, &weights, blocks)?;
            return self.eager(Eager { model, capacity, bytes_held: G::bytes_held }, KernelLevel::Plain);
        };

        let kernels = self.user.check(KernelLevel::Fused, || {
            gpu.load_kernels(&source)?;
            let kernels = Fused::new(Rc::new(gpu), &config, kind, context);
            cuda::check_all(&kernels)?;
            Ok(kernels)
        })?;
        G::empty_cache()?;
        self.lap("kernels");
        // The extra block is for the rows that pad a graph.
        let model = self.model(kernels, &weights, blocks + 1)?;
        G::empty_cache()?;
        let mut backend = self.warm_up(GpuBackend::new(model, capacity), KernelLevel::Fused)?;
        if spec.kernels == KernelLevel::Graphs {
            self.user.check(KernelLevel::Graphs, || backend.capture_graphs(spec.max_num_seqs, context))?;
            self.lap("graphs");
        }
        self.finish(backend, spec.kernels)
    }
}
