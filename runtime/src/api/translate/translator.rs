//! Turns a chat's chunks, or a whole chat, into changes.
//!
//! A chat tells tool calls apart by their index, so their parts may alternate, or have text between them. Changes have
//! one item open at a time. So what comes for another item waits until the open call's arguments are whole.

use serde_json::Value;

use super::{
    changes::{Change, Finish, Item, Usage},
    scores::Scores,
};
use crate::answer::{Called, Content, Failure, Invocation, Message, code};

#[derive(Default)]
pub struct Translator {
    /// The items in their order. Those before `open` are closed, and those behind it wait.
    items: Vec<Growing>,
    open: Option<usize>,
    /// Changes that are given out only once nothing waits, since a takeover could not bring back what does.
    held: Vec<Change>,
    /// A call's name has come again after its arguments. That is a second call only if more arguments follow.
    name_came_again: bool,
    /// Of tokens whose text has yet to come.
    scores: Scores,
    has_model: bool,
    has_finished: bool,
    /// The latest.
    pub usage: Option<Usage>,
}

struct Growing {
    item: Item,
    unsent: String,
    scores: Scores,
    arguments: Nesting,
}

/// How far some JSON has come.
#[derive(Default)]
struct Nesting {
    has_begun: bool,
    depth: usize,
    is_whole: bool,
    in_string: bool,
    is_escaped: bool,
}

impl Translator {
    pub fn take(&mut self, chunk: Content, out: &mut Vec<Change>) -> Result<(), Failure> {
        if let Some(usage) = chunk.usage {
            let [input, output, cached, reasoning] =
                [usage.input, usage.output, usage.cached, usage.reasoning].map(Option::unwrap_or_default);
            self.usage = Some(Usage { input, output, cached, reasoning });
        }
        if let Some(model) = chunk.model.filter(|_| !self.has_model) {
            self.has_model = true;
            self.held.push(Change::Model(model));
        }
        if let Some(choice) = chunk.choices.into_iter().flatten().next() {
            let Message { reasoning, reasoning_content, content, refusal, tool_calls, .. } =
                choice.delta.unwrap_or_default();
            let reasoning = reasoning.or(reasoning_content).filter(|text| !text.is_empty());
            self.scores.add(choice.logprobs.as_deref().filter(|_| !self.has_finished));
            let follows_other = self.items.last().is_some_and(|last| last.item != Item::Text);
            // The markers around reasoning and calls have scores too, which come with no text.
            let opens_text = follows_other && content.as_ref().is_some_and(|text| !text.is_empty());
            if opens_text || reasoning.is_some() || tool_calls.as_ref().is_some_and(|calls| !calls.is_empty()) {
                self.scores.keep_only(content.as_deref().unwrap_or_default());
            }
            self.add_text(Item::Reasoning, reasoning);
            self.add_text(Item::Text, content);
            self.add_text(Item::Text, refusal.flatten());
            for (at, call) in tool_calls.into_iter().flatten().enumerate() {
                self.add_call(at, call)?;
            }
            match (choice.finish_reason.as_deref(), choice.stop_reason) {
                (None | Some(""), _) => self.write(false),
                (Some("length"), _) => self.finish(Finish::Length),
                (Some("content_filter"), _) => self.finish(Finish::Filtered),
                (_, Some(Value::String(stop))) => self.finish(Finish::StopString(stop)),
                _ => self.finish(Finish::Stop),
            }
        }
        if !self.is_holding() {
            out.append(&mut self.held);
        }
        Ok(())
    }

    /// Whether the changes so far fall short of the chunks so far.
    pub fn is_holding(&self) -> bool {
        self.name_came_again || !self.scores.is_empty() || self.open != self.items.len().checked_sub(1)
    }

    pub fn end(&mut self, out: &mut Vec<Change>) -> Result<(), Failure> {
        if !self.has_finished || self.is_holding() {
            return Err(Failure::new(code::ENGINE_ERROR, "the engine's answer ended with no finish reason"));
        }
        out.push(Change::End(self.usage));
        Ok(())
    }

    /// Brings it to where stored changes left off.
    pub fn note(&mut self, change: &Change) {
        match change {
            Change::Delta(text) => self.items.last_mut().into_iter().for_each(|it| it.arguments.follow(text)),
            Change::Open(item) => self.open = Some(self.begin(item.clone())),
            Change::Model(_) => self.has_model = true,
            Change::Finish(_) => self.has_finished = true,
            _ => {}
        }
    }

    fn add_text(&mut self, item: Item, text: Option<String>) {
        let last = self.items.last();
        // Some engines give the gaps between calls as text.
        let is_after_call = last.is_some_and(Growing::is_call);
        let Some(text) = text.filter(|text| !(text.is_empty() || (is_after_call && text.trim().is_empty()))) else {
            return;
        };
        let scores = (item == Item::Text).then(|| std::mem::take(&mut self.scores));
        let at = if last.is_some_and(|it| it.item == item) { self.items.len() - 1 } else { self.begin(item) };
        self.items[at].unsent += &text;
        self.items[at].scores.append(scores.unwrap_or_default());
    }

    /// `place` is the part's own in its chunk.
    fn add_call(&mut self, place: usize, call: Called) -> Result<(), Failure> {
        let Invocation { name, arguments } = call.function.unwrap_or_default();
        let [id, name] = [call.id, name].map(|it| it.filter(|it| !it.is_empty()));
        let (index, arguments) = (call.index.unwrap_or(place), arguments.unwrap_or_default());
        let (is_blank, opens) = (arguments.trim().is_empty(), arguments.trim_start().starts_with('{'));
        // Some engines give every call the same index, or none, or the same id. Others give every part a new id.
        let same_index = |it: &Growing| matches!(&it.item, Item::Call { index: its, .. } if *its == index);
        let same_id = |it: &Growing| matches!(&it.item, Item::Call { id: its, .. } if Some(its) == id.as_ref());
        let by_id = self.items.iter().rposition(|it| same_id(it) && (same_index(it) || call.index.is_none()));
        let goes_on = |it: &Growing| it.is_call() && call.index.is_none() && name.is_none() && place == 0;
        let known = by_id.or_else(|| self.items.iter().rposition(|it| same_index(it) || goes_on(it)));
        let new_name = match known.map(|at| &self.items[at]) {
            Some(Growing { item: Item::Call { name: old, .. }, arguments: so_far, .. }) => {
                let (has_new_id, starts_afresh) = (id.is_some() && by_id.is_none(), so_far.is_whole && opens);
                let is_between_calls = so_far.is_whole || !so_far.has_begun;
                match name {
                    Some(name) if name != *old && (has_new_id || so_far.is_whole) => Some(name),
                    // It may be the rest of a name, or another call among this one's parts.
                    Some(name) if name != *old => return Err(muddled()),
                    Some(name) if starts_afresh && by_id.is_none() => Some(name),
                    Some(name) if is_between_calls && has_new_id && is_blank => Some(name),
                    None if starts_afresh && self.name_came_again => Some(old.clone()),
                    // It may be the same call again, which must not run twice.
                    _ if starts_afresh => return Err(muddled()),
                    Some(_) if so_far.is_whole && is_blank && id.is_none() => {
                        self.name_came_again = true;
                        None
                    }
                    _ => None,
                }
            }
            _ => name,
        };
        let at = match new_name {
            Some(name) => {
                let id =
                    id.filter(|_| by_id.is_none()).unwrap_or_else(|| format!("{:09x}", rand::random::<u64>() >> 28));
                Some(self.begin(Item::Call { index, id, name }))
            }
            None => known.filter(|at| Some(*at) >= self.open),
        };
        match at.map(|at| &mut self.items[at]) {
            Some(call) => {
                call.arguments.follow(&arguments);
                call.unsent += &arguments;
            }
            None if is_blank => {}
            None => return Err(muddled()),
        }
        Ok(())
    }

    /// Returns its place.
    fn begin(&mut self, item: Item) -> usize {
        self.items.push(Growing {
            item,
            unsent: String::new(),
            scores: Scores::default(),
            arguments: Nesting::default(),
        });
        self.name_came_again = false;
        self.items.len() - 1
    }

    /// Makes changes of all that need not wait. At the finish nothing does.
    fn write(&mut self, is_finished: bool) {
        loop {
            let next = self.open.map_or(0, |at| at + 1);
            let has_next = next < self.items.len();
            if let Some(open) = self.open.map(|at| &mut self.items[at]) {
                self.held.extend(open.scores.take().map(Change::Logprobs));
                self.held.extend((!open.unsent.is_empty()).then(|| Change::Delta(std::mem::take(&mut open.unsent))));
                if open.is_call() && !open.arguments.is_whole && !is_finished {
                    return;
                }
            }
            if !has_next {
                return;
            }
            self.close();
            self.open = Some(next);
            self.held.push(Change::Open(self.items[next].item.clone()));
        }
    }

    fn finish(&mut self, finish: Finish) {
        self.write(true);
        if finish != Finish::Length {
            self.close();
        }
        (self.has_finished, self.name_came_again, self.scores) = (true, false, Scores::default());
        self.held.push(Change::Finish(finish));
    }

    /// Clients parse a call's arguments, so they may not stay empty.
    fn close(&mut self) {
        if let Some(open) = self.open.map(|at| &mut self.items[at]).filter(|it| it.is_call() && !it.arguments.has_begun)
        {
            open.arguments.follow("{}");
            self.held.push(Change::Delta("{}".into()));
        }
    }
}

impl Growing {
    fn is_call(&self) -> bool {
        matches!(self.item, Item::Call { .. })
    }
}

impl Nesting {
    fn follow(&mut self, text: &str) {
        for byte in text.bytes() {
            self.has_begun |= !byte.is_ascii_whitespace();
            match byte {
                _ if self.is_escaped => self.is_escaped = false,
                b'\\' => self.is_escaped = self.in_string,
                b'"' => self.in_string = !self.in_string,
                _ if self.in_string => {}
                b'{' | b'[' => self.depth += 1,
                b'}' | b']' => {
                    self.depth = self.depth.saturating_sub(1);
                    self.is_whole |= self.depth == 0;
                }
                _ => {}
            }
        }
    }
}

fn muddled() -> Failure {
    Failure::new(code::ENGINE_ERROR, "the parts of the engine's tool calls cannot be told apart")
}

#[cfg(test)]
mod tests;
