//! What a request asks for, as far as that decides how another engine can continue it. The engine checks it all.

use lastword_policy::route::Key;
use serde::{Deserialize, de::IgnoredAny};

use super::{
    Edits, Fields,
    conversation::{Message, conversation},
};
use crate::base::resume;

/// With any of these, the answer would change if its start were part of the prompt, in a way that cannot be undone.
const NEED_THEIR_OWN_PROMPT: [&str; 6] =
    ["echo", "use_beam_search", "prompt_embeds", "suffix", "kv_transfer_params", "input_ids"];
/// These leave the shape of a whole response as it is. Any other field that is set may not, known or not.
const KEEP_THE_SHAPE: [&str; 32] = [
    "add_generation_prompt",
    "add_special_tokens",
    "cache_salt",
    "chat_template",
    "chat_template_kwargs",
    "continue_final_message",
    "frequency_penalty",
    "ignore_eos",
    "logit_bias",
    "max_completion_tokens",
    "max_tokens",
    "messages",
    "min_p",
    "min_tokens",
    "n",
    "parallel_tool_calls",
    "presence_penalty",
    "priority",
    "prompt",
    "prompt_cache_key",
    "reasoning_effort",
    "repetition_penalty",
    "response_format",
    "safety_identifier",
    "seed",
    "stop",
    "stop_token_ids",
    "structured_outputs",
    "temperature",
    "thinking_token_budget",
    "top_k",
    "top_p",
];
/// What clients send for a feature that they do not use.
const UNSET: [&str; 9] = ["null", "false", "0", "0.0", "[]", "{}", r#""""#, r#""none""#, r#""auto""#];
/// More than any engine takes.
const MAX_CHOICES: u32 = 1 << 16;
const DEFAULT_COMPLETION_TOKENS: u64 = 16;

#[derive(Clone, Default)]
pub struct RequestFeatures {
    pub model: Option<String>,
    pub conversation: Option<Key>,
    pub is_chat: bool,
    pub choices: u32,
    pub prompts: u32,
    pub max_tokens: Option<u64>,
    /// Whether that limit is in `max_completion_tokens`.
    has_newer_limit: bool,
    pub min_tokens: Option<u64>,
    pub needs_seed: bool,
    /// Whether the answer's start may be sent as part of the prompt.
    pub may_extend_prompt: bool,
    /// Whether its whole response holds nothing that a stream would not tell.
    pub has_plain_response: bool,
    pub has_tools: bool,
    pub wants_logprobs: bool,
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
struct Tool {
    function: Function,
}

#[derive(Deserialize)]
struct Function {
    strict: Option<bool>,
}

impl RequestFeatures {
    pub fn of(path: &str, fields: &Fields, named: Option<Key>) -> Self {
        let is_set = |name: &str| fields.get(name).is_some_and(|value| !UNSET.contains(&value.get()));
        let is_given = |name: &str| fields.get(name).is_some_and(|value| value.get() != "null");
        // vLLM takes a number in quotes too.
        let number = |name| get::<f64>(fields, name).or_else(|| get::<String>(fields, name)?.trim().parse().ok());
        let is_chat = path.ends_with("/chat/completions");
        let prompts = prompts(fields).clamp(1, MAX_CHOICES as usize) as u32;
        let choices = (number("n").unwrap_or(1.0) * f64::from(prompts)).clamp(1.0, MAX_CHOICES.into()) as u32;
        let has_newer_limit = is_chat && is_given("max_completion_tokens");
        let limit = number(if has_newer_limit { "max_completion_tokens" } else { "max_tokens" });

        let has_format = get::<Format>(fields, "response_format").is_some_and(|it| it.r#type != "text");
        let is_strict =
            || get::<Vec<Tool>>(fields, "tools").into_iter().flatten().any(|it| it.function.strict == Some(true));
        let has_grammar = || has_format || is_strict() || is_set("structured_outputs") || is_set("tool_choice");
        let hides_reasoning = get(fields, "include_reasoning") == Some(false);
        // With ids vLLM leaves out a completion's echo. And it starts a grammar at once if the reasoning is hidden.
        let can_have_ids = !(is_set("echo") || is_given("prompt_logprobs") || (hides_reasoning && has_grammar()));

        // A completion's `"logprobs": 0` does ask for them.
        let wants_logprobs = is_given("logprobs") && get(fields, "logprobs") != Some(false);
        let keeps_shape = |name: &str| KEEP_THE_SHAPE.contains(&name) || resume::INCIDENTAL.contains(&name);
        let has_plain_response = fields.keys().all(|name| keeps_shape(name) || !is_set(name))
            && !(choices > 1 || wants_logprobs || hides_reasoning || is_given("stream_options"));
        Self {
            model: get(fields, "model"),
            conversation: conversation(fields, named),
            is_chat,
            choices,
            prompts,
            max_tokens: limit.map(|limit| limit as u64).or((!is_chat).then_some(DEFAULT_COMPLETION_TOKENS)),
            has_newer_limit,
            min_tokens: number("min_tokens").map(|least| least as u64),
            // llama-server's clients send -1 for "none".
            needs_seed: number("seed").is_none_or(|seed| seed == -1.0) && number("temperature") != Some(0.0),
            may_extend_prompt: can_have_ids && !NEED_THEIR_OWN_PROMPT.into_iter().any(is_set),
            has_plain_response: has_plain_response && can_have_ids,
            has_tools: is_set("tools") && get(fields, "tool_choice") != Some("none"),
            wants_logprobs,
            wants_ids: is_set("return_token_ids"),
            can_have_ids,
            hides_reasoning,
        }
    }

    /// For a request that is sent only to have its prompt computed, `min_tokens` must go too.
    pub(in crate::relay::upstream) fn limit_to(&self, tokens: u64) -> Edits {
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

pub(super) fn has_media(messages: &[u8]) -> bool {
    let contents = serde_json::from_slice::<Vec<Message>>(messages).into_iter().flatten().filter_map(|it| it.content);
    let parts = contents.filter_map(|content| serde_json::from_str::<Vec<Format>>(content.get()).ok());
    parts.flatten().any(|part| part.r#type != "text")
}
