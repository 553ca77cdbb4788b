//! What the tests of several modules share.

use lastword_protocol::{
    DType,
    model::{ModelConfig, RopeScaling},
};

use crate::shim;

/// libtorch has one random generator and one count of its memory, so tests that use tensors must not interleave.
static GENERATOR: std::sync::Mutex<()> = std::sync::Mutex::new(());

pub fn seeded() -> impl Drop {
    let guard = GENERATOR.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    tch::manual_seed(1);
    guard
}

pub fn shape(hidden: usize, ffn: usize, heads: usize, kv_heads: usize, head_dim: usize) -> ModelConfig {
    ModelConfig {
        vocab: 333,
        hidden,
        ffn,
        heads,
        kv_heads,
        head_dim,
        windows: vec![None, Some(19)],
        context: 256,
        norm_eps: 1e-5,
        rope_theta: 1e4,
        rope_scaling: RopeScaling::None,
        tied_embeddings: false,
        qkv_bias: true,
        out_bias: false,
        mlp_bias: false,
        qk_norm: heads % 2 == 1,
        dtype: DType::Auto,
    }
}

/// The most bytes of tensors that `work` adds at any moment.
pub fn peak_bytes<T>(work: impl FnOnce() -> T) -> usize {
    let before = shim::lw_host_bytes_held();
    shim::lw_host_take_peak();
    work();
    (shim::lw_host_take_peak() - before) as usize
}
