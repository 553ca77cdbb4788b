//! A response as far as its changes go, and the numbered events that each change gives.

use serde::Serialize;
use serde_json::{Value, json, value::RawValue};

use super::stored::Metadata;
use crate::{
    answer::Failure,
    api::translate::{Change, Finish, Item},
    base::budget::Claim,
    http::sse,
};

pub struct Events {
    head: Metadata,
    output: Vec<Output>,
    finish: Option<Finish>,
    last: Option<Change>,
    /// The number of the next event. Those before `first_wanted` are not written.
    next: u64,
    first_wanted: u64,
    out: Vec<u8>,
    /// If it was read from the store.
    pub claim: Option<Claim>,
}

struct Output {
    item: Item,
    id: String,
    text: String,
    status: &'static str,
}

#[derive(Serialize)]
struct Event<'a, T> {
    r#type: &'a str,
    #[serde(flatten)]
    fields: T,
    sequence_number: u64,
}

#[derive(Serialize)]
struct Whole {
    response: Box<RawValue>,
}

/// Most events are these, so they are written with no `Value` in between.
#[derive(Serialize)]
struct Delta<'a> {
    item_id: &'a str,
    output_index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    content_index: Option<usize>,
    delta: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    logprobs: Option<[(); 0]>,
}

impl Events {
    pub fn new(head: Metadata, first_wanted: u64) -> Self {
        let (output, finish, last, out, claim) = Default::default();
        let mut events = Self { head, output, finish, last, next: 0, first_wanted, out, claim };
        events.write_response("response.created");
        events.write_response("response.in_progress");
        events
    }

    /// With no event written.
    pub fn after(head: Metadata, changes: Vec<Change>) -> Self {
        let mut events = Self::new(head, u64::MAX);
        changes.into_iter().for_each(|change| events.apply(change));
        events
    }

    pub fn counted_by(self, claim: Claim) -> Self {
        Self { claim: Some(claim), ..self }
    }

    pub fn apply(&mut self, change: Change) {
        match change {
            Change::Delta(text) => self.add(&text),
            Change::Open(item) => {
                self.close("completed");
                self.open(item);
            }
            Change::Model(model) => self.head.model = model,
            Change::Finish(finish) => self.finish = Some(finish),
            Change::Stalled(_) => {}
            Change::End(_) | Change::Failed(_) | Change::Cancelled => self.end(change),
        }
    }

    /// The response goes on elsewhere, so this takes no number of its own: the next event there has it.
    pub fn interrupt(&mut self, error: Failure) {
        let sequence_number = self.next.saturating_sub(1);
        let way_on =
            format!("GET /v1/responses/{}?stream=true&starting_after={sequence_number} continues it", self.head.id);
        let message = if error.status == 503 { format!("{error}. {way_on}") } else { error.to_string() };
        let error = Failure { message, resume: None, ..error };
        // The SDKs raise an exception for the `error` member. The published schema has the others.
        let mut fields = json!(error.body());
        (fields["code"], fields["message"], fields["param"]) = (json!(error.code), json!(error.message), Value::Null);
        sse::named_event(&mut self.out, "error", &Event { r#type: "error", fields, sequence_number });
    }

    /// How many events there have been, written or not.
    pub fn count(&self) -> u64 {
        self.next
    }

    pub fn has_ended(&self) -> bool {
        self.last.is_some()
    }

    pub fn unsent(&self) -> usize {
        self.out.len()
    }

    pub fn take(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.out)
    }

    /// About how large the response is.
    pub fn size(&self) -> usize {
        self.head.fields.get().len() + self.output.iter().map(|output| output.text.len()).sum::<usize>()
    }

    pub fn items(&self) -> Vec<Value> {
        self.output.iter().map(Output::to_json).collect()
    }

    /// As JSON.
    pub fn response(&self) -> String {
        let status = self.status();
        let reason = if self.finish == Some(Finish::Filtered) { "content_filter" } else { "max_output_tokens" };
        let mut response = json!({
            "id": self.head.id.to_string(), "object": "response", "model": self.head.model, "status": status,
            "incomplete_details": (status == "incomplete").then(|| json!({"reason": reason})), "error": null,
        });
        response["output"] = self.items().into();
        match &self.last {
            Some(Change::Failed(message)) => response["error"] = json!({"code": "server_error", "message": message}),
            Some(Change::End(Some(usage))) => {
                response["usage"] = json!({
                    "input_tokens": usage.input,
                    "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                    "output_tokens": usage.output,
                    "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                    "total_tokens": usage.input.saturating_add(usage.output),
                });
            }
            _ => {}
        }
        // Two objects become one.
        let mut text = response.to_string();
        text.pop();
        text + "," + self.head.fields.get().trim_start_matches('{')
    }

    fn status(&self) -> &'static str {
        match (&self.last, &self.finish) {
            (None, _) => "in_progress",
            (Some(Change::Failed(_)), _) => "failed",
            (Some(Change::Cancelled), _) => "cancelled",
            (_, Some(Finish::Length | Finish::Filtered)) => "incomplete",
            _ => "completed",
        }
    }

    fn open(&mut self, item: Item) {
        let (index, has_part) = (self.output.len(), !matches!(item, Item::Call { .. }));
        self.output.push(Output {
            id: self.head.id.item(&item, index),
            item,
            text: String::new(),
            status: "in_progress",
        });
        self.write_item("response.output_item.added", |output| {
            let mut item = output.to_json();
            if has_part {
                item["content"] = json!([]);
            }
            json!({"item": item})
        });
        if has_part {
            self.write_part("response.content_part.added");
        }
    }

    fn add(&mut self, delta: &str) {
        let output_index = self.output.len().saturating_sub(1);
        let Some(output) = self.output.last_mut() else { return };
        output.text += delta;
        let (r#type, content_index, logprobs) = match output.item {
            Item::Reasoning => ("response.reasoning_text.delta", Some(0), None),
            Item::Text => ("response.output_text.delta", Some(0), Some([])),
            Item::Call { .. } => ("response.function_call_arguments.delta", None, None),
        };
        if self.next >= self.first_wanted {
            let fields = Delta { item_id: &output.id, output_index, content_index, delta, logprobs };
            self.out.reserve(256);
            sse::named_event(&mut self.out, r#type, &Event { r#type, fields, sequence_number: self.next });
        }
        self.next += 1;
    }

    fn close(&mut self, status: &'static str) {
        let Some(output) = self.output.last_mut() else { return };
        output.status = status;
        match output.item.clone() {
            Item::Reasoning => {
                let done = |it: &Output| json!({"item_id": it.id, "content_index": 0, "text": it.text});
                self.write_item("response.reasoning_text.done", done);
                self.write_part("response.content_part.done");
            }
            Item::Text => {
                let done = |it: &Output| json!({"item_id": it.id, "content_index": 0, "text": it.text, "logprobs": []});
                self.write_item("response.output_text.done", done);
                self.write_part("response.content_part.done");
            }
            Item::Call { name, .. } => {
                let done = |it: &Output| json!({"item_id": it.id, "name": name, "arguments": it.text});
                self.write_item("response.function_call_arguments.done", done);
            }
        }
        self.write_item("response.output_item.done", |output| json!({"item": output.to_json()}));
    }

    fn end(&mut self, last: Change) {
        self.last = Some(last);
        match self.status() {
            "completed" => {
                // Clients take an answer with no item at all for a fault.
                if self.output.is_empty() {
                    self.open(Item::Text);
                }
                self.close("completed");
                self.write_response("response.completed");
            }
            "incomplete" => {
                self.close("incomplete");
                self.write_response("response.incomplete");
            }
            // No `done` events, at which a client could run half a call. The API has no event for a cancellation.
            status => {
                if let Some(output) = self.output.last_mut() {
                    output.status = "incomplete";
                }
                self.write_response(if status == "failed" { "response.failed" } else { "response.incomplete" });
            }
        }
    }

    fn write_part(&mut self, name: &str) {
        self.write_item(name, |output| json!({"item_id": output.id, "content_index": 0, "part": output.part()}));
    }

    /// An event about the last item.
    fn write_item(&mut self, name: &str, fields: impl FnOnce(&Output) -> Value) {
        self.write(name, |events| {
            let index = events.output.len() - 1;
            let mut fields = fields(&events.output[index]);
            fields["output_index"] = json!(index);
            fields
        });
    }

    fn write_response(&mut self, name: &str) {
        self.write(name, |events| Whole { response: RawValue::from_string(events.response()).unwrap_or_default() });
    }

    fn write<T: Serialize>(&mut self, name: &str, fields: impl FnOnce(&Self) -> T) {
        if self.next >= self.first_wanted {
            let event = Event { r#type: name, fields: fields(self), sequence_number: self.next };
            sse::named_event(&mut self.out, name, &event);
        }
        self.next += 1;
    }
}

impl Output {
    fn to_json(&self) -> Value {
        let Self { id, status, text, .. } = self;
        match &self.item {
            Item::Reasoning => {
                json!({"type": "reasoning", "id": id, "status": status, "summary": [], "content": [self.part()]})
            }
            Item::Text => {
                json!({"type": "message", "id": id, "status": status, "role": "assistant", "content": [self.part()]})
            }
            Item::Call { id: call_id, name, .. } => {
                json!({"type": "function_call", "id": id, "status": status, "call_id": call_id, "name": name, "arguments": text})
            }
        }
    }

    fn part(&self) -> Value {
        match self.item {
            Item::Reasoning => json!({"type": "reasoning_text", "text": self.text}),
            _ => json!({"type": "output_text", "text": self.text, "annotations": [], "logprobs": []}),
        }
    }
}
