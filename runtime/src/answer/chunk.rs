//! One chunk of a stream, or a whole response.

use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Value, value::RawValue};
use utoipa::ToSchema;

use super::{Failure, code};
use crate::base::telemetry::TokenCounts;

pub enum Chunk {
    /// Written for a client of the OpenAI routes, or just as it came from another server.
    Json(Bytes),
    /// For a caller that translates.
    Typed(Box<Content>),
}

/// What the translated APIs need of a chat's chunk or response.
#[derive(Deserialize)]
pub struct Content {
    pub model: Option<String>,
    pub choices: Option<Vec<Choice>>,
    #[serde(default, deserialize_with = "read_usage")]
    pub usage: Option<TokenCounts>,
}

#[derive(Deserialize)]
pub struct Choice {
    #[serde(alias = "message")]
    pub delta: Option<Message>,
    pub finish_reason: Option<String>,
    #[serde(alias = "matched_stop")]
    pub stop_reason: Option<Value>,
    pub logprobs: Option<Box<RawValue>>,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct Message {
    #[serde(skip_serializing_if = "Option::is_none", skip_deserializing)]
    pub role: Option<&'static str>,
    pub content: Option<String>,
    /// Ours is always null. OpenAI's schema requires it of a whole message.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub refusal: Option<Option<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning: Option<String>,
    /// The same, under its older name.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_calls: Option<Vec<Called>>,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct Called {
    /// Only in a stream.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub index: Option<usize>,
    /// This, the type and the name are only in the first part of a streamed call.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none", skip_deserializing)]
    pub r#type: Option<&'static str>,
    #[schema(value_type = Invocation)]
    pub function: Option<Invocation>,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct Invocation {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[schema(value_type = String)]
    pub arguments: Option<String>,
}

impl Chunk {
    pub fn into_json(self) -> Bytes {
        let Self::Json(json) = self else { unreachable!("only a caller that translates is given typed chunks") };
        json
    }

    pub fn into_content(self) -> Result<Content, Failure> {
        match self {
            Self::Typed(content) => Ok(*content),
            Self::Json(json) => serde_json::from_slice(&json).map_err(|_| Self::not_a_chat()),
        }
    }

    /// Not serde's own message, which can quote the answer.
    pub fn not_a_chat() -> Failure {
        Failure::new(code::ENGINE_ERROR, "the engine's answer is no chat")
    }
}

/// A count that is missing or odd is passed over.
pub fn read_usage<'de, D: Deserializer<'de>>(usage: D) -> Result<Option<TokenCounts>, D::Error> {
    Ok(Option::<Value>::deserialize(usage)?.map(|usage| {
        let count = |path| usage.pointer(path).and_then(Value::as_u64);
        TokenCounts {
            input: count("/prompt_tokens"),
            output: count("/completion_tokens"),
            cached: count("/prompt_tokens_details/cached_tokens"),
            // The second is SGLang's.
            reasoning: count("/completion_tokens_details/reasoning_tokens").or(count("/reasoning_tokens")),
        }
    }))
}
