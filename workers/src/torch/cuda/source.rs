//! The kernels' source for one model, and the share of a multiprocessor that each is planned to take.

use anyhow::{Result, ensure};
use lastword_protocol::model::ModelConfig;
use lastword_worker::BLOCK;
use tch::Kind;

use super::Card;

pub const ATTEND_THREADS: usize = 128;

/// `blocks` of up to `threads` must fit on a multiprocessor at once, which limits each thread's registers.
pub struct Bounds {
    pub kernel: &'static str,
    pub threads: usize,
    pub blocks: usize,
}

pub struct Source {
    pub text: String,
    pub kernels: Vec<Bounds>,
}

impl Source {
    /// The error says why the fused kernels cannot run this model on this card.
    pub fn new(config: &ModelConfig, kind: Kind, card: &Card) -> Result<Self> {
        let &ModelConfig { hidden, ffn, heads, kv_heads, head_dim, vocab, norm_eps, .. } = config;
        ensure!(kind != Kind::Float, "the fused kernels do not compute in float32");
        ensure!(kind == Kind::Half || card.is_ampere_or_later(), "{card} has no bfloat16 arithmetic");
        for (name, size) in [("hidden_size", hidden), ("intermediate_size", ffn), ("head_dim", head_dim)] {
            ensure!(size % 8 == 0, "{name} {size} is not a multiple of 8");
        }
        ensure!(head_dim <= 256, "head_dim {head_dim} is over 256");

        let kernels = [
            ("resolve_tokens", 128, 8),
            ("add_norm", 512, 2),
            ("rope_store", 128, 8),
            ("silu_mul", 128, 8),
            ("attend", ATTEND_THREADS, attend_blocks(head_dim)),
            ("merge_segments", 256, 4),
            ("sample", 1024, 1),
        ]
        .map(|(kernel, threads, blocks)| Bounds { kernel, threads, blocks });
        let sizes = [
            ("BF16", usize::from(kind == Kind::BFloat16)),
            ("HIDDEN", hidden),
            ("FFN", ffn),
            ("HEADS", heads),
            ("KV_HEADS", kv_heads),
            ("DIM", head_dim),
            ("VOCAB", vocab),
            ("BLOCK", BLOCK),
            ("ATTEND_THREADS", ATTEND_THREADS),
        ];
        let mut text = format!("#define EPS {norm_eps:e}f\n");
        for (name, size) in sizes {
            text += &format!("#define {name} {size}\n");
        }
        for Bounds { kernel, threads, blocks } in &kernels {
            text += &format!("#define {kernel}_BOUNDS __launch_bounds__({threads}, {blocks})\n");
        }
        text += concat!(
            include_str!("common.cu"),
            include_str!("forward.cu"),
            include_str!("attention.cu"),
            include_str!("sample.cu")
        );
        Ok(Self { text, kernels: kernels.into() })
    }
}

/// How many of `attend`'s blocks share a multiprocessor. Each of its warps keeps a whole page in registers.
pub fn attend_blocks(head_dim: usize) -> usize {
    match head_dim {
        ..=64 => 4,
        65..=128 => 3,
        _ => 2,
    }
}
