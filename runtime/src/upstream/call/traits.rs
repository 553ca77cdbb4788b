//! What a request asks for, as far as that decides how another engine can continue it. The engine checks it all.

use std::collections::BTreeMap;

use serde::{Deserialize, de::IgnoredAny};
use serde_json::value::RawValue;
use sha2::{Digest as _, Sha256};

use super::{Edits, Fields, conversation::conversation};
use crate::{
    resume::{self, Digest},
    route::Key,
};

/// These do not tell the prompt from the output, or are adjusted. Any other field that is set may, known or not.
const PLAIN: [&str; 25] = [
    "add_generation_prompt",
    "add_special_tokens",
    "cache_salt",
    "chat_template",
    "chat_template_kwargs",
    "continue_final_message",
    "ignore_eos",
    "include_reasoning",
    "logit_bias",
    "max_completion_tokens",
    "max_tokens",
    "messages",
    "min_p",
    "min_tokens",
    "priority",
    "prompt",
    "repetition_penalty",
    "return_token_ids",
    "seed",
    "skip_special_tokens",
    "stop_token_ids",
    "stream_interval",
    "temperature",
    "top_k",
    "top_p",
];
/// What clients send for a feature that they do not use.
const UNSET: [&str; 9] = ["null", "false", "0", "0.0", "[]", "{}", r#""""#, r#""none""#, r#""auto""#];
/// More than any engine takes.
const MAX_CHOICES: u32 = 1 << 16;
const DEFAULT_COMPLETION_TOKENS: u64 = 16;

#[derive(Default)]
pub struct Traits {
    pub model: Option<String>,
    pub conversation: Option<Key>,
    /// Ties a resume string to the request.
    pub digest: Digest,
    pub is_chat: bool,
    pub choices: u32,
    pub max_tokens: Option<u64>,
    /// Whether that limit is in `max_completion_tokens`.
    has_newer_limit: bool,
    pub min_tokens: Option<u64>,
    pub needs_seed: bool,
    /// One choice, which would be the same if its start were part of the prompt.
    pub is_plain: bool,
    pub wants_ids: bool,
    /// Whether vLLM can be asked for token ids without a change in the answer.
    pub can_have_ids: bool,
    pub hides_reasoning: bool,
}

#[derive(Deserialize)]
struct Format {
    r#type: String,
}

#[derive(Deserialize)]
struct Message<'a> {
    #[serde(borrow)]
    content: Option<&'a RawValue>,
}

#[derive(Deserialize)]
struct Tool {
    function: Function,
}

#[derive(Deserialize)]
struct Function {
    strict: Option<bool>,
}

impl Traits {
    pub fn of(path: &str, fields: &Fields) -> Self {
        let is_set = |name: &str| fields.get(name).is_some_and(|value| !UNSET.contains(&value.get()));
        let is_given = |name: &str| fields.get(name).is_some_and(|value| value.get() != "null");
        // vLLM takes a number in quotes too.
        let number = |name| get::<f64>(fields, name).or_else(|| get::<String>(fields, name)?.trim().parse().ok());
        let is_chat = path.ends_with("/chat/completions");
        let choices = (number("n").unwrap_or(1.0) * prompts(fields) as f64).clamp(1.0, MAX_CHOICES.into()) as u32;
        let has_newer_limit = is_chat && is_given("max_completion_tokens");
        let limit = number(if has_newer_limit { "max_completion_tokens" } else { "max_tokens" });

        let has_format = get::<Format>(fields, "response_format").is_some_and(|it| it.r#type != "text");
        let is_strict =
            get::<Vec<Tool>>(fields, "tools").into_iter().flatten().any(|it| it.function.strict == Some(true));
        let has_grammar = has_format || is_strict || is_set("structured_outputs") || is_set("tool_choice");
        let hides_reasoning = get(fields, "include_reasoning") == Some(false);
        // With ids vLLM leaves out a completion's echo. And it starts a grammar at once if the reasoning is hidden.
        let can_have_ids = !(is_set("echo") || is_given("prompt_logprobs") || (hides_reasoning && has_grammar));

        let is_harmless = |name: &str| PLAIN.contains(&name) || resume::INCIDENTAL.contains(&name) || !is_set(name);
        let is_special = |name: &str| ["n", "response_format", "parallel_tool_calls"].contains(&name);
        // A completion's `"logprobs": 0` does ask for them.
        let wants_logprobs = is_given("logprobs") && get(fields, "logprobs") != Some(false);
        let is_plain = fields.keys().all(|name| is_harmless(name) || is_special(name))
            && !(choices > 1 || has_format || wants_logprobs || hides_reasoning || has_media(fields));
        Self {
            model: get(fields, "model"),
            conversation: conversation(fields),
            digest: digest(path, fields),
            is_chat,
            choices,
            max_tokens: limit.map(|limit| limit as u64).or((!is_chat).then_some(DEFAULT_COMPLETION_TOKENS)),
            has_newer_limit,
            min_tokens: number("min_tokens").map(|least| least as u64),
            // llama-server's clients send -1 for "none".
            needs_seed: number("seed").is_none_or(|seed| seed == -1.0) && number("temperature") != Some(0.0),
            is_plain,
            wants_ids: is_set("return_token_ids"),
            can_have_ids,
            hides_reasoning,
        }
    }

    /// For a request that is sent only to have its prompt computed, `min_tokens` must go too.
    pub(in crate::upstream) fn limit_to(&self, tokens: u64) -> Edits {
        let mut edits =
            vec![(if self.has_newer_limit { "max_completion_tokens" } else { "max_tokens" }, tokens.into())];
        if tokens == 1 && self.min_tokens.is_some() {
            edits.insert(0, ("min_tokens", 0.into()));
        }
        edits
    }
}

pub(super) fn get<'a, T: Deserialize<'a>>(fields: &Fields<'a>, name: &str) -> Option<T> {
    serde_json::from_str(fields.get(name)?.get()).ok()
}

/// A completion's `prompt` is a text, a list of ids, or a list of either.
fn prompts(fields: &Fields) -> usize {
    let first_item = fields.get("prompt").and_then(|it| it.get().strip_prefix('[')).map(str::trim_start);
    let is_batch = first_item.is_some_and(|it| it.starts_with(['"', '[']));
    get::<Vec<IgnoredAny>>(fields, "prompt").filter(|_| is_batch).map_or(1, |prompts| prompts.len())
}

fn has_media(fields: &Fields) -> bool {
    let contents = get::<Vec<Message>>(fields, "messages").into_iter().flatten().filter_map(|it| it.content);
    let parts = contents.filter_map(|content| serde_json::from_str::<Vec<Format>>(content.get()).ok());
    parts.flatten().any(|part| part.r#type != "text")
}

/// The same however the fields are ordered, spaced and escaped, and with or without null ones.
fn digest(path: &str, fields: &Fields) -> Digest {
    let matters =
        |(name, value): &(&String, &&RawValue)| value.get() != "null" && !resume::INCIDENTAL.contains(&name.as_str());
    let mut hasher = Sha256::new_with_prefix(path);
    for (name, value) in fields.iter().filter(matters).collect::<BTreeMap<_, _>>() {
        hasher.update(name);
        // What does not transcode, such as half a surrogate pair, counts up to the fault.
        let _ = serde_transcode::transcode(
            &mut serde_json::Deserializer::from_str(value.get()),
            &mut serde_json::Serializer::new(&mut hasher),
        );
    }
    resume::digest(hasher)
}
