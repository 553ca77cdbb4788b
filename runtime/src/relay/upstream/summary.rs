//! What a response or a chunk says of itself, for the request's log line. Whatever is missing or odd is passed over.

use serde::Deserialize;
use serde_json::Value;

use crate::base::{
    offload,
    telemetry::{Record, Tokens},
};

/// Inside a JSON string its quotes would be escaped.
const USAGE: &[u8] = br#""usage":"#;

#[derive(Deserialize)]
struct Head {
    id: Option<String>,
    model: Option<String>,
    error: Option<Value>,
}

pub fn note_summary(json: &[u8], record: &Record) {
    // A large response is not worth parsing again on this thread. Its usage is near its end.
    if json.len() <= offload::SMALL
        && let Ok(Head { id, model, error }) = serde_json::from_slice(json)
    {
        id.inspect(|id| record.response_id(id));
        model.inspect(|model| record.model(model));
        // vLLM's code is a number.
        error.as_ref().and_then(|it| it["code"].as_str().or(it["type"].as_str())).inspect(|code| record.error(code));
    }
    let end = &json[json.len().saturating_sub(offload::SMALL)..];
    let Some(at) = memchr::memmem::rfind(end, USAGE) else { return };
    let Some(Ok(usage)) = serde_json::Deserializer::from_slice(&end[at + USAGE.len()..]).into_iter::<Value>().next()
    else {
        return;
    };
    record.tokens(Tokens {
        input: usage["prompt_tokens"].as_u64(),
        cached: usage["prompt_tokens_details"]["cached_tokens"].as_u64(),
        output: usage["completion_tokens"].as_u64(),
    });
}
