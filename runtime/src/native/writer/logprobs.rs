//! Log-probabilities in the two shapes that OpenAI gives them, and in vLLM's for a prompt.

use std::collections::BTreeMap;

use lastword_protocol::{Logprobs, Token};
use serde::Serialize;
use serde_json::{Map, Value, json, value::RawValue};

use super::shapes::raw;
use crate::native::text::Vocabulary;

/// JSON has no infinity, and this is what OpenAI sends for one.
const LOWEST: f32 = -9999.0;

/// How far ahead in an echo a token is looked for, in bytes: at first, and after many that were not found.
const LOOK_AHEAD: usize = 4;
const FURTHEST: usize = 256;

pub struct Scored {
    pub token: Token,
    /// A prompt's first token has none.
    pub logprobs: Option<Logprobs>,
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
        let logprobs = logprobs.as_ref()?;
        let mut chosen = entry(*token, logprobs.chosen);
        chosen["top_logprobs"] = logprobs.top.iter().map(|&(token, logprob)| entry(token, logprob)).collect();
        Some(chosen)
    });
    raw(&BTreeMap::from([("content", Some(content)), ("refusal", None)]))
}

pub fn for_completion(scored: &[Scored], vocabulary: &Vocabulary) -> Box<RawValue> {
    let name = |token| String::from_utf8_lossy(vocabulary.bytes(token)).into_owned();
    let top = |it: &Scored| {
        let (logprobs, mut top) = (it.logprobs.as_ref()?, Map::new());
        // The chosen token is always listed. Where two tokens print alike, the likelier stands.
        for &(token, logprob) in logprobs.top.iter().chain(&[(it.token, logprobs.chosen)]) {
            top.entry(name(token)).or_insert(logprob.max(LOWEST).into());
        }
        Some(top)
    };
    raw(&BTreeMap::from([
        ("tokens", list(scored, |it| name(it.token))),
        ("token_logprobs", list(scored, |it| Value::from(it.logprobs.as_ref().map(|it| it.chosen.max(LOWEST))))),
        ("top_logprobs", list(scored, top)),
        ("text_offset", list(scored, |it| it.offset)),
    ]))
}

/// For each token, the token itself and its alternatives, by their ids. `scores` has none for the first.
pub fn for_prompt(
    prompt: &[Token],
    scores: &[Logprobs],
    alternatives: usize,
    vocabulary: &Vocabulary,
) -> Box<RawValue> {
    let entries = |(&token, logprobs): (&Token, &Logprobs)| {
        let top = (1..).zip(&logprobs.top).take(alternatives).map(|(rank, &(token, logprob))| (token, logprob, rank));
        let mut entries = Map::new();
        for (token, logprob, rank) in [(token, logprobs.chosen, logprobs.rank)].into_iter().chain(top) {
            let text = String::from_utf8_lossy(vocabulary.bytes(token));
            let entry = json!({"logprob": logprob.max(LOWEST), "rank": rank, "decoded_token": text});
            entries.insert(token.to_string(), entry);
        }
        Some(raw(&entries))
    };
    raw(&[None].into_iter().chain(prompt[1..].iter().zip(scores).map(entries)).collect::<Vec<_>>())
}

/// A prompt's tokens as they stand in its echo, `text`.
pub fn echoed(
    prompt: &[Token],
    scores: &[Logprobs],
    alternatives: usize,
    text: &str,
    vocabulary: &Vocabulary,
) -> Vec<Scored> {
    let scores = scores.iter().map(|it| Logprobs { top: it.top.iter().take(alternatives).copied().collect(), ..*it });
    let (mut rest, mut offset, mut scored) = (text.as_bytes(), 0, Vec::new());
    let characters = |bytes: &[u8]| bytes.iter().filter(|&&byte| byte & 0xC0 != 0x80).count();
    let mut unplaced = 0;
    for (&token, logprobs) in prompt.iter().zip([None].into_iter().chain(scores.map(Some))) {
        // A tokenizer may add a first space or special tokens, and drop or normalise characters. So a token is looked
        // for a little way ahead, and one that is not found stands where the last one ended.
        let bytes = vocabulary.bytes(token);
        let bytes = bytes.strip_prefix(b" ").filter(|_| offset == 0 && !rest.starts_with(b" ")).unwrap_or(bytes);
        let reach = (LOOK_AHEAD + char::REPLACEMENT_CHARACTER.len_utf8() * unplaced).min(FURTHEST).min(rest.len());
        let found = (0..=reach).find(|&at| rest[at..].starts_with(bytes));
        let (skipped, length) = found.map_or((0, 0), |at| (at, bytes.len()));
        unplaced = if found.is_some() { 0 } else { unplaced + bytes.len() };
        scored.push(Scored { token, logprobs, offset: offset + characters(&rest[..skipped]) });
        offset += characters(&rest[..skipped + length]);
        rest = &rest[skipped + length..];
    }
    scored
}

fn list<T: Serialize>(scored: &[Scored], each: impl Fn(&Scored) -> T) -> Vec<Box<RawValue>> {
    scored.iter().map(|it| raw(&each(it))).collect()
}
