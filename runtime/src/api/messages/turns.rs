//! Adds the `system` and the `messages` of a Messages request to a chat.

use serde_json::Value;

use crate::{
    answer::Failure,
    api::translate::draft::{Content, Draft, Rules, invalid, is_set, text},
    base::numbers,
};

/// Claude Code begins its instructions with this line, which can change with each request. No later turn would then
/// find its prompt in the cache.
const BILLING_LINE: &str = "x-anthropic-billing-header";

pub fn add(json: &Value, chat: &mut Draft) -> Result<(), Failure> {
    if is_set(&json["system"]) {
        add_instructions(&json["system"], "system", chat)?;
    }
    let missing = || invalid("messages", "expected a list of at least one message");
    for (at, message) in json["messages"].as_array().ok_or_else(missing)?.iter().enumerate() {
        add_turn(message, &format!("messages[{at}]"), chat)?;
    }
    if chat.is_empty() { Err(missing()) } else { Ok(()) }
}

fn add_instructions(given: &Value, place: &str, chat: &mut Draft) -> Result<(), Failure> {
    let mut parts = contents(given, place)?;
    parts.retain_mut(|part| match part {
        Content::Text(text) if text.starts_with(BILLING_LINE) && chat.rules == Rules::Current => {
            *text = text.split_once('\n').map_or("", |(_, rest)| rest.trim_start()).into();
            !text.is_empty()
        }
        _ => true,
    });
    if !parts.is_empty() {
        chat.add_message("system", parts);
    }
    Ok(())
}

fn add_turn(message: &Value, place: &str, chat: &mut Draft) -> Result<(), Failure> {
    let (role, given) = (text(message, "role", place)?, &message["content"]);
    if !["user", "assistant", "system"].contains(&role) {
        return Err(invalid(place, "role must be user, assistant or system"));
    } else if role == "system" {
        return add_instructions(given, &format!("{place}.content"), chat);
    }
    let Some(blocks) = given.as_array() else {
        chat.add_message(role, contents(given, &format!("{place}.content"))?);
        return Ok(());
    };
    let (mut said, mut calls) = (Vec::new(), Vec::new());
    for (at, block) in blocks.iter().enumerate() {
        let place = &format!("{place}.content[{at}]");
        match text(block, "type", place)? {
            "thinking" => chat.add_reasoning(optional(block, "thinking", place)?),
            // Only its maker can read it.
            "redacted_thinking" => {}
            "tool_use" => calls.push((optional(block, "id", place)?, text(block, "name", place)?, &block["input"])),
            "tool_result" => {
                let flag = (block["is_error"] == true).then(|| Content::Text("The tool failed.".into()));
                let result = result(&block["content"], place)?;
                let id = Some(optional(block, "tool_use_id", place)?).filter(|id| !id.is_empty());
                chat.add_result(id, flag.into_iter().chain(result).collect());
            }
            _ => add_content(block, place, &mut said)?,
        }
    }
    if !said.is_empty() || blocks.is_empty() {
        chat.add_message(role, said);
    }
    for (id, name, input) in calls {
        chat.add_call(id, name, &if input.is_null() { "{}".into() } else { numbers::to_string(input) });
    }
    Ok(())
}

/// A block that a tool has written badly stays in the history too, so it counts as one that no model can take.
fn result(given: &Value, place: &str) -> Result<Vec<Content>, Failure> {
    let Some(blocks) = given.as_array() else {
        return if given.is_null() { Ok(Vec::new()) } else { contents(given, place) };
    };
    let mut parts = Vec::new();
    for block in blocks {
        if add_content(block, place, &mut parts).is_err() {
            parts.push(other(block, place));
        }
    }
    Ok(parts)
}

fn contents(given: &Value, place: &str) -> Result<Vec<Content>, Failure> {
    let mut parts = Vec::new();
    match given {
        Value::String(text) => parts.push(Content::Text(text.clone())),
        Value::Array(blocks) => blocks.iter().try_for_each(|block| add_content(block, place, &mut parts))?,
        _ => return Err(invalid(place, "expected a string or a list of blocks")),
    }
    Ok(parts)
}

fn add_content(block: &Value, place: &str, parts: &mut Vec<Content>) -> Result<(), Failure> {
    let (kind, source) = (block["type"].as_str(), &block["source"]);
    let part = match (kind, source["type"].as_str()) {
        (Some("text"), _) => Content::Text(optional(block, "text", place)?.into()),
        (Some("document"), Some("text")) => Content::Text(text(source, "data", place)?.into()),
        (Some("document"), Some("content")) => return contents(&source["content"], place).map(|it| parts.extend(it)),
        (Some("search_result"), _) => {
            let heading = ["title", "source"].iter().filter_map(|name| block[name].as_str());
            parts.extend(heading.map(|line| Content::Text(line.into())));
            return contents(&block["content"], place).map(|it| parts.extend(it));
        }
        (Some("image"), Some("url")) => Content::Image(text(source, "url", place)?.into()),
        (Some("image"), Some("base64") | None) if source["data"].is_string() => {
            let media_type = source["media_type"].as_str().unwrap_or("image/jpeg");
            Content::Image(format!("data:{media_type};base64,{}", text(source, "data", place)?))
        }
        // The model is shown every tool from the start.
        (Some("tool_reference"), _) => {
            let name = block["tool_name"].as_str().or(block["name"].as_str()).unwrap_or_default();
            Content::Text(format!("The tool {name} can now be called."))
        }
        // `tools` has applied them.
        (Some("tool_addition" | "tool_removal"), _) => return Ok(()),
        _ => other(block, place),
    };
    parts.push(part);
    Ok(())
}

fn other(block: &Value, place: &str) -> Content {
    let media_type = block["source"]["media_type"].as_str().map(|it| format!(" ({it})")).unwrap_or_default();
    Content::Other { kind: format!("{}{media_type}", block["type"].as_str().unwrap_or("none")), place: place.into() }
}

/// A string that may be left out.
fn optional<'a>(object: &'a Value, name: &str, place: &str) -> Result<&'a str, Failure> {
    if object[name].is_null() { Ok("") } else { text(object, name, place) }
}
