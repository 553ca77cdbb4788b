//! The log-probabilities of a text's tokens. A chat gives those of all its tokens, reasoning and calls included.

use std::borrow::Cow;

use serde::Deserialize;
use serde_json::value::RawValue;

#[derive(Default)]
pub struct Scores(Vec<Box<RawValue>>);

#[derive(Deserialize)]
struct OfChoice {
    content: Vec<Box<RawValue>>,
}

#[derive(Default, Deserialize)]
struct Entry<'a> {
    #[serde(borrow)]
    token: Cow<'a, str>,
    bytes: Option<Vec<u8>>,
}

impl Scores {
    /// Takes a choice's `logprobs`.
    pub fn add(&mut self, logprobs: Option<&RawValue>) {
        let given = logprobs.and_then(|it| serde_json::from_str::<OfChoice>(it.get()).ok());
        self.0.extend(given.into_iter().flat_map(|it| it.content));
    }

    pub fn append(&mut self, more: Self) {
        self.0.extend(more.0);
    }

    /// Keeps the tokens that spell this text. If they cannot be told from the others, it keeps all.
    pub fn keep_only(&mut self, text: &str) {
        if text.is_empty() {
            return self.0.clear();
        }
        let (mut spelled, mut ends) = (Vec::new(), Vec::new());
        for entry in &self.0 {
            let Entry { token, bytes } = serde_json::from_str(entry.get()).unwrap_or_default();
            spelled.extend(bytes.as_deref().unwrap_or(token.as_bytes()));
            ends.push(spelled.len());
        }
        if let Some(start) = memchr::memmem::rfind(&spelled, text.as_bytes()) {
            self.0.truncate(ends.partition_point(|end| *end < start + text.len()) + 1);
            self.0.drain(..ends.partition_point(|end| *end <= start));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// As a JSON list, if there are any.
    pub fn take(&mut self) -> Option<String> {
        (!self.is_empty()).then(|| serde_json::to_string(&std::mem::take(&mut self.0)).expect("it is JSON"))
    }
}
