//! A response's input items: the one form in which they are stored and listed, and what they are in a chat.

use serde_json::{Value, json};

use super::{custom, reasoning, tools};
use crate::{
    answer::Failure,
    api::translate::draft::{Content, Draft, invalid, text, unsupported},
    base::numbers,
};

const UNFINISHED: [&str; 2] = ["in_progress", "incomplete"];

/// An item of the request.
pub enum Given {
    Item(Value),
    /// The id of an item of a stored response.
    Reference(String),
}

pub fn read(input: Value) -> Result<Vec<Given>, Failure> {
    let items = match input {
        Value::Null => Vec::new(),
        Value::String(_) => vec![json!({"role": "user", "content": input})],
        Value::Array(items) => items,
        _ => return Err(invalid("input", "expected a string or a list of items")),
    };
    items.iter().enumerate().map(|(at, item)| read_item(item, &format!("input[{at}]"))).collect()
}

fn read_item(given: &Value, place: &str) -> Result<Given, Failure> {
    let field = |name| text(given, name, place);
    let is_reference = given["role"].is_null() && given["id"].is_string();
    let kind = given["type"].as_str().unwrap_or(if is_reference { "item_reference" } else { "message" });
    let listed_tools = || given["tools"].as_array().ok_or_else(|| invalid(place, "tools must be a list"));
    let (prefix, mut item) = match kind {
        "item_reference" => return Ok(Given::Reference(field("id")?.into())),
        "message" => {
            let role = field("role")?;
            if !["user", "assistant", "system", "developer"].contains(&role) {
                return Err(invalid(place, "role must be user, assistant, system or developer"));
            }
            ("msg", json!({"role": role, "content": parts(&given["content"], role == "assistant", place)?}))
        }
        // What another agent has written to this one.
        "agent_message" => {
            ("msg", json!({"type": "message", "role": "user", "content": parts(&given["content"], false, place)?}))
        }
        "function_call" => {
            ("fc", json!({"call_id": field("call_id")?, "name": field("name")?, "arguments": field("arguments")?}))
        }
        "custom_tool_call" => {
            ("ctc", json!({"call_id": field("call_id")?, "name": field("name")?, "input": field("input")?}))
        }
        "function_call_output" | "custom_tool_call_output" => {
            let output = &given["output"];
            let output = match output {
                Value::String(_) => output.clone(),
                // A part that a tool has written badly stays in the history, so it must not be refused.
                Value::Array(all) => {
                    all.iter().map(|it| part(it, false, place).unwrap_or_else(|_| it.clone())).collect()
                }
                _ => return Err(invalid(place, "output must be a string or a list of parts")),
            };
            (
                if kind == "function_call_output" { "fco" } else { "ctco" },
                json!({"call_id": field("call_id")?, "output": output}),
            )
        }
        "tool_search_call" => (
            "tsc",
            json!({"call_id": given["call_id"].as_str(), "execution": "client", "arguments": given["arguments"]}),
        ),
        "tool_search_output" => {
            ("tso", json!({"call_id": given["call_id"].as_str(), "execution": "client", "tools": listed_tools()?}))
        }
        "additional_tools" => ("at", json!({"role": "developer", "tools": listed_tools()?})),
        "reasoning" => {
            let mut given = given.clone();
            reasoning::unseal(&mut given);
            let list =
                |name: &str, kind| texts(&given[name]).map(|it| json!({"type": kind, "text": it})).collect::<Value>();
            ("rs", json!({"summary": list("summary", "summary_text"), "content": list("content", "reasoning_text")}))
        }
        kind => return Err(unsupported(place, &format!("it is a {kind} item"))),
    };
    let id = given["id"].as_str().map_or_else(|| format!("{prefix}_{:032x}", rand::random::<u128>()), String::from);
    let status = given["status"].as_str().filter(|status| UNFINISHED.contains(status)).unwrap_or("completed");
    (item["id"], item["status"]) = (json!(id), json!(status));
    if item["type"].is_null() {
        item["type"] = json!(kind);
    }
    if let Some(namespace) = given["namespace"].as_str() {
        item["namespace"] = json!(namespace);
    }
    Ok(Given::Item(item))
}

/// Whether it is a message that the answer is to go on from.
pub fn is_unfinished(item: &Value) -> bool {
    item["role"] == "assistant" && UNFINISHED.iter().any(|status| item["status"] == *status)
}

fn parts(content: &Value, is_output: bool, place: &str) -> Result<Vec<Value>, Failure> {
    match content {
        Value::Null if is_output => Ok(Vec::new()),
        Value::String(text) => Ok(vec![text_part(text, is_output)]),
        Value::Array(parts) => parts.iter().map(|it| part(it, is_output, place)).collect(),
        _ => Err(invalid(place, "expected a string or a list of parts")),
    }
}

fn part(given: &Value, is_output: bool, place: &str) -> Result<Value, Failure> {
    let text_in = |name| text(given, name, place).map(|text| text_part(text, is_output));
    match text(given, "type", place)? {
        "input_text" | "output_text" | "text" => text_in("text"),
        "refusal" => text_in("refusal"),
        // Codex puts plain text there, unless its provider is OpenAI.
        "encrypted_content" => text_in("encrypted_content"),
        "input_image" if given["file_id"].is_null() => {
            let detail = given["detail"].as_str().unwrap_or("auto");
            Ok(json!({"type": "input_image", "image_url": text(given, "image_url", place)?, "detail": detail}))
        }
        _ => Ok(given.clone()),
    }
}

fn text_part(text: &str, is_output: bool) -> Value {
    match is_output {
        true => json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []}),
        false => json!({"type": "input_text", "text": text}),
    }
}

/// Takes an item that `read` has given, or one of a response's output.
pub fn add_to_chat(item: &Value, place: &str, chat: &mut Draft) {
    let field = |name: &str| item[name].as_str().unwrap_or_default();
    let (name, call_id) = (tools::flat_name(item["namespace"].as_str(), field("name")), item["call_id"].as_str());
    match field("type") {
        "function_call" => chat.add_call(field("call_id"), &name, field("arguments")),
        "custom_tool_call" => chat.add_call(field("call_id"), &name, &custom::arguments(field("input"))),
        "tool_search_call" => {
            let arguments = match &item["arguments"] {
                Value::Null => "{}".into(),
                Value::String(text) => text.clone(),
                other => numbers::to_string(other),
            };
            // A search that OpenAI ran has no id of a call. Its own may be new with each request.
            chat.add_call(call_id.unwrap_or(tools::SEARCH), tools::SEARCH, &arguments);
        }
        "function_call_output" | "custom_tool_call_output" => {
            chat.add_result(call_id, contents(&item["output"], place))
        }
        "tool_search_output" => chat.add_result(call_id, vec![Content::Text(tools::found_in(item))]),
        "additional_tools" => {}
        "reasoning" => {
            let said = ["content", "summary"].map(|name| texts(&item[name]).collect::<String>());
            chat.add_reasoning(said.iter().find(|text| !text.is_empty()).map_or("", String::as_str));
        }
        // Few templates know a developer.
        _ if field("role") == "developer" => chat.add_message("system", contents(&item["content"], place)),
        _ => chat.add_message(field("role"), contents(&item["content"], place)),
    }
}

fn contents(parts: &Value, place: &str) -> Vec<Content> {
    let content = |part: &Value| match (part["type"].as_str(), part["image_url"].as_str()) {
        (None, _) => Content::Text(part.as_str().map_or_else(|| numbers::to_string(part), Into::into)),
        (Some("input_text" | "output_text"), _) => Content::Text(part["text"].as_str().unwrap_or_default().into()),
        (Some("input_image"), Some(url)) => Content::Image(url.into()),
        (Some("input_image"), None) => Content::Other { kind: "input_image (with no URL)".into(), place: place.into() },
        (Some(kind), _) => Content::Other { kind: kind.into(), place: place.into() },
    };
    parts.as_array().map_or_else(|| vec![content(parts)], |parts| parts.iter().map(content).collect())
}

fn texts(parts: &Value) -> impl Iterator<Item = &str> {
    parts.as_array().into_iter().flatten().filter_map(|part| part["text"].as_str())
}
