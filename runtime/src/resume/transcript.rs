//! The resume string of another engine's answer, version `lw2`: an `Origin`, and then a `Record` for each thing that the
//! client was given.
//!
//! Our own engine rebuilds an answer's text from its tokens. Another engine may give no tokens, or other ones the
//! second time, so this string holds the text too, and a continuation is compared with it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Check, Digest, Reader, Unreadable};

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
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Delta {
    pub choice: u32,
    pub ids: Vec<u32>,
    pub texts: Vec<(Field, String)>,
    /// How many tokens had log-probabilities.
    pub logprobs: usize,
    pub finishes: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Record {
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
    /// The last tokens gave no text, so the engine was holding some back: half a character, say.
    pub holds_text_back: bool,
    /// The last tokens came together, so the same may be true of the very last.
    pub may_hold_text_back: bool,
}

/// Has the string's checksum so far, once it has begun.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Writer(Option<u64>);

impl Transcript {
    pub fn read(text: &str) -> Result<Self, Unreadable> {
        let (origin, mut reader) = Reader::open_version(text, VERSION, FIRST_CHECK)?;
        let mut transcript = Self { origin, ..Self::default() };
        while let Some(record) = reader.record()? {
            let one = |id, field, text| Delta { ids: vec![id], texts: vec![(field, text)], ..Delta::default() };
            match record {
                Record::Text(id, text) => transcript.add(one(id, Field::Text, text)),
                Record::Reasoning(id, text) => transcript.add(one(id, Field::Reasoning, text)),
                Record::Delta(delta) => transcript.add(delta),
                Record::Prompt(choice, digest) => transcript.choices.entry(choice).or_default().prompt = Some(digest),
                Record::End(tail) => transcript.end = Some(tail),
                Record::IdsMissing => transcript.lacks_ids = true,
            }
        }
        Ok(Self { writer: Writer(Some(reader.check.0)), ..transcript })
    }

    fn add(&mut self, delta: Delta) {
        let choice = self.choices.entry(delta.choice).or_default();
        if !delta.ids.is_empty() {
            (choice.holds_text_back, choice.may_hold_text_back) = (delta.texts.is_empty(), delta.ids.len() > 1);
        }
        choice.ids.extend(delta.ids);
        for (field, text) in delta.texts {
            *choice.texts.entry(field).or_default() += &text;
        }
        choice.logprobs = choice.logprobs.saturating_add(delta.logprobs);
        choice.is_finished |= delta.finishes;
    }

    pub fn is_empty(&self) -> bool {
        self.choices.values().all(|choice| choice.ids.is_empty() && choice.texts.is_empty())
    }
}

impl Writer {
    pub fn has_begun(&self) -> bool {
        self.0.is_some()
    }

    /// What the string grows by. The origin is written only if it is the string's start.
    pub fn write(&mut self, origin: &Origin, records: &[Record]) -> String {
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

impl From<Delta> for Record {
    fn from(mut delta: Delta) -> Self {
        let is_bare = delta.choice == 0 && delta.logprobs == 0 && !delta.finishes;
        match (&delta.ids[..], &mut delta.texts[..]) {
            (&[id], [(Field::Text, text)]) if is_bare => Self::Text(id, std::mem::take(text)),
            (&[id], [(Field::Reasoning, text)]) if is_bare => Self::Reasoning(id, std::mem::take(text)),
            _ => Self::Delta(delta),
        }
    }
}
