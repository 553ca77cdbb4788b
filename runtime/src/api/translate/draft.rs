//! Builds a chat request from another API's.

use bytes::Bytes;
use serde_json::{Map, Value, json};

use crate::{
    answer::{Failure, code},
    base::numbers::{self, Keep},
};

/// Fields of a chat that would give an answer which the other APIs have no shape for, or that they spell otherwise.
const NOT_PASSED: [&str; 6] = ["messages", "n", "echo", "logprobs", "return_token_ids", "max_completion_tokens"];

/// The most bytes in a name that the chat repeats for each of many items, which would make a small request huge.
pub const MAX_REPEATED: usize = 128;

/// The members of either API that hold a client's own JSON: arguments, schemas and what a template is given.
pub const EXACT: Keep = Keep::Within(&[
    "arguments",
    "chat_template_kwargs",
    "input",
    "input_schema",
    "metadata",
    "parameters",
    "schema",
    "structured_outputs",
]);

pub struct Draft {
    pub rules: Rules,
    fields: Map<String, Value>,
    turns: Vec<Turn>,
    /// Later instructions that came after the assistant's turn, and wait for the next.
    instructions: Vec<Content>,
    /// For a part that no chat has a place for, in the question that the model is to answer.
    refusal: Option<Failure>,
    /// Whether a tool's result has come since the assistant's last turn.
    has_results: bool,
    /// The id of the last call, if only results have come since.
    last_call: String,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Task {
    Answer,
    Count,
}

/// A resume string is tied to its chat, so one from the release before needs the chat that that release made.
#[derive(Clone, Copy, PartialEq)]
pub enum Rules {
    Current,
    Earlier,
}

#[derive(Clone, PartialEq)]
pub enum Content {
    Text(String),
    /// Its URL.
    Image(String),
    /// Such as a PDF. It has its type, and its place in the request.
    Other {
        kind: String,
        place: String,
    },
}

#[derive(Default, PartialEq)]
struct Turn {
    role: String,
    content: Vec<Content>,
    reasoning: String,
    calls: Vec<Value>,
    /// Of the call that it is the result of.
    call_id: Option<String>,
}

impl Draft {
    /// Starts with the fields that the API does not have, such as `seed`. They mean what they mean in a chat.
    pub fn with_extras(request: &Value, rules: Rules, is_own: impl Fn(&str) -> bool) -> Result<Self, Failure> {
        let (fields, turns, instructions, refusal, last_call) = Default::default();
        let mut draft = Self { rules, fields, turns, instructions, refusal, has_results: false, last_call };
        for (name, value) in request.as_object().into_iter().flatten().filter(|(name, _)| !is_own(name)) {
            let is_not_passed = NOT_PASSED.contains(&name.as_str()) || (name == "resume" && request["stream"] == true);
            if !is_not_passed {
                draft.set(name, value.clone());
            } else if is_set(value) && !(name == "n" && value == 1) {
                return Err(unsupported(name, &format!("{name} belongs to chat completions")));
            }
        }
        if let Some(Value::String(resume)) = draft.fields.get_mut("resume") {
            *resume = resume.trim().into();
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

    pub fn has(&self, name: &str) -> bool {
        self.fields.contains_key(name)
    }

    pub fn add_message(&mut self, role: &str, content: Vec<Content>) {
        let content = self.readable(content, role == "user" && !self.has_results);
        let is_later = self.turns.last().is_some_and(|last| last.role != "system");
        if role == "system" && is_later && self.rules == Rules::Current {
            return self.add_instructions(content);
        }
        // Many templates take only one system message, and want a call's result right after the turn that has the call.
        let joins = role != "user" && self.instructions.is_empty();
        match self.turns.last_mut().filter(|last| joins && last.role == role) {
            Some(last) => append(&mut last.content, content, "\n\n"),
            None => self.push(Turn { content, ..Turn::of(role) }),
        }
    }

    pub fn add_reasoning(&mut self, text: &str) {
        match self.turns.last_mut().filter(|last| last.role == "assistant" && last.is_silent()) {
            _ if text.is_empty() => {}
            Some(last) => last.reasoning += text,
            None => self.push(Turn { reasoning: text.into(), ..Turn::of("assistant") }),
        }
    }

    pub fn add_call(&mut self, id: &str, name: &str, arguments: &str) {
        // An instruction may not come between calls and their results.
        let joins = |last: &Turn| last.role == "assistant" && (self.instructions.is_empty() || !last.calls.is_empty());
        if !self.turns.last().is_some_and(joins) {
            self.push(Turn::of("assistant"));
        }
        let call = json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
        self.turns.last_mut().expect("there is one").calls.push(call);
        self.last_call = if id.len() <= MAX_REPEATED { id } else { "" }.into();
    }

    /// With no id, it is the result of the last call.
    pub fn add_result(&mut self, call_id: Option<&str>, content: Vec<Content>) {
        let call_id = Some(call_id.unwrap_or(&self.last_call).to_owned());
        let content = self.readable(content, false);
        self.push(Turn { content, call_id, ..Turn::of("tool") });
    }

    pub fn drop_empty_answer(&mut self) {
        self.turns.pop_if(|last| last.role == "assistant" && last.is_silent() && last.reasoning.is_empty());
    }

    pub fn is_empty(&self) -> bool {
        self.turns.is_empty()
    }

    /// If the last message is the assistant's, the answer goes on from it.
    pub fn continue_last_answer(&mut self, task: Task) {
        if self.instructions.is_empty() && self.turns.last().is_some_and(|last| last.role == "assistant") {
            self.set("continue_final_message", (task == Task::Answer).then_some(true));
            self.set("add_generation_prompt", false);
        }
    }

    pub fn finish(mut self) -> Result<Bytes, Failure> {
        if !self.instructions.is_empty() {
            self.push(Turn::of("user"));
        }
        self.refusal.map_or(Ok(()), Err)?;
        let (mut turns, mut messages, mut images) = (self.turns.into_iter().peekable(), Vec::new(), Vec::new());
        while let Some(mut turn) = turns.next() {
            // A chat has images only in the user's turns, so those of results follow in one of their own.
            if turn.role == "tool" && self.rules == Rules::Current {
                for part in turn.content.iter_mut().filter(|part| matches!(part, Content::Image(_))) {
                    images.push(std::mem::replace(part, Content::Text("[image]".into())));
                }
            }
            messages.push(turn.into_json());
            if !images.is_empty() && turns.peek().is_none_or(|next| next.role != "tool") {
                messages.push(Turn { content: std::mem::take(&mut images), ..Turn::of("user") }.into_json());
            }
        }
        self.fields.insert("messages".into(), messages.into());
        Ok(to_bytes(&self.fields.into()))
    }

    /// Templates refuse a later system message, drop it, or move it to the start, where it spoils the prefix cache. A
    /// user's turn of its own is no better: after one, some leave out the reasoning of the calls before it. So it
    /// becomes part of the turn beside it.
    fn add_instructions(&mut self, content: Vec<Content>) {
        if content.iter().all(Content::is_empty) {
            return;
        }
        let mut tagged = vec![Content::Text("<system>".into())];
        append(&mut tagged, content, "\n");
        append(&mut tagged, vec![Content::Text("</system>".into())], "\n");
        let last = self.turns.last_mut().filter(|last| last.role != "assistant");
        append(last.map_or(&mut self.instructions, |last| &mut last.content), tagged, "\n\n");
    }

    fn push(&mut self, mut turn: Turn) {
        let mut instructions = std::mem::take(&mut self.instructions);
        if turn.role != "assistant" {
            append(&mut instructions, turn.content, "\n\n");
            turn.content = instructions;
        } else if !instructions.is_empty() {
            self.turns.push(Turn { content: instructions, ..Turn::of("user") });
        }
        if turn.role == "assistant" || turn.role == "tool" {
            (self.refusal, self.has_results) = (None, turn.role == "tool");
        }
        if turn.role != "tool" {
            self.last_call.clear();
        }
        self.turns.push(turn);
    }

    /// A part that stays in the history must not end the conversation, so it becomes a note. In the question itself it
    /// is refused: an answer that has not seen it would be a wrong one.
    fn readable(&mut self, content: Vec<Content>, may_be_the_question: bool) -> Vec<Content> {
        let mut parts = Vec::new();
        for mut part in content {
            if let Content::Other { kind, place } = &part {
                if may_be_the_question {
                    self.refusal.get_or_insert_with(|| unsupported(place, &format!("it has a part of type {kind}")));
                }
                part = Content::Text(note(kind));
            }
            match (parts.last_mut(), part) {
                (Some(Content::Text(text)), Content::Text(more)) => text.extend(["\n", &more]),
                (_, part) => parts.push(part),
            }
        }
        parts
    }
}

impl Content {
    fn is_empty(&self) -> bool {
        matches!(self, Self::Text(text) if text.is_empty())
    }

    fn text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }
}

impl Turn {
    fn of(role: &str) -> Self {
        Self { role: role.into(), ..Self::default() }
    }

    fn is_silent(&self) -> bool {
        self.calls.is_empty() && self.content.iter().all(Content::is_empty)
    }

    fn into_json(self) -> Value {
        let mut message = json!({"role": self.role});
        if let Some(id) = self.call_id {
            message["tool_call_id"] = id.into();
        }
        // Plain text where there is only text, since not every template reads a list.
        let part = |part: &Content| match part {
            Content::Image(url) => json!({"type": "image_url", "image_url": {"url": url}}),
            other => json!({"type": "text", "text": other.text()}),
        };
        message["content"] = match self.content.iter().map(Content::text).collect::<Option<Vec<_>>>() {
            Some(texts) => texts.join("\n").into(),
            None => self.content.iter().map(part).collect(),
        };
        if !self.reasoning.is_empty() {
            // Templates know it by either name.
            message["reasoning"] = self.reasoning.clone().into();
            message["reasoning_content"] = self.reasoning.into();
        }
        if !self.calls.is_empty() {
            message["tool_calls"] = self.calls.into();
        }
        message
    }
}

fn append(content: &mut Vec<Content>, more: Vec<Content>, gap: &str) {
    for part in more {
        match (content.last_mut(), part) {
            (Some(Content::Text(text)), Content::Text(more)) => {
                text.extend([if text.is_empty() || more.is_empty() { "" } else { gap }, &more]);
            }
            (_, part) => content.push(part),
        }
    }
}

/// What the model reads in place of a part that it cannot take.
pub fn note(kind: &str) -> String {
    format!("[A part of type {kind:.60} is left out here, because this model cannot read it.]")
}

pub fn to_bytes(json: &Value) -> Bytes {
    numbers::to_string(json).into_bytes().into_boxed_slice().into()
}

pub fn function(name: &str, description: Option<&str>, parameters: Option<&Value>, strict: Option<bool>) -> Value {
    let mut function = json!({"name": name, "description": description, "parameters": parameters, "strict": strict});
    function.as_object_mut().expect("it is one").retain(|_, value| !value.is_null());
    json!({"type": "function", "function": function})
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
