//! What becomes of those flags of `vllm serve` that are not also ours, and the `lastword wrap` line for the rest.

use std::time::Duration;

use clap::Command;

use super::{
    serve::MAX_GUESSES,
    words::{Flag, Takes},
};

pub enum Verdict {
    /// It is this flag of ours.
    Becomes(Flag),
    /// It asks for what this flag of ours gives when it is left out.
    Cancels(&'static str),
    /// It asks for what is done anyway, or tunes a part of vLLM that has no counterpart. No answer depends on it.
    Idle,
    /// What to do in its place.
    Advice(&'static str),
    NeedsVllm,
}

/// By their stems: vLLM takes each with `enable-` or `disable-`, and with `no-` before either.
const IDLE_SWITCHES: &[&str] = &[
    "async-scheduling",
    "auto-tool-choice",
    "cascade-attn",
    "chunked-prefill",
    "custom-all-reduce",
    "fastapi-docs",
    "frontend-multiprocessing",
    "hybrid-kv-cache-manager",
    "language-model-only",
    "log-requests",
    "log-stats",
    "prompt-tokens-details",
    "request-id-headers",
    "trust-remote-code",
    "use-tqdm-on-load",
    "uvicorn-access-log",
];

/// Each with the values for which it is idle. With none listed, it is for any.
const IDLE_VALUES: &[(&str, &[&str])] = &[
    ("--api-server-count", &[]),
    ("--block-size", &[]),
    ("--chat-template-content-format", &["auto", "string"]),
    ("--collect-detailed-traces", &[]),
    ("--config-format", &["auto", "hf"]),
    ("--cpu-offload-gb", &["0"]),
    ("--data-parallel-size", &["1"]),
    ("--disable-access-log-for-endpoints", &[]),
    ("--distributed-executor-backend", &["mp", "uni"]),
    ("--generation-config", &["auto"]),
    ("--kv-cache-dtype", &["auto"]),
    ("--logprobs-mode", &["raw_logprobs"]),
    ("--max-log-len", &[]),
    ("--max-logprobs", &["20"]),
    ("--model-impl", &["auto"]),
    ("--nnodes", &["1"]),
    ("--pipeline-parallel-size", &["1"]),
    ("--response-role", &["assistant"]),
    ("--runner", &["auto", "generate"]),
    ("--scheduling-policy", &["fcfs"]),
    ("--seed", &[]),
    ("--stream-interval", &[]),
    ("--swap-space", &[]),
    ("--task", &["auto", "generate"]),
    ("--tensor-parallel-size", &["1"]),
    ("--tokenizer-mode", &["auto", "hf"]),
    ("--uvicorn-log-level", &[]),
    ("-dp", &["1"]),
    ("-pp", &["1"]),
    ("-tp", &["1"]),
];

const ONLY_HTTP: &str = "lastword speaks only HTTP over TCP, under `wrap` too: leave it out, and call --port";
const FOR_EACH_GPU: &str = "leave it out: each GPU gets a copy of the model, and --devices chooses among them";
const ADVICE: &[(&str, &str)] = &[
    ("--data-parallel-size", FOR_EACH_GPU),
    ("--grpc", ONLY_HTTP),
    ("--grpc-port", ONLY_HTTP),
    ("--hf-token", "set HF_TOKEN instead"),
    ("--otlp-traces-endpoint", "set OTEL_EXPORTER_OTLP_TRACES_ENDPOINT instead, and OTEL_EXPORTER_OTLP_PROTOCOL=grpc"),
    ("--ssl-ciphers", "leave it out: only TLS 1.2 and 1.3 with forward secrecy and AEAD ciphers are offered"),
    ("--uds", ONLY_HTTP),
    ("-dp", FOR_EACH_GPU),
];

/// vLLM has no such flags, and `wrap` means something else by the last two.
const ONLY_FOR_SERVE: [&str; 8] = [
    "--kv-cache-dir",
    "--kv-cache-dir-size",
    "--kv-cache-tokens",
    "--speculative-tokens",
    "--threads",
    "--plain-kernels",
    "--stall-timeout",
    "--max-queue",
];

pub fn takes(name: &str) -> Takes {
    let is_switch = ["--no-", "--enable-", "--disable-"].iter().any(|start| name.starts_with(start));
    if IDLE_VALUES.iter().any(|(known, _)| *known == name)
        || ["--shutdown-timeout", "--rope-scaling", "--speculative-config"].contains(&name)
    {
        Takes::One
    } else if is_switch || IDLE_SWITCHES.contains(&switch(name).0) {
        Takes::Nothing
    } else {
        // It will be refused, and its values must not be taken for the model.
        Takes::Several
    }
}

pub fn judge(flag: &Flag) -> Verdict {
    let (name, value) = (flag.name.as_str(), flag.values.first().map(|value| value.trim()));
    let is_idle = |&(known, values): &(&str, &[&str])| {
        known == name && value.is_some_and(|value| values.is_empty() || values.contains(&value))
    };
    match (name, value, switch(name)) {
        ("--rope-scaling", Some(json), _) => {
            Verdict::Becomes(Flag::new("--hf-overrides", format!(r#"{{"rope_scaling": {json}}}"#)))
        }
        ("--speculative-config", Some(json), _) => {
            let config: serde_json::Value = serde_json::from_str(json).unwrap_or_default();
            match config["num_speculative_tokens"].as_u64().filter(|_| config["method"] == "ngram") {
                Some(tokens) => Verdict::Becomes(Flag::new("--speculative-tokens", tokens.min(MAX_GUESSES.into()))),
                None => Verdict::NeedsVllm,
            }
        }
        ("--shutdown-timeout", Some(seconds), _) => match seconds.parse().map(Duration::try_from_secs_f64) {
            // A shutdown uses 80% of its grace.
            Ok(Ok(time)) if time.as_secs() >= 3 => {
                Verdict::Becomes(Flag::new("--grace-period", time.as_secs_f64() / 0.8))
            }
            Ok(Ok(_)) => Verdict::Idle,
            _ => Verdict::Advice("it takes a number of seconds"),
        },
        (_, None, ("prefix-caching", true)) => Verdict::Cancels("--no-prefix-cache"),
        (_, None, ("prefix-caching", false)) => {
            Verdict::Becomes(Flag { name: "--no-prefix-cache".into(), values: Vec::new() })
        }
        ("--no-enforce-eager", None, _) => Verdict::Cancels("--enforce-eager"),
        ("--no-allow-credentials", None, _) => Verdict::Cancels("--allow-credentials"),
        (_, None, ("ssl-refresh", false)) => Verdict::Cancels("--enable-ssl-refresh"),
        (_, None, (stem, _)) if IDLE_SWITCHES.contains(&stem) => Verdict::Idle,
        (_, None, ("lora" | "sleep-mode" | "expert-parallel", false)) => Verdict::Idle,
        _ if IDLE_VALUES.iter().any(is_idle) => Verdict::Idle,
        _ => ADVICE.iter().find(|(known, _)| *known == name).map_or(Verdict::NeedsVllm, |it| Verdict::Advice(it.1)),
    }
}

/// A switch's stem, and whether it turns that on.
fn switch(name: &str) -> (&str, bool) {
    let name = name.trim_start_matches('-');
    let (name, is_on) = name.strip_prefix("no-").map_or((name, true), |rest| (rest, false));
    match name.strip_prefix("disable-") {
        Some(stem) => (stem, !is_on),
        None => (name.strip_prefix("enable-").unwrap_or(name), is_on),
    }
}

/// The command that runs vLLM under `wrap`, with each flag on the side that takes it. It holds no secret.
pub fn wrap_line(model: &str, flags: &[Flag], wrap: &Command) -> String {
    let spans_gpus =
        flags.iter().any(|flag| flag.name.ends_with("-parallel-size") || ["-tp", "-pp"].contains(&&*flag.name));
    let (mut ours, mut theirs) = (vec!["lastword wrap".to_owned()], vec!["-- vllm serve".to_owned(), quote(model)]);
    for flag in flags {
        let name = flag.name.as_str();
        let is_wraps = wrap.get_arguments().any(|arg| arg.get_long() == Some(name.trim_start_matches('-')));
        let is_unfit_devices = name == "--devices" && (spans_gpus || flag.values.concat().contains("sim"));
        let is_our_int8 = ["--quantization", "-q"].contains(&name) && flag.values.concat().eq_ignore_ascii_case("int8");
        if name == "--model" || is_unfit_devices || is_our_int8 || ONLY_FOR_SERVE.contains(&name) {
            continue;
        }
        let side = if is_wraps { &mut ours } else { &mut theirs };
        side.push(if name == "--no-prefix-cache" { "--no-enable-prefix-caching".into() } else { quote(name) });
        side.extend(flag.values.iter().map(|value| if is_secret(name) { "SECRET".into() } else { quote(value) }));
    }
    [ours, theirs].concat().join(" ")
}

/// By its look, so that a misspelt flag's value is not printed either.
pub fn is_secret(name: &str) -> bool {
    ["--store", "--backends"].contains(&name)
        || ["key", "keys", "token", "secret", "password"].iter().any(|ending| name.ends_with(ending))
}

fn quote(word: &str) -> String {
    shlex::try_quote(word).expect("no argument holds a NUL").into_owned()
}
