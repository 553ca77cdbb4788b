//! What is left of a request's grammar after the text so far.
//!
//! An engine starts every grammar at its root. So a continuation gets a new grammar, which describes only the rest. It
//! is written as one of xgrammar's structural tags, which vLLM and SGLang both take.

mod format;
mod number;
mod pattern;
mod schema;

pub use format::Format;
use pattern::Pattern;
use serde_json::{Value, json};

use super::CallBody;

/// The fields of a grammar that we cannot follow: vLLM's older ones, SGLang's and llama-server's.
const OTHER_GRAMMARS: [&str; 6] = ["guided_json", "guided_regex", "guided_choice", "guided_grammar", "ebnf", "grammar"];

#[derive(Clone)]
pub enum Grammar {
    Schema(schema::Schema),
    Pattern(Pattern),
    /// Nothing is known of what it allows.
    Opaque,
}

impl Grammar {
    /// The grammar of the answer's content, if the request has one.
    pub fn of(body: &CallBody) -> Option<Self> {
        let (format, outputs) = (body.get("response_format"), body.get("structured_outputs"));
        let pattern = |pattern: Option<Pattern>| pattern.map_or(Self::Opaque, Self::Pattern);
        let given = |value: &Value| Some(value.clone()).filter(|it| !it.is_null());
        match format["type"].as_str() {
            Some("json_schema") => return Some(Self::schema(&format["json_schema"]["schema"])),
            Some("json_object") => return Some(Self::schema(&given(&format["schema"]).unwrap_or(any_object()))),
            Some("text") | None => {}
            Some(_) => return Some(Self::Opaque),
        }
        if let Some(schema) = given(&outputs["json"]).or(given(&body.get("json_schema"))) {
            Some(Self::schema(&schema))
        } else if outputs["json_object"] == true {
            Some(Self::schema(&any_object()))
        } else if let Some(regex) = given(&outputs["regex"]).or(given(&body.get("regex"))) {
            Some(pattern(regex.as_str().and_then(Pattern::parse)))
        } else if let Some(choices) = outputs["choice"].as_array() {
            Some(Self::Pattern(Pattern::one_of(choices.iter().filter_map(Value::as_str))))
        } else {
            let is_opaque = [&outputs["grammar"], &outputs["structural_tag"]].iter().any(|it| !it.is_null())
                || OTHER_GRAMMARS.iter().any(|name| !body.get(name).is_null());
            is_opaque.then_some(Self::Opaque)
        }
    }

    /// Engines take a schema as JSON text too.
    pub fn schema(schema: &Value) -> Self {
        let parsed = schema.as_str().and_then(|text| serde_json::from_str(text).ok());
        schema::Schema::new(parsed.unwrap_or_else(|| schema.clone())).map_or(Self::Opaque, Self::Schema)
    }

    /// What may follow the text. `None` if the text does not fit, or if that cannot be told.
    pub fn after(&self, text: &str) -> Option<Format> {
        match self {
            Self::Schema(schema) => schema.after(text).map(|(rest, _)| rest),
            Self::Pattern(pattern) => pattern.after(text).map(Pattern::into_format),
            Self::Opaque => None,
        }
    }

    /// For JSON that may have more text behind it: what is left of the value, and that text.
    pub fn after_value<'a>(&self, text: &'a str) -> Option<(Format, &'a str)> {
        if let Self::Schema(schema) = self { schema.read(text) } else { None }
    }

    /// Whether a finished text fits. One that was cut off at its limit need only be a start.
    pub fn accepts(&self, text: &str, is_whole: bool) -> bool {
        match self {
            Self::Schema(schema) => schema.after(text).is_some_and(|(_, may_end)| may_end || !is_whole),
            Self::Pattern(pattern) => pattern.after(text).is_some_and(|rest| rest.may_be_empty() || !is_whole),
            Self::Opaque => true,
        }
    }
}

pub fn any_object() -> Value {
    json!({"type": "object"})
}

#[cfg(test)]
mod tests;
