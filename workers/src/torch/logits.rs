//! `lastword-worker logits`: prints a model's logits for token ids, to compare with another implementation.

use std::{io, path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use lastword_protocol::{DType, Device, KernelLevel, LoadSpec, Quantization, Token, WorkerInfo};
use lastword_worker::{
    BLOCK,
    backend::{Chunk, Input},
    sampler::Draw,
};

use crate::{
    cuda::Gpu,
    eager::Inspect,
    load::{self, User},
};

/// Read `[[token ids], ...]` from standard input, and print their logits as `[sequence][token][vocabulary]`
#[derive(clap::Args)]
pub struct Args {
    /// A folder with config.json and safetensors
    #[arg(long)]
    model: PathBuf,
    #[arg(long, default_value = "cpu", value_parser = ["cpu", "cuda"])]
    device: String,
    #[arg(long, default_value = "auto")]
    dtype: DType,
    /// Quantise as `lastword serve --quantization int8` does
    #[arg(long)]
    int8: bool,
    /// fused runs without CUDA graphs. A check that fails is an error here, and no step down
    #[arg(long, default_value = "auto", value_parser = ["auto", "fused", "plain"])]
    kernels: String,
    /// Give the KV cache a server's default share of memory, and not just what the sequences need
    #[arg(long)]
    whole_cache: bool,
    /// Prefill this many tokens of each sequence in a step
    #[arg(long, default_value = "512")]
    chunk: std::num::NonZeroUsize,
    /// Run this many last tokens as decode steps, and print the logits after each
    #[arg(long, default_value_t = 1)]
    last: usize,
}

pub fn run<G: Gpu>(args: &Args) -> Result<()> {
    let sequences: Vec<Vec<Token>> = serde_json::from_reader(io::stdin().lock())?;
    let path = args.model.join("config.json");
    let config = std::fs::read_to_string(&path).with_context(|| path.display().to_string())?;
    let vocab = load::parse_config(&config)?.vocab;
    ensure!(!sequences.is_empty() && sequences.iter().all(|tokens| tokens.len() >= args.last), "too few tokens");
    ensure!(sequences.iter().flatten().all(|&token| (token as usize) < vocab), "a token is not in the vocabulary");
    let longest = sequences.iter().map(Vec::len).fold(BLOCK, usize::max).next_multiple_of(BLOCK);
    let spec = LoadSpec {
        model: String::new(),
        folder: args.model.clone(),
        config,
        device: if args.device == "cuda" { Device::Cuda(0) } else { Device::Cpu },
        dtype: args.dtype,
        quantization: args.int8.then_some(Quantization::Int8),
        dummy_weights: false,
        max_model_len: longest,
        max_num_seqs: sequences.len(),
        max_batched_tokens: None,
        kv_cache_tokens: (!args.whole_cache).then_some(longest * sequences.len()),
        prefix_cache: false,
        kv_cache_dir: None,
        speculative_tokens: 0,
        kernels: match args.kernels.as_str() {
            "plain" => KernelLevel::Plain,
            "fused" => KernelLevel::Fused,
            _ => KernelLevel::Graphs,
        },
        gpu_memory_utilization: if args.whole_cache { 0.9 } else { 1.0 },
        sharers: 1,
        threads: None,
        heartbeat: Duration::MAX,
    };
    load::load::<G>(&spec, Printer { args, sequences, blocks_each: longest / BLOCK })
}

struct Printer<'a> {
    args: &'a Args,
    sequences: Vec<Vec<Token>>,
    blocks_each: usize,
}

impl User for Printer<'_> {
    fn check<T>(&self, _: KernelLevel, check: impl FnOnce() -> Result<T>) -> Result<T> {
        check()
    }

    fn with(self, mut backend: impl Inspect, info: WorkerInfo) -> Result<()> {
        if let Some(reason) = info.step_down {
            eprintln!("the plain kernels are used: {reason}");
        }
        let (count, last, step) = (self.sequences.len(), self.args.last, self.args.chunk.get());
        // Interleaved, as a busy server's would be, and at the end of the cache, where an offset overflows first.
        let first =
            backend.capacity().blocks.checked_sub(count * self.blocks_each).context("the sequences do not fit")?;
        let table = |seq| (0..self.blocks_each).map(|at| (first + at * count + seq) as u32).collect();
        let tables: Vec<Vec<u32>> = (0..count).map(table).collect();
        let chunk = |seq: usize, position: usize, end: usize, draws| Chunk {
            input: Input::Tokens(&self.sequences[seq][position..end]),
            position,
            blocks: &tables[seq],
            draws,
        };
        let prompt = |seq: usize| self.sequences[seq].len() - last;
        for start in (0..(0..count).map(prompt).fold(0, usize::max)).step_by(step) {
            let unfinished = (0..count).filter(|&seq| start < prompt(seq));
            let mut chunks: Vec<_> =
                unfinished.map(|seq| chunk(seq, start, prompt(seq).min(start + step), Vec::new())).collect();
            chunks.sort_by_key(Chunk::token_count);
            drop(backend.logits(&chunks));
        }
        let mut logits = vec![Vec::new(); count];
        for offset in 0..last {
            let decode = |seq| chunk(seq, prompt(seq) + offset, prompt(seq) + offset + 1, vec![Draw::greedy()]);
            let rows = backend.logits(&(0..count).map(decode).collect::<Vec<_>>()).to_device(tch::Device::Cpu);
            logits.iter_mut().zip(Vec::<Vec<f32>>::try_from(rows)?).for_each(|(all, row)| all.push(row));
        }
        Ok(serde_json::to_writer(io::BufWriter::new(io::stdout().lock()), &logits)?)
    }
}
