//! How a model family writes its tool calls and its reasoning.

use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use super::{signatures::Signatures, xml};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum ThinkFormat {
    #[default]
    Tags,
    Mistral,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ToolFormat {
    /// Qwen's: each call is a JSON object between two tags.
    Hermes,
    /// The whole answer is a JSON object.
    Llama,
    /// A special token, then a JSON list.
    Mistral,
    /// Newer Mistral's: `[TOOL_CALLS]name[ARGS]{...}` for each call, and some put `[CALL_ID]id` after the name.
    MistralArgs,
    /// Between Hermes's tags, an element for the function and one for each parameter.
    Qwen3Coder,
    /// `<function=name>{...}</function>`.
    Functionary,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ToolCall {
    pub name: String,
    /// JSON, as the model wrote it.
    pub arguments: String,
}

pub struct Parsed<'a> {
    pub calls: Vec<ToolCall>,
    /// The prose that stood after a call and before the marker of another.
    pub between: String,
    pub rest: &'a str,
}

#[derive(Deserialize)]
struct Written<'a> {
    name: String,
    #[serde(borrow, alias = "parameters")]
    arguments: Option<&'a RawValue>,
}

impl ThinkFormat {
    pub fn of_template(source: &str) -> Option<Self> {
        [Self::Tags, Self::Mistral].into_iter().find(|format| format.markers().iter().all(|it| source.contains(it)))
    }

    pub fn markers(self) -> [&'static str; 2] {
        match self {
            Self::Tags => ["<think>", "</think>"],
            Self::Mistral => ["[THINK]", "[/THINK]"],
        }
    }
}

impl ToolFormat {
    /// In the order to try them: Qwen3-Coder's also reads Hermes's calls.
    pub const ALL: [Self; 6] =
        [Self::Hermes, Self::Qwen3Coder, Self::Mistral, Self::MistralArgs, Self::Functionary, Self::Llama];

    /// For a chat template that writes no call which can be read back.
    pub fn guess(source: &str) -> Option<Self> {
        let signs = [
            ("[ARGS]", Self::MistralArgs),
            ("[TOOL_CALLS]", Self::Mistral),
            ("<parameter=", Self::Qwen3Coder),
            ("<tool_call>", Self::Hermes),
            ("<function=", Self::Functionary),
            ("ipython", Self::Llama),
        ];
        signs.into_iter().find(|(sign, _)| source.contains(sign)).map(|(_, format)| format)
    }

    /// As `--tool-call-parser` has it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Hermes => "hermes",
            Self::Llama => "llama3_json",
            Self::Mistral | Self::MistralArgs => "mistral",
            Self::Qwen3Coder => "qwen3_coder",
            Self::Functionary => "functionary",
        }
    }

    /// All of its markup that may be a special token. The first opens a call.
    pub fn markers(self) -> &'static [&'static str] {
        match self {
            Self::Hermes | Self::Qwen3Coder => &["<tool_call>", "</tool_call>"],
            Self::Llama => &[],
            Self::Mistral => &["[TOOL_CALLS]"],
            Self::MistralArgs => &["[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"],
            Self::Functionary => &[xml::FUNCTION[0], xml::FUNCTION[1]],
        }
    }

    pub fn openers(self) -> &'static [&'static str] {
        match self {
            Self::Llama => &["{"],
            // The model often leaves the outer tag out.
            Self::Qwen3Coder => &["<tool_call>", xml::FUNCTION[0]],
            _ => &self.markers()[..1],
        }
    }

    /// Empty if it has none.
    pub fn closer(self) -> &'static str {
        match self {
            Self::Hermes | Self::Qwen3Coder | Self::Functionary => self.markers()[1],
            Self::Llama | Self::Mistral | Self::MistralArgs => "",
        }
    }

    /// `arguments` is JSON.
    pub fn write(self, name: &Value, arguments: impl std::fmt::Display) -> String {
        let bare = name.as_str().unwrap_or_default();
        match self {
            Self::Hermes | Self::Qwen3Coder => {
                format!("<tool_call>\n{{\"name\": {name}, \"arguments\": {arguments}}}\n</tool_call>")
            }
            Self::Llama => format!("{{\"name\": {name}, \"parameters\": {arguments}}}"),
            Self::Mistral => format!("[TOOL_CALLS][{{\"name\": {name}, \"arguments\": {arguments}}}]"),
            Self::MistralArgs => format!("[TOOL_CALLS]{bare}[ARGS]{arguments}"),
            Self::Functionary => format!("<function={bare}>{arguments}</function>"),
        }
    }

    /// Reads calls off the start of `text`. What is not a whole call stays text.
    pub fn parse<'a>(self, text: &'a str, signatures: &Signatures) -> Parsed<'a> {
        let mut parsed = Parsed { calls: Vec::new(), between: String::new(), rest: text };
        while let Some((calls, rest)) = self.parse_one(parsed.rest, signatures) {
            parsed.calls.extend(calls);
            let rest = rest.trim_start().strip_prefix(self.closer()).unwrap_or(rest);
            let rest = rest.trim_start_matches(|it: char| it.is_whitespace() || it == ';');
            let next = self.markers().first().and_then(|marker| rest.find(marker));
            let is_at_call = self.openers().iter().any(|opener| rest.starts_with(opener));
            let prose;
            (prose, parsed.rest) = rest.split_at(next.filter(|_| !is_at_call).unwrap_or(0));
            parsed.between += prose;
        }
        parsed
    }

    fn parse_one<'a>(self, text: &'a str, signatures: &Signatures) -> Option<(Vec<ToolCall>, &'a str)> {
        let opened = text.strip_prefix(self.markers().first().copied().unwrap_or_default());
        match self {
            Self::Hermes | Self::Llama | Self::Mistral => self.parse_json(opened?),
            Self::Qwen3Coder => match xml::Call::read(text, signatures) {
                Some(call) => call.whole().map(|(call, rest)| (vec![call], rest)),
                None => self.parse_json(opened?),
            },
            Self::MistralArgs => match parse_named(opened?, "[ARGS]") {
                Some((ToolCall { name, arguments }, rest)) => {
                    let name = name.split("[CALL_ID]").next().unwrap_or_default().into();
                    Some((vec![ToolCall { name, arguments }], rest))
                }
                None => self.parse_json(opened?),
            },
            Self::Functionary => parse_named(opened?, ">").map(|(call, rest)| (vec![call], rest)),
        }
    }

    fn parse_json(self, text: &str) -> Option<(Vec<ToolCall>, &str)> {
        let (json, rest) = first_json(text)?;
        let written = if json.starts_with('{') {
            serde_json::from_str(json).map(|one| vec![one])
        } else {
            serde_json::from_str(json)
        };
        let call = |Written { name, arguments }| {
            // With no marker to go by, an answer that merely has a name is not taken for a call.
            let arguments = arguments.map(RawValue::get).or((self != Self::Llama).then_some("{}"))?;
            Some(ToolCall { name, arguments: unquoted(arguments) })
        };
        let calls = written.ok()?.into_iter().map(call).collect::<Option<Vec<_>>>();
        Some((calls.filter(|calls| !calls.is_empty())?, rest))
    }

    /// Whether `text`, which holds no whole call, is what a cut has left of the start of one.
    pub fn is_cut_call(self, text: &str, signatures: &Signatures, follows_call: bool) -> bool {
        let opens_json = |text: &str| {
            let start: String = text.chars().filter(|it| !it.is_whitespace()).take(3).collect();
            start.starts_with("{\"") || ["[{\"", "{"].iter().any(|opening| opening.starts_with(&start))
        };
        let is_name = |text: &str| !text.trim_end().contains(char::is_whitespace);
        let opened = self.markers().first().and_then(|marker| text.strip_prefix(marker));
        match (self, opened) {
            _ if !self.closer().is_empty() && text.contains(self.closer()) => false,
            _ if self.markers().iter().any(|marker| marker.starts_with(text)) => true,
            (Self::Llama | Self::Mistral, None) if follows_call => opens_json(text),
            (Self::Llama, _) => [r#"{"name": ""#, r#"{"type": "function", "name": ""#]
                .iter()
                .any(|head| text.strip_prefix(head).is_some_and(|name| signatures.has_name_that_opens(name))),
            (Self::Qwen3Coder, _) => {
                let text = opened.unwrap_or(text).trim_start();
                (opened.is_some() && opens_json(text)) || (text.starts_with('<') && is_name(text))
            }
            (Self::MistralArgs, Some(text)) => opens_json(text) || is_name(text.trim_start()),
            (Self::Functionary, Some(text)) => is_name(text),
            (_, opened) => opened.is_some_and(opens_json),
        }
    }
}

/// A name, the separator, and the arguments.
fn parse_named<'a>(text: &'a str, separator: &str) -> Option<(ToolCall, &'a str)> {
    let (name, rest) = text.split_once(separator)?;
    let name = Some(name.trim()).filter(|name| !name.is_empty() && !name.contains(['\n', '{']))?;
    let (json, rest) = first_json(rest)?;
    Some((ToolCall { name: name.into(), arguments: unquoted(json) }, rest))
}

fn first_json(text: &str) -> Option<(&str, &str)> {
    let mut values = serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
    let json = values.next()?.ok()?.get();
    Some((json, &text[values.byte_offset()..]))
}

/// Some models quote the arguments, as OpenAI's API does.
fn unquoted(json: &str) -> String {
    serde_json::from_str(json).unwrap_or(json.to_owned())
}
