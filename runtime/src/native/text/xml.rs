//! Reads Qwen3-Coder's calls, whose values are bare text, into JSON.

use serde_json::Value;

use super::{dialect::ToolCall, signatures::Signatures};

pub const FUNCTION: [&str; 2] = ["<function=", "</function>"];
pub const PARAMETER: [&str; 2] = ["<parameter=", "</parameter>"];

/// A call as far as its last whole parameter. More text only ever adds to `arguments`.
pub struct Call<'a> {
    name: &'a str,
    /// With no closing brace.
    arguments: String,
    rest: &'a str,
}

impl<'a> Call<'a> {
    pub fn read(text: &'a str, signatures: &Signatures) -> Option<Self> {
        let tagged = text.strip_prefix("<tool_call>");
        // With no outer tag to go by, prose about the format is not taken for a call.
        let is_call = |(name, _): &(&str, _)| tagged.is_some() || signatures.has(name);
        let (name, rest) = element(tagged.unwrap_or(text), FUNCTION[0]).filter(is_call)?;
        let mut call = Self { name, arguments: String::new(), rest };
        while let Some((key, rest)) = element(call.rest, PARAMETER[0]) {
            let Some((value, rest)) = value_of(rest) else { break };
            call.add(key, &signatures.typed(name, key, bare(value)));
            call.rest = rest;
        }
        Some(call)
    }

    /// With the text that follows it, if its element is closed.
    pub fn whole(self) -> Option<(ToolCall, &'a str)> {
        let rest = self.rest.trim_start().strip_prefix(FUNCTION[1])?;
        Some((self.closed(), rest))
    }

    pub fn so_far(self) -> ToolCall {
        ToolCall { name: self.name.into(), arguments: self.arguments }
    }

    /// With the value that it was cut in, left open as a JSON model's would be.
    pub fn cut(mut self, signatures: &Signatures) -> ToolCall {
        if let Some((key, value)) = element(self.rest, PARAMETER[0]) {
            let is_tag = |text: &str| [PARAMETER[0], PARAMETER[1], FUNCTION[1]].iter().any(|tag| tag.starts_with(text));
            let closing = value.rfind('<').filter(|at| is_tag(&value[*at..]));
            let json = signatures.typed(self.name, key, bare(&value[..closing.unwrap_or(value.len())]));
            self.add(key, json.strip_suffix('"').unwrap_or(&json));
        }
        self.so_far()
    }

    /// For an answer that ended by itself and left out closing tags. Also returns what is no part of the call.
    pub fn ended(mut self, signatures: &Signatures) -> (ToolCall, &'a str) {
        let mut rest = self.rest;
        if let Some((key, open)) = element(rest, PARAMETER[0]) {
            let value;
            (value, rest) = open.split_at(open.find(FUNCTION[1]).or(open.find("</tool_call>")).unwrap_or(open.len()));
            self.add(key, &signatures.typed(self.name, key, bare(value)));
        }
        for tag in [FUNCTION[1], "</tool_call>"] {
            rest = rest.trim_start().strip_prefix(tag).unwrap_or(rest);
        }
        (self.closed(), rest.trim_start())
    }

    fn add(&mut self, key: &str, json: &str) {
        let before = if self.arguments.is_empty() { "{" } else { ", " };
        self.arguments += &format!("{before}{}: {json}", Value::from(key));
    }

    fn closed(mut self) -> ToolCall {
        self.arguments += if self.arguments.is_empty() { "{}" } else { "}" };
        self.so_far()
    }
}

/// The name in an opening tag, and what follows the tag.
fn element<'a>(text: &'a str, opening: &str) -> Option<(&'a str, &'a str)> {
    let (name, rest) = text.trim_start().strip_prefix(opening)?.split_once('>')?;
    Some((name.trim(), rest)).filter(|(name, _)| !name.is_empty() && !name.contains('\n'))
}

/// A value, and what follows it. The model may leave its closing tag out, and go on with another on the next line.
fn value_of(text: &str) -> Option<(&str, &str)> {
    text.match_indices('<').find_map(|(at, _)| {
        let (value, rest) = text.split_at(at);
        let is_next = value.ends_with('\n') && (rest.starts_with(PARAMETER[0]) || rest.starts_with(FUNCTION[1]));
        Some((value, rest.strip_prefix(PARAMETER[1]).or(is_next.then_some(rest))?))
    })
}

/// Each tag has a line of its own. Any other white space is the value's.
fn bare(value: &str) -> &str {
    let value = value.strip_prefix('\n').unwrap_or(value);
    value.strip_suffix('\n').unwrap_or(value)
}
