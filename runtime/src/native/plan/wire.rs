//! Request bodies as clients write them. Any optional field may be `null`, and unknown fields are passed over.

use std::{collections::BTreeMap, fmt::Display, ops::RangeBounds};

use serde::{Deserialize, Deserializer, de::Error};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::answer::Failure;

/// The fields of every route that generates.
#[derive(Deserialize, ToSchema)]
pub struct Options {
    pub model: Option<String>,
    pub resume: Option<String>,
    pub cache_salt: Option<String>,
    pub stream: Option<bool>,
    pub stream_options: Option<StreamOptions>,
    pub n: Option<Whole>,
    pub max_tokens: Option<Whole>,
    pub max_completion_tokens: Option<Whole>,
    pub min_tokens: Option<Whole>,
    pub temperature: Option<Real>,
    pub top_p: Option<Real>,
    pub top_k: Option<Whole>,
    pub min_p: Option<Real>,
    pub seed: Option<Whole>,
    pub presence_penalty: Option<Real>,
    pub frequency_penalty: Option<Real>,
    pub repetition_penalty: Option<Real>,
    pub logit_bias: Option<BTreeMap<String, Real>>,
    pub stop: Option<Stop>,
    pub stop_token_ids: Option<Vec<Whole>>,
    pub ignore_eos: Option<bool>,
    pub include_stop_str_in_output: Option<bool>,
    pub skip_special_tokens: Option<bool>,
    pub add_special_tokens: Option<bool>,
    pub return_token_ids: Option<bool>,
    pub logprobs: Option<LogprobsField>,
    pub top_logprobs: Option<Whole>,
    #[schema(value_type = Option<Whole>)]
    pub prompt_logprobs: Option<Value>,
    pub response_format: Option<ResponseFormat>,
    pub structured_outputs: Option<Structure>,
    pub guided_json: Option<Value>,
    pub guided_regex: Option<String>,
    pub guided_choice: Option<Vec<String>>,
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ResponseFormat {
    Text,
    JsonObject { schema: Option<Value> },
    JsonSchema { json_schema: NamedSchema },
}

#[derive(Deserialize, ToSchema)]
pub struct NamedSchema {
    pub schema: Value,
    /// With `false`, what cannot be enforced is passed over, and not refused.
    pub strict: Option<bool>,
}

#[derive(Default, Deserialize, ToSchema)]
pub struct Structure {
    pub json: Option<Value>,
    pub regex: Option<String>,
    pub choice: Option<Vec<String>>,
    pub json_object: Option<bool>,
    #[serde(flatten)]
    pub unsupported: BTreeMap<String, Value>,
}

#[derive(Default, Deserialize, ToSchema)]
pub struct StreamOptions {
    pub include_usage: Option<bool>,
    pub continuous_usage_stats: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
pub struct Chat {
    #[schema(value_type = Vec<Turn>)]
    pub messages: Vec<Map<String, Value>>,
    pub add_generation_prompt: Option<bool>,
    pub continue_final_message: Option<bool>,
    #[schema(value_type = Option<Object>)]
    pub chat_template_kwargs: Option<Map<String, Value>>,
    // The template gets them as they came.
    #[schema(value_type = Option<Vec<Tool>>)]
    pub tools: Option<Vec<Value>>,
    pub tool_choice: Option<ToolChoice>,
    pub parallel_tool_calls: Option<bool>,
    pub reasoning_effort: Option<String>,
    pub include_reasoning: Option<bool>,
    pub thinking_token_budget: Option<Whole>,
}

/// A message. Its other fields go to the chat template.
#[derive(ToSchema)]
#[expect(dead_code, reason = "it only describes what `messages::normalise` reads")]
struct Turn {
    role: String,
    /// Text, or a list of text parts.
    content: Option<Value>,
    tool_calls: Option<Vec<Value>>,
    tool_call_id: Option<String>,
}

#[derive(Deserialize, ToSchema)]
pub struct Tool {
    pub function: Function,
}

#[derive(Clone, Deserialize, ToSchema)]
pub struct Function {
    pub name: String,
    #[schema(value_type = Option<Object>)]
    #[serde(default)]
    pub parameters: Value,
    pub strict: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected none, auto, required, a function or allowed_tools")]
pub enum ToolChoice {
    Mode(ToolMode),
    Named(Tool),
    Allowed { allowed_tools: AllowedTools },
}

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ToolMode {
    None,
    Auto,
    #[serde(alias = "any")]
    Required,
}

#[derive(Deserialize, ToSchema)]
pub struct AllowedTools {
    pub mode: ToolMode,
    pub tools: Vec<Tool>,
}

#[derive(Deserialize, ToSchema)]
pub struct Completion {
    pub prompt: Prompt,
    pub echo: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected text or a list of token ids, or a list of either")]
pub enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
    Texts(Vec<String>),
    TokenLists(Vec<Vec<u32>>),
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
pub enum Stop {
    One(String),
    Many(Vec<String>),
}

/// A switch in a chat, and a number of alternatives in a completion.
#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected true, false or a whole number")]
pub enum LogprobsField {
    Switch(bool),
    Count(Whole),
}

/// Wide enough for signed and unsigned 64-bit seeds alike. Like vLLM, it takes `5.0` and `"5"` for 5.
#[derive(Clone, Copy, ToSchema)]
pub struct Whole(pub i128);

#[derive(Clone, Copy, ToSchema)]
pub struct Real(pub f32);

/// The digits of a number, whether or not it came in quotes.
fn digits<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    Ok(match Value::deserialize(deserializer)? {
        Value::Number(number) => number.to_string(),
        Value::String(text) => text.trim().into(),
        _ => String::new(),
    })
}

impl<'de> Deserialize<'de> for Whole {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let digits = digits(deserializer)?;
        let integral =
            || digits.parse::<f64>().ok().filter(|number| number.fract() == 0.0).map(|number| number as i128);
        digits.parse().ok().or_else(integral).map(Self).ok_or_else(|| Error::custom("expected a whole number"))
    }
}

impl<'de> Deserialize<'de> for Real {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let number = digits(deserializer)?.parse().ok().filter(|number: &f32| number.is_finite());
        number.map(Self).ok_or_else(|| Error::custom("expected a number"))
    }
}

pub fn whole(name: &str, given: Option<Whole>, least: i128, most: usize) -> Result<Option<usize>, Failure> {
    let wording = format_args!("from {least} to {most}");
    Ok(within(name, given.map(|it| it.0), least..=most as i128, wording)?.map(|number| number.max(0) as usize))
}

pub fn real(
    name: &str,
    given: Option<Real>,
    range: impl RangeBounds<f32>,
    wording: &str,
) -> Result<Option<f32>, Failure> {
    within(name, given.map(|it| it.0), range, wording)
}

pub fn within<T: PartialOrd + Display>(
    name: &str,
    given: Option<T>,
    range: impl RangeBounds<T>,
    wording: impl Display,
) -> Result<Option<T>, Failure> {
    match given {
        Some(value) if !range.contains(&value) => {
            Err(Failure::invalid(name, format!("{name} must be {wording}, not {value}")))
        }
        _ => Ok(given),
    }
}
