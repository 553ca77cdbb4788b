//! Keeps each choice's newest chunk until its next one shows whether the text in it was the last.
//!
//! SGLang and llama-server cut the text at a stop string, and say so only in a later chunk. SGLang also gives the text
//! that it held for a stop string just before it says `abort`. An answer that went on from either text would miss
//! its stop.

use std::collections::BTreeMap;

use super::ParsedChunk;
use crate::relay::upstream::{Garbled, json::Object};

/// The members of a choice that grow by appending.
const CONTENT: [&str; 4] = ["delta", "text", "token_ids", "logprobs"];

#[derive(Default)]
pub struct Lookahead {
    newest: BTreeMap<u32, ParsedChunk>,
}

impl Lookahead {
    pub fn held_bytes(&self) -> usize {
        self.newest.values().map(ParsedChunk::size).sum()
    }

    /// Returns the chunks that may go on, in order. A bare finish reason is joined to the text before it, so that no
    /// cut can fall between the two.
    pub fn pass(&mut self, mut chunk: ParsedChunk) -> Result<Vec<ParsedChunk>, Garbled> {
        let [choice] = &mut chunk.choices[..] else {
            return Ok(std::mem::take(&mut self.newest).into_values().chain([chunk]).collect());
        };
        let index = choice.get("index")?.unwrap_or(0);
        if choice.raw("finish_reason").is_none() {
            return Ok(self.newest.insert(index, chunk).into_iter().collect());
        }
        let mut earlier = self.newest.remove(&index);
        if let Some(ParsedChunk { fields, mut choices, prompt, .. }) = earlier.take_if(|_| is_bare(choice)) {
            chunk.prompt = prompt;
            fill(&mut chunk.fields, fields, &[]);
            fill(choice, choices.remove(0), &CONTENT);
        }
        Ok(earlier.into_iter().chain([chunk]).collect())
    }
}

fn is_bare(choice: &Object) -> bool {
    let is_empty = |raw: &str| matches!(raw, "null" | r#""""# | "[]");
    CONTENT.iter().all(|name| match choice.get::<Object>(name) {
        Ok(object) => object.iter().flat_map(|it| it.0.values()).all(|value| is_empty(value.get())),
        Err(_) => choice.raw(name).is_none_or(is_empty),
    })
}

/// Gives `later` the members of `earlier` that it lacks, and those in `replaced`.
fn fill(later: &mut Object, earlier: Object, replaced: &[&str]) {
    for (name, value) in earlier.0 {
        if later.raw(&name).is_none() || replaced.contains(&&*name) {
            later.0.insert(name, value);
        }
    }
}
