//! What is read of JSON that is passed on as it came: how its choices end, and what the log line needs.

use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;

use super::json::Object;
use crate::{
    answer::read_usage,
    base::{
        offload,
        telemetry::{Record, TokenCounts},
    },
};

/// Inside a JSON string its quotes would be escaped.
const USAGE: &[u8] = br#""usage":"#;

#[derive(Deserialize)]
pub struct Outline {
    pub choices: Option<Vec<ChoiceOutline>>,
    pub error: Option<IgnoredAny>,
}

#[derive(Deserialize)]
pub struct ChoiceOutline {
    pub index: Option<usize>,
    pub finish_reason: Option<String>,
}

/// Whatever is missing or odd is passed over.
#[derive(Default, Deserialize)]
pub struct Summary {
    id: Option<String>,
    model: Option<String>,
    #[serde(skip)]
    usage: TokenCounts,
}

impl Summary {
    pub fn of(chunk: &Object) -> Self {
        let text = |name| chunk.get(name).ok().flatten();
        let usage = chunk.get("usage").ok().flatten().unwrap_or_default();
        Self { id: text("id"), model: text("model"), usage: read_usage(&usage) }
    }

    /// A large response is not worth parsing for this. Its usage is near its end.
    pub fn of_json(json: &[u8]) -> Self {
        let names = (json.len() <= offload::SMALL).then(|| serde_json::from_slice::<Self>(json).ok()).flatten();
        let end = &json[json.len().saturating_sub(offload::SMALL)..];
        let after = memchr::memmem::rfind(end, USAGE).map_or(&[][..], |at| &end[at + USAGE.len()..]);
        let usage = serde_json::Deserializer::from_slice(after).into_iter::<Value>().next().and_then(Result::ok);
        Self { usage: read_usage(&usage.unwrap_or_default()), ..names.unwrap_or_default() }
    }

    pub fn note(&self, record: &Record) {
        self.id.as_ref().inspect(|id| record.response_id(id));
        self.model.as_ref().inspect(|model| record.model(model));
        record.tokens(self.usage);
    }
}
