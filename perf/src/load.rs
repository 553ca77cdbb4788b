//! Load from a fixed number of streams, each starting its next request when the last one ends, or at a fixed rate.

use std::{
    hash::{BuildHasher, RandomState},
    num::NonZeroUsize,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures_util::{StreamExt, stream};
use lastword_protocol::mix;
use serde::Serialize;
use serde_json::json;

use crate::{
    client::{Client, Exchange},
    stats::{Percentiles, write_json},
};

/// Measure tokens a second, time to first token and the gap between tokens
#[derive(clap::Args)]
pub struct Args {
    /// Any OpenAI-compatible server
    #[arg(long, default_value = "http://127.0.0.1:8000")]
    url: String,
    /// [default: the first that the server lists]
    #[arg(long)]
    model: Option<String>,
    #[arg(long, env = "OPENAI_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// Requests at a time
    #[arg(long, default_value = "1")]
    streams: NonZeroUsize,
    /// Start this many a second, whether or not earlier ones have ended, in place of --streams
    #[arg(long, requires = "requests", conflicts_with = "streams", value_parser = clap::value_parser!(u32).range(1..=100_000))]
    rate: Option<u32>,
    /// [default: as many as there are streams]
    #[arg(long)]
    requests: Option<usize>,
    /// Prompts are random token ids, so that every server computes the same number and finds none cached
    #[arg(long, default_value_t = 128)]
    prompt_tokens: usize,
    /// Give the first request a prompt of this length instead, as one long conversation in a batch of short ones
    #[arg(long, value_name = "N")]
    first_prompt_tokens: Option<usize>,
    /// How many tokens of a prompt are the same in every request, and in every run with this --seed
    #[arg(long, default_value_t = 0)]
    shared_prefix: usize,
    #[arg(long, default_value_t = 0)]
    seed: u64,
    #[arg(long, default_value_t = 128)]
    max_tokens: usize,
    #[arg(long, default_value_t = 0.0)]
    temperature: f64,
    #[arg(long, default_value_t = 1.0)]
    top_p: f64,
    /// Also write the figures to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
}

#[derive(Serialize)]
struct Report {
    requests: usize,
    failed: usize,
    /// Of the failed, those that got 429.
    refused: usize,
    output_tokens: usize,
    seconds: f64,
    /// Output tokens over the whole time, prefill included.
    tokens_per_second: f64,
    first_token_ms: Percentiles,
    token_gap_ms: Percentiles,
    /// From when the last answer began until the first ended, so in steps that decode every request. A median gap
    /// would not do: tokens that arrive in bursts make it nearly zero.
    full_batch_events_per_second: Option<f64>,
}

pub async fn run(args: Args) -> Result<bool> {
    let client = Client::new(&args.url, args.api_key.clone(), true, Duration::from_secs(600))?;
    let model = match &args.model {
        Some(model) => model.clone(),
        None => client.model().await?,
    };
    let run = RandomState::new();
    let body = |request: usize| {
        let source = |at| if at < args.shared_prefix { args.seed } else { run.hash_one(request) };
        let length = args.first_prompt_tokens.filter(|_| request == 0).unwrap_or(args.prompt_tokens);
        // Ids that every vocabulary has, the stand-in's too.
        let prompt: Vec<_> = (0..length).map(|at| 50 + mix(mix(source(at)) ^ at as u64) % 250).collect();
        json!({
            "model": model, "prompt": prompt, "max_tokens": args.max_tokens,
            "temperature": args.temperature, "top_p": args.top_p, "ignore_eos": true,
            // So that a token which is part of a character gets a chunk too.
            "return_token_ids": true,
            "stream": true, "stream_options": {"include_usage": true},
        })
    };
    let (started, requests) = (Instant::now(), args.requests.unwrap_or(args.streams.get()));
    let exchanges = stream::iter(0..requests).map(async |request| {
        if let Some(rate) = args.rate {
            tokio::time::sleep_until((started + Duration::from_secs(request as u64) / rate).into()).await;
        }
        client.stream(&body(request)).await
    });
    let at_once = if args.rate.is_some() { usize::MAX } else { args.streams.get() };
    let exchanges: Vec<_> = exchanges.buffer_unordered(at_once).collect().await;
    let seconds = started.elapsed().as_secs_f64();

    let whole = || exchanges.iter().filter(|exchange| exchange.end.fault().is_none());
    let output_tokens = whole().map(|exchange| exchange.tokens.unwrap_or(exchange.arrivals.len())).sum();
    let all_begun = whole().filter_map(|exchange| exchange.arrivals.first()).max();
    let first_ended = whole().filter_map(|exchange| exchange.arrivals.last()).min();
    let full_batch = all_begun.zip(first_ended).filter(|(from, to)| from < to).map(|(from, to)| {
        let events = whole().flat_map(|exchange| &exchange.arrivals).filter(|&at| from < at && at <= to);
        events.count() as f64 / (*to - *from).as_secs_f64()
    });
    let report = Report {
        requests,
        failed: requests - whole().count(),
        refused: exchanges.iter().filter(|exchange| matches!(exchange.end, crate::client::End::Status(429, _))).count(),
        output_tokens,
        seconds,
        tokens_per_second: output_tokens as f64 / seconds,
        first_token_ms: whole().filter_map(Exchange::first_token).collect(),
        token_gap_ms: whole().flat_map(Exchange::gaps).collect(),
        full_batch_events_per_second: full_batch,
    };
    let pace = args.rate.map_or(format!("{} streams", args.streams), |rate| format!("{rate} a second"));
    println!("requests     {requests} at {pace}, {} failed", report.failed);
    println!("throughput   {:.1} tokens/s ({output_tokens} in {seconds:.2} s)", report.tokens_per_second);
    println!("first token  {}", report.first_token_ms);
    println!("token gap    {}", report.token_gap_ms);
    if let Some(fault) = exchanges.iter().find_map(|exchange| exchange.end.fault()) {
        eprintln!("the first failure: {fault}");
    }
    write_json(args.json.as_deref(), &report)?;
    Ok(report.failed == 0)
}
