//! A key that every turn of one conversation has in common.

use std::borrow::Cow;

use lastword_policy::route::Key;
use reqwest::header::{HeaderMap, HeaderValue};
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use super::{Fields, features::get};
use crate::relay::upstream::key_of;

/// A completion's later turns start with its earlier ones. A shorter prompt than this saves too little to steer by.
const PROMPT_START: usize = 512;

/// Where clients name their conversation: Codex in the first two, then Claude Code, and then opencode.
const HEADERS: [&str; 4] = ["session-id", "session_id", "x-claude-code-session-id", "x-session-affinity"];
/// A helper of Claude Code's has a conversation of its own, within its session.
const AGENT_HEADER: &str = "x-claude-code-agent-id";

#[derive(Deserialize)]
pub struct Message<'a> {
    #[serde(borrow, default)]
    role: Cow<'a, str>,
    #[serde(borrow)]
    pub content: Option<&'a RawValue>,
}

pub fn conversation_named_in(headers: &HeaderMap) -> Option<Key> {
    let value = |name: &str| headers.get(name).map(HeaderValue::as_bytes).filter(|value| !value.is_empty());
    Some(key_of([HEADERS.into_iter().find_map(value)?, value(AGENT_HEADER).unwrap_or_default()].concat()))
}

/// `named` is from the request's headers.
pub fn conversation(fields: &Fields, named: Option<Key>) -> Option<Key> {
    // OpenAI's field for just this.
    let given = get::<String>(fields, "prompt_cache_key").filter(|key| !key.is_empty());
    if let Some(key) = given.map(key_of).or(named) {
        return Some(key);
    }
    if let Some(opening) = fields.get("messages").and_then(|messages| opening_of(messages.get())) {
        return Some(key_of(opening.iter().filter_map(|it| it.content).map(text_of).collect::<String>()));
    }
    Some(key_of(fields.get("prompt")?.get().as_bytes().get(..PROMPT_START)?))
}

/// All that came before the first answer, which is the whole of the first turn. The rest is not read.
fn opening_of(messages: &str) -> Option<Vec<Message<'_>>> {
    let (mut rest, mut opening, mut has_asked) = (messages.strip_prefix('[')?, Vec::new(), false);
    loop {
        let mut values = serde_json::Deserializer::from_str(rest).into_iter::<Message>();
        let message = values.next()?.ok()?;
        // A greeting is no answer.
        if has_asked && message.role == "assistant" {
            return Some(opening);
        }
        has_asked |= message.role == "user";
        opening.push(message);
        let Some(more) = rest[values.byte_offset()..].trim_start().strip_prefix(',') else { return Some(opening) };
        rest = more;
    }
}

/// The same for a string as for its parts, since clients rewrite one as the other between turns.
fn text_of(content: &RawValue) -> String {
    let part = |part: &Value| part["text"].as_str().map_or_else(|| part.to_string(), String::from);
    match serde_json::from_str(content.get()) {
        Ok(Value::String(text)) => text,
        Ok(Value::Array(parts)) => parts.iter().map(part).collect(),
        _ => content.get().into(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn key(body: Value) -> Option<Key> {
        conversation(&serde_json::from_str(&body.to_string()).unwrap(), None)
    }

    fn chat(turns: &[(&str, Value)]) -> Option<Key> {
        key(json!({"messages": Vec::from_iter(turns.iter().map(|(role, it)| json!({"role": role, "content": it})))}))
    }

    #[test]
    fn later_turns_have_the_first_ones_key_and_other_conversations_do_not() {
        let greeting = [("system", json!("Be brief.")), ("assistant", json!("Hello!"))];
        let first = |text| [&greeting[..], &[("user", text)]].concat();
        let in_parts = json!([{"type": "text", "text": "Why?", "cache_control": {"type": "ephemeral"}}]);
        let second = [first(json!("Why?")), vec![("assistant", Value::Null), ("tool", json!("42"))]].concat();
        assert_eq!(chat(&first(in_parts)), chat(&second));
        assert_ne!(chat(&first(json!("How?"))), chat(&second));
    }

    #[test]
    fn a_prompt_has_a_key_only_if_it_is_long_and_a_given_key_wins() {
        let long = "word ".repeat(200);
        assert_eq!(key(json!({"prompt": "short"})), None);
        assert!(key(json!({"prompt": long})).is_some());
        assert_eq!(key(json!({"prompt": long})), key(json!({"prompt": long.clone() + "more"})));
        assert_eq!(key(json!({"prompt": long, "prompt_cache_key": "a"})), key(json!({"prompt_cache_key": "a"})));
    }
}
