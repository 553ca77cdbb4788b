//! vLLM's `/tokenize` and `/detokenize`.

use std::sync::Arc;

use lastword_protocol::Token;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::{
    FrontEnd,
    plan::{prompts, sampling},
};
use crate::{
    answer::Failure,
    base::offload,
    http::body::{Body, fields},
};

/// With `prompt`, or with the fields of a chat.
#[derive(Deserialize, ToSchema)]
pub struct Tokenize {
    model: Option<String>,
    prompt: Option<String>,
    add_special_tokens: Option<bool>,
    return_token_strs: Option<bool>,
}

#[derive(Serialize, ToSchema)]
pub struct Tokenized {
    pub count: usize,
    max_model_len: usize,
    tokens: Vec<u32>,
    token_strs: Option<Vec<String>>,
}

#[derive(Deserialize, ToSchema)]
pub struct Detokenize {
    model: Option<String>,
    tokens: Vec<u32>,
}

#[derive(Serialize, ToSchema)]
pub struct Detokenized {
    prompt: String,
}

/// Parses a body and does the work of one of these routes, off the thread that serves.
pub async fn run<T: Send + 'static>(
    front: Arc<FrontEnd>,
    body: Body,
    work: impl FnOnce(&Value, &FrontEnd) -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    let size = body.bytes.len();
    let job = move || {
        let mut json = body.parse()?;
        body.restore_numbers(&mut json);
        work(&json, &front)
    };
    offload::run(size, job).await?
}

pub fn tokenize(json: &Value, front: &FrontEnd) -> Result<Tokenized, Failure> {
    let (Tokenize { model: name, prompt, add_special_tokens, return_token_strs }, model) =
        (fields(json)?, front.model()?);
    front.check_name(name.as_deref())?;
    sampling::refuse_unsupported(json)?;
    let tokens = match (prompt, json["messages"].is_null()) {
        (Some(prompt), true) => prompts::encode("prompt", &prompt, model, add_special_tokens.unwrap_or(true))?,
        (None, false) => {
            let now = jiff::Zoned::now().datetime();
            prompts::chat(fields(json)?, model, add_special_tokens.unwrap_or(false), now)?.tokens
        }
        _ => return Err(Failure::invalid("prompt", "give either prompt or messages")),
    };
    let name = |&token: &Token| model.tokenizer.id_to_token(token).unwrap_or_default();
    let token_strs = (return_token_strs == Some(true)).then(|| tokens.iter().map(name).collect());
    Ok(Tokenized { count: tokens.len(), max_model_len: model.context, tokens, token_strs })
}

pub fn detokenize(json: &Value, front: &FrontEnd) -> Result<Detokenized, Failure> {
    let (Detokenize { model: name, tokens }, model) = (fields(json)?, front.model()?);
    front.check_name(name.as_deref())?;
    prompts::check_ids("tokens", &tokens, model)?;
    Ok(Detokenized { prompt: model.decode(&tokens) })
}
