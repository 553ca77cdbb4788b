//! SGLang, with or without our plug-in.

use async_trait::async_trait;
use hex::FromHex;
use lastword_policy::{pod::ASSUMED_PLACES, route::Probe};
use serde_json::{Map, Value, json};

use super::openai::{self, OpenAi};
use crate::{
    base::resume::transcript::Part,
    relay::upstream::{
        Call, Finding, Hints, Isolation, Kind, PLUGIN_PROTOCOL, Pages, Profile, Unread, Way,
        call::Edits,
        continuation::{Continuation, Continuer, ids_in, text_in},
        models::{self, Models},
        pool::Announcement,
        prefill::{Prefill, with_last_message},
        remainder::Grammar,
    },
};

/// Words that no template has, to see what it writes around them.
const REASONING: &str = "zqreasoning";
const CONTENT: &str = "zqcontent";
const USUAL_MARKERS: [&str; 2] = ["<think>", "</think>"];
/// More than any template writes for such a message.
const TURN_TOKENS: usize = 48;

pub struct Sglang;

impl Kind for Sglang {
    fn isolation(&self) -> Isolation {
        Isolation::Salt
    }

    fn examine(&self, pages: &Pages, hints: &Hints) -> Result<Option<Finding>, Unread> {
        let models = Models::read(pages.get(models::PATH)?).filter(|it| it.owner.as_deref() == Some("sglang"));
        let Some(models) = models else { return Ok(None) };
        // Older releases lack the first. The second runs the model, and one that fails leaves the server unready.
        if !openai::is_ready(pages, hints, &["/ready", "/health"])? {
            return Ok(Some(Finding::unready(Probe::Loading)));
        }
        let info: Value = pages.get("/model_info")?.success().unwrap_or_default();
        let plugin = &info["lastword_plugin"];
        let version = Some(&*hints.model_version).filter(|it| !it.is_empty()).or(plugin["model_version"].as_str());
        // Its list of models has only the served name.
        let source = [&info["model_path"], &info["weight_version"]].into_iter().filter_map(Value::as_str);
        let mut profile = models.profile_from(source, "sglang", version.unwrap_or_default());
        profile.files = plugin["files"].as_str().and_then(|it| FromHex::from_hex(it).ok());
        profile.only_embeds = info["is_generation"] == false;
        if !profile.only_embeds {
            profile.claim([Way::PromptText, Way::Whole]);
            profile.claim((plugin["protocol"] == PLUGIN_PROTOCOL).then_some(Way::Output));
        }
        profile.hides_tokens = !profile.claims.contains(&Way::Output);

        // These come from the scheduler, so they stand still if that hangs. `/ready` stays at 200.
        let loads: Value = pages.get("/v1/loads")?.success().unwrap_or_default();
        let ranks = loads["loads"].as_array().map_or(&[][..], Vec::as_slice);
        let total = |pointer| ranks.iter().filter_map(|rank| rank.pointer(pointer)?.as_f64()).sum::<f64>();
        let load = total("/num_running_reqs") + total("/num_waiting_reqs");
        let places = Some(total("/max_running_requests") as usize).filter(|it| *it > 0).unwrap_or(ASSUMED_PLACES);
        let counts_steps = ranks.iter().any(|rank| rank.get("total_prefill_steps").is_some());
        let steps = (total("/total_prefill_steps") + total("/decode_moments/0")) as u64 + u64::from(counts_steps);
        Ok(Some(Finding::ready(profile, load as usize, places, steps)))
    }

    fn examine_pool(&self, pages: &Pages, hints: &Hints) -> Result<Option<Finding>, Unread> {
        let Some((models, greeting)) = Models::read(pages.get(models::PATH)?).zip(pages.greeting()) else {
            return Ok(None);
        };
        let plugin = Announcement::of(greeting);
        if plugin.engine != "sglang" && models.owner.as_deref() != Some("sglang") {
            return Ok(None);
        }
        let info: Value = pages.get("/model_info")?.success().unwrap_or_default();
        let has_plugin = plugin.takes_tokens() || info["lastword_plugin"]["protocol"] == PLUGIN_PROTOCOL;
        let version = if hints.model_version.is_empty() { &plugin.model_version } else { &hints.model_version };
        let source = [&info["model_path"], &info["weight_version"]].into_iter().filter_map(Value::as_str);
        let mut profile = Profile { hides_tokens: !has_plugin, ..models.profile_from(source, "sglang", version) };
        profile.claim([Way::PromptText, Way::Whole].into_iter().chain(has_plugin.then_some(Way::Output)));
        Ok(Some(Finding::ready(profile, 0, ASSUMED_PLACES, 0)))
    }

    fn canaries(&self, server: &Profile, model: Option<&str>) -> Vec<(&'static str, String)> {
        if server.only_embeds { vec![("/encode", r#"{"text":"a"}"#.into())] } else { OpenAi.canaries(server, model) }
    }

    fn pause_routes(&self) -> &[[&'static str; 2]] {
        &[["/pause_generation", "/continue_generation"], ["/release_memory_occupation", "/resume_memory_occupation"]]
    }
}

#[async_trait]
impl Continuer for Sglang {
    /// Stock SGLang refuses to stream a chat's.
    fn tells_ids(&self, server: &Profile) -> bool {
        server.may(Way::Output)
    }

    fn finishes_apart(&self) -> bool {
        true
    }

    fn covers(&self, server: &Profile, call: &Call) -> bool {
        let is_followed = !matches!(Grammar::of(&call.body), Some(Grammar::Opaque));
        server.may(Way::PromptText) && call.features.may_extend_prompt && !call.features.has_tools && is_followed
    }

    fn plugin_member(&self) -> Option<&'static str> {
        Some("custom_params")
    }

    async fn give_as_prompt(&self, answer: &mut Continuation, index: u32) -> Option<()> {
        let prefill = Prefill::of(answer, index).filter(|_| answer.server.may(Way::PromptText))?;
        let ids = self.tokenize(answer, &[prefill.choice.reasoning(), prefill.content()].concat()).await?;
        // The model may have spelled out the name of a special token.
        (detokenize(answer, &ids, true).await? == detokenize(answer, &ids, false).await?).then_some(())?;
        let (mut edits, moved) = match prefill.choice.part {
            _ if !answer.call.features.is_chat => prefill.after_prompt(answer).await?,
            Part::Start => (Edits::new(), 0),
            _ => as_last_message(answer, &prefill).await?,
        };
        if let Some(grammar) = &prefill.grammar {
            edits.push(("response_format", grammar.after(prefill.content())?.into_tag()));
            edits.extend(["regex", "json_schema"].map(|name| (name, Value::Null)));
        }
        edits.extend(answer.penalties_for(&ids));
        let content = self.tokenize(answer, prefill.content()).await?.len();
        let reasoning = if prefill.choice.reasoning().is_empty() { 0 } else { moved.saturating_sub(content) };
        answer.run(None, edits, prefill.leg(moved, reasoning)).await
    }
}

/// SGLang puts such a message's text behind the prompt as it is, and starts its parsers from the markers in it.
async fn as_last_message(answer: &Continuation, prefill: &Prefill) -> Option<(Edits, usize)> {
    let is_open = answer.call.body.get("continue_final_message") == true;
    let edits = |text: &str| {
        let messages = with_last_message(answer, is_open, Map::from_iter([("content".into(), text.into())]))?;
        Some(vec![("messages", messages), ("continue_final_message", true.into())])
    };
    let prompt = ids_in(answer.ask_with_request("/tokenize", Edits::new()).await)?;
    let text = match (prefill.choice.reasoning(), prefill.choice.part) {
        ("", _) => prefill.content().into(),
        (reasoning, part) => {
            let [opening, closing] = markers(answer, &prompt).await?;
            if part == Part::Reasoning {
                // A parser that does not know these markers would give the rest of the reasoning as content.
                let short =
                    json!([{"role": "user", "content": "x"}, {"role": "assistant", "content": opening.clone() + "So"}]);
                let sample =
                    answer.sample(vec![("messages", short), ("continue_final_message", true.into())], 1).await?;
                sample.content.trim().is_empty().then(|| opening + reasoning)?
            } else {
                [&opening, reasoning, without_overlap(reasoning, &closing, prefill.content()), prefill.content()]
                    .concat()
            }
        }
    };
    // Its Rust front end and its own templates do not leave a message open.
    let longer = ids_in(answer.ask_with_request("/tokenize", edits(&text)?).await)?;
    let added = longer.get(prompt.len().saturating_sub(1)..)?;
    let spelled = detokenize(answer, added, false).await?;
    let is_behind_prompt =
        longer.starts_with(&prompt[..prompt.len().saturating_sub(1)]) && spelled.ends_with(text.trim_start());
    is_behind_prompt.then_some((edits(&text)?, longer.len().saturating_sub(prompt.len())))
}

/// What the model writes before its reasoning and after it, by its template. The prompt may end in the first.
async fn markers(answer: &Continuation, prompt: &[u32]) -> Option<[String; 2]> {
    let turn = json!({"role": "assistant", "reasoning_content": REASONING, "content": CONTENT});
    let shown =
        vec![("messages", json!([{"role": "user", "content": "x"}, turn])), ("continue_final_message", false.into())];
    let tail = |ids: &[u32]| ids[ids.len().saturating_sub(TURN_TOKENS)..].to_vec();
    let ids = ids_in(
        answer.ask_with_request("/tokenize", [shown, vec![("add_generation_prompt", false.into())]].concat()).await,
    );
    let rendered = detokenize(answer, &tail(&ids.unwrap_or_default()), false).await?;
    let prompt = detokenize(answer, &tail(prompt), false).await?;
    if let Some((before, behind)) = rendered.split_once(REASONING) {
        // The longest end of the prompt that comes before the reasoning. What follows it there, the model wrote.
        let opening = prompt.char_indices().find_map(|(at, _)| before.rsplit_once(&prompt[at..]))?.1;
        return Some([opening.into(), behind.split_once(CONTENT)?.0.into()]);
    }
    let [opening, closing] = USUAL_MARKERS;
    let is_written = Sglang.tokenize(answer, opening).await?.len() == 1 && !prompt.trim_end().ends_with(opening);
    Some([if is_written { opening.into() } else { String::new() }, closing.into()])
}

/// The marker without the white space that the texts around it have already.
fn without_overlap<'a>(before: &str, mut marker: &'a str, behind: &str) -> &'a str {
    if before.ends_with(char::is_whitespace) {
        marker = marker.trim_start();
    }
    if behind.starts_with(char::is_whitespace) { marker.trim_end() } else { marker }
}

async fn detokenize(answer: &Continuation, ids: &[u32], skips_special_tokens: bool) -> Option<String> {
    if ids.is_empty() {
        return Some(String::new());
    }
    let body = json!({"tokens": ids, "skip_special_tokens": skips_special_tokens});
    text_in(answer.ask("/detokenize", body).await, "/text")
}
