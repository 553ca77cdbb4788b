//! A response's input items: the one form in which they are stored and listed, and what they are in a chat.

use serde_json::{Value, json};

use crate::{
    answer::Failure,
    api::translate::draft::{Content, Draft, invalid, text, unsupported},
};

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
    let (prefix, mut item) = match kind {
        "item_reference" => return Ok(Given::Reference(field("id")?.into())),
        "message" => {
            let role = field("role")?;
            if !["user", "assistant", "system", "developer"].contains(&role) {
                return Err(invalid(place, "role must be user, assistant, system or developer"));
            }
            ("msg", json!({"role": role, "content": parts(&given["content"], role == "assistant", place)?}))
        }
        "function_call" => {
            ("fc", json!({"call_id": field("call_id")?, "name": field("name")?, "arguments": field("arguments")?}))
        }
        "function_call_output" => {
            let output = &given["output"];
            let output = if output.is_string() { output.clone() } else { parts(output, false, place)?.into() };
            ("fco", json!({"call_id": field("call_id")?, "output": output}))
        }
        "reasoning" => {
            let list =
                |name: &str, kind| texts(&given[name]).map(|it| json!({"type": kind, "text": it})).collect::<Value>();
            ("rs", json!({"summary": list("summary", "summary_text"), "content": list("content", "reasoning_text")}))
        }
        kind => return Err(unsupported(place, &format!("it is a {kind} item"))),
    };
    let id = given["id"].as_str().map_or_else(|| format!("{prefix}_{:032x}", rand::random::<u128>()), String::from);
    (item["type"], item["id"], item["status"]) = (json!(kind), json!(id), json!("completed"));
    Ok(Given::Item(item))
}

fn parts(content: &Value, is_output: bool, place: &str) -> Result<Vec<Value>, Failure> {
    let of_text = |text: &str| match is_output {
        true => json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []}),
        false => json!({"type": "input_text", "text": text}),
    };
    let part = |part: &Value| match text(part, "type", place)? {
        "input_text" | "output_text" | "text" => text(part, "text", place).map(of_text),
        "refusal" => text(part, "refusal", place).map(of_text),
        "input_image" if part["file_id"].is_null() => {
            let detail = part["detail"].as_str().unwrap_or("auto");
            Ok(json!({"type": "input_image", "image_url": text(part, "image_url", place)?, "detail": detail}))
        }
        "input_image" => Err(unsupported(place, "this server keeps no files: give image_url in place of file_id")),
        kind => Err(unsupported(place, &format!("it has a part of type {kind}"))),
    };
    match content {
        Value::Null if is_output => Ok(Vec::new()),
        Value::String(text) => Ok(vec![of_text(text)]),
        Value::Array(parts) => parts.iter().map(part).collect(),
        _ => Err(invalid(place, "expected a string or a list of parts")),
    }
}

/// Takes an item that `read` has given, or one of a response's output.
pub fn add_to_chat(item: &Value, chat: &mut Draft) {
    let field = |name: &str| item[name].as_str().unwrap_or_default();
    match field("type") {
        "function_call" => chat.add_call(field("call_id"), field("name"), field("arguments")),
        "function_call_output" => chat.add_result(field("call_id"), contents(&item["output"])),
        "reasoning" => chat.add_reasoning(&texts(&item["content"]).collect::<String>()),
        // Few templates know a developer.
        _ if field("role") == "developer" => chat.add_message("system", contents(&item["content"])),
        _ => chat.add_message(field("role"), contents(&item["content"])),
    }
}

fn contents(parts: &Value) -> Vec<Content> {
    let content = |part: &Value| match part["image_url"].as_str() {
        Some(url) => Content::Image(url.into()),
        None => Content::Text(part.as_str().or(part["text"].as_str()).unwrap_or_default().into()),
    };
    parts.as_array().map_or_else(|| vec![content(parts)], |parts| parts.iter().map(content).collect())
}

fn texts(parts: &Value) -> impl Iterator<Item = &str> {
    parts.as_array().into_iter().flatten().filter_map(|part| part["text"].as_str())
}
