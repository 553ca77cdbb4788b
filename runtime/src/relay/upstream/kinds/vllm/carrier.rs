//! Makes a request's prompt the first one with a part of the answer behind it.
//!
//! A completion takes ids, and so do the chats of some releases. Any chat takes text: the template renders a last
//! message that holds the whole prompt and is left open, and truncation on the left then cuts off the template's head.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    base::resume::{self, transcript::Choice},
    relay::upstream::{
        Way,
        call::{Edits, raw},
        continuation::{Continuation, Tokens},
    },
};

pub const COMPLETIONS: &str = "/v1/completions";
/// Some templates take a message apart at this marker, and many trim white space.
const PROBE: &str = "a</think> b\n\n";
/// The most different tokens that are looked at when a text tokenizes otherwise than the model wrote it.
const MOST_CHANGED_TOKENS: usize = 512;
/// More than any template puts between a message and the answer.
const TURN_TOKENS: usize = 64;

/// The ids of the request's own prompt.
pub struct Prompt {
    pub ids: Vec<u32>,
    /// The model's context, if the engine has told it.
    pub context: Option<u64>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Carrier {
    /// This choice's prompt as the client wrote it. It carries nothing of the answer.
    Unchanged(u32),
    /// A completion's `prompt`.
    Ids,
    /// The same as a text, for a router that takes no ids there.
    PromptText,
    /// A field that is meant for a split of prefill and decoding.
    ChatIds,
    Text {
        role: &'static str,
        trims: bool,
    },
    /// Images must stay in their messages, so the answer is added to the last one, or put in one of its own.
    Appended {
        is_own_message: bool,
    },
    /// A chat that goes on as a completion.
    Completion,
}

/// The changes to the request, and the ids that the engine must then report as its prompt.
pub struct Carried {
    pub edits: Edits,
    pub prompt: Vec<u32>,
}

impl Prompt {
    /// `None` if it is not the prompt that the answer began with.
    pub async fn find(answer: &Continuation, index: u32, choice: &Choice) -> Option<Self> {
        let own = own_prompt(answer, index);
        let rendered = match own.first() {
            Some((_, ids @ Value::Array(_))) => {
                Deserialize::deserialize(ids).ok().map(|tokens| Tokens { tokens, max_model_len: Value::Null })
            }
            _ => Tokens::of(answer.ask_with_request("/tokenize", own.clone()).await),
        };
        let context = rendered.as_ref().and_then(|it| it.max_model_len.as_u64());
        let is_right = |ids: &Vec<u32>| choice.prompt == Some(resume::digest_of(ids));
        if let Some(ids) = rendered.map(|it| it.tokens).filter(is_right) {
            return Some(Self { ids, context });
        }
        // That route knows only some of a chat's fields. This request also leaves the prompt in the prefix cache.
        let ids = answer.sample(own, 1).await?.prompt;
        (is_right(&ids) || (choice.prompt.is_none() && !ids.is_empty())).then_some(Self { ids, context })
    }
}

impl Carrier {
    /// The most exact of those that leave the engine's parsers at work.
    pub fn of_ids(answer: &Continuation) -> Option<Self> {
        let features = &answer.call.features;
        // An engine that ignores the field would compute the wrong prompt first, so it must have passed its trial.
        let takes_ids = !answer.call.body.has_media() && answer.server.trial.passed.contains(&Way::PromptIds);
        if features.is_chat { takes_ids.then_some(Self::ChatIds) } else { Some(Self::Ids) }
    }

    /// The others that do. Finding them costs requests, so they are sought only when the ids will not do.
    pub async fn of_text(answer: &Continuation) -> Vec<Self> {
        let (features, server) = (&answer.call.features, &answer.server);
        if !features.is_chat {
            return Vec::from_iter(server.capabilities.is_pool.then_some(Self::PromptText));
        }
        if answer.call.body.has_media() {
            let forms = [false, true].map(|is_own_message| Self::Appended { is_own_message });
            return forms.into_iter().filter(|_| server.may(Way::PromptText)).collect();
        }
        for role in ["assistant", "user"].into_iter().filter(|_| server.may(Way::PromptText)) {
            let rendered = async {
                let ids = answer.render(as_last_message(role, PROBE)).await?;
                answer.detokenize(&ids[ids.len().saturating_sub(TURN_TOKENS)..]).await
            };
            if let Some(text) = rendered.await.filter(|text| text.trim_end().ends_with(PROBE.trim_end())) {
                return vec![Self::Text { role, trims: !text.ends_with(PROBE) }];
            }
        }
        Vec::new()
    }

    /// Whether white space at the end of the answer is left out of the prompt.
    pub fn trims(self) -> bool {
        matches!(self, Self::Text { trims: true, .. } | Self::Appended { .. })
    }

    /// Whether all of this text would reach the prompt.
    pub fn keeps_all_of(self, text: &str) -> bool {
        !self.trims() || text.trim_end() == text
    }

    pub fn path(self) -> Option<&'static str> {
        (self == Self::Completion).then_some(COMPLETIONS)
    }

    pub async fn carry(self, answer: &Continuation, prompt: &Prompt, part: &[u32]) -> Option<Carried> {
        let ids = [&prompt.ids, part].concat();
        let edits = match self {
            Self::Unchanged(_) if !part.is_empty() => return None,
            Self::Unchanged(index) => own_prompt(answer, index),
            Self::Ids => vec![("prompt", raw(&ids)), ("truncate_prompt_tokens", Value::Null)],
            Self::PromptText => {
                let (text, ids) = respell(answer, &ids, false).await?;
                let as_it_is = [("add_special_tokens", false.into()), ("truncate_prompt_tokens", Value::Null)];
                return Some(Carried { edits: [vec![("prompt", text.into())], as_it_is.into()].concat(), prompt: ids });
            }
            Self::ChatIds => vec![("kv_transfer_params", raw(&HashMap::from([("prompt_token_ids", &ids)])))],
            Self::Completion => as_completion(answer, prompt, &ids, part.len())?,
            Self::Text { role, trims } => {
                let (text, ids) = respell(answer, &ids, trims && !part.is_empty()).await?;
                let cut = [("truncate_prompt_tokens", ids.len().into()), ("truncation_side", "left".into())];
                return Some(Carried { edits: [as_last_message(role, &text), cut.into()].concat(), prompt: ids });
            }
            Self::Appended { .. } if part.is_empty() => Edits::new(),
            Self::Appended { is_own_message } => {
                let (text, ids) = respell(answer, part, true).await?;
                let messages = appended(answer, prompt, &text, is_own_message).await?;
                return Some(Carried { edits: left_open(messages), prompt: [&prompt.ids[..], &ids].concat() });
            }
        };
        Some(Carried { edits, prompt: ids })
    }
}

/// A completion may have a batch of prompts.
fn own_prompt(answer: &Continuation, index: u32) -> Edits {
    if answer.call.features.is_chat { Edits::new() } else { vec![("prompt", answer.prompt_of(index))] }
}

fn left_open(messages: Value) -> Edits {
    vec![("messages", messages), ("continue_final_message", true.into()), ("add_generation_prompt", false.into())]
}

/// With a `reasoning` of its own, Qwen's templates leave the content whole.
fn as_last_message(role: &str, text: &str) -> Edits {
    left_open(match role {
        "assistant" => json!([{"role": "user", "content": "x"}, {"role": role, "reasoning": "x", "content": text}]),
        _ => json!([{"role": role, "content": text}]),
    })
}

fn as_completion(answer: &Continuation, prompt: &Prompt, ids: &[u32], given: usize) -> Option<Edits> {
    // That route's default is 16 tokens.
    let limit = answer.call.features.max_tokens.or_else(|| prompt.context?.checked_sub(prompt.ids.len() as u64))?;
    let of_chats = ["messages", "tools", "tool_choice", "logprobs", "max_completion_tokens", "truncate_prompt_tokens"];
    let limit = if answer.is_warm_up { 1 } else { limit.saturating_sub(given as u64) };
    let own = [("prompt", raw(&ids)), ("max_tokens", limit.into())];
    Some(of_chats.map(|name| (name, Value::Null)).into_iter().chain(own).collect())
}

async fn appended(answer: &Continuation, prompt: &Prompt, text: &str, is_own_message: bool) -> Option<Value> {
    let mut messages = answer.call.body.messages();
    let list = messages.as_array_mut()?;
    if is_own_message {
        list.push(json!({"role": "assistant", "content": text}));
        return Some(messages);
    }
    let last = match list.last_mut()?.get_mut("content")? {
        Value::Array(parts) => parts.last_mut()?.get_mut("text")?,
        text => text,
    };
    // What the template put between this message and the answer is now written out.
    let (own, end) = (last.as_str()?.trim_end(), &prompt.ids[prompt.ids.len().saturating_sub(TURN_TOKENS)..]);
    let sought = &own[own.floor_char_boundary(own.len().saturating_sub(16))..];
    let turn = answer.detokenize(end).await?.rsplit_once(sought)?.1.to_owned();
    *last = [own, &turn, text].concat().into();
    Some(messages)
}

/// The text of the ids, and the ids that the engine will make of it. A model may spell a word in other tokens than the
/// tokenizer does, which is harmless. `None` if plain text would become a special token, or one would become text.
async fn respell(answer: &Continuation, ids: &[u32], trims: bool) -> Option<(String, Vec<u32>)> {
    let mut text = answer.detokenize(ids).await?;
    if trims {
        text.truncate(text.trim_end().len());
    }
    let respelled = answer.engine.tokenize(answer, &text).await?;
    let same = ids.iter().zip(&respelled).take_while(|(old, new)| old == new).count();
    let mut changes = HashMap::<u32, i64>::new();
    for (list, change) in [(ids, -1), (&respelled[..], 1)] {
        list[same..].iter().for_each(|id| *changes.entry(*id).or_default() += change);
    }
    changes.retain(|_, change| *change != 0);
    if changes.len() > MOST_CHANGED_TOKENS {
        return None;
    }
    for id in changes.into_keys() {
        if is_marker(&answer.detokenize(&[id]).await?) {
            return None;
        }
    }
    Some((text, respelled))
}

/// No route says which tokens are special. But tokenizers split a word from all but one sign before it, so a token
/// with a letter and two signs was added by hand.
fn is_marker(token: &str) -> bool {
    let is_sign = |it: &char| !it.is_alphanumeric() && !it.is_whitespace() && *it != char::REPLACEMENT_CHARACTER;
    token.chars().any(|it| it.is_ascii_alphanumeric()) && token.chars().filter(is_sign).count() >= 2
}
