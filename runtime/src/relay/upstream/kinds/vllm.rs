//! vLLM, with or without our plug-in.

mod calls;
mod carrier;
mod harmony;
mod legs;
mod spelling;

use async_trait::async_trait;
use carrier::Carrier;
use hex::FromHex;
use lastword_policy::{pod::ASSUMED_PLACES, route::Probe};
use legs::Legs;
use serde_json::{Value, json};

use super::{http, openai::OpenAi};
use crate::relay::upstream::{
    Call, Finding, Hints, Isolation, Kind, PLUGIN_PROTOCOL, Pages, Profile, Promise, Unread, Way,
    continuation::{Continuation, Continuer},
    models::{self, Models},
    pages::label,
    pool::{self, Announcement},
    remainder::Grammar,
};

/// Its Python front end's, and its Rust one's.
const OWNERS: [&str; 2] = ["vllm", "vllm-frontend-rs"];
const STOCK_WAYS: [Way; 7] =
    [Way::PromptIds, Way::PromptText, Way::Completion, Way::Harmony, Way::Forcing, Way::Calls, Way::Whole];
pub const NAME: &str = "vllm";
const PLUGIN_INFO: &str = "lastword_plugin_info";
const RUNNING: &str = "vllm:num_requests_running";

const IS_PAUSED: &str = "/is_paused";

pub struct Vllm;

impl Kind for Vllm {
    fn isolation(&self) -> Isolation {
        Isolation::Salt
    }

    fn examine(&self, pages: &Pages, hints: &Hints) -> Result<Option<Finding>, Unread> {
        let Some(mut models) = Models::read(pages.get(models::PATH)?) else { return Ok(None) };
        if !models.is_hidden() && !OWNERS.contains(&models.owner.as_deref().unwrap_or_default()) {
            return Ok(None);
        }
        // It needs no key.
        let metrics = pages.get("/metrics")?;
        let plugin = metrics.samples(PLUGIN_INFO).pop();
        if models.is_hidden() {
            models.names.extend(metrics.samples(RUNNING).iter().filter_map(|sample| label(sample, "model_name")));
            if models.names.is_empty() && plugin.is_none() {
                return Ok(None);
            }
        }
        if !http::is_ready(pages, hints, "/health")? {
            // vLLM listens only once it has loaded, and its engine core does not come back.
            let probe = if hints.ready_paths.is_empty() { Probe::NoWorker } else { Probe::Loading };
            return Ok(Some(Finding::unready(probe)));
        }
        let of_plugin = |name| plugin.as_ref().and_then(|sample| label(sample, name)).unwrap_or_default();
        let version = if hints.model_version.is_empty() { &of_plugin("model_version") } else { &hints.model_version };
        let files = FromHex::from_hex(of_plugin("files")).ok();
        let total =
            |names: [&str; 2]| names.iter().flat_map(|name| metrics.samples(name)).map(|it| it.number()).sum::<f64>();
        let load = total([RUNNING, "vllm:num_requests_waiting"]);
        // With `--disable-log-stats` there are no counts.
        let has_counts = !metrics.samples(RUNNING).is_empty();
        let steps = total(["vllm:prompt_tokens_total", "vllm:generation_tokens_total"]) as u64 + u64::from(has_counts);
        let mut profile = Profile { takes_any_name: false, files, ..models.profile(NAME, version) };
        profile.claim(STOCK_WAYS.into_iter().chain((of_plugin("protocol") == PLUGIN_PROTOCOL).then_some(Way::Output)));
        let mut states = metrics.samples("vllm:engine_sleep_state").into_iter();
        let is_asleep = states.any(|it| label(&it, "sleep_state").as_deref() == Some("awake") && it.number() == 0.0);
        // Its engine core answers this between two steps, so a paused one is quick.
        let is_paused = pages.optional(IS_PAUSED)?.success::<Value>().is_some_and(|it| it["is_paused"] == true);
        Ok(Some(Finding::ready(profile, load as usize, ASSUMED_PLACES, steps).paused_if(is_asleep || is_paused)))
    }

    fn examine_pool(&self, pages: &Pages, hints: &Hints) -> Result<Option<Finding>, Unread> {
        let Some((models, greeting)) = Models::read(pages.get(models::PATH)?).zip(pages.greeting()) else {
            return Ok(None);
        };
        let (plugin, owner) = (Announcement::of(greeting), models.owner.as_deref().unwrap_or_default());
        if plugin.engine != NAME && !OWNERS.contains(&owner) && !pool::has_only_workers_of(NAME, owner, pages)? {
            return Ok(None);
        }
        // An earlier release of the plug-in shows only there.
        let has_plugin = plugin.takes_tokens() || !pages.get("/metrics")?.samples(PLUGIN_INFO).is_empty();
        let version = if hints.model_version.is_empty() { &plugin.model_version } else { &hints.model_version };
        let mut profile = Profile { takes_any_name: false, ..models.profile(NAME, version) };
        profile.claim(STOCK_WAYS.into_iter().chain(has_plugin.then_some(Way::Output)));
        Ok(Some(Finding::ready(profile, 0, ASSUMED_PLACES, 0)))
    }

    /// It has that route only with some flags, and would log each 404.
    fn reuses(&self, last: &Pages, _: bool) -> Option<&'static str> {
        last.lacks(IS_PAUSED).then_some(IS_PAUSED)
    }

    fn pause_routes(&self) -> &[[&'static str; 2]] {
        &[["/pause", "/resume"], ["/sleep", "/wake_up"]]
    }

    fn canaries(&self, server: &Profile, _: Option<&str>) -> Vec<(&'static str, String)> {
        // A server has one route or the other, by its model.
        [OpenAi.canaries(server, None), vec![("/pooling", r#"{"input":"a"}"#.into())]].concat()
    }
}

#[async_trait]
impl Continuer for Vllm {
    fn tells_ids(&self, _: &Profile) -> bool {
        true
    }

    fn can_hide_reasoning(&self) -> bool {
        true
    }

    fn covers(&self, server: &Profile, call: &Call) -> bool {
        let (features, grammar) = (&call.features, Grammar::of(&call.body));
        let can_force = server.promise == Promise::Continue
            || (server.may(Way::Forcing) && (server.may(Way::Calls) || !features.has_tools));
        let has_route = !features.is_chat || server.promise != Promise::Replay;
        let needs_forcing = features.has_tools || grammar.is_some();
        features.may_extend_prompt
            && has_route
            && (can_force || !needs_forcing)
            && !matches!(grammar, Some(Grammar::Opaque))
    }

    fn plugin_member(&self) -> Option<&'static str> {
        Some("vllm_xargs")
    }

    async fn tokenize_prompt(&self, answer: &Continuation, text: &str) -> Option<Vec<u32>> {
        let adds_start = answer.call.body.get("add_special_tokens") != false;
        answer.tokenize(json!({"prompt": text, "add_special_tokens": adds_start})).await
    }

    async fn give_as_prompt(&self, answer: &mut Continuation, index: u32) -> Option<()> {
        Legs::new(answer, index).await?.run_any().await
    }

    async fn give_forced(&self, answer: &mut Continuation) -> Option<()> {
        let mut legs = Legs::new(answer, 0).await?;
        if legs.choice.reasoning().is_empty() {
            return legs.all_forced().await;
        }
        let carrier = Carrier::of_text(legs.answer).await.pop().or(Carrier::of_ids(legs.answer))?;
        legs.forced_after_reasoning(carrier).await
    }
}
