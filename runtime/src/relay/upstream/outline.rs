//! What is read of JSON that is passed on as it came: how its choices end, and what the log line needs.

use serde::{Deserialize, de::IgnoredAny};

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
    #[serde(default, deserialize_with = "read_usage")]
    usage: Option<TokenCounts>,
}

impl Summary {
    /// A large response is not worth parsing for this. Its usage is near its end.
    pub fn of_json(json: &[u8]) -> Option<Box<Self>> {
        let Some(start) = json.len().checked_sub(offload::SMALL) else { return serde_json::from_slice(json).ok() };
        let at = start + memchr::memmem::rfind(&json[start..], USAGE)? + USAGE.len();
        let usage = read_usage(&mut serde_json::Deserializer::from_slice(&json[at..])).ok()?;
        Some(Box::new(Self { usage, ..Self::default() }))
    }

    pub fn note(&self, record: &Record) {
        self.id.as_ref().inspect(|id| record.response_id(id));
        self.model.as_ref().inspect(|model| record.answered_by(model));
        record.tokens(self.usage.unwrap_or_default());
    }
}
