//! Gives each message the one form that templates expect: a known role, text content, and arguments as an object.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use crate::{
    base::numbers::{self, Keep},
    native::model::Template,
};

pub type Message = Map<String, Value>;

/// Clients and templates know earlier reasoning by any of these.
pub const REASONING: [&str; 3] = ["reasoning_content", "reasoning", "thinking"];
const ROLES: [&str; 4] = ["system", "user", "assistant", "tool"];
const OTHER_NAMES: [(&str, &str); 5] =
    [("developer", "system"), ("function", "tool"), ("human", "user"), ("ai", "assistant"), ("model", "assistant")];

pub fn normalise(messages: Vec<Message>, template: &Template) -> Result<Vec<Message>, String> {
    if messages.is_empty() {
        return Err("messages is empty".into());
    }
    let mut shown = BTreeSet::from(ROLES.map(String::from));
    let each = |(at, message)| {
        let message = one(message).map_err(|fault| format!("messages[{at}]: {fault}"))?;
        let role = role(&message);
        if !template.habits.shows_any_role && shown.insert(role.into()) && !template.shows_role(role) {
            let known = ROLES.join(", ");
            return Err(format!(
                "messages[{at}]: the chat template has no place for the role `{role:.100}`: use {known}"
            ));
        }
        Ok(message)
    };
    messages.into_iter().enumerate().map(each).collect()
}

pub fn new(role: &str, text: impl Into<Value>) -> Message {
    Message::from_iter([("role".into(), role.into()), ("content".into(), text.into())])
}

pub fn role(message: &Message) -> &str {
    message["role"].as_str().unwrap_or_default()
}

pub fn text(message: &Message) -> &str {
    message["content"].as_str().unwrap_or_default()
}

pub fn calls(message: &Message) -> &[Value] {
    message.get("tool_calls").and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

fn one(mut message: Message) -> Result<Message, String> {
    message.retain(|_, value| !value.is_null() && value.as_array().is_none_or(|list| !list.is_empty()));
    let given = message.get("role").and_then(Value::as_str).ok_or("role must be a string")?.trim().to_lowercase();
    let mut names = ROLES.map(|role| (role, role)).into_iter().chain(OTHER_NAMES);
    if let Some((_, role)) = names.find(|(name, _)| *name == given) {
        message["role"] = role.into();
    }
    let (mut texts, mut thoughts) = (Vec::new(), Vec::new());
    match message.get_mut("content").map(Value::take) {
        None => texts.extend(message.get("refusal").and_then(Value::as_str).map(String::from)),
        Some(Value::String(text)) => texts.push(text),
        Some(Value::Array(parts)) => parts.iter().try_for_each(|part| read_part(part, &mut texts, &mut thoughts))?,
        Some(_) => return Err("content must be a string or a list of parts".into()),
    }
    message.insert("content".into(), texts.join("\n").into());
    let named = REASONING.iter().find_map(|name| message.get(*name).filter(|it| it.is_string()).cloned());
    if let Some(reasoning) = named.or((!thoughts.is_empty()).then(|| thoughts.join("\n").into())) {
        message.extend(REASONING.map(|name| (name.into(), reasoning.clone())));
    }
    if let Some(function) = message.shift_remove("function_call") {
        message.entry("tool_calls").or_insert(json!([{"type": "function", "function": function}]));
    }
    match message.get_mut("tool_calls") {
        None => {}
        Some(Value::Array(calls)) => calls.iter_mut().try_for_each(read_call)?,
        Some(_) => return Err("tool_calls must be a list".into()),
    }
    Ok(message)
}

fn read_part(part: &Value, texts: &mut Vec<String>, thoughts: &mut Vec<String>) -> Result<(), String> {
    match (part["type"].as_str(), part.as_str().or(part["text"].as_str())) {
        (None | Some("text" | "input_text" | "output_text"), Some(text)) => texts.push(text.into()),
        (Some("refusal"), _) => texts.push(part["refusal"].as_str().unwrap_or_default().into()),
        (Some(kind @ ("thinking" | "reasoning")), text) => match &part[kind] {
            // Mistral's API nests them.
            Value::Array(inner) => thoughts.extend(inner.iter().filter_map(|it| it["text"].as_str()).map(String::from)),
            own => thoughts.extend(own.as_str().or(text).map(String::from)),
        },
        (Some("redacted_thinking"), _) => {}
        (kind, _) => {
            return Err(format!("a content part of type {:.40} is not supported, only text", kind.unwrap_or("none")));
        }
    }
    Ok(())
}

fn read_call(call: &mut Value) -> Result<(), String> {
    if !call.is_object() {
        return Err("each of tool_calls must be an object".into());
    }
    let Some(function) = call.get_mut("function").and_then(Value::as_object_mut) else { return Ok(()) };
    let arguments = function.entry("arguments").or_insert(Value::Null);
    if arguments.is_null() || arguments.as_str().is_some_and(|text| text.trim().is_empty()) {
        *arguments = json!({});
    } else if let Some(text) = arguments.as_str()
        && let Ok(parsed) = numbers::parse(text.as_bytes(), Keep::Integers)
    {
        *arguments = parsed;
    }
    Ok(())
}
