//! The flags of `lastword serve`.

use std::{num::NonZeroUsize, path::PathBuf, time::Duration};

use clap::{Args, ValueEnum};
use lastword_protocol::{DType, Device, KernelLevel};
use serde_json::{Map, Value};

use super::{
    Common, Devices, Trials,
    values::{at_least, count, devices, json_object, share, size},
};

/// A step of more rows than these and their token gets no guesses.
pub(super) const MAX_GUESSES: u8 = 31;
/// With the token before them, these fill two tiles of the matrix kernel.
const CPU_GUESSES: u8 = 11;

#[derive(Args)]
#[command(args_override_self = true)]
pub struct Serve {
    /// A Hugging Face model id or a folder. On sim, any name
    #[arg(long, value_name = "HUB_ID|DIR", default_value = "HuggingFaceTB/SmolLM2-360M-Instruct")]
    pub model: String,
    /// The same as --model, written as `vllm serve` takes it
    #[arg(value_name = "MODEL")]
    pub positional_model: Option<String>,
    /// The branch, tag or commit on the hub
    #[arg(long, value_name = "REV", default_value = "main")]
    pub revision: String,
    /// The hub's cache [default: that of Python's Hugging Face clients]
    #[arg(long, value_name = "DIR")]
    pub download_dir: Option<PathBuf>,
    /// The names that requests give as `model`. Responses have the first [default: --model]
    #[arg(long, value_name = "NAME...")]
    pub served_model_name: Vec<String>,
    /// The model's version in words, for status [default: its id and revision]
    #[arg(long, value_name = "TEXT")]
    pub model_label: Option<String>,
    /// Fields to replace in the model's config.json
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    pub hf_overrides: Vec<Map<String, Value>>,
    /// A Jinja template, or a file that has one [default: the model's]
    #[arg(long, value_name = "FILE|TEXT")]
    pub chat_template: Option<String>,
    /// Variables for the template, where a request's chat_template_kwargs do not set them
    #[arg(long, value_name = "JSON", value_parser = json_object)]
    pub default_chat_template_kwargs: Vec<Map<String, Value>>,
    /// How the model writes tool calls [default: as its template does]
    #[arg(long, value_name = "NAME", value_enum)]
    pub tool_call_parser: Option<ToolCallParser>,
    /// How the model marks its reasoning [default: as its template does]
    #[arg(long, value_name = "NAME", value_enum)]
    pub reasoning_parser: Option<ReasoningParser>,
    /// One worker for each: auto, or a list such as cpu,cpu or cuda:0,cuda:1 or sim:20ms
    #[arg(long, default_value = "auto", value_parser = devices)]
    pub devices: Devices,
    /// auto, float32, bfloat16 or float16
    #[arg(long, default_value = "auto")]
    pub dtype: DType,
    /// int8 rounds the weights to 8 bits as they are loaded, and keeps the KV cache in 16. Only on a CPU
    #[arg(long, short, value_enum, ignore_case = true, default_value_t = Quantization::None)]
    pub quantization: Quantization,
    /// dummy uses random weights
    #[arg(long, value_enum, default_value_t = LoadFormat::Auto)]
    pub load_format: LoadFormat,
    /// The most tokens in a prompt and its answer together [default: the model's context]
    #[arg(long, value_name = "N", value_parser = count)]
    pub max_model_len: Option<NonZeroUsize>,
    /// The most sequences on one worker
    #[arg(long, value_name = "N", default_value = "256", value_parser = count)]
    pub max_num_seqs: NonZeroUsize,
    /// The most prompt tokens in one step [default: 2048 on a GPU, by model size on a CPU]
    #[arg(long, value_name = "N", value_parser = count)]
    pub max_num_batched_tokens: Option<NonZeroUsize>,
    /// The most requests of one key's name that wait for a place; more get 429
    #[arg(long, value_name = "N", default_value_t = 1024)]
    pub max_queue: usize,
    /// Each worker's KV cache, in tokens [default: from free memory]
    #[arg(long, value_name = "N", value_parser = count)]
    pub kv_cache_tokens: Option<NonZeroUsize>,
    /// A folder where workers save their most used prefixes as they stop, and load them at start. It reveals prompts
    #[arg(long, value_name = "DIR")]
    pub kv_cache_dir: Option<PathBuf>,
    /// The most that the saved prefixes take, over all pods that share the folder
    #[arg(long, value_name = "SIZE", default_value = "1GiB", value_parser = size)]
    pub kv_cache_dir_size: usize,
    /// The share of a GPU's memory that its workers may take
    #[arg(long, alias = "device-memory-utilization", value_name = "SHARE", default_value = "0.9", value_parser = share)]
    pub gpu_memory_utilization: f64,
    /// Threads for each CPU worker [default: an equal share of the cores]
    #[arg(long, value_name = "N")]
    pub threads: Option<NonZeroUsize>,
    /// Compute every prompt afresh
    #[arg(long)]
    pub no_prefix_cache: bool,
    /// The most tokens guessed ahead from earlier text, which changes no answer. 0 is off [default: 11 on a CPU, else 0]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u8).range(..=MAX_GUESSES as i64))]
    pub speculative_tokens: Option<u8>,
    /// Launch lastword's kernels one by one, with no CUDA graphs
    #[arg(long)]
    pub enforce_eager: bool,
    /// Use libtorch's own operators in place of lastword's kernels
    #[arg(long)]
    pub plain_kernels: bool,
    /// A worker that is silent for this long is killed and restarted
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = at_least(Duration::from_millis(100)))]
    pub stall_timeout: Duration,
    #[command(flatten)]
    pub trials: Trials,
    #[command(flatten)]
    pub common: Common,
    /// The `lastword wrap` command that runs the same model with vLLM.
    #[arg(skip)]
    pub wrap_line: String,
    /// Flags of vLLM's that were given, and that change nothing here.
    #[arg(skip)]
    pub idle_flags: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LoadFormat {
    #[value(alias = "safetensors")]
    Auto,
    Dummy,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Quantization {
    None,
    Int8,
}

/// By vLLM's names.
#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum ToolCallParser {
    Hermes,
    #[value(alias = "llama4_json")]
    Llama3Json,
    Mistral,
    #[value(alias = "qwen3_xml")]
    Qwen3Coder,
    Functionary,
}

#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum ReasoningParser {
    Qwen3,
    DeepseekR1,
    Mistral,
}

impl Serve {
    /// Why these flags cannot be given together.
    pub fn conflict(&self) -> Option<&'static str> {
        if self.devices.0.iter().any(|device| matches!(device, Device::Sim(step) if *step >= self.stall_timeout)) {
            Some("a sim step must be shorter than --stall-timeout, or its worker is taken to be hung")
        } else if self.quantization == Quantization::Int8 && self.plain_kernels {
            Some("--quantization int8 needs lastword's own kernels, so it cannot go with --plain-kernels")
        } else if self.kv_cache_dir.is_some() && self.no_prefix_cache {
            Some("--kv-cache-dir saves the prefix cache, so it cannot go with --no-prefix-cache")
        } else {
            None
        }
    }

    pub fn guesses(&self, device: Device) -> usize {
        self.speculative_tokens.unwrap_or(if device == Device::Cpu { CPU_GUESSES } else { 0 }).into()
    }

    /// The best that workers may use.
    pub fn kernels(&self) -> KernelLevel {
        if self.plain_kernels {
            KernelLevel::Plain
        } else if self.enforce_eager {
            KernelLevel::Fused
        } else {
            KernelLevel::Graphs
        }
    }
}
