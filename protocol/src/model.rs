//! A model's `config.json`, checked. The runtime reads it too, so that it refuses a model before downloading it.

mod rope;

pub use rope::RopeScaling;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::DType;

#[derive(Clone, Debug, PartialEq)]
pub struct ModelConfig {
    pub vocab: usize,
    pub hidden: usize,
    pub ffn: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// One entry for each layer: how many positions it sees, if not all of them.
    pub windows: Vec<Option<usize>>,
    pub context: usize,
    pub norm_eps: f64,
    pub rope_theta: f64,
    pub rope_scaling: RopeScaling,
    pub tied_embeddings: bool,
    pub qkv_bias: bool,
    pub out_bias: bool,
    pub mlp_bias: bool,
    pub qk_norm: bool,
    /// What the checkpoint says it was trained in, or `Auto`.
    pub dtype: DType,
}

#[derive(Deserialize)]
struct Raw {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    max_position_embeddings: usize,
    hidden_act: Option<String>,
    rms_norm_eps: Option<f64>,
    rope_theta: Option<f64>,
    partial_rotary_factor: Option<f64>,
    rope_scaling: Option<Map<String, Value>>,
    rope_parameters: Option<Map<String, Value>>,
    tie_word_embeddings: Option<bool>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    sliding_window: Option<usize>,
    use_sliding_window: Option<bool>,
    max_window_layers: Option<usize>,
    layer_types: Option<Vec<String>>,
    dtype: Option<String>,
    torch_dtype: Option<String>,
}

const FAMILIES: [(&str, &str); 4] = [
    ("llama", "LlamaForCausalLM"),
    ("mistral", "MistralForCausalLM"),
    ("qwen2", "Qwen2ForCausalLM"),
    ("qwen3", "Qwen3ForCausalLM"),
];

impl ModelConfig {
    /// Defaults are transformers' own. The error names the field that is wrong or unsupported.
    pub fn parse(json: &Value) -> Result<Self, String> {
        let family = family(json)?;
        let raw: Raw = serde_path_to_error::deserialize(json).map_err(|error| error.to_string())?;
        if let Some(act) = raw.hidden_act.as_deref().filter(|act| !["silu", "swish"].contains(act)) {
            return Err(format!("hidden_act {act:?} is not supported, only \"silu\""));
        }
        let heads = raw.num_attention_heads;
        let derived = if family == "qwen3" { 128 } else { raw.hidden_size / heads.max(1) };
        let (kv_heads, head_dim) = (raw.num_key_value_heads.unwrap_or(heads), raw.head_dim.unwrap_or(derived));
        for (name, size, unit, most) in [
            ("vocab_size", raw.vocab_size, 1, 1 << 24),
            ("hidden_size", raw.hidden_size, 1, 1 << 20),
            ("intermediate_size", raw.intermediate_size, 1, 1 << 20),
            ("num_hidden_layers", raw.num_hidden_layers, 1, 1 << 12),
            ("num_key_value_heads", kv_heads, 1, 1 << 12),
            ("num_attention_heads", heads, kv_heads, 1 << 12),
            ("head_dim", head_dim, 2, 1 << 10),
            ("max_position_embeddings", raw.max_position_embeddings, 1, 1 << 30),
        ] {
            if size == 0 || size > most || size % unit != 0 {
                return Err(format!("{name} is {size}, but must be a multiple of {unit} from {unit} to {most}"));
            }
        }
        let (rope_theta, rope_scaling) = rope::read(&raw, head_dim)?;
        let attention_bias = raw.attention_bias == Some(true) && ["llama", "qwen3"].contains(&family);
        Ok(Self {
            vocab: raw.vocab_size,
            hidden: raw.hidden_size,
            ffn: raw.intermediate_size,
            heads,
            kv_heads,
            head_dim,
            windows: windows(&raw, family, json.get("sliding_window").is_some())?,
            context: raw.max_position_embeddings,
            norm_eps: raw.rms_norm_eps.unwrap_or(1e-6),
            rope_theta,
            rope_scaling,
            tied_embeddings: raw.tie_word_embeddings == Some(true),
            qkv_bias: attention_bias || family == "qwen2",
            out_bias: attention_bias,
            mlp_bias: raw.mlp_bias == Some(true) && family == "llama",
            qk_norm: family == "qwen3",
            dtype: raw.dtype.or(raw.torch_dtype).and_then(|name| name.parse().ok()).unwrap_or(DType::Auto),
        })
    }

    /// YaRN stretches a model past the context that its config states, for an operator who asks for that.
    pub fn longest_context(&self) -> usize {
        match self.rope_scaling {
            RopeScaling::Yarn { factor, original_context, .. } => {
                self.context.max((factor * original_context) as usize)
            }
            _ => self.context,
        }
    }

    pub fn layers(&self) -> usize {
        self.windows.len()
    }

    pub fn parameters(&self) -> usize {
        let attention = 2 * (self.heads + self.kv_heads) * self.head_dim;
        let tables = if self.tied_embeddings { 1 } else { 2 };
        self.hidden * (self.layers() * (attention + 3 * self.ffn) + tables * self.vocab)
    }

    /// The numbers that one token leaves in the KV cache.
    pub fn kv_width(&self) -> usize {
        2 * self.layers() * self.kv_heads * self.head_dim
    }
}

/// Replaces fields of a `config.json`, as vLLM's `--hf-overrides` does.
pub fn apply_overrides(config: &mut Value, overrides: &Map<String, Value>) {
    if let Some(config) = config.as_object_mut().filter(|_| !overrides.is_empty()) {
        rope::make_way_for(overrides, config);
        config.extend(overrides.clone());
    }
}

fn family(json: &Value) -> Result<&'static str, String> {
    let given = &json["model_type"];
    let Some(&(family, architecture)) = FAMILIES.iter().find(|(family, _)| given == family) else {
        return Err(format!("model_type {given} is not supported, only llama, mistral, qwen2 and qwen3"));
    };
    let architectures = &json["architectures"];
    if architectures.as_array().is_some_and(|names| !names.iter().any(|name| name == architecture)) {
        return Err(format!("architectures {architectures} is not supported, only {architecture}"));
    }
    if !json["quantization_config"].is_null() {
        return Err("quantization_config is not supported: use the model's unquantised weights".into());
    }
    Ok(family)
}

fn windows(raw: &Raw, family: &str, window_is_given: bool) -> Result<Vec<Option<usize>>, String> {
    // An absent window is 4,096 to transformers, and a null one is none.
    let window = if window_is_given { raw.sliding_window } else { Some(4096) };
    let window_of = |layer: usize| match (family, raw.layer_types.as_ref()) {
        ("llama", _) => Ok(None),
        ("mistral", None) => Ok(window),
        (_, None) => {
            Ok(window.filter(|_| raw.use_sliding_window == Some(true) && layer >= raw.max_window_layers.unwrap_or(28)))
        }
        (_, Some(types)) => match types.get(layer).map(String::as_str) {
            Some("full_attention") => Ok(None),
            Some("sliding_attention") => Ok(window),
            other => {
                Err(format!("layer_types has {:?} for layer {layer}, which is not supported", other.unwrap_or("")))
            }
        },
    };
    let windows = (0..raw.num_hidden_layers).map(window_of).collect::<Result<Vec<_>, _>>()?;
    if windows.contains(&Some(0)) { Err("sliding_window must be positive or null".into()) } else { Ok(windows) }
}

#[cfg(test)]
mod tests;
