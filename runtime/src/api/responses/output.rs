//! One item of a response's output, as far as it has come.

use std::{borrow::Cow, collections::BTreeMap};

use serde::Serialize;
use serde_json::{
    Value, json,
    value::{RawValue, to_raw_value},
};

use super::{
    custom, reasoning,
    stored::{Metadata, Target, ToolKind},
};
use crate::{
    api::translate::Item,
    base::numbers::{self, Keep},
};

pub struct Output {
    pub shape: Shape,
    pub id: String,
    /// Of a call, these are its arguments.
    pub text: String,
    pub logprobs: Vec<Box<RawValue>>,
    pub status: &'static str,
    /// With its id.
    call: Option<(String, Target)>,
    input: custom::Input,
    is_sealed: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    Reasoning,
    /// Reasoning that is given as its own summary too.
    Summarised,
    Text,
    Function,
    Custom,
    ToolSearch,
}

/// An object, and members that are JSON already. As a `Value`, log-probabilities would take thirty times their text.
#[derive(Serialize)]
pub struct With {
    #[serde(flatten)]
    pub fields: Value,
    #[serde(flatten)]
    written: BTreeMap<&'static str, Box<RawValue>>,
}

pub fn with(fields: Value, name: &'static str, value: &impl Serialize) -> With {
    With { fields, written: [(name, to_raw_value(value).expect("it is plain data"))].into() }
}

impl From<Value> for With {
    fn from(fields: Value) -> Self {
        Self { fields, written: BTreeMap::new() }
    }
}

impl Shape {
    pub fn has_part(self) -> bool {
        matches!(self, Self::Reasoning | Self::Summarised | Self::Text)
    }
}

impl Output {
    pub fn new(item: Item, head: &Metadata, index: usize) -> Self {
        let (prefix, shape, call) = match item {
            Item::Reasoning => ("rs", if head.style.has_summary { Shape::Summarised } else { Shape::Reasoning }, None),
            Item::Text => ("msg", Shape::Text, None),
            Item::Call { id, name, .. } => {
                let target = head.style.targets.get(&name).cloned();
                let target = target.unwrap_or(Target { kind: ToolKind::Function, namespace: None, name });
                let (prefix, shape) = match target.kind {
                    ToolKind::Function => ("fc", Shape::Function),
                    ToolKind::Custom => ("ctc", Shape::Custom),
                    ToolKind::ToolSearch => ("tsc", Shape::ToolSearch),
                };
                (prefix, shape, Some((id, target)))
            }
        };
        let (id, is_sealed) = (head.id.item(prefix, index), head.style.has_encrypted_content);
        let (text, logprobs, input) = Default::default();
        Self { shape, id, text, logprobs, status: "in_progress", call, input, is_sealed }
    }

    /// Returns what the client is shown of it.
    pub fn add<'a>(&mut self, text: &'a str) -> Cow<'a, str> {
        self.text += text;
        if self.shape == Shape::Custom { self.input.follow(&self.text).into() } else { text.into() }
    }

    /// Returns what the client has yet to be shown.
    pub fn close(&mut self, status: &'static str) -> String {
        self.status = status;
        if self.shape == Shape::Custom { self.input.finish(&self.text, status == "completed") } else { String::new() }
    }

    pub fn name(&self) -> Option<&str> {
        self.call.as_ref().map(|(_, target)| target.name.as_str())
    }

    pub fn input(&self) -> &str {
        &self.input.text
    }

    pub fn size(&self) -> usize {
        self.text.len() + self.logprobs.iter().map(|entry| entry.get().len()).sum::<usize>()
    }

    pub fn into_input(self) -> Value {
        let item = serde_json::to_vec(&Self { logprobs: Vec::new(), is_sealed: false, ..self }.item());
        item.and_then(|json| numbers::parse(&json, Keep::All)).unwrap_or_default()
    }

    /// As it is announced, before any of its parts.
    pub fn empty_item(&self) -> With {
        let mut item = self.item();
        if item.written.remove("content").is_some() {
            item.fields["content"] = json!([]);
        }
        if self.shape == Shape::Summarised {
            item.fields["summary"] = json!([]);
        }
        item
    }

    pub fn item(&self) -> With {
        let Self { id, status, text, .. } = self;
        let of_type = |kind: &str| json!({"type": kind, "id": id, "status": status});
        let Some((call_id, Target { kind, namespace, name })) = &self.call else {
            let mut item = of_type(if self.shape == Shape::Text { "message" } else { "reasoning" });
            if self.shape == Shape::Text {
                item["role"] = json!("assistant");
            } else {
                item["summary"] = (self.shape == Shape::Summarised).then(|| self.summary()).into_iter().collect();
                if self.is_sealed && *status != "in_progress" {
                    item["encrypted_content"] = reasoning::seal(text).into();
                }
            }
            return with(item, "content", &[self.part()]);
        };
        let (mut item, member, value) = match kind {
            ToolKind::Function => (of_type("function_call"), "arguments", text.as_str()),
            ToolKind::Custom => (of_type("custom_tool_call"), "input", self.input()),
            ToolKind::ToolSearch => {
                let mut item = of_type("tool_search_call");
                (item["call_id"], item["execution"]) = (json!(call_id), json!("client"));
                let arguments = numbers::parse(if text.is_empty() { b"{}" } else { text.as_bytes() }, Keep::All);
                return with(item, "arguments", &numbers::to_raw(&arguments.unwrap_or_else(|_| json!(text))));
            }
        };
        (item["call_id"], item["name"], item[member]) = (json!(call_id), json!(name), json!(value));
        if let Some(namespace) = namespace {
            item["namespace"] = json!(namespace);
        }
        item.into()
    }

    pub fn part(&self) -> With {
        if self.shape == Shape::Text {
            with(json!({"type": "output_text", "text": self.text, "annotations": []}), "logprobs", &self.logprobs)
        } else {
            json!({"type": "reasoning_text", "text": self.text}).into()
        }
    }

    pub fn summary(&self) -> Value {
        json!({"type": "summary_text", "text": self.text})
    }
}
