//! Reads the body of a request for a response, all but its `input`.

use serde::Deserialize;
use serde_json::{Map, Value, json, value::to_raw_value};

use super::stored::{Id, Metadata};
use crate::{
    answer::Failure,
    api::translate::draft::{self, Draft, invalid, is_set, text, unsupported},
    http::body::fields,
};

const TRANSLATED: [&str; 14] = [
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
const REFUSED: [(&str, &str); 6] = [
    ("context_management", "this server does not compact a conversation"),
    ("conversation", "use previous_response_id"),
    ("image", "this API makes no images here"),
    ("moderation", "this server has no moderation model"),
    ("prompt", "this server keeps no prompt templates: send input"),
    ("top_logprobs", LOGPROBS),
];
const LOGPROBS: &str = "only chat completions give log-probabilities";

pub struct Request {
    pub head: Metadata,
    /// With the instructions, and none of the input yet.
    pub chat: Draft,
    pub input: Value,
    pub previous: Option<String>,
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
    truncation: Option<String>,
    metadata: Option<Map<String, Value>>,
    reasoning: Option<Map<String, Value>>,
    text: Option<Map<String, Value>>,
}

impl Request {
    pub fn of(mut json: Value) -> Result<Self, Failure> {
        let given: Fields = fields(&json)?;
        refuse_unsupported(&json, &given)?;
        // Some clients write a mode as Anthropic's API has it.
        if let Some(mode @ ("auto" | "none" | "required")) = json["tool_choice"]["type"].as_str() {
            json["tool_choice"] = json!(mode);
        }
        let (is_streamed, is_background) = (given.stream == Some(true), given.background == Some(true));
        let is_stored = given.store != Some(false);
        if is_background && !is_stored {
            return Err(invalid("store", "a background response must be stored"));
        }
        let is_refused = |name: &str| REFUSED.iter().any(|(refused, _)| *refused == name);
        let mut chat =
            Draft::with_extras(&json, |it| TRANSLATED.contains(&it) || PASSED_OVER.contains(&it) || is_refused(it))?;
        if let Some(instructions) = given.instructions.clone().filter(|text| !text.is_empty()) {
            chat.add_message("system", vec![draft::Content::Text(instructions)]);
        }
        let tools = add_tools(&given, &json["tool_choice"], &mut chat)?;
        // The gateway routes by it.
        chat.set("prompt_cache_key", json["prompt_cache_key"].clone());
        chat.set("max_tokens", json["max_output_tokens"].clone());
        chat.set("reasoning_effort", json["reasoning"]["effort"].clone());
        chat.set("response_format", response_format(&json["text"]["format"])?);
        if is_streamed || is_background {
            chat.set("stream", true);
            chat.set("stream_options", json!({"include_usage": true}));
        }

        let previous = given.previous_response_id.clone().filter(|id| !id.is_empty());
        let head = head(given, &json, tools);
        Ok(Self { head, chat, input: json["input"].take(), previous, is_streamed, is_stored, is_background })
    }
}

/// A response repeats its request's settings.
fn head(given: Fields, json: &Value, tools: Vec<Value>) -> Metadata {
    // A number may come in quotes.
    let number = |name: &str| json[name].as_f64().or_else(|| json[name].as_str()?.trim().parse().ok());
    let mut text = given.text.unwrap_or_default();
    text.retain(|_, value| !value.is_null());
    text.entry("format").or_insert(json!({"type": "text"}));
    let fields = json!({
        "created_at": jiff::Timestamp::now().as_second(),
        "background": given.background == Some(true),
        "store": given.store != Some(false),
        "previous_response_id": given.previous_response_id,
        "instructions": given.instructions,
        "max_output_tokens": number("max_output_tokens").map(|tokens| tokens as u64),
        "temperature": number("temperature"),
        "top_p": number("top_p"),
        "reasoning": given.reasoning,
        "text": text,
        "truncation": "disabled",
        "tools": tools,
        "tool_choice": if json["tool_choice"].is_null() { json!("auto") } else { json["tool_choice"].clone() },
        "parallel_tool_calls": given.parallel_tool_calls != Some(false),
        "metadata": given.metadata.unwrap_or_default(),
    });
    let fields = to_raw_value(&fields).expect("it is JSON");
    Metadata { id: Id(rand::random()), model: given.model.unwrap_or_default(), fields }
}

fn refuse_unsupported(json: &Value, given: &Fields) -> Result<(), Failure> {
    if let Some((name, cause)) = REFUSED.into_iter().find(|(name, _)| is_set(&json[name])) {
        return Err(unsupported(name, cause));
    }
    if given.include.iter().flatten().any(|name| name == "message.output_text.logprobs") {
        return Err(unsupported("include.message.output_text.logprobs", LOGPROBS));
    }
    if given.truncation.as_ref().is_some_and(|truncation| truncation != "disabled") {
        return Err(unsupported("truncation", "an input that is too long is refused, and never shortened"));
    }
    if given.background == Some(true) && is_set(&json["resume"]) {
        return Err(unsupported("resume", "a background response goes on by itself"));
    }
    Ok(())
}

/// Returns the tools as a response shows them.
fn add_tools(given: &Fields, choice: &Value, chat: &mut Draft) -> Result<Vec<Value>, Failure> {
    let (mut functions, mut shown) = (Vec::new(), Vec::new());
    for (at, tool) in given.tools.iter().flatten().enumerate() {
        let (name, strict) = (function_name(tool, &format!("tools[{at}]"))?, tool["strict"].as_bool());
        let (description, parameters) = (tool["description"].as_str(), &tool["parameters"]);
        functions.push(draft::function(name, description, Some(parameters), strict));
        shown.push(json!({"type": "function", "name": name, "description": description, "parameters": parameters, "strict": strict}));
    }
    let named = |tool: &Value| function_name(tool, "tool_choice").map(|name| draft::function(name, None, None, None));
    let choice = match choice {
        // vLLM refuses any choice where there are no tools.
        Value::String(mode) if functions.is_empty() && ["auto", "none"].contains(&mode.as_str()) => Value::Null,
        Value::Null | Value::String(_) => choice.clone(),
        _ if choice["type"] == "allowed_tools" => {
            let tools = choice["tools"].as_array().into_iter().flatten().map(named).collect::<Result<Vec<_>, _>>()?;
            json!({"type": "allowed_tools", "allowed_tools": {"mode": text(choice, "mode", "tool_choice")?, "tools": tools}})
        }
        _ => named(choice)?,
    };
    chat.set("tool_choice", choice);
    if !functions.is_empty() {
        chat.set("tools", functions);
        chat.set("parallel_tool_calls", given.parallel_tool_calls);
    }
    Ok(shown)
}

fn function_name<'a>(tool: &'a Value, place: &str) -> Result<&'a str, Failure> {
    match text(tool, "type", place)? {
        "function" if tool["name"].is_null() && tool["function"].is_object() => {
            Err(invalid(place, "this API has name and parameters beside type, and not inside function"))
        }
        "function" => text(tool, "name", place),
        kind => Err(unsupported(place, &format!("it is a {kind} tool, and this server takes only function tools"))),
    }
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
