use std::{fmt, path::PathBuf, str::FromStr, time::Duration};

use serde::{Deserialize, Serialize};

/// What a worker is to load, and the limits it works within.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LoadSpec {
    /// The name that `sim` derives its logits from.
    pub model: String,
    pub folder: PathBuf,
    /// Its `config.json`, with the operator's overrides. Empty for `sim`.
    pub config: String,
    pub device: Device,
    pub dtype: DType,
    pub quantization: Option<Quantization>,
    pub dummy_weights: bool,
    pub max_model_len: usize,
    pub max_num_seqs: usize,
    pub max_batched_tokens: Option<usize>,
    pub kv_cache_tokens: Option<usize>,
    pub prefix_cache: bool,
    pub kv_cache_dir: Option<KvCacheDir>,
    /// The most tokens guessed for a sequence in one step.
    pub speculative_tokens: usize,
    /// The best that it may use.
    pub kernels: KernelLevel,
    pub gpu_memory_utilization: f64,
    /// How many workers, this one included, share its device's memory and cores.
    pub sharers: usize,
    pub threads: Option<usize>,
    /// How often to send `Alive` when there is nothing else to send.
    pub heartbeat: Duration,
}

/// Where prefixes are saved as a worker releases, for the next one to load.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KvCacheDir {
    pub path: PathBuf,
    pub max_bytes: u64,
    /// The model's fingerprint.
    pub model: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WorkerInfo {
    pub card: Option<String>,
    /// As `nvidia-smi -L` prints it.
    pub uuid: Option<String>,
    /// What it computes in, and with. `sim` has neither.
    pub dtype: Option<String>,
    pub kernels: Option<KernelLevel>,
    /// All that decides the bytes of a KV block, besides the model and the tokens.
    pub number_format: String,
    /// With a `KvCacheDir`. The fingerprint only samples the weights, and would miss a change to a few rows.
    pub weights_checksum: Option<u64>,
    /// What our CPU kernels run on.
    pub instructions: Option<String>,
    /// Why it could not even try the kernels that it was allowed.
    pub step_down: Option<String>,
    pub kv_cache_tokens: usize,
    /// Where the start's time went, part by part.
    pub load_times: Vec<(String, Duration)>,
}

/// How a worker runs the model, fastest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum KernelLevel {
    /// The fused kernels, replayed from CUDA graphs. On a CPU it means `Fused`.
    Graphs,
    /// Our own kernels, launched one by one.
    Fused,
    /// libtorch's operators.
    Plain,
}

impl KernelLevel {
    pub fn plainer(self) -> Option<Self> {
        match self {
            Self::Graphs => Some(Self::Fused),
            Self::Fused => Some(Self::Plain),
            Self::Plain => None,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Graphs => "graphs",
            Self::Fused => "fused",
            Self::Plain => "plain",
        }
    }
}

/// What `lastword-worker gpus --json` prints.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Gpus {
    /// The N of each `cuda:N`.
    pub usable: Vec<usize>,
    /// Why the driver, or any other card, cannot be used.
    pub problems: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Device {
    Cpu,
    Cuda(usize),
    /// The stand-in model, with the time that a step takes.
    Sim(Duration),
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => write!(f, "cpu"),
            Self::Cuda(index) => write!(f, "cuda:{index}"),
            Self::Sim(step) => write!(f, "sim:{step:?}"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DType {
    Auto,
    Float32,
    BFloat16,
    Float16,
}

impl FromStr for DType {
    type Err = String;

    /// Takes vLLM's other spellings too.
    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "float32" | "float" | "fp32" => Ok(Self::Float32),
            "bfloat16" | "bf16" => Ok(Self::BFloat16),
            "float16" | "half" | "fp16" => Ok(Self::Float16),
            _ => Err("expected auto, float32, bfloat16 or float16".into()),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Quantization {
    Int8,
}
