//! The one forward pass that every family and every device shares.

use std::f64::consts::TAU;

use anyhow::Result;
use lastword_protocol::model::{ModelConfig, RopeScaling};
use tch::{Device, Kind, Tensor};

use crate::{
    batch::Batch,
    kernels::{Activations, Kernels, KvCache, Rope},
    weights::Weights,
};

pub struct Model<K: Kernels> {
    pub kernels: K,
    pub config: ModelConfig,
    embedding: K::Matrix,
    layers: Vec<Layer<K>>,
    norm: K::Rows,
    /// `None` when it is the embedding table.
    head: Option<K::Matrix>,
    rope: K::Rows,
    pub caches: Vec<KvCache>,
}

struct Layer<K: Kernels> {
    attention_norm: K::Rows,
    qkv: Linear<K>,
    qk_norms: Option<(K::Rows, K::Rows)>,
    out: Linear<K>,
    mlp_norm: K::Rows,
    gate_up: Linear<K>,
    down: Linear<K>,
}

struct Linear<K: Kernels> {
    weights: K::Matrix,
    bias: Option<K::Rows>,
}

impl<K: Kernels> Model<K> {
    /// Returns the logits of the batch's wanted rows.
    pub fn forward(&self, batch: &Batch, plan: &K::Plan) -> K::Rows {
        let kernels = &self.kernels;
        let linear = |x: &K::Rows, linear: &Linear<K>| {
            let mut y = kernels.linear(x, &linear.weights);
            if let Some(bias) = &linear.bias {
                y.add_to_each(bias);
            }
            y
        };
        let head = |x: K::Rows| kernels.linear(&x, self.head.as_ref().unwrap_or(&self.embedding));
        let mut delta = kernels.embed(&self.embedding, batch);
        let mut residual = delta.zeroed_like();
        for (index, (layer, cache)) in self.layers.iter().zip(&self.caches).enumerate() {
            let x = kernels.add_norm(&mut residual, &delta, &layer.attention_norm);
            let rope = Rope { table: &self.rope, norms: layer.qk_norms.as_ref() };
            let q = kernels.rope_store(&linear(&x, &layer.qkv), rope, cache, batch);
            // Once the last keys and values are stored, only the rows that need logits have work left.
            let is_last = index + 1 == self.layers.len();
            if is_last && batch.layout.wanted.is_empty() {
                return head(x.wanted(batch));
            }
            let mut attended = kernels.attend(&q, cache, self.config.windows[index], batch, plan);
            if is_last {
                (attended, residual) = (attended.wanted(batch), residual.wanted(batch));
            }
            delta = linear(&attended, &layer.out);
            let x = kernels.add_norm(&mut residual, &delta, &layer.mlp_norm);
            delta = linear(&kernels.silu_mul(&linear(&x, &layer.gate_up)), &layer.down);
        }
        head(kernels.add_norm(&mut residual, &delta, &self.norm))
    }

    /// `context` is the longest sequence, and `slots` the size of the KV cache in tokens.
    pub fn load(kernels: K, config: &ModelConfig, weights: &Weights, context: usize, slots: usize) -> Result<Self> {
        let &ModelConfig { vocab, hidden, ffn, head_dim, .. } = config;
        let (q, kv) = (config.heads * head_dim, config.kv_heads * head_dim);
        let (kind, device) = kernels.options();
        let vectors = |parts: &[_]| weights.get(parts, (kind, device)).map(K::Rows::from_tensor);
        let vector = |name: &str, size| vectors(&[(name.into(), vec![size])]);
        let matrix = |parts: &[_]| anyhow::Ok(kernels.matrix(weights.get(parts, kernels.weight_options())?));
        let table = |name: &str| matrix(&[(name.into(), vec![vocab, hidden])]);
        let layer = |index| {
            let norm = |name: &str, size| vector(&format!("model.layers.{index}.{name}.weight"), size);
            // Projections of the same input are joined, so that they are one product.
            let linear = |parts: &[(&str, usize)], inputs, biased: bool| {
                let (mut matrices, mut biases) = (Vec::new(), Vec::new());
                for &(name, outputs) in parts {
                    matrices.push((format!("model.layers.{index}.{name}_proj.weight"), vec![outputs, inputs]));
                    biases.push((format!("model.layers.{index}.{name}_proj.bias"), vec![outputs]));
                }
                let bias = biased.then(|| vectors(&biases)).transpose()?;
                anyhow::Ok(Linear { weights: matrix(&matrices)?, bias })
            };
            let qk_norms = || anyhow::Ok((norm("self_attn.q_norm", head_dim)?, norm("self_attn.k_norm", head_dim)?));
            anyhow::Ok(Layer {
                attention_norm: norm("input_layernorm", hidden)?,
                qkv: linear(&[("self_attn.q", q), ("self_attn.k", kv), ("self_attn.v", kv)], hidden, config.qkv_bias)?,
                qk_norms: config.qk_norm.then(qk_norms).transpose()?,
                out: linear(&[("self_attn.o", hidden)], q, config.out_bias)?,
                mlp_norm: norm("post_attention_layernorm", hidden)?,
                gate_up: linear(&[("mlp.gate", ffn), ("mlp.up", ffn)], hidden, config.mlp_bias)?,
                down: linear(&[("mlp.down", hidden)], ffn, config.mlp_bias)?,
            })
        };
        Ok(Self {
            embedding: table("model.embed_tokens.weight")?,
            head: (!config.tied_embeddings).then(|| table("lm_head.weight")).transpose()?,
            layers: (0..config.layers()).map(layer).collect::<Result<_>>()?,
            norm: vector("model.norm.weight", hidden)?,
            rope: K::Rows::from_tensor(rope_table(config, context).to_device(device)),
            caches: config
                .windows
                .iter()
                .map(|_| KvCache::new(config, slots, kernels.cache_options()))
                .collect::<Result<_>>()?,
            config: config.clone(),
            kernels,
        })
    }
}

/// In float32 as transformers has it: the rounding of large angles is part of what a model was trained with.
pub fn rope_table(config: &ModelConfig, context: usize) -> Tensor {
    let rate = |pair: usize| {
        let rate = 1.0 / (config.rope_theta as f32).powf(2.0 * pair as f32 / config.head_dim as f32);
        match config.rope_scaling {
            RopeScaling::None => rate,
            RopeScaling::Linear { factor } => rate / factor as f32,
            RopeScaling::Llama3 { factor, low, high, original_context } => {
                let turns = original_context * f64::from(rate) / TAU;
                let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
                (f64::from(rate) * ((1.0 - kept) / factor + kept)) as f32
            }
            RopeScaling::Yarn { factor, ramp: (low, high), .. } => {
                let stretched = ((pair as f64 - low) / (high - low)).clamp(0.0, 1.0);
                (f64::from(rate) * (stretched / factor + 1.0 - stretched)) as f32
            }
        }
    };
    let rates = Tensor::from_slice(&(0..config.head_dim / 2).map(rate).collect::<Vec<_>>());
    let angles = Tensor::arange(context as i64, (Kind::Float, Device::Cpu)).outer(&rates);
    let table = Tensor::cat(&[angles.cos(), angles.sin()], 1);
    match config.rope_scaling {
        RopeScaling::Yarn { attention_factor, .. } => table * attention_factor,
        _ => table,
    }
}
