//! Turns the body of a Messages request into a chat's.

use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{tools, turns};
use crate::{
    answer::Failure,
    api::translate::draft::{Draft, Rules, Task, is_set, unsupported},
    http::body::fields,
};

const TRANSLATED: [&str; 10] = [
    "messages",
    "system",
    "stream",
    "stream_options",
    "stop_sequences",
    "tools",
    "tool_choice",
    "thinking",
    "output_config",
    "output_format",
];
/// They are about billing, caching or where a model runs. `context_management` only lets a server drop old turns.
const PASSED_OVER: [&str; 9] = [
    "cache_control",
    "context_management",
    "diagnostics",
    "inference_geo",
    "metadata",
    "service_tier",
    "speed",
    "user_profile_id",
    "workspace_id",
];
const HOSTED: [&str; 2] = ["container", "mcp_servers"];

pub struct Request {
    pub chat: Bytes,
    pub model: String,
    pub is_streamed: bool,
    pub shows_thinking: bool,
}

#[derive(Deserialize)]
struct Fields {
    model: Option<String>,
    stream: Option<bool>,
    stop_sequences: Option<Vec<String>>,
    thinking: Option<Thinking>,
    output_config: Option<OutputConfig>,
    /// The older place of `output_config.format`.
    output_format: Option<Format>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Thinking {
    Enabled {
        budget_tokens: Option<Value>,
    },
    Adaptive,
    Disabled,
    /// No template can have a model think only there.
    BetweenTools,
}

#[derive(Default, Deserialize)]
struct OutputConfig {
    effort: Option<String>,
    format: Option<Format>,
}

#[derive(Deserialize)]
struct Format {
    r#type: Option<FormatType>,
    schema: Option<Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum FormatType {
    JsonSchema,
}

impl Request {
    pub fn of(json: &Value, task: Task, rules: Rules) -> Result<Self, Failure> {
        let given: Fields = fields(json)?;
        if let Some(name) = HOSTED.into_iter().find(|name| is_set(&json[name])) {
            return Err(unsupported(name, "this server runs no tools of its own"));
        }
        let is_own = |name: &str| TRANSLATED.contains(&name) || PASSED_OVER.contains(&name) || HOSTED.contains(&name);
        let mut chat = Draft::with_extras(json, rules, is_own)?;
        turns::add(json, &mut chat)?;
        chat.drop_empty_answer();
        chat.continue_last_answer(task);
        tools::add(json, &mut chat)?;
        chat.set("stop", given.stop_sequences.filter(|stops| !stops.is_empty()));
        let OutputConfig { effort, format } = given.output_config.unwrap_or_default();
        match format.or(given.output_format) {
            Some(Format { schema: Some(schema), .. }) => {
                let named = json!({"name": "output", "schema": schema});
                chat.set("response_format", json!({"type": "json_schema", "json_schema": named}));
            }
            Some(Format { r#type: Some(FormatType::JsonSchema), .. }) => {
                return Err(unsupported("output_config.format", "it has no schema"));
            }
            _ => {}
        }
        let shows_thinking = add_thinking(given.thinking, effort, &mut chat);
        let is_streamed = given.stream == Some(true) && task == Task::Answer;
        if is_streamed {
            chat.set("stream", true);
            // The first event has the length of the prompt.
            chat.set("stream_options", json!({"include_usage": true, "continuous_usage_stats": true}));
        }
        if task == Task::Count {
            chat.set("max_tokens", 1);
        }
        Ok(Self { chat: chat.finish()?, model: given.model.unwrap_or_default(), is_streamed, shows_thinking })
    }
}

/// Returns whether thinking is shown. If the request says nothing of it, the model does what it does by default.
fn add_thinking(thinking: Option<Thinking>, effort: Option<String>, chat: &mut Draft) -> bool {
    let switch = thinking.as_ref().map(|it| matches!(it, Thinking::Enabled { .. } | Thinking::Adaptive));
    let switch = switch.or((chat.rules == Rules::Earlier).then_some(false));
    let has_own_effort = chat.has("reasoning_effort");
    if !chat.has("chat_template_kwargs") && !has_own_effort {
        chat.set("chat_template_kwargs", switch.map(|is_on| json!({"enable_thinking": is_on})));
    }
    if chat.rules == Rules::Current && !has_own_effort {
        // Some templates know only this way to turn it off.
        chat.set("reasoning_effort", if switch == Some(false) { Some("none".into()) } else { effort });
    }
    if let Some(Thinking::Enabled { budget_tokens }) = thinking.filter(|_| chat.rules == Rules::Current) {
        chat.set("thinking_token_budget", budget_tokens);
    }
    switch != Some(false)
}
