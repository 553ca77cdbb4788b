//! Tells a chunk from each of the ways in which another engine ends a response.

use lastword_protocol::sse;
use reqwest::StatusCode;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;

use crate::relay::upstream::{
    Decoder, Garbled, Item, Response, Token,
    json::{self, Object},
};

/// An engine that is dying gives these as if the answer were finished.
const CUT_SHORT: [&str; 2] = ["abort", "error"];

pub struct Chunk {
    pub fields: Object,
    pub choices: Vec<Object>,
}

/// Reads a response that is not streamed.
pub struct Whole;

/// Is done at the first token, since the context has then been computed.
pub struct WarmUp;

#[derive(Deserialize)]
struct WholeAnswer {
    choices: Option<Vec<WholeChoice>>,
}

#[derive(Deserialize)]
struct WholeChoice {
    finish_reason: Option<String>,
}

/// The inner error is whatever is not a chunk.
pub fn read_event(event: sse::Event) -> Result<Result<Chunk, Item>, Garbled> {
    // The second is from older releases of llama-server.
    let Some(data) = event.get("data").or(event.get("error")) else { return Ok(Err(Item::Nothing)) };
    if data.trim_ascii() == b"[DONE]" {
        return Ok(Err(Item::Done));
    }
    let fields: Object = json::parse(&data)?;
    if fields.raw("error").is_some() || event.get("error").is_some() {
        let error: Value = json::parse(&data)?;
        let code = error["error"]["code"].as_u64().or(error["code"].as_u64()).filter(|code| (400..500).contains(code));
        return Ok(Err(match code.and_then(|code| StatusCode::from_u16(code as u16).ok()) {
            Some(status) => Item::Response(Response::json(status, data)),
            None => Item::Interrupted(Response::json(StatusCode::INTERNAL_SERVER_ERROR, data)),
        }));
    }
    let choices: Vec<Object> = fields.get("choices")?.unwrap_or_default();
    for choice in &choices {
        if choice.get::<String>("finish_reason")?.is_some_and(|reason| CUT_SHORT.contains(&&*reason)) {
            return Ok(Err(aborted()));
        }
    }
    Ok(Ok(Chunk { fields, choices }))
}

pub fn read_in_place_of_stream(response: Response) -> Result<Item, Garbled> {
    if response.status.is_server_error() {
        Ok(Item::Interrupted(response))
    } else if !response.status.is_client_error() {
        Err(Garbled("the response is neither an answer nor an error"))
    } else if json::parse::<IgnoredAny>(&response.body).is_ok() {
        Ok(Item::Response(response))
    } else {
        Ok(Item::ForeignError(response.status))
    }
}

pub fn aborted() -> Item {
    let message = "the engine aborted this request each time that it was tried";
    Item::Interrupted(Response::error(StatusCode::INTERNAL_SERVER_ERROR, "aborted", message))
}

impl Chunk {
    /// vLLM gives them in a chat's chunk, and in a completion's choice.
    pub fn prompt_ids(&self, choice: &Object) -> Result<Option<Vec<u32>>, Garbled> {
        Ok(self.fields.get("prompt_token_ids")?.or(choice.get("prompt_token_ids")?))
    }
}

impl Decoder for Whole {
    fn decode(&mut self, _: sse::Event, _: &mut Vec<Token>) -> Result<Item, Garbled> {
        Err(Garbled("a stream came in place of a whole response"))
    }

    fn read_whole(&mut self, response: Response) -> Result<Item, Garbled> {
        if !response.status.is_success() {
            return read_in_place_of_stream(response);
        }
        let choices = json::parse::<WholeAnswer>(&response.body)?.choices.unwrap_or_default();
        let is_cut = choices.into_iter().filter_map(|it| it.finish_reason).any(|reason| CUT_SHORT.contains(&&*reason));
        Ok(if is_cut { aborted() } else { Item::Response(response) })
    }

    fn has_caught_up(&self) -> bool {
        false
    }
}

impl Decoder for WarmUp {
    fn decode(&mut self, event: sse::Event, _: &mut Vec<Token>) -> Result<Item, Garbled> {
        Ok(read_event(event)?.err().unwrap_or(Item::Done))
    }

    fn read_whole(&mut self, response: Response) -> Result<Item, Garbled> {
        if response.status.is_success() { Ok(Item::Done) } else { read_in_place_of_stream(response) }
    }
}
