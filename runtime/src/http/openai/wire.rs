//! Request bodies as clients write them. Any optional field may be `null`, and unknown fields are passed over.

use std::{collections::BTreeMap, fmt::Display, ops::RangeBounds};

use serde::{Deserialize, Deserializer, de::Error};
use serde_json::{Map, Value};

use crate::http::error::ApiError;

/// The fields of every route that generates.
#[derive(Deserialize)]
pub struct Options {
    pub model: Option<String>,
    pub resume: Option<String>,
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
    pub logprobs: Option<LogprobsWish>,
    pub top_logprobs: Option<Whole>,
}

#[derive(Default, Deserialize)]
pub struct StreamOptions {
    pub include_usage: Option<bool>,
    pub continuous_usage_stats: Option<bool>,
}

#[derive(Deserialize)]
pub struct Chat {
    pub messages: Vec<Map<String, Value>>,
    pub add_generation_prompt: Option<bool>,
    pub chat_template_kwargs: Option<Map<String, Value>>,
}

#[derive(Deserialize)]
pub struct Completion {
    pub prompt: Prompt,
    pub echo: Option<bool>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected text or a list of token ids, or a list of either")]
pub enum Prompt {
    Text(String),
    Tokens(Vec<u32>),
    Texts(Vec<String>),
    TokenLists(Vec<Vec<u32>>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
pub enum Stop {
    One(String),
    Many(Vec<String>),
}

/// A switch in a chat, and a number of alternatives in a completion.
#[derive(Clone, Copy, Deserialize)]
#[serde(untagged, expecting = "expected true, false or a whole number")]
pub enum LogprobsWish {
    Switch(bool),
    Count(Whole),
}

/// Wide enough for signed and unsigned 64-bit seeds alike. Like vLLM, it takes `5.0` and `"5"` for 5.
#[derive(Clone, Copy)]
pub struct Whole(pub i128);

#[derive(Clone, Copy)]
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

pub fn whole(name: &str, given: Option<Whole>, least: i128, most: usize) -> Result<Option<usize>, ApiError> {
    let wording = format_args!("from {least} to {most}");
    Ok(within(name, given.map(|it| it.0), least..=most as i128, wording)?.map(|number| number.max(0) as usize))
}

pub fn real(
    name: &str,
    given: Option<Real>,
    range: impl RangeBounds<f32>,
    wording: &str,
) -> Result<Option<f32>, ApiError> {
    within(name, given.map(|it| it.0), range, wording)
}

pub fn within<T: PartialOrd + Display>(
    name: &str,
    given: Option<T>,
    range: impl RangeBounds<T>,
    wording: impl Display,
) -> Result<Option<T>, ApiError> {
    match given {
        Some(value) if !range.contains(&value) => {
            Err(ApiError::invalid(name, format!("{name} must be {wording}, not {value}")))
        }
        _ => Ok(given),
    }
}
