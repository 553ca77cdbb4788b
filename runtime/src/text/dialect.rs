//! How a model family writes its tool calls and its reasoning.

use serde::Deserialize;
use serde_json::value::RawValue;

pub const THINK: [&str; 2] = ["<think>", "</think>"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ToolFormat {
    /// Qwen's: each call is a JSON object between two tags.
    Hermes,
    /// The whole answer is a JSON object.
    Llama,
    /// A special token, then a JSON list.
    Mistral,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ToolCall {
    pub name: String,
    /// JSON, as the model wrote it.
    pub arguments: String,
}

#[derive(Deserialize)]
struct Written<'a> {
    name: String,
    #[serde(borrow, alias = "parameters")]
    arguments: Option<&'a RawValue>,
}

impl ToolFormat {
    /// `None` for a chat template that knows nothing of tools.
    pub fn of_template(source: &str) -> Option<Self> {
        let signs = [("[TOOL_CALLS]", Self::Mistral), ("<tool_call>", Self::Hermes), ("ipython", Self::Llama)];
        signs.into_iter().find(|(sign, _)| source.contains(sign)).map(|(_, format)| format)
    }

    /// What stands before a call and after it.
    pub fn markers(self) -> &'static [&'static str] {
        match self {
            Self::Hermes => &["<tool_call>", "</tool_call>"],
            Self::Llama => &[],
            Self::Mistral => &["[TOOL_CALLS]"],
        }
    }

    /// Reads calls off the start of `text`, and returns what is left. What is not a whole call stays text.
    pub fn parse(self, mut text: &str) -> (Vec<ToolCall>, &str) {
        let mut calls = Vec::new();
        while let Some((more, rest)) = self.parse_one(text) {
            calls.extend(more);
            text = rest.trim_start_matches(|it: char| it.is_whitespace() || it == ';');
        }
        (calls, text)
    }

    fn parse_one(self, text: &str) -> Option<(Vec<ToolCall>, &str)> {
        let marker = |at| self.markers().get(at).copied().unwrap_or_default();
        let text = text.strip_prefix(marker(0))?;
        let mut values = serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
        let json = values.next()?.ok()?.get();
        let written = if json.starts_with('{') {
            serde_json::from_str(json).map(|one| vec![one])
        } else {
            serde_json::from_str(json)
        };
        let call = |Written { name, arguments }| {
            // With no marker to go by, an answer that merely has a name is not taken for a call.
            let arguments = arguments.map(RawValue::get).or((self != Self::Llama).then_some("{}"))?;
            // Some models quote them, as OpenAI's API does.
            Some(ToolCall { name, arguments: serde_json::from_str(arguments).unwrap_or(arguments.to_owned()) })
        };
        let calls =
            written.ok()?.into_iter().map(call).collect::<Option<Vec<_>>>().filter(|calls| !calls.is_empty())?;
        let rest = text[values.byte_offset()..].trim_start();
        Some((calls, rest.strip_prefix(marker(1)).unwrap_or(rest)))
    }
}
