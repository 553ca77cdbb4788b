//! The resume string of another engine's answer, version `lw2`: an `Origin`, and then an `Entry` for each thing that the
//! client was given.
//!
//! Our own engine rebuilds an answer's text from its tokens. Another engine may give no tokens, or other ones the
//! second time, so this string holds the text too, and a continuation is compared with it.

use std::{collections::BTreeMap, ops::Range};

use serde::{Deserialize, Deserializer, Serialize};

use super::{Check, Digest, Reader, Unreadable, weights::Weights};

pub(super) const VERSION: &str = "lw2";
/// Not that of `lw1`, so that neither string passes for the other.
pub(super) const FIRST_CHECK: Check = Check(2);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    pub model: Digest,
    pub request: Digest,
    /// For a request that has none of its own, so that it can be replayed.
    pub seed: u32,
    /// The response's `id` and `created`, as JSON.
    pub id: Option<String>,
    pub created: Option<String>,
    /// A string may end before this, and is then known by `model` alone.
    #[serde(deserialize_with = "if_there")]
    pub weights: Option<Box<Weights>>,
}

fn if_there<'de, D: Deserializer<'de>>(record: D) -> Result<Option<Box<Weights>>, D::Error> {
    Ok(Deserialize::deserialize(record).unwrap_or_default())
}

/// A part of a choice that grows by appending.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Field {
    /// A chat's `content`, or a completion's `text`.
    Text,
    Reasoning,
    CallId(u32),
    CallName(u32),
    CallArguments(u32),
    /// Any other string of a delta, by its name.
    Other(String),
}

/// What one chunk added to one choice.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Delta {
    pub choice: u32,
    pub ids: Vec<u32>,
    pub texts: Vec<(Field, String)>,
    /// How many tokens had log-probabilities.
    pub logprobs: usize,
    pub finishes: bool,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Entry {
    /// The short forms of the commonest deltas: one token of choice 0, with its text.
    Text(u32, String),
    Reasoning(u32, String),
    Delta(Delta),
    /// A digest of a choice's prompt ids.
    Prompt(u32, Digest),
    /// Some text came without its token ids.
    IdsMissing,
    /// The answer is whole, and these chunks, such as the usage, follow its last token.
    End(Vec<String>),
    /// A choice keeps only so many of its ids. The client has no text of the later ones, and they were drawn again.
    Retract(u32, usize),
    /// A choice that has no ids to count has ended at the request's limit.
    CutOff(u32),
}

/// All that a string says.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Transcript {
    pub origin: Origin,
    pub choices: BTreeMap<u32, Choice>,
    pub lacks_ids: bool,
    pub end: Option<Vec<String>>,
    /// Goes on from the end of the string.
    pub writer: Writer,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Choice {
    pub prompt: Option<Digest>,
    pub ids: Vec<u32>,
    pub texts: BTreeMap<Field, String>,
    pub logprobs: usize,
    pub is_finished: bool,
    pub is_cut_off: bool,
    /// It finished while the answer still had ids, so its text need not be counted.
    pub ended_with_ids: bool,
    /// What the last text belonged to.
    pub part: Part,
    /// Where the last text of each kind came. Prose counts only until the first tool call.
    pub reasoning_end: Mark,
    pub prose_end: Mark,
    /// How many ids there were at the last text of any kind.
    pub ids_with_text: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Part {
    #[default]
    Start,
    Reasoning,
    Prose,
    /// The first tool call has begun. Any later text counts as part of the calls.
    Calls,
}

/// A chunk that added to a text.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Mark {
    /// How many ids the choice had with it.
    pub ids: usize,
    /// Its place in the text.
    pub bytes: Range<usize>,
}

/// Has the string's checksum so far, once it has begun.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Writer(Option<u64>);

impl Transcript {
    pub fn read(text: &str) -> Result<Self, Unreadable> {
        let (origin, mut reader) = Reader::open_version(text, VERSION, FIRST_CHECK)?;
        let mut transcript = Self { origin, ..Self::default() };
        while let Some(record) = reader.record()? {
            transcript.apply(record);
        }
        Ok(Self { writer: Writer(Some(reader.check.0)), ..transcript })
    }

    /// Takes in what a record says. The writer is left as it is.
    pub fn apply(&mut self, record: Entry) {
        let one = |id, field, text| Delta { ids: vec![id], texts: vec![(field, text)], ..Delta::default() };
        let delta = match record {
            Entry::Text(id, text) => one(id, Field::Text, text),
            Entry::Reasoning(id, text) => one(id, Field::Reasoning, text),
            Entry::Delta(delta) => delta,
            Entry::Prompt(choice, digest) => return self.choices.entry(choice).or_default().prompt = Some(digest),
            Entry::Retract(choice, kept) => return self.choices.entry(choice).or_default().retract(kept),
            Entry::CutOff(choice) => return self.choices.entry(choice).or_default().is_cut_off = true,
            Entry::End(tail) => return self.end = Some(tail),
            Entry::IdsMissing => return self.lacks_ids = true,
        };
        let choice = self.choices.entry(delta.choice).or_default();
        choice.add(delta);
        choice.ended_with_ids |= choice.is_finished && !self.lacks_ids;
    }

    pub fn is_empty(&self) -> bool {
        self.choices.values().all(|choice| choice.ids.is_empty() && choice.texts.is_empty())
    }
}

impl Field {
    /// Engines have two names for it.
    pub fn is_reasoning(&self) -> bool {
        matches!(self, Self::Reasoning) || matches!(self, Self::Other(name) if name == "reasoning_content")
    }

    pub fn is_of_a_call(&self) -> bool {
        matches!(self, Self::CallId(_) | Self::CallName(_) | Self::CallArguments(_))
    }
}

impl Choice {
    pub fn text(&self, field: &Field) -> &str {
        self.texts.get(field).map_or("", String::as_str)
    }

    pub fn reasoning(&self) -> &str {
        self.texts.iter().find(|(field, _)| field.is_reasoning()).map_or("", |(_, text)| text)
    }

    /// The name and the arguments of each tool call.
    pub fn calls(&self) -> impl Iterator<Item = (&str, &str)> {
        self.texts.iter().filter_map(|(field, name)| match field {
            Field::CallName(index) => Some((name.as_str(), self.text(&Field::CallArguments(*index)))),
            _ => None,
        })
    }

    fn add(&mut self, delta: Delta) {
        self.ids.extend(delta.ids);
        let has_call = delta.texts.iter().any(|(field, _)| field.is_of_a_call());
        let has_prose = delta.texts.iter().any(|(field, _)| *field == Field::Text);
        for (field, text) in delta.texts {
            let start = self.text(&field).len();
            let mark = Mark { ids: self.ids.len(), bytes: start..start + text.len() };
            match (self.part, &field) {
                (Part::Calls, _) => {}
                (_, Field::Text) => (self.part, self.prose_end) = (Part::Prose, mark),
                (_, field) if field.is_reasoning() => {
                    (self.part, self.reasoning_end) = (if has_prose { Part::Prose } else { Part::Reasoning }, mark);
                }
                _ => {}
            }
            self.ids_with_text = self.ids.len();
            *self.texts.entry(field).or_default() += &text;
        }
        if has_call {
            self.part = Part::Calls;
        }
        self.logprobs = self.logprobs.saturating_add(delta.logprobs);
        self.is_finished |= delta.finishes;
    }

    fn retract(&mut self, kept: usize) {
        self.ids.truncate(kept);
        for count in [&mut self.reasoning_end.ids, &mut self.prose_end.ids, &mut self.ids_with_text] {
            *count = kept.min(*count);
        }
    }
}

impl Writer {
    pub fn has_begun(&self) -> bool {
        self.0.is_some()
    }

    /// What the string grows by. The origin is written only if it is the string's start.
    pub fn write(&mut self, origin: &Origin, records: &[Entry]) -> String {
        let (mut piece, mut check) = (String::new(), self.0.map_or(FIRST_CHECK, Check));
        if !self.has_begun() {
            piece += VERSION;
            check.append(origin, &mut piece);
        }
        records.iter().for_each(|record| check.append(record, &mut piece));
        self.0 = Some(check.0);
        piece
    }
}

impl From<Delta> for Entry {
    fn from(mut delta: Delta) -> Self {
        let is_bare = delta.choice == 0 && delta.logprobs == 0 && !delta.finishes;
        match (&delta.ids[..], &mut delta.texts[..]) {
            (&[id], [(Field::Text, text)]) if is_bare => Self::Text(id, std::mem::take(text)),
            (&[id], [(Field::Reasoning, text)]) if is_bare => Self::Reasoning(id, std::mem::take(text)),
            _ => Self::Delta(delta),
        }
    }
}
