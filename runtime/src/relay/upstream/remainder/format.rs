//! The parts of a structural tag.

use serde::Serialize;
use serde_json::{Value, json};

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Format {
    ConstString {
        value: String,
    },
    Regex {
        pattern: String,
    },
    JsonSchema {
        json_schema: Value,
    },
    Token {
        token: u32,
    },
    AnyTokens,
    Sequence {
        elements: Vec<Format>,
    },
    Or {
        elements: Vec<Format>,
    },
    Optional {
        content: Box<Format>,
    },
    /// A `max` of -1 is no limit.
    Repeat {
        min: u64,
        max: i64,
        content: Box<Format>,
    },
}

impl Format {
    pub fn nothing() -> Self {
        Self::text("")
    }

    pub fn text(value: impl Into<String>) -> Self {
        Self::ConstString { value: value.into() }
    }

    pub fn regex(pattern: impl Into<String>) -> Self {
        Self::Regex { pattern: pattern.into() }
    }

    pub fn sequence(parts: impl IntoIterator<Item = Self>) -> Self {
        let mut elements = Vec::new();
        for part in parts {
            match part {
                Self::Sequence { elements: inner } => elements.extend(inner),
                Self::ConstString { value } if value.is_empty() => {}
                part => elements.push(part),
            }
        }
        if elements.len() > 1 { Self::Sequence { elements } } else { elements.pop().unwrap_or_else(Self::nothing) }
    }

    /// `None` if there is no alternative.
    pub fn any_of(alternatives: impl IntoIterator<Item = Self>) -> Option<Self> {
        let mut elements: Vec<_> = alternatives.into_iter().collect();
        if elements.len() > 1 { Some(Self::Or { elements }) } else { elements.pop() }
    }

    pub fn optional(self) -> Self {
        Self::Optional { content: Box::new(self) }
    }

    pub fn repeat(self, min: u64, max: Option<u64>) -> Self {
        match max.map_or(-1, |max| max.min(i32::MAX as u64) as i64) {
            0 => Self::nothing(),
            max => Self::Repeat { min, max, content: Box::new(self) },
        }
    }

    pub fn into_tag(self) -> Value {
        json!({"type": "structural_tag", "format": self})
    }
}
