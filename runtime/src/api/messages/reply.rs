//! Writes an answer's changes as a message, or as its events.

use serde_json::{Value, json};

use crate::{
    answer::{Failure, code},
    api::translate::{Change, Finish, Item, Usage},
    base::numbers::{self, Keep},
    http::sse,
};

/// Some clients leave thinking out of the next turn unless it has one. Nothing checks it.
const SIGNATURE: &str = "bGFzdHdvcmQ=";

pub struct Reply {
    id: String,
    model: String,
    shows_thinking: bool,
    has_started: bool,
    /// `None` also while thinking is left out.
    open: Option<Item>,
    closed: usize,
    has_called: bool,
    finish: Option<Finish>,
}

impl Reply {
    pub fn new(model: String, shows_thinking: bool) -> Self {
        let id = format!("msg_{:032x}", rand::random::<u128>());
        Self { id, model, shows_thinking, has_started: false, open: None, closed: 0, has_called: false, finish: None }
    }

    pub fn whole(mut self, changes: Vec<Change>) -> Result<Value, Failure> {
        let (mut items, mut usage) = (Vec::new(), None);
        for change in changes {
            match (self.note(change), items.last_mut()) {
                (Some(Change::Open(item)), _) => items.push((item, String::new())),
                (Some(Change::Delta(more)), Some((_, text))) => *text += &more,
                (Some(Change::End(all)), _) => usage = all,
                _ => {}
            }
        }
        let mut message = self.message(usage.unwrap_or_default());
        let shown = items.iter().filter(|(item, _)| self.shows(item));
        message["content"] = shown.map(|(item, text)| self.block(item, text)).collect::<Result<_, _>>()?;
        (message["stop_reason"], message["stop_sequence"]) = self.stop();
        Ok(message)
    }

    /// `usage` is what is known so far.
    pub fn write(&mut self, change: Change, usage: Option<Usage>, out: &mut Vec<u8>) {
        let change = self.note(change);
        if !self.has_started {
            self.has_started = true;
            let message = self.message(Usage { output: 0, ..usage.unwrap_or_default() });
            event(out, "message_start", json!({"message": message}));
        }
        match (change, &self.open) {
            (Some(Change::Open(item)), _) => {
                self.close(out);
                if self.shows(&item) {
                    let block = self.block(&item, "").expect("only arguments can fail");
                    event(out, "content_block_start", json!({"index": self.closed, "content_block": block}));
                    self.open = Some(item);
                }
            }
            (Some(Change::Delta(text)), Some(item)) => {
                let delta = match item {
                    Item::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
                    Item::Text => json!({"type": "text_delta", "text": text}),
                    Item::Call { .. } => json!({"type": "input_json_delta", "partial_json": text}),
                };
                event(out, "content_block_delta", json!({"index": self.closed, "delta": delta}));
            }
            (Some(Change::End(usage)), _) => {
                self.close(out);
                let (reason, sequence) = self.stop();
                let delta =
                    json!({"stop_reason": reason, "stop_sequence": sequence, "stop_details": null, "container": null});
                event(out, "message_delta", json!({"delta": delta, "usage": usage_of(usage.unwrap_or_default())}));
                event(out, "message_stop", json!({}));
            }
            _ => {}
        }
    }

    /// Returns the change unless it only tells of the message.
    fn note(&mut self, change: Change) -> Option<Change> {
        self.has_called |= matches!(change, Change::Open(Item::Call { .. }));
        match change {
            Change::Model(model) => self.model = model,
            Change::Finish(finish) => self.finish = Some(finish),
            other => return Some(other),
        }
        None
    }

    fn close(&mut self, out: &mut Vec<u8>) {
        if let Some(item) = self.open.take() {
            if item == Item::Reasoning {
                let delta = json!({"type": "signature_delta", "signature": SIGNATURE});
                event(out, "content_block_delta", json!({"index": self.closed, "delta": delta}));
            }
            event(out, "content_block_stop", json!({"index": self.closed}));
            self.closed += 1;
        }
    }

    /// A client that has turned thinking off expects text in the first block.
    fn shows(&self, item: &Item) -> bool {
        self.shows_thinking || *item != Item::Reasoning
    }

    fn block(&self, item: &Item, text: &str) -> Result<Value, Failure> {
        Ok(match item {
            Item::Reasoning => {
                // A block that is only beginning gets it later.
                json!({"type": "thinking", "thinking": text, "signature": if text.is_empty() { "" } else { SIGNATURE }})
            }
            Item::Text => json!({"type": "text", "text": text, "citations": null}),
            Item::Call { id, name, .. } => {
                let input = match numbers::parse(text.as_bytes(), Keep::All) {
                    Ok(input @ Value::Object(_)) => input,
                    _ if text.is_empty() || self.finish == Some(Finish::Length) => json!({}),
                    _ => {
                        return Err(Failure::new(
                            code::ENGINE_ERROR,
                            "the model called a tool with arguments that are no JSON object",
                        ));
                    }
                };
                json!({"type": "tool_use", "id": id, "name": name, "input": input, "caller": {"type": "direct"}})
            }
        })
    }

    fn message(&self, usage: Usage) -> Value {
        let mut usage = usage_of(usage);
        for unknown in ["cache_creation", "inference_geo", "service_tier"] {
            usage[unknown] = Value::Null;
        }
        json!({
            "id": self.id, "type": "message", "role": "assistant", "model": self.model, "content": [],
            "stop_reason": null, "stop_sequence": null, "stop_details": null, "container": null, "usage": usage,
        })
    }

    /// The reason, and the sequence.
    fn stop(&self) -> (Value, Value) {
        let reason = match &self.finish {
            Some(Finish::Length) => "max_tokens",
            Some(Finish::Filtered) => "refusal",
            _ if self.has_called => "tool_use",
            Some(Finish::StopString(sequence)) => return (json!("stop_sequence"), json!(sequence)),
            Some(Finish::Stop) | None => "end_turn",
        };
        (json!(reason), Value::Null)
    }
}

/// In this API, `input_tokens` leaves out what came from the cache.
fn usage_of(usage: Usage) -> Value {
    let details = (usage.reasoning > 0).then(|| json!({"thinking_tokens": usage.reasoning}));
    json!({
        "input_tokens": usage.input.saturating_sub(usage.cached), "output_tokens": usage.output,
        "cache_creation_input_tokens": 0, "cache_read_input_tokens": usage.cached,
        "output_tokens_details": details, "server_tool_use": null,
    })
}

fn event(out: &mut Vec<u8>, name: &str, mut data: Value) {
    data.as_object_mut().expect("events are objects").shift_insert(0, "type".into(), name.into());
    sse::named_event(out, name, &data);
}

pub fn error(error: &Failure, request_id: Option<&str>) -> Value {
    let kind = match error.status {
        401 => "authentication_error",
        403 => "permission_error",
        404 => "not_found_error",
        408 | 504 => "timeout_error",
        429 => "rate_limit_error",
        503 => "overloaded_error",
        500.. => "api_error",
        _ => "invalid_request_error",
    };
    // Clients know by these words that it is time to compact the conversation.
    let lead = if error.is(code::CONTEXT_LENGTH_EXCEEDED) { "prompt is too long: " } else { "" };
    let message = format!("{lead}{error}");
    let mut json = json!({"type": "error", "error": {"type": kind, "message": message}, "request_id": request_id});
    if let Some(resume) = &error.resume {
        json["error"]["resume"] = json!(resume);
    }
    json
}
