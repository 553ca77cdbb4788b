use anyhow::{Context, Result, ensure};
use lastword_protocol::{KernelLevel, Quantization};
use lastword_worker::BLOCK;
use tch::{Device, Kind};

use super::{Loader, User, kind_of};
use crate::{
    cpu::{Cpu, Isa},
    eager::Eager,
    kernels::Kernels,
    memory::{self, Budget},
    plain::{self, Plain},
    twins,
};

impl<U: User> Loader<'_, U> {
    pub(super) fn on_cpu(mut self, threads: usize) -> Result<()> {
        let (spec, config) = (self.spec, self.config.clone());
        let weights = self.weights(kind_of(config.dtype).unwrap_or(Kind::BFloat16), Device::Cpu)?;
        // Widening is exact and happens as weights are read, so float32 needs no wider copy of them.
        let weight_kind = kind_of(spec.dtype).filter(|kind| *kind != Kind::Float).unwrap_or(weights.kind()?);
        let isa = Isa::available().first().copied().context("this CPU lacks AVX2, FMA or F16C");
        let kernels = isa.and_then(|isa| Cpu::new(&config, weight_kind, isa, threads));
        let kernels = match spec.quantization {
            None => self.fused_if_possible(kernels),
            Some(Quantization::Int8) => {
                const NEEDS: &str = "--quantization int8 needs lastword's own CPU kernels";
                ensure!(spec.kernels != KernelLevel::Plain, "{NEEDS}, and they have failed their check");
                Some(kernels.context(NEEDS)?.quantised())
            }
        };
        // libtorch's threads wait for each other at every operator, which takes very long when a core is busy elsewhere.
        tch::set_num_threads(if kernels.is_some() { 1 } else { threads as i32 });

        // About a fifth of a second of arithmetic, so that streams keep moving during a prefill.
        let paced = (18_000_000_000 * threads / config.parameters()).clamp(16, 512).next_multiple_of(8);
        let prefill_tokens = spec.max_batched_tokens.unwrap_or(paced);
        let attention = if kernels.is_some() { 0 } else { plain::ATTENTION_BYTES };
        let count = config.parameters();
        let budget = Budget {
            bytes: memory::host_bytes() / spec.sharers,
            working: (512 << 20) + attention + memory::step_bytes(&config, spec.max_num_seqs, prefill_tokens, 4),
            weights: kernels.as_ref().map_or(count.saturating_mul(4), |kernels| kernels.weight_bytes(count)),
            cache_size: kernels.as_ref().map_or(4, |kernels| kernels.cache_options().0.elt_size_in_bytes()),
            default_cache: 4 << 30,
        };
        let blocks = budget.blocks(&config, spec)?;
        // Host memory is taken as it is touched, so the prefix cache is kept small.
        let (capacity, bytes_held) = (self.capacity(blocks, 4096 / BLOCK, prefill_tokens), memory::host_bytes_held);
        let Some(kernels) = kernels else {
            let model = self.model(Plain { config, options: (Kind::Float, Device::Cpu) }, &weights, blocks)?;
            return self.eager(Eager { model, capacity, bytes_held }, KernelLevel::Plain);
        };

        self.user.check(KernelLevel::Fused, || twins::check_kernels(&kernels, &config))?;
        self.info.instructions = Some(kernels.isa().name().into());
        self.lap("kernels");
        let model = self.model(kernels, &weights, blocks)?;
        self.eager(Eager { model, capacity, bytes_held }, KernelLevel::Fused)
    }
}
