//! Turns the body of a Messages request into a chat's.

use bytes::Bytes;
use lastword_policy::outcome::Fault;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    answer::{Failure, code},
    api::translate::draft::{self, Content, Draft, invalid, is_set, text, unsupported},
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

#[derive(Clone, Copy, PartialEq)]
pub enum Task {
    Answer,
    Count,
}

/// What an engine has refused, and the request can do without.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct LeftOut {
    /// With Mistral's tokenizers, vLLM refuses every argument for the template.
    thinking_switch: bool,
    /// This API requires one, so clients send a large one. The answer then ends with the context.
    max_tokens: bool,
}

#[derive(Deserialize)]
struct Fields {
    model: Option<String>,
    stream: Option<bool>,
    stop_sequences: Option<Vec<String>>,
    tools: Option<Vec<Tool>>,
    tool_choice: Option<ToolChoice>,
    thinking: Option<Thinking>,
    output_config: Option<OutputConfig>,
    /// The older place of `output_config.format`.
    output_format: Option<Format>,
}

#[derive(Deserialize)]
struct Tool {
    r#type: Option<String>,
    name: Option<String>,
    description: Option<String>,
    input_schema: Option<Value>,
    strict: Option<bool>,
}

#[derive(Deserialize)]
struct ToolChoice {
    #[serde(flatten)]
    mode: ToolMode,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ToolMode {
    Auto,
    Any,
    None,
    Tool { name: String },
}

#[derive(PartialEq, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Thinking {
    Enabled,
    Adaptive,
    Disabled,
}

#[derive(Deserialize)]
struct OutputConfig {
    format: Option<Format>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Format {
    JsonSchema { schema: Value },
}

impl LeftOut {
    /// `None` if leaving out more would not help.
    pub fn after(self, error: &Failure) -> Option<Self> {
        let next = Self {
            thinking_switch: self.thinking_switch || error.param.as_deref() == Some("chat_template"),
            max_tokens: self.max_tokens || is_about_the_context(error),
        };
        (error.fault == Fault::Client && next != self).then_some(next)
    }
}

/// Other engines have no code for it.
fn is_about_the_context(error: &Failure) -> bool {
    error.is(code::CONTEXT_LENGTH_EXCEEDED)
        || ["context length", "max_model_len"].iter().any(|it| error.message.contains(it))
}

impl Request {
    pub fn of(json: &Value, task: Task, left_out: LeftOut) -> Result<Self, Failure> {
        let given: Fields = fields(json)?;
        if let Some(name) = HOSTED.into_iter().find(|name| is_set(&json[name])) {
            return Err(unsupported(name, "this server runs no tools of its own"));
        }
        let is_own = |name: &str| TRANSLATED.contains(&name) || PASSED_OVER.contains(&name) || HOSTED.contains(&name);
        let mut chat = Draft::with_extras(json, is_own)?;
        add_turns(json, &mut chat)?;
        chat.drop_empty_answer();
        // The answer goes on from a last message of the assistant's.
        if chat.ends_with_assistant() {
            chat.set("continue_final_message", (task == Task::Answer).then_some(true));
            chat.set("add_generation_prompt", false);
        }
        if left_out.max_tokens {
            chat.unset("max_tokens");
        }
        add_tools(given.tools.unwrap_or_default(), given.tool_choice, &mut chat)?;
        chat.set("stop", given.stop_sequences.filter(|stops| !stops.is_empty()));
        if let Some(Format::JsonSchema { schema }) =
            given.output_config.and_then(|it| it.format).or(given.output_format)
        {
            let named = json!({"name": "output", "schema": schema});
            chat.set("response_format", json!({"type": "json_schema", "json_schema": named}));
        }
        let shows_thinking = given.thinking.as_ref().is_some_and(|thinking| *thinking != Thinking::Disabled);
        // In this API a model thinks only when it is asked to.
        if !left_out.thinking_switch && !chat.has("chat_template_kwargs") && !chat.has("reasoning_effort") {
            chat.set("chat_template_kwargs", json!({"enable_thinking": shows_thinking}));
        }
        let is_streamed = given.stream == Some(true) && task == Task::Answer;
        if is_streamed {
            chat.set("stream", true);
            // The first event has the length of the prompt.
            chat.set("stream_options", json!({"include_usage": true, "continuous_usage_stats": true}));
        }
        if task == Task::Count {
            chat.set("max_tokens", 1);
        }
        Ok(Self { chat: chat.finish(), model: given.model.unwrap_or_default(), is_streamed, shows_thinking })
    }
}

fn add_turns(json: &Value, chat: &mut Draft) -> Result<(), Failure> {
    if is_set(&json["system"]) {
        chat.add_message("system", contents(&json["system"], "system")?);
    }
    let messages = json["messages"].as_array().filter(|messages| !messages.is_empty());
    let messages = messages.ok_or_else(|| invalid("messages", "expected a list of at least one message"))?;
    for (at, message) in messages.iter().enumerate() {
        add_turn(message, &format!("messages[{at}]"), chat)?;
    }
    Ok(())
}

fn add_turn(message: &Value, place: &str, chat: &mut Draft) -> Result<(), Failure> {
    let role = text(message, "role", place)?;
    if !["user", "assistant", "system"].contains(&role) {
        return Err(invalid(place, "role must be user, assistant or system"));
    }
    let Some(blocks) = message["content"].as_array() else {
        chat.add_message(role, contents(&message["content"], &format!("{place}.content"))?);
        return Ok(());
    };
    let (mut said, mut calls) = (Vec::new(), Vec::new());
    for (at, block) in blocks.iter().enumerate() {
        let place = &format!("{place}.content[{at}]");
        match text(block, "type", place)? {
            "thinking" => chat.add_reasoning(text(block, "thinking", place)?),
            // Only its maker can read it.
            "redacted_thinking" => {}
            "tool_use" => calls.push((text(block, "id", place)?, text(block, "name", place)?, &block["input"])),
            "tool_result" => {
                let flag = (block["is_error"] == true).then(|| Content::Text("The tool failed.".into()));
                let result = if block["content"].is_null() { Vec::new() } else { contents(&block["content"], place)? };
                chat.add_result(text(block, "tool_use_id", place)?, flag.into_iter().chain(result).collect());
            }
            _ => said.push(content(block, place)?),
        }
    }
    if !said.is_empty() || blocks.is_empty() {
        chat.add_message(role, said);
    }
    for (id, name, input) in calls {
        chat.add_call(id, name, &if input.is_null() { "{}".into() } else { input.to_string() });
    }
    Ok(())
}

fn contents(given: &Value, place: &str) -> Result<Vec<Content>, Failure> {
    match given {
        Value::String(text) => Ok(vec![Content::Text(text.clone())]),
        Value::Array(blocks) => blocks.iter().map(|block| content(block, place)).collect(),
        _ => Err(invalid(place, "expected a string or a list of blocks")),
    }
}

fn content(block: &Value, place: &str) -> Result<Content, Failure> {
    let source = |name| text(&block["source"], name, place);
    Ok(match (text(block, "type", place)?, block["source"]["type"].as_str()) {
        ("text", _) => Content::Text(text(block, "text", place)?.into()),
        ("document", Some("text")) => Content::Text(source("data")?.into()),
        ("image", Some("url")) => Content::Image(source("url")?.into()),
        ("image", Some("base64")) => {
            Content::Image(format!("data:{};base64,{}", source("media_type")?, source("data")?))
        }
        (kind, Some(source)) => {
            return Err(unsupported(place, &format!("it is a {kind} block from a {source} source")));
        }
        (kind, None) => return Err(unsupported(place, &format!("it is a {kind} block"))),
    })
}

fn add_tools(tools: Vec<Tool>, choice: Option<ToolChoice>, chat: &mut Draft) -> Result<(), Failure> {
    let function = |(at, tool): (usize, &Tool)| match (tool.r#type.as_deref(), &tool.name) {
        (None | Some("custom"), Some(name)) => {
            Ok(draft::function(name, tool.description.as_deref(), tool.input_schema.as_ref(), tool.strict))
        }
        (None | Some("custom"), None) => Err(invalid(&format!("tools[{at}]"), "name must be a string")),
        (Some(kind), _) => {
            Err(unsupported(&format!("tools[{at}]"), &format!("{kind} is one of Anthropic's own tools")))
        }
    };
    let functions = tools.iter().enumerate().map(function).collect::<Result<Vec<_>, _>>()?;
    chat.set("tools", Some(functions).filter(|functions| !functions.is_empty()));
    // vLLM refuses any choice where there are no tools.
    let matters =
        |choice: &ToolChoice| !tools.is_empty() || matches!(choice.mode, ToolMode::Any | ToolMode::Tool { .. });
    let Some(ToolChoice { mode, disable_parallel_tool_use }) = choice.filter(matters) else { return Ok(()) };
    chat.set("parallel_tool_calls", disable_parallel_tool_use.map(|is_disabled| !is_disabled));
    let mode = match mode {
        ToolMode::Auto => json!("auto"),
        ToolMode::Any => json!("required"),
        ToolMode::None => json!("none"),
        ToolMode::Tool { name } => draft::function(&name, None, None, None),
    };
    chat.set("tool_choice", mode);
    Ok(())
}
