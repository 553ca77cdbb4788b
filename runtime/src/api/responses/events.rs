//! A response as far as its changes go, and the numbered events that each change gives.

use serde::Serialize;
use serde_json::{Value, json, value::RawValue};

use super::{
    output::{Output, Shape, With, with},
    stored::Metadata,
};
use crate::{
    answer::{
        Failure,
        code::{self, Code},
    },
    api::translate::{Change, Finish, Item},
    base::budget::Claim,
    http::sse,
};

const SUMMARY_DELTA: &str = "response.reasoning_summary_text.delta";
const CUSTOM_DELTA: &str = "response.custom_tool_call_input.delta";

pub struct Events {
    head: Metadata,
    output: Vec<Output>,
    finish: Option<Finish>,
    last: Option<Change>,
    ended_at: Option<i64>,
    /// Of the text that comes next.
    logprobs: Vec<Box<RawValue>>,
    /// The number of the next event. Those before `first_wanted` are not written.
    next: u64,
    first_wanted: u64,
    out: Vec<u8>,
    /// If it was read from the store.
    pub claim: Option<Claim>,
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
    #[serde(skip_serializing_if = "Option::is_none")]
    summary_index: Option<usize>,
    delta: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    logprobs: Option<&'a [Box<RawValue>]>,
}

impl Events {
    pub fn new(head: Metadata, first_wanted: u64) -> Self {
        let (output, finish, last, ended_at, logprobs, out, claim) = Default::default();
        let mut events = Self { head, output, finish, last, ended_at, logprobs, next: 0, first_wanted, out, claim };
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
            Change::Logprobs(list) => self.logprobs = serde_json::from_str(&list).unwrap_or_default(),
            Change::EndsAt(time) => self.ended_at = Some(time),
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
        self.head.fields.get().len() + self.output.iter().map(Output::size).sum::<usize>()
    }

    /// As the input of a later response.
    pub fn into_items(self) -> Vec<Value> {
        self.output.into_iter().map(Output::into_input).collect()
    }

    /// As JSON.
    pub fn response(&self) -> String {
        let status = self.status();
        let reason = if self.finish == Some(Finish::Filtered) { "content_filter" } else { "max_output_tokens" };
        let mut response = json!({
            "id": self.head.id.to_string(), "object": "response", "model": self.head.model, "status": status,
            "incomplete_details": (status == "incomplete").then(|| json!({"reason": reason})), "error": null,
            "completed_at": self.ended_at.filter(|_| status == "completed"), "usage": null,
        });
        match &self.last {
            Some(Change::Failed(message)) => {
                response["error"] = json!({"code": error_code(message), "message": message})
            }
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
        let output = Vec::from_iter(self.output.iter().map(Output::item));
        let mut text = serde_json::to_string(&with(response, "output", &output)).expect("it is JSON");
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
        let output = Output::new(item, &self.head, self.output.len());
        let shape = output.shape;
        self.output.push(output);
        self.write_item("response.output_item.added", |output| with(json!({}), "item", &output.empty_item()));
        if shape.has_part() {
            self.write_part("response.content_part.added");
        }
        if shape == Shape::Summarised {
            self.write_summary("response.reasoning_summary_part.added");
        }
    }

    fn add(&mut self, text: &str) {
        let Some(output) = self.output.last_mut() else { return };
        let (shape, logprobs) = (output.shape, std::mem::take(&mut self.logprobs));
        let shown = output.add(text);
        match shape {
            Shape::Reasoning => self.write_delta("response.reasoning_text.delta", &shown, &[]),
            Shape::Summarised => {
                self.write_delta("response.reasoning_text.delta", &shown, &[]);
                self.write_delta(SUMMARY_DELTA, &shown, &[]);
            }
            Shape::Text => self.write_delta("response.output_text.delta", &shown, &logprobs),
            Shape::Function => self.write_delta("response.function_call_arguments.delta", &shown, &[]),
            Shape::Custom if !shown.is_empty() => self.write_delta(CUSTOM_DELTA, &shown, &[]),
            // The API has no event for a part of a search.
            Shape::Custom | Shape::ToolSearch => {}
        }
        self.output.last_mut().expect("it was there").logprobs.extend(logprobs);
    }

    fn close(&mut self, status: &'static str) {
        let Some(output) = self.output.last_mut() else { return };
        let (shape, rest) = (output.shape, output.close(status));
        let of_text = |it: &Output| json!({"item_id": it.id, "content_index": 0, "text": it.text});
        match shape {
            Shape::Reasoning | Shape::Summarised => {
                self.write_item("response.reasoning_text.done", |it| of_text(it).into())
            }
            Shape::Text => {
                self.write_item("response.output_text.done", |it| with(of_text(it), "logprobs", &it.logprobs))
            }
            Shape::Function => {
                let done = |it: &Output| json!({"item_id": it.id, "name": it.name(), "arguments": it.text}).into();
                self.write_item("response.function_call_arguments.done", done);
            }
            Shape::Custom => {
                if !rest.is_empty() {
                    self.write_delta(CUSTOM_DELTA, &rest, &[]);
                }
                let done = |it: &Output| json!({"item_id": it.id, "input": it.input()}).into();
                self.write_item("response.custom_tool_call_input.done", done);
            }
            Shape::ToolSearch => {}
        }
        if shape.has_part() {
            self.write_part("response.content_part.done");
        }
        if shape == Shape::Summarised {
            let done = |it: &Output| json!({"item_id": it.id, "summary_index": 0, "text": it.text}).into();
            self.write_item("response.reasoning_summary_text.done", done);
            self.write_summary("response.reasoning_summary_part.done");
        }
        self.write_item("response.output_item.done", |output| with(json!({}), "item", &output.item()));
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

    fn write_delta(&mut self, r#type: &str, delta: &str, logprobs: &[Box<RawValue>]) {
        let output_index = self.output.len() - 1;
        let (Output { id: item_id, shape, .. }, is_summary) = (&self.output[output_index], r#type == SUMMARY_DELTA);
        if self.next >= self.first_wanted {
            let (content_index, summary_index) =
                ((shape.has_part() && !is_summary).then_some(0), is_summary.then_some(0));
            let logprobs = (*shape == Shape::Text).then_some(logprobs);
            let fields = Delta { item_id, output_index, content_index, summary_index, delta, logprobs };
            self.out.reserve(256);
            sse::named_event(&mut self.out, r#type, &Event { r#type, fields, sequence_number: self.next });
        }
        self.next += 1;
    }

    fn write_part(&mut self, name: &str) {
        self.write_item(name, |it| with(json!({"item_id": it.id, "content_index": 0}), "part", &it.part()));
    }

    fn write_summary(&mut self, name: &str) {
        self.write_item(name, |it| json!({"item_id": it.id, "summary_index": 0, "part": it.summary()}).into());
    }

    /// An event about the last item.
    fn write_item(&mut self, name: &str, fields: impl FnOnce(&Output) -> With) {
        self.write(name, |events| {
            let index = events.output.len() - 1;
            let mut event = fields(&events.output[index]);
            event.fields["output_index"] = json!(index);
            event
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

/// OpenAI's event for a stream with nothing to say. It is not stored, so it repeats the number of the last that is.
pub fn keep_alive(count: u64) -> Vec<u8> {
    let (mut out, r#type) = (Vec::new(), "keepalive");
    sse::named_event(&mut out, r#type, &Event { r#type, fields: json!({}), sequence_number: count.saturating_sub(1) });
    out
}

/// The API's own codes are few, so a failure's message ends with ours. Codex compacts on the first of these, tries
/// again on the last, and shows the other.
fn error_code(message: &str) -> &'static str {
    let is = |code: Code| message.ends_with(&format!("({})", code.0));
    if is(code::CONTEXT_LENGTH_EXCEEDED) {
        code::CONTEXT_LENGTH_EXCEEDED.0
    } else if is(code::INVALID_VALUE) || is(code::UNSUPPORTED_PARAMETER) {
        "invalid_prompt"
    } else {
        "server_error"
    }
}
