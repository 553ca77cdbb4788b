//! An address that stands for many pods: how to tell one, and what is behind it.
//!
//! A router may answer every page itself, drop headers, and pass on nothing but OpenAI's routes. So its pods are known
//! by a greeting: a request for one token, which a server of ours answers with its readiness, and whose response has
//! a header from the plug-in.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use hex::FromHex;
use lastword_policy::{pod::ASSUMED_PLACES, route::Probe};
use reqwest::{
    StatusCode,
    header::{HeaderMap, SERVER},
};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Call, Finding, Hints, PLUGIN_PROTOCOL, Pages, Profile, Response, Unread, is_unavailable,
    models::{self, Models},
};
use crate::base::{
    flags::Pools,
    resume::{self, Digest},
};

/// For a request of our own, which may reach a pod that is down.
pub const TRIES: usize = 6;
const AT_ONCE: Duration = Duration::from_millis(100);
/// On each stream of an engine that has the plug-in.
const PLUGIN_HEADER: &str = "lastword-plugin";
const PROXIES: [&str; 2] = ["envoy", "nginx"];
/// Of the lists of models of vLLM, SGLang, our own servers and smg. Any other server may load a model for a greeting.
const GREETED_OWNERS: [&str; 5] = ["vllm", "vllm-frontend-rs", "sglang", "lastword", SMG];
const SMG: &str = "self_hosted";
/// smg and vllm-router answer 500 when they cannot reach a pod, and only these words tell that from the pod's own 500.
const UNREACHED: &[u8] = b"error sending request for url";

/// What the plug-in says of itself.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Announcement {
    pub engine: String,
    files: String,
    pub model_version: String,
    protocol: String,
}

/// Whether the address is a router's.
pub fn is_one(pages: &Pages, hints: &Hints) -> Result<bool, Unread> {
    if hints.pools != Pools::Auto {
        return Ok(hints.pools == Pools::Yes);
    }
    let first = pages.get("/health/ready")?;
    let server = first.headers.get(SERVER).and_then(|it| it.to_str().ok()).unwrap_or_default();
    // Where there are several addresses, each may be a pod with a proxy of its own.
    if hints.has_one_address && PROXIES.iter().any(|name| server.starts_with(name)) {
        return Ok(true);
    }
    if first.status.is_success() && first.json::<Value>().is_some_and(|it| it["names"].is_array()) {
        // A server of ours gives the same at both, and vllm-router answers this one itself.
        let health = &pages.get("/health")?.body;
        return Ok(["All servers healthy", "Unhealthy servers"].iter().any(|it| health.starts_with(it.as_bytes())));
    }
    let has_known_models = first.status.is_client_error() && may_be_greeted(pages)?.is_some();
    let is_missing = |path| Ok(pages.get(path)?.status.is_client_error());
    let counts_workers = || Ok(pages.get("/readiness")?.json::<Value>().is_some_and(|it| it["total_workers"].is_u64()));
    let is_hidden =
        first.status.is_client_error() && Models::read(pages.get(models::PATH)?).is_some_and(|it| it.is_hidden());
    // SGLang's `/health` runs the model, so it is asked last.
    Ok(((has_known_models || is_hidden) && counts_workers()?)
        || (has_known_models && is_missing("/ready")? && is_missing("/health")?))
}

/// `None` if its pods are to get no greeting.
fn may_be_greeted(pages: &Pages) -> Result<Option<Models>, Unread> {
    let models = Models::read(pages.get(models::PATH)?);
    Ok(models.filter(|it| it.owner.as_deref().is_some_and(|owner| GREETED_OWNERS.contains(&owner))))
}

/// The requests to try in turn, until one is taken. `None` if no pod has been reached.
pub fn greetings(pages: &Pages) -> Result<Option<Vec<(&'static str, Value)>>, Unread> {
    let models = may_be_greeted(pages)?;
    let Some((model, owner)) = models.and_then(|it| it.served_as.into_iter().next().zip(it.owner)) else {
        return Ok((!pages.get(models::PATH)?.status.is_server_error()).then(Vec::new));
    };
    let chat =
        json!({"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "stream": true});
    let completion = json!({"model": model, "prompt": "Hi", "max_tokens": 1, "stream": true});
    let mut greetings = vec![("/v1/chat/completions", chat), ("/v1/completions", completion)];
    // A generation crashes an SGLang that only embeds. smg passes this page on, and does not say whose its models are.
    if ["sglang", SMG].contains(&&*owner) {
        let info = pages.get("/get_model_info")?;
        let generates = info.success::<Value>().and_then(|it| it["is_generation"].as_bool());
        if info.status.is_server_error() {
            return Ok(None);
        } else if !generates.unwrap_or(owner != "sglang") {
            greetings.insert(0, ("/v1/embeddings", json!({"model": model, "input": "Hi"})));
            greetings.truncate(if generates.is_some() { 1 } else { 3 });
        }
    }
    Ok(Some(greetings))
}

/// smg lists its pods' models as its own, and says on another page what they run. Over gRPC it takes a pod's place.
pub fn has_only_workers_of(engine: &str, owner: &str, pages: &Pages) -> Result<bool, Unread> {
    if owner != SMG {
        return Ok(false);
    }
    let page: Value = pages.get("/workers")?.success().unwrap_or_default();
    let is_one = |worker: &Value| worker["runtime_type"] == engine && worker["connection_mode"] == "http";
    Ok(page["workers"].as_array().is_some_and(|workers| !workers.is_empty() && workers.iter().all(is_one)))
}

/// Whether the response is a router's word that it has reached no pod.
pub fn has_reached_none(status: StatusCode, body: &[u8]) -> bool {
    is_unavailable(status) || (status == 500 && memchr::memmem::find(body, UNREACHED).is_some())
}

/// Whether to send a request again at once, in the hope of another pod. An error that took longer has been through the
/// router's own retries, and more would open its circuit breakers on sound pods.
pub fn is_worth_another_try(status: StatusCode, sent_at: Instant) -> bool {
    status.is_server_error() && sent_at.elapsed() < AT_ONCE
}

/// Leaves only what holds for all of a pool's pods. The model stays that of `before`, if given.
pub fn pooled(mut profile: Profile, before: Option<&Profile>) -> Finding {
    (profile.capabilities.is_pool, profile.capabilities.tells_capacity) = (true, false);
    (profile.files, profile.report) = (None, None);
    if let Some(Profile { model, listed_model, source, label, .. }) = before.cloned() {
        profile = Profile { model, listed_model, source, label, ..profile };
    }
    Finding::ready(profile, 0, ASSUMED_PLACES, 0)
}

/// The profile of a pod that would take a request.
pub fn if_ready(finding: Finding) -> Option<Profile> {
    finding.profile.filter(|_| matches!(finding.probe, Probe::Ready { .. }))
}

/// The call as it may go through a router.
pub fn fitted(call: Arc<Call>) -> Arc<Call> {
    if !call.translates {
        return call;
    }
    let mut call = Arc::unwrap_or_clone(call);
    call.body.has_one_reasoning = true;
    call.into()
}

impl Announcement {
    pub fn in_headers(headers: &HeaderMap) -> Option<Self> {
        serde_json::from_slice(headers.get(PLUGIN_HEADER)?.as_bytes()).ok()
    }

    pub fn of(greeting: &Response) -> Self {
        Self::in_headers(&greeting.headers).unwrap_or_default()
    }

    pub fn takes_tokens(&self) -> bool {
        self.protocol == PLUGIN_PROTOCOL
    }

    /// What tells the weights of the pod that gave this very stream.
    pub fn stamp(&self) -> Option<Digest> {
        let files = Digest::from_hex(&self.files).ok()?;
        Some(if self.model_version.is_empty() { files } else { resume::digest_of(&(files, &self.model_version)) })
    }
}
