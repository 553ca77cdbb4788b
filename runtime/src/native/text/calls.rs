//! Reads tool calls as they are written, so that their arguments can be streamed.
//!
//! A call is given out once it has a name and its arguments have opened as an object. From then on it is a call, even
//! if it is cut short. A call of any other form is given whole, at the end. Qwen3-Coder's are given a parameter at a
//! time, since a value's type is known only once it is whole.

use super::{
    dialect::{Parsed, ToolCall, ToolFormat},
    signatures::Signatures,
    xml,
};

/// Each look reads all the calls so far. Past this many, the rest wait for the end.
const MAX_LOOKS: usize = 128;

/// What an answer may call, and how it writes that.
pub struct Calling {
    pub format: ToolFormat,
    pub signatures: Signatures,
    /// If so, a grammar lets nothing but calls follow the reasoning.
    pub required: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum TextEnd {
    /// By the model's own choice.
    Own,
    /// By a limit or a stop string.
    Cut,
}

/// The next part of a call.
#[derive(Clone, Debug, PartialEq)]
pub struct CallPart {
    pub index: usize,
    /// Only in its first part.
    pub name: Option<String>,
    pub arguments: String,
}

#[derive(Clone, Default)]
pub struct CallReader {
    /// How many calls have begun to be given out.
    begun: usize,
    looks: usize,
    /// While the last one's arguments are open.
    nesting: Option<Nesting>,
    /// Where in the text those arguments end, so far.
    given_to: usize,
    /// Of a call in XML that is open, how much of its arguments has been given.
    open_xml: Option<usize>,
}

#[derive(Clone, Copy, Default)]
struct Nesting {
    depth: usize,
    quoted: bool,
    escaped: bool,
}

impl CallReader {
    /// `text` is all the calls so far, and `character` is its last.
    pub fn take(&mut self, calling: &Calling, text: &str, character: char, out: &mut Vec<CallPart>) {
        match (self.nesting, character) {
            _ if self.looks == MAX_LOOKS => {}
            (None, '{') if self.open_xml.is_none() => self.look_for_call(calling, text, out),
            (None, '>') if calling.format == ToolFormat::Qwen3Coder => self.look_for_xml(calling, text, out),
            _ => {}
        }
        let Some(nesting) = &mut self.nesting else { return };
        nesting.take(character);
        self.given_to = text.len();
        if nesting.depth == 0 {
            self.nesting = None;
        }
        self.add_to_last(character.encode_utf8(&mut [0; 4]), out);
    }

    /// Gives the calls that have not been given, and returns the text that is no call.
    pub fn finish(&mut self, calling: &Calling, text: &str, ending: TextEnd, out: &mut Vec<CallPart>) -> String {
        let Calling { format, signatures, required } = calling;
        let Parsed { mut calls, between, mut rest } = format.parse(text, signatures);
        let mut is_xml_cut = false;
        match xml::Call::read(rest, signatures).filter(|_| *format == ToolFormat::Qwen3Coder) {
            Some(open) if ending == TextEnd::Cut => {
                calls.push(open.cut(signatures));
                (rest, is_xml_cut) = ("", true);
            }
            Some(open) => {
                let call;
                (call, rest) = open.ended(signatures);
                calls.push(call);
            }
            None => {}
        }
        if calls.len() >= self.begun {
            self.give(calls, out);
            self.open_xml = is_xml_cut.then_some(0);
        } else {
            // The last call that was given is not valid JSON, and nothing after it can be read as a call.
            rest = text[self.given_to..].trim_start_matches(|it: char| it.is_whitespace() || "}],;".contains(it));
            rest = rest.strip_prefix(format.closer()).unwrap_or(rest).trim_start();
        }
        let is_markup = ending == TextEnd::Cut && (*required || format.is_cut_call(rest, signatures, self.has_begun()));
        if is_markup || rest.is_empty() { between.trim_end().into() } else { between + rest }
    }

    pub fn has_begun(&self) -> bool {
        self.begun > 0
    }

    pub fn is_within_arguments(&self) -> bool {
        self.nesting.is_some() || self.open_xml.is_some()
    }

    /// The brace opens a call's arguments if closing it there would make a whole call.
    fn look_for_call(&mut self, Calling { format, signatures, .. }: &Calling, text: &str, out: &mut Vec<CallPart>) {
        let before = text[..text.len() - 1].trim_end();
        let key = before.strip_suffix(':').unwrap_or_default().trim_end();
        let endings: &[&str] = match format {
            ToolFormat::MistralArgs if before.ends_with("[ARGS]") => &["}"],
            ToolFormat::Functionary if before.ends_with('>') => &["}"],
            _ if key.ends_with("\"arguments\"") || key.ends_with("\"parameters\"") => &["}}", "}}]"],
            _ => return,
        };
        self.looks += 1;
        for ending in endings {
            let closed = [text, ending].concat();
            let Parsed { mut calls, rest, .. } = format.parse(&closed, signatures);
            if rest.is_empty() && calls.len() > self.begun && calls[calls.len() - 1].arguments == "{}" {
                calls.last_mut().expect("there is one").arguments.clear();
                self.give(calls, out);
                self.nesting = Some(Nesting::default());
                return;
            }
        }
    }

    fn look_for_xml(&mut self, Calling { format, signatures, .. }: &Calling, text: &str, out: &mut Vec<CallPart>) {
        let tag = text.rfind('<').map_or("", |at| &text[at..]);
        if !(tag == xml::PARAMETER[1] || tag == xml::FUNCTION[1] || tag.starts_with(xml::FUNCTION[0])) {
            return;
        }
        self.looks += 1;
        let Parsed { mut calls, rest, .. } = format.parse(text, signatures);
        let open = xml::Call::read(rest, signatures).map(xml::Call::so_far);
        let given = open.as_ref().map(|call| call.arguments.len());
        calls.extend(open);
        if calls.len() >= self.begun {
            self.give(calls, out);
            self.open_xml = given;
        }
    }

    /// Those that have not been given, after the rest of one that is open.
    fn give(&mut self, calls: Vec<ToolCall>, out: &mut Vec<CallPart>) {
        if let Some(given) = self.open_xml.take() {
            self.add_to_last(calls[self.begun - 1].arguments.get(given..).unwrap_or_default(), out);
        }
        for ToolCall { name, arguments } in calls.into_iter().skip(self.begun) {
            out.push(CallPart { index: self.begun, name: Some(name), arguments });
            self.begun += 1;
        }
    }

    fn add_to_last(&self, arguments: &str, out: &mut Vec<CallPart>) {
        match out.last_mut() {
            Some(part) => part.arguments += arguments,
            None if arguments.is_empty() => {}
            None => out.push(CallPart { index: self.begun - 1, name: None, arguments: arguments.into() }),
        }
    }
}

impl Nesting {
    fn take(&mut self, character: char) {
        match character {
            _ if self.escaped => self.escaped = false,
            '\\' => self.escaped = self.quoted,
            '"' => self.quoted = !self.quoted,
            '{' if !self.quoted => self.depth += 1,
            '}' if !self.quoted => self.depth -= 1,
            _ => {}
        }
    }
}
