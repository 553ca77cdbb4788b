//! Sends chats of a given size, and reads their answers as cheaply as it can, so that a router is what is measured.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use memchr::memmem;
use serde::Serialize;
use serde_json::json;

use crate::{
    engine::{MODEL, age_of},
    stats::{Percentiles, write_json},
};

/// With the quotes and line ends that JSON must escape, about as often as code has them.
const CODE: &str =
    "def read(path):\n    with open(path, \"rb\") as file:\n        return parse(file.read())  # naïve\n\n";
const BYTES_OF_A_TURN: usize = 4000;
/// Enough to hold a stream's last chunks.
const TAIL_BYTES: usize = 1024;

/// Send chats, for the benchmark of routers
#[derive(clap::Args)]
pub struct Args {
    #[arg(long)]
    url: String,
    /// Requests at a time
    #[arg(long)]
    streams: usize,
    #[arg(long)]
    requests: usize,
    /// The least time from one request's start to the next one's
    #[arg(long, default_value_t = 0)]
    gap_us: u64,
    /// About how large a body is. A large one is a coding agent's history
    #[arg(long, default_value_t = 0)]
    bytes: usize,
    #[arg(long)]
    max_tokens: usize,
    #[arg(long, default_value_t = 0)]
    step_ms: u64,
    /// Ask for no stream
    #[arg(long)]
    whole: bool,
    #[arg(long)]
    json: PathBuf,
}

#[derive(Serialize)]
struct Report {
    seconds: f64,
    first_token_ms: Percentiles,
    /// From the engine to here.
    token_delay_ms: Percentiles,
}

pub async fn run(args: Args) -> Result<bool> {
    let (client, body) = (reqwest::Client::builder().no_proxy().build()?, body(&args));
    let (url, began) = (format!("{}/v1/chat/completions", args.url), Instant::now());
    let ask = async |at: usize| {
        if args.gap_us > 0 {
            tokio::time::sleep_until((began + Duration::from_micros(args.gap_us * at as u64)).into()).await;
        }
        read(client.post(&url).header("content-type", "application/json").body(body.clone()), args.whole).await
    };
    let answers: Vec<_> = stream::iter(0..args.requests).map(ask).buffer_unordered(args.streams).collect().await;
    let seconds = began.elapsed().as_secs_f64();
    let (firsts, delays): (Vec<_>, Vec<_>) = answers.into_iter().collect::<Result<_>>()?;
    let (first_token_ms, token_delay_ms) = (firsts.into_iter().collect(), delays.into_iter().flatten().collect());
    write_json(Some(&args.json), &Report { seconds, first_token_ms, token_delay_ms })?;
    Ok(true)
}

fn body(args: &Args) -> Bytes {
    let mut messages = vec![json!({"role": "user", "content": "Why does the test of the parser fail?"})];
    for turn in 0..args.bytes / BYTES_OF_A_TURN {
        let function = json!({"name": "read", "arguments": json!({"path": format!("src/{turn}.py")}).to_string()});
        let call = json!({"id": format!("call_{turn}"), "type": "function", "function": function});
        messages.push(json!({"role": "assistant", "content": "I will read the next file.", "tool_calls": [call]}));
        messages.push(json!({"role": "tool", "tool_call_id": format!("call_{turn}"), "content": CODE.repeat(38)}));
    }
    let (stream, max_tokens, step_ms) = (!args.whole, args.max_tokens, args.step_ms);
    let body =
        json!({"model": MODEL, "messages": messages, "stream": stream, "max_tokens": max_tokens, "step_ms": step_ms});
    body.to_string().into()
}

/// The time to the first token, and the delay of the last token of each later read.
async fn read(request: reqwest::RequestBuilder, is_whole: bool) -> Result<(Duration, Vec<Duration>)> {
    let (sent, word) = (Instant::now(), memmem::FinderRev::new(b"\"content\":\" w"));
    let mut response = request.send().await?.error_for_status()?;
    let (mut first, mut delays, mut tail) = (None, Vec::new(), Vec::new());
    while let Some(bytes) = response.chunk().await? {
        if let Some(at) = word.rfind(&bytes) {
            let digits = bytes[at + word.needle().len()..].split(|it| *it == b'"').next().unwrap_or_default();
            let id = str::from_utf8(digits).ok().and_then(|it| it.parse().ok());
            delays.extend(id.filter(|_| first.is_some()).map(age_of));
            first = first.or(Some(sent.elapsed()));
        }
        tail.drain(..tail.len().saturating_sub(TAIL_BYTES));
        tail.extend_from_slice(&bytes[bytes.len().saturating_sub(TAIL_BYTES)..]);
    }
    let has_ended = memmem::find(&tail, b"\"length\"").is_some() && (is_whole || tail.ends_with(b"[DONE]\n\n"));
    ensure!(has_ended, "an answer was cut: {}", String::from_utf8_lossy(&tail));
    Ok((first.unwrap_or_default(), delays))
}
