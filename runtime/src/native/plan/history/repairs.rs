//! Changes that make a strict template take a chat. None loses any of its text.

use std::collections::{HashMap, VecDeque};

use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::History;
use crate::native::plan::messages::{self, Message, calls, role, text};

pub const ALL: [fn(&mut History<'_>); 9] = [
    complete_tools,
    |history| history.tools.iter_mut().flatten().for_each(single_types),
    nine_character_ids,
    arguments_as_objects,
    alternate,
    one_call_a_turn,
    |history| {
        no_system(history);
        alternate(history);
    },
    |history| {
        history.spell_out_calls();
        history.spell_out_results();
        alternate(history);
    },
    |history| {
        if let Some(tools) = history.tools.take() {
            history.spell_out_tools(&tools);
        }
    },
];

/// What stands for a turn that strict alternation needs and the chat lacks. Some templates refuse an empty one.
const NOTHING_SAID: &str = "...";

/// OpenAI lets a tool leave out what some templates add to a string.
fn complete_tools(history: &mut History<'_>) {
    let functions = history.tools.iter_mut().flatten().filter_map(|tool| tool.get_mut("function")?.as_object_mut());
    for function in functions {
        function.retain(|_, value| !value.is_null());
        function.entry("description").or_insert("".into());
        if let Some(parameters) = function.entry("parameters").or_insert(json!({"type": "object"})).as_object_mut() {
            parameters.entry("properties").or_insert(json!({}));
        }
    }
}

/// Hermes's template recurses without end on `"type": ["string", "null"]`. Only the prompt loses the other types.
fn single_types(schema: &mut Value) {
    if let Some(kinds) = schema["type"].as_array() {
        schema["type"] = kinds.iter().find(|kind| *kind != "null").cloned().unwrap_or("null".into());
    }
    schema.as_object_mut().into_iter().flat_map(|fields| fields.values_mut()).for_each(single_types);
}

/// Mistral's rule. An id is a function of the old one, so that a growing chat keeps its cached prefix.
fn nine_character_ids(history: &mut History<'_>) {
    let fitted = |id: &str| match id.len() == 9 && id.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
        true => id.to_owned(),
        false => format!("{:x}", Sha256::digest(id))[..9].to_owned(),
    };
    let mut unanswered = VecDeque::new();
    for (at, message) in history.messages.iter_mut().enumerate() {
        if role(message) == "tool" {
            // The older function API has no ids, and its results come in order.
            let given = message.get("tool_call_id").and_then(Value::as_str).map(fitted);
            let id = given.or(unanswered.pop_front()).unwrap_or(fitted(&at.to_string()));
            message.insert("tool_call_id".into(), id.into());
        } else if let Some(Value::Array(calls)) = message.get_mut("tool_calls") {
            unanswered.clear();
            for (index, call) in calls.iter_mut().enumerate() {
                let id = fitted(call["id"].as_str().unwrap_or(&format!("{at}.{index}")));
                call["id"] = id.clone().into();
                unanswered.push_back(id);
            }
        }
    }
}

/// A call that was cut short comes back with arguments that are no JSON.
fn arguments_as_objects(history: &mut History<'_>) {
    let calls =
        history.messages.iter_mut().filter_map(|message| message.get_mut("tool_calls")?.as_array_mut()).flatten();
    for arguments in calls.filter_map(|call| call.pointer_mut("/function/arguments")).filter(|it| !it.is_object()) {
        *arguments = json!({"arguments": arguments.take()});
    }
}

/// The user and the assistant take turns, the user first. Calls and results count for neither.
fn alternate(history: &mut History<'_>) {
    let (mut turns, mut speaker) = (Vec::<Message>::new(), "assistant");
    for message in std::mem::take(&mut history.messages) {
        let is_plain = |message: &Message| calls(message).is_empty();
        let own = match role(&message) {
            "user" => "user",
            "assistant" if is_plain(&message) && text(&message).is_empty() => continue,
            "assistant" => "assistant",
            _ => {
                turns.push(message);
                continue;
            }
        };
        match turns.last_mut() {
            Some(last) if role(last) == own && is_plain(last) => {
                // Text that turns out to lead up to calls was no turn.
                speaker = if is_plain(&message) { own } else { "user" };
                *last = joined(std::mem::take(last), message);
            }
            _ => {
                if speaker == own {
                    turns.push(messages::new(if own == "user" { "assistant" } else { "user" }, NOTHING_SAID));
                }
                speaker = if is_plain(&message) { own } else { "user" };
                turns.push(message);
            }
        }
    }
    history.messages = turns;
}

/// Llama 3's rule. Each call is followed by its own result.
pub fn one_call_a_turn(history: &mut History<'_>) {
    let mut given = std::mem::take(&mut history.messages).into_iter().peekable();
    while let Some(mut message) = given.next() {
        if calls(&message).len() < 2 {
            history.messages.push(message);
            continue;
        }
        let Some(Value::Array(calls)) = message.shift_remove("tool_calls") else { continue };
        let places: HashMap<_, _> =
            calls.iter().enumerate().filter_map(|(at, call)| Some((call["id"].as_str()?.to_owned(), at))).collect();
        let mut results = vec![Vec::new(); calls.len()];
        for (at, result) in std::iter::from_fn(|| given.next_if(|next| role(next) == "tool")).enumerate() {
            let place = result.get("tool_call_id").and_then(Value::as_str).and_then(|id| places.get(id));
            results[place.copied().unwrap_or(at.min(calls.len() - 1))].push(result);
        }
        for (call, results) in calls.into_iter().zip(results) {
            let mut turn = std::mem::replace(&mut message, messages::new("assistant", ""));
            turn.insert("tool_calls".into(), json!([call]));
            history.messages.push(turn);
            history.messages.extend(results);
        }
    }
}

/// Those at the start become one, and later ones become the user's, where they stand.
pub fn system_only_first(history: &mut History<'_>) {
    let leading = history.messages.iter().take_while(|message| role(message) == "system").count();
    let first = history.messages.drain(..leading).reduce(joined);
    for message in history.messages.iter_mut().filter(|message| role(message) == "system") {
        message["role"] = "user".into();
    }
    history.messages.splice(..0, first);
}

pub fn no_system(history: &mut History<'_>) {
    system_only_first(history);
    if history.messages.first().is_some_and(|first| role(first) == "system") {
        history.messages[0]["role"] = "user".into();
        if history.messages.get(1).is_some_and(|second| role(second) == "user") {
            let both = history.messages.drain(..2).reduce(joined);
            history.messages.splice(..0, both);
        }
    }
}

/// The first's text grows in place, or a long run of messages would take quadratic time.
fn joined(mut first: Message, mut second: Message) -> Message {
    if let Value::String(mut both) = first["content"].take() {
        both += if both.is_empty() || text(&second).is_empty() { "" } else { "\n\n" };
        both += text(&second);
        second["content"] = both.into();
    }
    first.extend(second);
    first
}
