//! Log-probabilities in the two shapes that OpenAI gives them.

use std::collections::BTreeMap;

use lastword_protocol::{Logprobs, Token};
use serde::Serialize;
use serde_json::{Map, Value, json, value::RawValue};

use super::shapes::raw;
use crate::text::Vocabulary;

/// JSON has no infinity, and this is what OpenAI sends for one.
const LOWEST: f32 = -9999.0;

pub struct Scored {
    pub token: Token,
    pub logprobs: Logprobs,
    /// In characters of the answer's text.
    pub offset: usize,
}

/// Written out a token at a time, because a whole answer's tree of values would take thirty times its text.
pub fn for_chat(scored: &[Scored], vocabulary: &Vocabulary) -> Box<RawValue> {
    let entry = |token, logprob: f32| {
        let bytes = vocabulary.bytes(token);
        json!({"token": String::from_utf8_lossy(bytes), "logprob": logprob.max(LOWEST), "bytes": bytes})
    };
    let content = list(scored, |Scored { token, logprobs, .. }| {
        let mut chosen = entry(*token, logprobs.chosen);
        chosen["top_logprobs"] = logprobs.top.iter().map(|&(token, logprob)| entry(token, logprob)).collect();
        chosen
    });
    raw(&BTreeMap::from([("content", Some(content)), ("refusal", None)]))
}

pub fn for_completion(scored: &[Scored], vocabulary: &Vocabulary) -> Box<RawValue> {
    let name = |token| String::from_utf8_lossy(vocabulary.bytes(token)).into_owned();
    let top = |it: &Scored| {
        let mut top = Map::new();
        // The chosen token is always listed. Where two tokens print alike, the likelier stands.
        for &(token, logprob) in it.logprobs.top.iter().chain(&[(it.token, it.logprobs.chosen)]) {
            top.entry(name(token)).or_insert(logprob.max(LOWEST).into());
        }
        top
    };
    raw(&BTreeMap::from([
        ("tokens", list(scored, |it| name(it.token))),
        ("token_logprobs", list(scored, |it| Value::from(it.logprobs.chosen.max(LOWEST)))),
        ("top_logprobs", list(scored, top)),
        ("text_offset", list(scored, |it| it.offset)),
    ]))
}

fn list<T: Serialize>(scored: &[Scored], each: impl Fn(&Scored) -> T) -> Vec<Box<RawValue>> {
    scored.iter().map(|it| raw(&each(it))).collect()
}
