//! Decides how large the KV cache is, and refuses a model that does not fit, before anything is loaded.

use anyhow::{Result, ensure};
use lastword_protocol::{LoadSpec, model::ModelConfig};
use lastword_worker::{BLOCK, backend::logit_rows};
use sysinfo::{MemoryRefreshKind, RefreshKind, System};

use crate::shim;

const GIB: f64 = (1 << 30) as f64;
/// A slot's number is an `i32`, and a GPU has one block more than it offers.
const MAX_BLOCKS: usize = i32::MAX as usize / BLOCK - 1;

pub struct Budget {
    /// What this worker may use in all.
    pub bytes: usize,
    /// What it needs beside weights and cache: activations, logits, libraries.
    pub working: usize,
    pub weights: usize,
    /// Bytes in each number of the cache.
    pub cache_size: usize,
    /// The most that the cache takes unless it is asked to, or needs to for one whole sequence.
    pub default_cache: usize,
}

impl Budget {
    pub fn blocks(&self, config: &ModelConfig, spec: &LoadSpec) -> Result<usize> {
        let gib = |bytes: usize| format!("{:.2} GiB", bytes as f64 / GIB);
        let rope_table = spec.max_model_len * config.head_dim * size_of::<f32>();
        let weights = self.weights.saturating_add(rope_table);
        let device = spec.device;
        let room = self.bytes.saturating_sub(weights.saturating_add(self.working));
        let (needs, has) = (gib(weights.saturating_add(self.working)), gib(self.bytes));
        ensure!(
            room > 0,
            "the model does not fit on {device}: it needs {needs} of memory, and this worker has {has}. To split it over GPUs, run vLLM under `lastword wrap`"
        );

        let block = BLOCK * config.kv_width() * self.cache_size;
        let (fits, one_sequence) = ((room / block).min(MAX_BLOCKS), spec.max_model_len.div_ceil(BLOCK));
        let (flag, least) = match spec.kv_cache_tokens {
            Some(tokens) => ("--kv-cache-tokens", tokens.div_ceil(BLOCK)),
            None => ("--max-model-len", one_sequence),
        };
        ensure!(
            least <= fits,
            "the KV cache does not fit on {device}: {} tokens need {} of memory, and {} is left; set {flag} to {} or less",
            least * BLOCK,
            gib(least.saturating_mul(block)),
            gib(room),
            fits * BLOCK,
        );
        let default = (self.default_cache / block).clamp(one_sequence, fits.max(one_sequence));
        Ok(if spec.kv_cache_tokens.is_some() { least } else { default })
    }
}

/// The machine's memory, or the container's limit.
pub fn host_bytes() -> usize {
    let system =
        System::new_with_specifics(RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()));
    system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory) as usize
}

/// The bytes of every live tensor on the CPU, whether or not its pages have been touched.
pub fn host_bytes_held() -> u64 {
    shim::lw_host_bytes_held()
}

/// Activations and logits for the largest step, with as much again for the allocator's slack.
pub fn step_bytes(config: &ModelConfig, max_seqs: usize, prefill_tokens: usize, size: usize) -> usize {
    let widest = 3 * config.ffn + 4 * config.hidden + 3 * config.heads * config.head_dim;
    let logits = logit_rows(max_seqs) * config.vocab * (size + size_of::<f32>());
    2 * ((prefill_tokens + logit_rows(max_seqs)) * widest * size + logits)
}
