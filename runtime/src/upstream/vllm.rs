//! vLLM, with or without our plug-in.

mod answer;

use std::sync::Arc;

use answer::Answer;

use super::{
    Asked, Call, Checkpoint, Finding, Hints, Kind, Pages, Profile, Promise, Unread, http,
    models::{self, Models},
    openai::{self, OpenAi},
    pages::label,
};
use crate::{
    pod::ASSUMED_PLACES,
    route::{Probe, Purpose},
};

const RUNNING: &str = "vllm:num_requests_running";
/// The plug-in's way of taking tokens. One that speaks another is passed over.
const PLUGIN_PROTOCOL: &str = "1";

pub struct Vllm;

impl Kind for Vllm {
    fn examine(&self, pages: &Pages, hints: &Hints) -> Result<Option<Finding>, Unread> {
        let Some(mut models) = Models::read(pages.get(models::PATH)?) else { return Ok(None) };
        if !models.is_hidden() && models.owner.as_deref() != Some("vllm") {
            return Ok(None);
        }
        // It needs no key.
        let metrics = pages.get("/metrics")?;
        let plugin = metrics.samples("lastword_plugin_info").next().map(|(labels, _)| labels);
        if models.is_hidden() {
            models.names.extend(metrics.samples(RUNNING).filter_map(|(labels, _)| label(labels, "model_name")));
            if models.names.is_empty() && plugin.is_none() {
                return Ok(None);
            }
        }
        if !http::is_ready(pages, hints, "/health")? {
            // vLLM listens only once it has loaded, and its engine core does not come back.
            let probe = if hints.ready_paths.is_empty() { Probe::NoWorker } else { Probe::Loading };
            return Ok(Some(Finding::unready(probe)));
        }
        let of_plugin = |name| plugin.and_then(|labels| label(labels, name)).unwrap_or_default();
        let promise =
            if of_plugin("protocol") == PLUGIN_PROTOCOL { Promise::Continue } else { Promise::ContinuePlainText };
        let version = if hints.model_version.is_empty() { &of_plugin("model_version") } else { &hints.model_version };
        let total = |names: [&str; 2]| names.iter().flat_map(|name| metrics.samples(name)).map(|it| it.1).sum::<f64>();
        let load = total([RUNNING, "vllm:num_requests_waiting"]);
        // With `--disable-log-stats` there are no counts.
        let has_counts = metrics.samples(RUNNING).next().is_some();
        let steps = total(["vllm:prompt_tokens_total", "vllm:generation_tokens_total"]) as u64 + u64::from(has_counts);
        Ok(Some(Finding::ready(models.profile("vllm", promise, version), load as usize, ASSUMED_PLACES, steps)))
    }

    fn request(&self, server: &Profile, call: &Arc<Call>, from: &Checkpoint, purpose: Purpose) -> Asked {
        if !call.streamed || !call.traits.can_have_ids {
            return OpenAi.request(server, call, from, purpose);
        }
        let answer = Answer { call: call.clone(), transcript: openai::open(server, call, from)?, purpose };
        if server.promise == Promise::Continue { answer.by_plugin() } else { answer.by_ids() }
    }

    fn canaries(&self, _: Option<&str>) -> Vec<(&'static str, String)> {
        // A server has one route or the other, by its model.
        [OpenAi.canaries(None), vec![("/pooling", r#"{"input":"a"}"#.into())]].concat()
    }
}
