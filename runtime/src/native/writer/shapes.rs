//! Response bodies.

use serde::Serialize;
use serde_json::{
    Value,
    value::{RawValue, to_raw_value},
};
use utoipa::ToSchema;

use crate::{
    answer::{self, Chunk, Content, Message},
    base::{offload, telemetry::TokenCounts},
};

/// A whole response, or one chunk of a stream.
#[derive(Serialize, ToSchema)]
pub struct Envelope<'a> {
    pub id: &'a str,
    pub object: &'static str,
    pub created: i64,
    pub model: &'a str,
    pub choices: Vec<Choice>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_token_ids: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<Option<Object>>>)]
    pub prompt_logprobs: Option<Box<RawValue>>,
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub completion_tokens: usize,
    pub total_tokens: usize,
    pub prompt_tokens_details: PromptDetails,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub completion_tokens_details: Option<CompletionDetails>,
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
pub struct CompletionDetails {
    pub reasoning_tokens: usize,
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
pub struct PromptDetails {
    /// Prompt tokens that came from the prefix cache.
    pub cached_tokens: usize,
}

#[derive(Serialize, ToSchema)]
pub struct Choice {
    pub index: usize,
    #[serde(flatten)]
    pub body: ChoiceBody,
    #[schema(value_type = Option<Object>)]
    pub logprobs: Option<Box<RawValue>>,
    pub finish_reason: Option<&'static str>,
    /// The stop string or stop token that was met.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stop_reason: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token_ids: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_token_ids: Option<Vec<u32>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<Option<Object>>>)]
    pub prompt_logprobs: Option<Box<RawValue>>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ChoiceBody {
    Text(String),
    Message(Message),
    Delta(Message),
}

#[derive(Serialize, ToSchema)]
pub struct Generated {
    pub result: String,
}

#[derive(Serialize, ToSchema)]
pub struct Card {
    pub id: String,
    pub object: &'static str,
    pub created: i64,
    pub owned_by: &'static str,
    pub max_model_len: usize,
}

#[derive(Serialize, ToSchema)]
pub struct Cards {
    pub object: &'static str,
    pub data: Vec<Card>,
}

pub fn raw(data: &impl Serialize) -> Box<RawValue> {
    to_raw_value(data).expect("it is plain data")
}

pub fn json(data: &impl Serialize) -> Chunk {
    let mut bytes = Vec::with_capacity(384);
    serde_json::to_writer(&mut bytes, data).expect("it is plain data");
    Chunk::Json(if bytes.len() > offload::SMALL { bytes.into_boxed_slice().into() } else { bytes.into() })
}

impl From<Envelope<'_>> for Content {
    fn from(Envelope { model, choices, usage, .. }: Envelope) -> Self {
        let choice = |Choice { body, finish_reason, stop_reason, logprobs, .. }| {
            let (ChoiceBody::Message(delta) | ChoiceBody::Delta(delta)) = body else { return None };
            Some(answer::Choice {
                delta: Some(delta),
                finish_reason: finish_reason.map(Into::into),
                stop_reason,
                logprobs,
            })
        };
        let usage = usage.map(|usage| TokenCounts {
            input: Some(usage.prompt_tokens as u64),
            cached: Some(usage.prompt_tokens_details.cached_tokens as u64),
            output: Some(usage.completion_tokens as u64),
            reasoning: usage.completion_tokens_details.map(|details| details.reasoning_tokens as u64),
        });
        Self { model: Some(model.into()), choices: choices.into_iter().map(choice).collect(), usage }
    }
}
