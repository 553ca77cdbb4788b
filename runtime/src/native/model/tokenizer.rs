//! Builds the tokenizer as transformers does, from `tokenizer.json` and the settings beside it.

use std::{collections::HashSet, sync::Arc};

use anyhow::{Result, anyhow};
use serde_json::{Value, json};
use tokenizers::Tokenizer;

use crate::native::text::Vocabulary;

pub fn read(mut json: Value, settings: &Value) -> Result<(Tokenizer, Arc<Vocabulary>)> {
    let more = only_in_settings(&json, settings);
    let count = more.len();
    if let Some(added) = json.get_mut("added_tokens").and_then(Value::as_array_mut) {
        added.extend(more);
    }
    let mut tokenizer: Tokenizer = json.to_string().parse().map_err(|error| anyhow!("{error}"))?;
    // Files saved after training can carry these, and would cut or pad a prompt in silence.
    tokenizer.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;
    // The library numbers added tokens by itself, here as in transformers.
    for token in json["added_tokens"].as_array_mut().into_iter().flatten().rev().take(count) {
        token["id"] = token["content"].as_str().and_then(|content| tokenizer.token_to_id(content)).into();
    }
    Ok((tokenizer, Arc::new(Vocabulary::from_tokenizer(&json)?)))
}

/// Older files give a token as an object.
pub fn special_token(value: &Value) -> Option<&str> {
    value.as_str().or(value["content"].as_str())
}

/// A fine-tune often lists its new tokens only in `added_tokens_decoder`.
fn only_in_settings(json: &Value, settings: &Value) -> Vec<Value> {
    let known: HashSet<_> = json["added_tokens"].as_array().into_iter().flatten().filter_map(special_token).collect();
    let entry = |(id, token): (&String, &Value)| {
        let content = special_token(token).filter(|content| !content.is_empty() && !known.contains(content))?;
        let special = token["special"] == true;
        Some(json!({
            "id": id.parse::<u32>().ok()?,
            "content": content,
            "special": special,
            "normalized": token["normalized"].as_bool().unwrap_or(!special),
            "single_word": token["single_word"] == true,
            "lstrip": token["lstrip"] == true,
            "rstrip": token["rstrip"] == true,
        }))
    };
    let mut more: Vec<_> =
        settings["added_tokens_decoder"].as_object().into_iter().flatten().filter_map(entry).collect();
    more.sort_by_key(|token| token["id"].as_u64());
    more
}
