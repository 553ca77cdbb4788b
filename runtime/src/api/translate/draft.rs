//! Builds a chat request from another API's.

use bytes::Bytes;
use serde_json::{Map, Value, json};

use crate::answer::{Failure, code};

/// Fields of a chat that would give an answer which the other APIs have no shape for, or that they spell otherwise.
const NOT_PASSED: [&str; 6] = ["messages", "n", "echo", "logprobs", "return_token_ids", "max_completion_tokens"];

#[derive(Default)]
pub struct Draft {
    fields: Map<String, Value>,
    messages: Vec<Value>,
}

pub enum Content {
    Text(String),
    /// Its URL.
    Image(String),
}

impl Draft {
    /// Starts with the fields that the API does not have, such as `seed`. They mean what they mean in a chat.
    pub fn with_extras(request: &Value, is_own: impl Fn(&str) -> bool) -> Result<Self, Failure> {
        let mut draft = Self::default();
        for (name, value) in request.as_object().into_iter().flatten().filter(|(name, _)| !is_own(name)) {
            let is_not_passed = NOT_PASSED.contains(&name.as_str()) || (name == "resume" && request["stream"] == true);
            if !is_not_passed {
                draft.set(name, value.clone());
            } else if is_set(value) && !(name == "n" && value == 1) {
                return Err(unsupported(name, &format!("{name} belongs to chat completions")));
            }
        }
        Ok(draft)
    }

    /// A null is left out.
    pub fn set(&mut self, name: &str, value: impl Into<Value>) {
        let value = value.into();
        if !value.is_null() {
            self.fields.insert(name.into(), value);
        }
    }

    pub fn unset(&mut self, name: &str) {
        self.fields.shift_remove(name);
    }

    pub fn has(&self, name: &str) -> bool {
        self.fields.contains_key(name)
    }

    pub fn add_message(&mut self, role: &str, content: Vec<Content>) {
        let content = content_of(content);
        // Many templates take only one system message, and want a call's result right after the turn that has the call.
        let last = self.messages.last_mut().filter(|last| last["role"] == role && role != "user");
        match (last.map(|last| &mut last["content"]), content.as_str()) {
            (Some(Value::String(text)), Some(more)) => {
                let gap = if text.is_empty() || more.is_empty() { "" } else { "\n\n" };
                text.extend([gap, more]);
            }
            _ => self.messages.push(json!({"role": role, "content": content})),
        }
    }

    /// Templates know it by either name.
    pub fn add_reasoning(&mut self, text: &str) {
        if !text.is_empty() {
            self.messages
                .push(json!({"role": "assistant", "content": "", "reasoning": text, "reasoning_content": text}));
        }
    }

    pub fn add_call(&mut self, id: &str, name: &str, arguments: &str) {
        if !self.ends_with_assistant() {
            self.messages.push(json!({"role": "assistant", "content": ""}));
        }
        let call = json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
        match &mut self.messages.last_mut().expect("there is one")["tool_calls"] {
            Value::Array(calls) => calls.push(call),
            none => *none = json!([call]),
        }
    }

    pub fn add_result(&mut self, call_id: &str, content: Vec<Content>) {
        self.messages.push(json!({"role": "tool", "tool_call_id": call_id, "content": content_of(content)}));
    }

    pub fn drop_empty_answer(&mut self) {
        self.messages.pop_if(|last| *last == json!({"role": "assistant", "content": ""}));
    }

    pub fn ends_with_assistant(&self) -> bool {
        self.messages.last().is_some_and(|last| last["role"] == "assistant")
    }

    pub fn finish(mut self) -> Bytes {
        self.fields.insert("messages".into(), self.messages.into());
        Value::from(self.fields).to_string().into_bytes().into_boxed_slice().into()
    }
}

pub fn function(name: &str, description: Option<&str>, parameters: Option<&Value>, strict: Option<bool>) -> Value {
    let mut function = json!({"name": name, "description": description, "parameters": parameters, "strict": strict});
    function.as_object_mut().expect("it is one").retain(|_, value| !value.is_null());
    json!({"type": "function", "function": function})
}

/// Plain text where there is only text, since not every template reads a list.
fn content_of(parts: Vec<Content>) -> Value {
    let texts = parts.iter().map(|part| if let Content::Text(text) = part { Some(text.as_str()) } else { None });
    if let Some(texts) = texts.collect::<Option<Vec<_>>>() {
        return texts.join("\n").into();
    }
    let part = |part| match part {
        Content::Text(text) => json!({"type": "text", "text": text}),
        Content::Image(url) => json!({"type": "image_url", "image_url": {"url": url}}),
    };
    parts.into_iter().map(part).collect()
}

/// Clients send empty values for what they do not use.
pub fn is_set(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::Bool(value) => *value,
        Value::Number(number) => number.as_f64() != Some(0.0),
        Value::String(text) => !text.is_empty(),
        Value::Array(list) => !list.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
    }
}

/// `place` is a path in the request, such as `tools[0]`.
pub fn unsupported(place: &str, cause: &str) -> Failure {
    let message = format!("{place:.100} is not supported: {cause:.300}");
    Failure::new(code::UNSUPPORTED_PARAMETER, message).about(field_of(place))
}

pub fn invalid(place: &str, cause: &str) -> Failure {
    Failure::invalid(field_of(place), format!("{place}: {cause:.300}"))
}

/// A member that must be a string.
pub fn text<'a>(object: &'a Value, name: &str, place: &str) -> Result<&'a str, Failure> {
    object[name].as_str().ok_or_else(|| invalid(place, &format!("{name} must be a string")))
}

fn field_of(place: &str) -> &str {
    place.split(['.', '[']).next().unwrap_or_default()
}
