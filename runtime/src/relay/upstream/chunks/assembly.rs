//! Builds the whole response that an engine would have given, from its stream.
//!
//! The shape differs between engines and releases. So a trial keeps one true response of each pod as a blank, and
//! checks that filling it in gives another true one.

use serde_json::{Map, Value};

use crate::base::resume::transcript::{Choice, Field};

/// What a choice says of its end, and not of its text.
const ENDING: [&str; 3] = ["finish_reason", "stop_reason", "matched_stop"];

pub struct Assembly {
    response: Value,
}

impl Assembly {
    pub fn new(blank: &Value) -> Self {
        Self { response: blank.clone() }
    }

    /// Takes all but the text from a chunk that finishes the answer, or follows that.
    pub fn take(&mut self, chunk: &Value) {
        let Some(response) = self.response.as_object_mut() else { return };
        for (name, value) in chunk.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
            match (name.as_str(), response.get_mut(name)) {
                ("object" | "choices", _) | (_, None) => {}
                ("usage", Some(Value::Object(usage))) => *usage = with_nulls_of(usage, value),
                (_, Some(place)) => *place = value.clone(),
            }
        }
        for name in ENDING.into_iter().filter(|_| !chunk["choices"][0]["finish_reason"].is_null()) {
            self.set(&format!("/choices/0/{name}"), chunk["choices"][0][name].clone());
        }
    }

    pub fn finish(&mut self, choice: &Choice) -> &Value {
        let (text, reasoning) = (choice.text(&Field::Text), choice.reasoning());
        let places = ["reasoning", "reasoning_content"].map(|name| format!("/choices/0/message/{name}"));
        let has_reasoned = |place: &String| self.response.pointer(place).is_some_and(Value::is_string);
        // An answer that is all reasoning has a content of null or of "", and the blank shows which.
        if !text.is_empty() || reasoning.is_empty() {
            self.set("/choices/0/message/content", text.into());
        } else if !places.iter().any(has_reasoned) {
            self.set("/choices/0/message/content", Value::Null);
        }
        for place in &places {
            self.set(place, if reasoning.is_empty() { Value::Null } else { reasoning.into() });
        }
        self.set("/choices/0/text", text.into());
        // llama-server has no such member until there is reasoning.
        if let Some(message) = self.response.pointer_mut("/choices/0/message").and_then(Value::as_object_mut)
            && !reasoning.is_empty()
            && !message.contains_key("reasoning")
        {
            message.insert("reasoning_content".into(), reasoning.into());
        }
        // SGLang says which weights gave which tokens.
        self.set("/metadata/weight_versions/0/end", self.response["usage"]["completion_tokens"].clone());
        &self.response
    }

    /// Only where the blank has such a member.
    fn set(&mut self, pointer: &str, value: Value) {
        if let Some(place) = self.response.pointer_mut(pointer) {
            *place = value;
        }
    }
}

/// A stream leaves out the counts that are null.
fn with_nulls_of(blank: &Map<String, Value>, usage: &Value) -> Map<String, Value> {
    let nulls = blank.keys().map(|name| (name.clone(), Value::Null));
    nulls.chain(usage.as_object().cloned().unwrap_or_default()).collect()
}
