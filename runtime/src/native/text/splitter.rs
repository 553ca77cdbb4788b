//! Splits an answer into reasoning, content and tool calls. The result does not depend on where its pieces end.

use std::sync::Arc;

use super::{
    calls::{CallPart, CallReader, Calling, TextEnd},
    dialect::{ThinkFormat, ToolFormat},
};

#[derive(Clone, Default)]
pub struct Splitter {
    tools: Option<Arc<Calling>>,
    thinks: ThinkFormat,
    section: Section,
    /// What may be the start of a marker or, once calls have begun, all of them.
    held: String,
    /// White space, which is dropped if it turns out to stand beside a marker.
    gap: String,
    /// Whether the present part has had anything but white space, and whether a marker opened it.
    begun: bool,
    after_marker: bool,
    calls: CallReader,
    is_call_cut: bool,
    /// If not, calls are given whole at the end, and one that the model ends as broken JSON stays text.
    streams_calls: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Section {
    /// It may open with reasoning.
    Opening,
    Reasoning,
    #[default]
    Content,
    Calls,
}

#[derive(Debug, Default, PartialEq)]
pub struct Parts {
    pub reasoning: String,
    pub content: String,
    pub calls: Vec<CallPart>,
}

impl Splitter {
    pub fn new(section: Section, thinks: ThinkFormat, tools: Option<Arc<Calling>>) -> Self {
        Self { section, thinks, tools, after_marker: section == Section::Reasoning, ..Self::default() }
    }

    /// An answer that continues a message keeps its first white space.
    pub fn within_message(self, is_within: bool) -> Self {
        Self { after_marker: self.after_marker && !is_within, ..self }
    }

    pub fn streaming_calls(self, streams_calls: bool) -> Self {
        Self { streams_calls, ..self }
    }

    /// Whether it has calls, and the last is whole.
    pub fn has_called(&self) -> bool {
        self.calls.has_begun() && !self.is_call_cut
    }

    pub fn push(&mut self, text: &str, out: &mut Parts) {
        if self.section == Section::Content && self.tools.is_none() && (self.begun || !self.after_marker) {
            return out.content.push_str(text);
        }
        text.chars().for_each(|character| self.take(character, out));
    }

    pub fn finish(&mut self, ending: TextEnd, out: &mut Parts) {
        let held = std::mem::take(&mut self.held);
        let rest = match (&self.tools, self.section) {
            (Some(calling), Section::Calls) => {
                if ending == TextEnd::Cut && !self.streams_calls {
                    // So that a call which is cut short is the same call as in a stream.
                    for (at, character) in held.char_indices() {
                        self.calls.take(calling, &held[..at + character.len_utf8()], character, &mut out.calls);
                    }
                }
                let rest = self.calls.finish(calling, &held, ending, &mut out.calls);
                self.is_call_cut = ending == TextEnd::Cut && self.calls.is_within_arguments();
                rest
            }
            // It can only be the start of a marker.
            (Some(calling), Section::Opening | Section::Content) if calling.required => String::new(),
            _ => held,
        };
        if !rest.is_empty() || !matches!(self.section, Section::Reasoning | Section::Calls) {
            self.emit(&rest, out);
        }
    }

    fn take(&mut self, character: char, out: &mut Parts) {
        self.held.push(character);
        let think = self.thinks.markers();
        let markers = match (self.section, self.tools.as_deref()) {
            (Section::Calls, Some(calling)) if self.streams_calls => {
                return self.calls.take(calling, &self.held, character, &mut out.calls);
            }
            (Section::Calls, _) => return,
            (Section::Opening, _) => &think[..1],
            (Section::Reasoning, _) => &think[1..],
            (Section::Content, Some(calling)) if calling.format == ToolFormat::Llama && self.begun => &[],
            (Section::Content, calling) => calling.map_or(&[][..], |calling| calling.format.openers()),
        };
        if markers.contains(&self.held.as_str()) {
            return self.enter_next();
        }
        if markers.iter().any(|marker| marker.starts_with(&self.held)) {
            return;
        }
        let held = std::mem::take(&mut self.held);
        let mut characters = held.chars();
        let first = characters.next().expect("one was just added");
        if first.is_whitespace() && (!markers.is_empty() || !self.begun) {
            self.gap.push(first);
        } else if self.section == Section::Opening {
            self.section = Section::Content;
            self.take(first, out);
        } else {
            self.emit(first.encode_utf8(&mut [0; 4]), out);
        }
        characters.for_each(|character| self.take(character, out));
    }

    fn enter_next(&mut self) {
        let streams_calls = self.streams_calls;
        let next = match self.section {
            Section::Opening => Self::new(Section::Reasoning, self.thinks, self.tools.take()),
            Section::Reasoning => {
                Self { after_marker: true, ..Self::new(Section::Content, self.thinks, self.tools.take()) }
            }
            _ => Self { section: Section::Calls, ..std::mem::take(self) },
        };
        *self = next.streaming_calls(streams_calls);
    }

    fn emit(&mut self, text: &str, out: &mut Parts) {
        let part = if self.section == Section::Reasoning { &mut out.reasoning } else { &mut out.content };
        let gap = std::mem::take(&mut self.gap);
        let was_begun = self.begun;
        self.begun = true;
        if was_begun || !self.after_marker {
            *part += &gap;
        }
        *part += text;
    }
}

#[cfg(test)]
mod tests;
