//! An answer as a list of changes: items that open one after another, and grow. Both APIs write their events from these.
//!
//! They are also what the store keeps, so variants may only be added at the end, and fields never change.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::answer::{Called, Content, Failure, Invocation, Message, code};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Change {
    /// Adds to the open item.
    Delta(String),
    /// Closes the item before it.
    Open(Item),
    /// The engine's name for it.
    Model(String),
    Finish(Finish),
    /// This, `Failed` or `Cancelled` is the last.
    End(Option<Usage>),
    Failed(String),
    Cancelled,
    /// At this Unix time a process took the answer over, and could not go on with it.
    Stalled(i64),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Item {
    Reasoning,
    Text,
    Call { index: usize, id: String, name: String },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Finish {
    Stop,
    StopString(String),
    Length,
    Filtered,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub input: u64,
    pub output: u64,
    /// These two are 0 unless the engine reports them.
    pub cached: u64,
    pub reasoning: u64,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// The piece of the resume string that continues the answer after these changes.
    pub resume: String,
    pub changes: Vec<Change>,
}

/// Turns a chat's chunks, or a whole chat, into changes.
#[derive(Default)]
pub struct Translator {
    open: Option<Item>,
    /// The open item's last character that is no space.
    ends_in: Option<char>,
    last_call: Option<usize>,
    has_model: bool,
    has_finished: bool,
    /// The latest.
    pub usage: Option<Usage>,
}

impl Change {
    /// About how many bytes it takes to write out.
    pub fn size(&self) -> usize {
        if let Self::Delta(text) = self { text.len() } else { 0 }
    }

    pub fn is_last(&self) -> bool {
        matches!(self, Self::End(_) | Self::Failed(_) | Self::Cancelled)
    }
}

impl Progress {
    pub fn is_last(&self) -> bool {
        self.changes.last().is_some_and(Change::is_last)
    }
}

impl From<Change> for Progress {
    fn from(change: Change) -> Self {
        Self { resume: String::new(), changes: vec![change] }
    }
}

impl Translator {
    pub fn take(&mut self, chunk: Content, out: &mut Vec<Change>) -> Result<(), Failure> {
        if let Some(usage) = chunk.usage {
            let [input, output, cached, reasoning] =
                [usage.input, usage.output, usage.cached, usage.reasoning].map(Option::unwrap_or_default);
            self.usage = Some(Usage { input, output, cached, reasoning });
        }
        if let Some(model) = chunk.model.filter(|_| !self.has_model) {
            self.push(Change::Model(model), out);
        }
        let Some(choice) = chunk.choices.into_iter().flatten().next() else { return Ok(()) };
        let Message { reasoning, reasoning_content, content, refusal, tool_calls, .. } =
            choice.delta.unwrap_or_default();
        self.add_text(Item::Reasoning, reasoning.or(reasoning_content), out);
        self.add_text(Item::Text, content, out);
        self.add_text(Item::Text, refusal.flatten(), out);
        for (at, call) in tool_calls.into_iter().flatten().enumerate() {
            self.add_call(call.index.unwrap_or(at), call, out)?;
        }
        let finish = match (choice.finish_reason.as_deref(), choice.stop_reason) {
            (None, _) => return Ok(()),
            (Some("length"), _) => Finish::Length,
            (Some("content_filter"), _) => Finish::Filtered,
            (_, Some(Value::String(stop))) => Finish::StopString(stop),
            _ => Finish::Stop,
        };
        if finish != Finish::Length {
            self.close(out);
        }
        self.push(Change::Finish(finish), out);
        Ok(())
    }

    pub fn end(&mut self, out: &mut Vec<Change>) -> Result<(), Failure> {
        if !self.has_finished {
            return Err(Failure::new(code::ENGINE_ERROR, "the engine's answer ended with no finish reason"));
        }
        out.push(Change::End(self.usage));
        Ok(())
    }

    /// Also brings it to where stored changes left off.
    pub fn note(&mut self, change: &Change) {
        match change {
            Change::Delta(text) => self.ends_in = text.trim_end().chars().next_back().or(self.ends_in),
            Change::Open(item) => {
                (self.open, self.ends_in) = (Some(item.clone()), None);
                if let Item::Call { index, .. } = item {
                    self.last_call = Some(*index);
                }
            }
            Change::Model(_) => self.has_model = true,
            Change::Finish(_) => self.has_finished = true,
            Change::End(_) | Change::Failed(_) | Change::Cancelled | Change::Stalled(_) => {}
        }
    }

    fn add_text(&mut self, item: Item, text: Option<String>, out: &mut Vec<Change>) {
        // Some engines give the gaps between calls as text.
        let Some(text) = text.filter(|text| !(text.is_empty() || (self.is_in_call() && text.trim().is_empty()))) else {
            return;
        };
        if self.open.as_ref() != Some(&item) {
            self.close(out);
            self.push(Change::Open(item), out);
        }
        self.push(Change::Delta(text), out);
    }

    fn add_call(&mut self, index: usize, call: Called, out: &mut Vec<Change>) -> Result<(), Failure> {
        let Invocation { name, arguments } = call.function.unwrap_or_default();
        // Some engines give every call the same index, and others every part of a call a new id.
        let has_new_id = matches!((&self.open, &call.id), (Some(Item::Call { id, .. }), Some(given)) if id != given);
        let starts_afresh =
            self.ends_in == Some('}') && arguments.as_ref().is_none_or(|it| it.is_empty() || it.starts_with('{'));
        let is_new =
            self.last_call.is_none_or(|last| index > last) || (has_new_id && starts_afresh) || !self.is_in_call();
        if let Some(name) = name.filter(|name| is_new && !name.is_empty()) {
            let id = call.id.filter(|id| !id.is_empty());
            let id = id.unwrap_or_else(|| format!("{:09x}", rand::random::<u64>() >> 28));
            self.close(out);
            self.push(Change::Open(Item::Call { index, id, name }), out);
        }
        match arguments.filter(|arguments| !arguments.is_empty()) {
            Some(arguments) if self.is_in_call() && self.last_call == Some(index) => {
                self.push(Change::Delta(arguments), out);
            }
            Some(_) => {
                return Err(Failure::new(
                    code::ENGINE_ERROR,
                    "the engine gave the parts of its tool calls out of order",
                ));
            }
            None => {}
        }
        Ok(())
    }

    /// Clients parse a call's arguments, so they may not stay empty.
    fn close(&mut self, out: &mut Vec<Change>) {
        if self.is_in_call() && self.ends_in.is_none() {
            self.push(Change::Delta("{}".into()), out);
        }
    }

    fn is_in_call(&self) -> bool {
        matches!(self.open, Some(Item::Call { .. }))
    }

    fn push(&mut self, change: Change, out: &mut Vec<Change>) {
        self.note(&change);
        out.push(change);
    }
}

#[cfg(test)]
mod tests;
