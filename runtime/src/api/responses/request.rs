//! Reads the body of a request for a response, and makes its chat.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json, value::RawValue};

use super::{
    input,
    stored::{Id, Metadata, Style},
    tools::{self, Tools},
};
use crate::{
    answer::Failure,
    api::translate::draft::{Content, Draft, Rules, Task, invalid, is_set, text, unsupported},
    base::numbers,
    http::body::fields,
};

const TRANSLATED: [&str; 15] = [
    "background",
    "include",
    "input",
    "instructions",
    "max_output_tokens",
    "parallel_tool_calls",
    "previous_response_id",
    "reasoning",
    "store",
    "stream",
    "text",
    "tool_choice",
    "tools",
    "top_logprobs",
    "truncation",
];
/// They cannot change an answer here.
const PASSED_OVER: [&str; 12] = [
    "access_programs",
    "background_options",
    "client_metadata",
    "max_tool_calls",
    "metadata",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "storage_routing",
    "stream_options",
];
const REFUSED: [(&str, &str); 7] = [
    ("context_management", "this server does not compact a conversation"),
    ("conversation", "use previous_response_id"),
    ("enable_response_messages", "only vLLM's own route gives them"),
    ("image", "this API makes no images here"),
    ("moderation", "this server has no moderation model"),
    ("previous_input_messages", "only vLLM's own route takes them"),
    ("prompt", "this server keeps no prompt templates: send input"),
];

pub struct Request {
    /// All but the input.
    json: Value,
    given: Fields,
    /// With the instructions, and none of the input yet.
    chat: Draft,
    task: Task,
    pub previous: Option<String>,
    pub max_tokens: Option<usize>,
    pub is_streamed: bool,
    pub is_stored: bool,
    pub is_background: bool,
}

#[derive(Deserialize)]
struct Fields {
    model: Option<String>,
    instructions: Option<String>,
    previous_response_id: Option<String>,
    stream: Option<bool>,
    store: Option<bool>,
    background: Option<bool>,
    parallel_tool_calls: Option<bool>,
    tools: Option<Vec<Value>>,
    include: Option<Vec<String>>,
    truncation: Option<Truncation>,
    metadata: Option<Map<String, Value>>,
    reasoning: Option<Map<String, Value>>,
    text: Option<Map<String, Value>>,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Truncation {
    Auto,
    #[default]
    Disabled,
}

impl Request {
    pub fn of(mut json: Value, rules: Rules, task: Task) -> Result<Self, Failure> {
        let given: Fields = fields(&json)?;
        if let Some((name, cause)) = REFUSED.into_iter().find(|(name, _)| is_set(&json[name])) {
            return Err(unsupported(name, cause));
        }
        // Some clients write a mode as Anthropic's API has it.
        if let Some(mode @ ("auto" | "none" | "required")) = json["tool_choice"]["type"].as_str() {
            json["tool_choice"] = json!(mode);
        }
        let answers = task == Task::Answer;
        let (is_streamed, is_background) =
            (answers && given.stream == Some(true), answers && given.background == Some(true));
        let is_stored = answers && given.store != Some(false);
        if is_background && !is_stored {
            return Err(invalid("store", "a background response must be stored"));
        } else if is_background && is_set(&json["resume"]) {
            return Err(unsupported("resume", "a background response goes on by itself"));
        }
        let is_refused = |name: &str| REFUSED.iter().any(|(refused, _)| *refused == name);
        let is_own = |name: &str| TRANSLATED.contains(&name) || PASSED_OVER.contains(&name) || is_refused(name);
        let mut chat = Draft::with_extras(&json, rules, is_own)?;
        if let Some(instructions) = given.instructions.clone().filter(|text| !text.is_empty()) {
            chat.add_message("system", vec![Content::Text(instructions)]);
        }
        // The gateway routes by it.
        chat.set("prompt_cache_key", json["prompt_cache_key"].clone());
        chat.set("max_tokens", if answers { json["max_output_tokens"].clone() } else { json!(1) });
        chat.set("reasoning_effort", json["reasoning"]["effort"].clone());
        chat.set("response_format", response_format(&json["text"]["format"])?);
        if is_streamed || is_background {
            chat.set("stream", true);
            chat.set("stream_options", json!({"include_usage": true}));
        }
        let previous = given.previous_response_id.clone().filter(|id| !id.is_empty());
        let max_tokens = json["max_output_tokens"].as_u64().map(|limit| limit as usize);
        Ok(Self { json, given, chat, task, previous, max_tokens, is_streamed, is_stored, is_background })
    }

    /// Returns the response's head and its chat. The last `own` of the items are the request's own.
    pub fn finish(self, items: &[Value], own: usize) -> Result<(Metadata, Bytes), Failure> {
        let Self { json, given, mut chat, task, is_stored, .. } = self;
        let tools = Tools::of(given.tools.as_deref().unwrap_or_default(), items)?;
        for (at, item) in items.iter().enumerate() {
            let place = (at + own).checked_sub(items.len()).map_or("input".into(), |at| format!("input[{at}]"));
            input::add_to_chat(item, &place, &mut chat);
        }
        if chat.is_empty() {
            return Err(invalid("input", "it is missing or empty"));
        }
        if own > 0 && items.last().is_some_and(input::is_unfinished) {
            chat.continue_last_answer(task);
        }
        let includes = |name: &str| given.include.iter().flatten().any(|it| it == name);
        let has_logprobs = includes("message.output_text.logprobs") || is_set(&json["top_logprobs"]);
        if has_logprobs {
            chat.set("logprobs", true);
            chat.set("top_logprobs", json["top_logprobs"].clone());
        }
        let style = Style {
            has_summary: ["summary", "generate_summary"]
                .iter()
                .map(|it| &json["reasoning"][it])
                .any(|it| is_set(it) && it != "none"),
            // With no store, some clients keep reasoning only if it has this.
            has_encrypted_content: includes("reasoning.encrypted_content") || !is_stored,
            has_logprobs,
            may_truncate: given.truncation == Some(Truncation::Auto),
            targets: tools.targets(),
        };
        tools.add_to(&mut chat, &json["tool_choice"], given.parallel_tool_calls)?;
        let (model, fields) = (given.model.clone().unwrap_or_default(), settings(given, &json));
        Ok((Metadata { id: Id(rand::random()), model, fields, style }, chat.finish()?))
    }
}

/// A response repeats its request's settings. The Open Responses schema wants each, and a number for each number.
fn settings(given: Fields, json: &Value) -> Box<RawValue> {
    // vLLM takes a number in quotes too.
    let number = |name: &str| json[name].as_f64().or_else(|| json[name].as_str()?.trim().parse().ok());
    let count = |name: &str| number(name).map(|count| count as u64);
    let mut text = given.text.unwrap_or_default();
    text.retain(|_, value| !value.is_null());
    text.entry("format").or_insert(json!({"type": "text"}));
    let reasoning = given.reasoning.map(|mut reasoning| {
        ["effort", "summary"].into_iter().for_each(|name| _ = reasoning.entry(name).or_insert(Value::Null));
        reasoning
    });
    numbers::to_raw(&json!({
        "created_at": jiff::Timestamp::now().as_second(),
        "background": given.background == Some(true),
        "store": given.store != Some(false),
        "previous_response_id": given.previous_response_id,
        "instructions": given.instructions,
        "max_output_tokens": count("max_output_tokens"),
        "max_tool_calls": count("max_tool_calls"),
        "temperature": number("temperature").unwrap_or(1.0),
        "top_p": number("top_p").unwrap_or(1.0),
        "presence_penalty": number("presence_penalty").unwrap_or(0.0),
        "frequency_penalty": number("frequency_penalty").unwrap_or(0.0),
        "top_logprobs": count("top_logprobs").unwrap_or(0),
        "reasoning": reasoning,
        "text": text,
        "truncation": given.truncation.unwrap_or_default(),
        "tools": Vec::from_iter(given.tools.into_iter().flatten().filter_map(tools::shown)),
        "tool_choice": if json["tool_choice"].is_null() { json!("auto") } else { json["tool_choice"].clone() },
        "parallel_tool_calls": given.parallel_tool_calls != Some(false),
        "metadata": given.metadata.unwrap_or_default(),
        "service_tier": "default",
        "safety_identifier": json["safety_identifier"].as_str(),
        "prompt_cache_key": json["prompt_cache_key"].as_str(),
    }))
}

fn response_format(format: &Value) -> Result<Value, Failure> {
    if format.is_null() {
        return Ok(Value::Null);
    }
    match text(format, "type", "text.format")? {
        "text" => Ok(Value::Null),
        "json_object" => Ok(json!({"type": "json_object"})),
        "json_schema" if format["schema"].is_null() => Err(invalid("text.format", "schema is missing")),
        "json_schema" => {
            let mut named = format.as_object().cloned().unwrap_or_default();
            named.retain(|name, value| name != "type" && !value.is_null());
            named.entry("name").or_insert(json!("output"));
            Ok(json!({"type": "json_schema", "json_schema": named}))
        }
        kind => Err(unsupported("text.format", &format!("its type is {kind}"))),
    }
}
