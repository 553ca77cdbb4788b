//! The gauges by which an endpoint picker chooses a pod. It reads one series of each, so those of a pod's engines
//! are made one.

use std::collections::{BTreeMap, BTreeSet};

use nom_openmetrics::{Sample, parser};
use prometheus::{Gauge, Opts, TextEncoder, core::Collector};

#[derive(Clone, Copy)]
pub enum Total {
    Sum,
    /// Also of the requests that wait in front of the engines.
    Queue,
    Mean,
    /// Its labels are the figures.
    CacheSize,
    /// Its labels are lists, and its value is a time. Each engine's latest series counts.
    Adapters,
}

/// vLLM's, then SGLang's.
const GAUGES: [(&str, Total); 10] = [
    ("vllm:num_requests_waiting", Total::Queue),
    ("vllm:num_requests_running", Total::Sum),
    ("vllm:kv_cache_usage_perc", Total::Mean),
    ("vllm:gpu_cache_usage_perc", Total::Mean),
    ("vllm:cache_config_info", Total::CacheSize),
    ("vllm:lora_requests_info", Total::Adapters),
    ("sglang:num_queue_reqs", Total::Queue),
    ("sglang:num_running_reqs", Total::Sum),
    ("sglang:token_usage", Total::Mean),
    ("sglang:cache_config_info", Total::CacheSize),
];

/// SGLang's labels for the parts of one model, which all work on the same requests.
const SHARDS: [&str; 3] = ["tp_rank", "pp_rank", "moe_ep_rank"];

impl Total {
    pub fn of(family: &str) -> Option<Self> {
        GAUGES.iter().find(|(name, _)| *name == family).map(|(_, total)| *total)
    }

    /// One line for all these, each with its line's end and its engine. The labels are those of the first.
    pub fn line(self, lines: &[(usize, String)], held: usize) -> Option<String> {
        let read = |line| parser::family(line).ok()?.1.samples.into_iter().next();
        let mut samples: Vec<_> = lines.iter().filter_map(|(engine, line)| Some((*engine, read(line)?))).collect();
        // SGLang has a series for each priority, beside that of them all.
        samples.retain(|(_, it)| label(it, "priority").is_empty());
        let mut replicas = BTreeSet::new();
        samples.retain(|(engine, it)| {
            let others = it.labels().iter().filter(|label| !SHARDS.contains(&label.name));
            replicas.insert((*engine, Vec::from_iter(others.map(|label| label.value.clone()))))
        });
        if let Self::Adapters = self {
            samples.sort_by(|(_, a), (_, b)| a.number().total_cmp(&b.number()));
            samples = BTreeMap::from_iter(samples).into_iter().collect();
        }
        let (first, numbers) = (&samples.first()?.1, samples.iter().map(|(_, it)| it.number()));
        let value = match self {
            Self::Sum => numbers.sum(),
            Self::Queue => numbers.sum::<f64>() + held as f64,
            Self::Mean => numbers.sum::<f64>() / samples.len() as f64,
            Self::CacheSize | Self::Adapters => numbers.fold(0.0, f64::max),
        };
        let labels = first.labels().iter().map(|own| {
            let all = samples.iter().map(|(_, it)| label(it, own.name));
            let value = match own.name {
                "num_gpu_blocks" | "num_pages" | "max_lora" => all
                    .map(|it| it.parse::<u64>().ok())
                    .sum::<Option<u64>>()
                    .map_or(own.value.clone(), |it| it.to_string()),
                "running_lora_adapters" | "waiting_lora_adapters" => {
                    let names: BTreeSet<_> = all.flat_map(|it| it.split(',')).filter(|it| !it.is_empty()).collect();
                    Vec::from_iter(names).join(",")
                }
                _ => own.value.clone(),
            };
            (own.name.into(), value)
        });
        let gauge = Gauge::with_opts(Opts::new(first.name(), "unused").const_labels(labels.collect())).ok()?;
        gauge.set(value);
        // The engine's own comments stay.
        TextEncoder.encode_to_string(&gauge.collect()).ok()?.split_inclusive('\n').next_back().map(Into::into)
    }
}

fn label<'a>(sample: &'a Sample, name: &str) -> &'a str {
    sample.labels().iter().find(|label| label.name == name).map_or("", |label| &label.value)
}
