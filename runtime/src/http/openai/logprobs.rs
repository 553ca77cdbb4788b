//! Log-probabilities in the two shapes that OpenAI gives them.

use lastword_protocol::{Logprobs, Token};
use serde_json::{Map, Value, json};

use crate::text::Vocabulary;

/// JSON has no infinity, and this is what OpenAI sends for one.
const LOWEST: f32 = -9999.0;

pub struct Scored {
    pub token: Token,
    pub logprobs: Logprobs,
    /// In characters of the answer's text.
    pub offset: usize,
}

pub fn for_chat(scored: &[Scored], vocabulary: &Vocabulary) -> Value {
    let entry = |token, logprob: f32| {
        let bytes = vocabulary.bytes(token);
        json!({"token": String::from_utf8_lossy(bytes), "logprob": logprob.max(LOWEST), "bytes": bytes})
    };
    let content = scored.iter().map(|Scored { token, logprobs, .. }| {
        let mut chosen = entry(*token, logprobs.chosen);
        chosen["top_logprobs"] = logprobs.top.iter().map(|&(token, logprob)| entry(token, logprob)).collect();
        chosen
    });
    json!({"content": content.collect::<Value>()})
}

pub fn for_completion(scored: &[Scored], vocabulary: &Vocabulary) -> Value {
    let name = |token| String::from_utf8_lossy(vocabulary.bytes(token)).into_owned();
    let top = |it: &Scored| {
        let mut top = Map::new();
        // The chosen token is always listed. Where two tokens print alike, the likelier stands.
        for &(token, logprob) in it.logprobs.top.iter().chain(&[(it.token, it.logprobs.chosen)]) {
            top.entry(name(token)).or_insert(logprob.max(LOWEST).into());
        }
        top
    };
    json!({
        "tokens": scored.iter().map(|it| name(it.token)).collect::<Value>(),
        "token_logprobs": scored.iter().map(|it| it.logprobs.chosen.max(LOWEST)).collect::<Value>(),
        "top_logprobs": scored.iter().map(top).collect::<Value>(),
        "text_offset": scored.iter().map(|it| it.offset).collect::<Value>(),
    })
}
