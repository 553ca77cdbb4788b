//! Tells a chunk from each of the ways in which another engine ends a response.

use bytes::Bytes;
use lastword_policy::route::ResponseEnd;
use lastword_protocol::sse;
use reqwest::header::HeaderMap;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::PromptIds;
use crate::{
    answer::{Chunk, Content, Failure},
    relay::upstream::{
        Decoded, Decoder, DecoderState, Garbled, Increment, Response,
        json::{self, Object},
        outline::Outline,
    },
};

/// An engine that is dying gives these as if the answer were finished.
const CUT_SHORT: [&str; 2] = ["abort", "error"];
const PROMPT: &str = "prompt_token_ids";

pub struct ParsedChunk {
    pub fields: Object,
    pub choices: Vec<Object>,
    /// As it came, if it had an empty finish reason.
    pub blank: Option<Bytes>,
    /// If they were cut out before it was parsed.
    pub prompt: Option<PromptIds>,
}

/// Reads a response that is not streamed.
pub struct Whole;

/// Is done at the first token, since the context has then been computed.
pub struct WarmUp;

/// The inner error is whatever is not a chunk.
pub fn read_event(event: sse::Event) -> Result<Result<ParsedChunk, Decoded>, Garbled> {
    // The second is from older releases of llama-server.
    let Some(data) = event.get("data").or(event.get("error")) else { return Ok(Err(Decoded::Nothing)) };
    if data.trim_ascii() == b"[DONE]" {
        return Ok(Err(Decoded::Done));
    }
    read_data(data, event.get("error").is_some())
}

/// The same, for a reader that has no use for the prompt's ids themselves.
pub fn read_event_without_prompt(event: sse::Event) -> Result<Result<ParsedChunk, Decoded>, Garbled> {
    if let Some((prompt, rest)) = event.get("data").and_then(|data| PromptIds::cut_from(&data))
        && let Ok(Ok(chunk)) = read_data(rest, false)
        && let [choice] = &chunk.choices[..]
        && chunk.fields.raw(PROMPT).or(choice.raw(PROMPT)) == Some("[]")
    {
        return Ok(Ok(ParsedChunk { prompt: Some(prompt), ..chunk }));
    }
    read_event(event)
}

fn read_data(data: Bytes, is_error: bool) -> Result<Result<ParsedChunk, Decoded>, Garbled> {
    let fields: Object = json::parse(&data)?;
    if fields.raw("error").is_some() || is_error {
        let error: Value = json::parse(&data)?;
        let code = error["error"]["code"].as_u64().or(error["code"].as_u64()).filter(|code| (400..500).contains(code));
        let failure = Failure::of_upstream(code.unwrap_or(500) as u16, HeaderMap::new(), data);
        return Ok(Err(match code {
            Some(_) => Decoded::error_event(failure),
            None => Decoded::Failed(ResponseEnd::Interrupted, failure.into()),
        }));
    }
    let mut choices: Vec<Object> = fields.get("choices")?.unwrap_or_default();
    let mut blank = None;
    for choice in &mut choices {
        match choice.get::<String>("finish_reason")?.as_deref() {
            // Some engines write this for "not yet".
            Some("") => {
                choice.clear("finish_reason");
                blank = Some(data.clone());
            }
            Some(reason) if CUT_SHORT.contains(&reason) => return Ok(Err(Decoded::aborted())),
            _ => {}
        }
    }
    Ok(Ok(ParsedChunk { fields, choices, blank, prompt: None }))
}

pub fn read_in_place_of_stream(response: Response) -> Result<Decoded, Garbled> {
    if response.status.is_server_error() {
        Ok(response.failed(ResponseEnd::Interrupted))
    } else if !response.status.is_client_error() {
        Err(Garbled("the response is neither an answer nor an error"))
    } else if json::parse::<IgnoredAny>(&response.body).is_ok() {
        Ok(response.refused())
    } else {
        Ok(Decoded::proxy_error(response.status))
    }
}

impl ParsedChunk {
    /// A chunk like this one, in which a choice only stops.
    pub fn stop_like(model: &[u8], index: u32) -> Result<Self, Garbled> {
        let mut fields: Object = json::parse(model)?;
        let is_chat = fields.get::<Vec<Object>>("choices")?.iter().flatten().any(|it| it.raw("delta").is_some());
        let (part, empty) = if is_chat { ("delta", json!({})) } else { ("text", json!("")) };
        let choice = json!({"index": index, part: empty, "finish_reason": "stop"}).to_string();
        fields.clear("usage");
        Ok(Self { fields, choices: vec![json::parse(choice.as_bytes())?], blank: None, prompt: None })
    }

    /// The form that the caller takes. `None` if it translates, and this is no chat.
    pub fn into_chunk(mut self, is_typed: bool) -> Option<Chunk> {
        if !is_typed {
            return Some(Chunk::Json(self.json().into()));
        }
        let choices = self.choices.iter().map(Object::read).collect::<Option<_>>()?;
        self.fields.remove("choices");
        Some(Chunk::Typed(Box::new(Content { choices: Some(choices), ..self.fields.read()? })))
    }

    pub fn json(&mut self) -> String {
        if self.fields.0.contains_key("choices") {
            self.fields.set("choices", &self.choices);
        }
        serde_json::to_string(&self.fields).expect("it was read as JSON")
    }

    /// About how many bytes it holds.
    pub fn size(&self) -> usize {
        self.fields.0.values().map(|value| value.get().len()).sum()
    }

    /// vLLM gives them in a chat's chunk, and in a completion's choice.
    pub fn prompt_ids(&self, choice: &Object) -> Result<Option<PromptIds>, Garbled> {
        let ids: Option<Vec<u32>> = self.fields.get(PROMPT)?.or(choice.get(PROMPT)?);
        Ok(self.prompt.or(ids.map(|ids| PromptIds::of(&ids))))
    }
}

impl Decoder for Whole {
    fn decode(&mut self, _: sse::Event, _: &mut Vec<Increment>) -> Result<Decoded, Garbled> {
        Err(Garbled("a stream came in place of a whole response"))
    }

    fn read_whole(&mut self, response: Response) -> Result<Decoded, Garbled> {
        if !response.status.is_success() {
            return read_in_place_of_stream(response);
        }
        let choices = json::parse::<Outline>(&response.body)?.choices.unwrap_or_default();
        let is_cut = choices.into_iter().filter_map(|it| it.finish_reason).any(|reason| CUT_SHORT.contains(&&*reason));
        Ok(if is_cut { Decoded::aborted() } else { Decoded::Whole(response) })
    }

    fn state(&self) -> DecoderState {
        DecoderState { is_behind: true, ..DecoderState::default() }
    }
}

impl Decoder for WarmUp {
    fn decode(&mut self, event: sse::Event, _: &mut Vec<Increment>) -> Result<Decoded, Garbled> {
        Ok(read_event_without_prompt(event)?.err().unwrap_or(Decoded::Done))
    }

    fn read_whole(&mut self, response: Response) -> Result<Decoded, Garbled> {
        if response.status.is_success() { Ok(Decoded::Done) } else { read_in_place_of_stream(response) }
    }
}
