//! The resume string of another engine's answer, version `lw2`: an `Origin`, and then an `Entry` for each thing that the
//! client was given.
//!
//! Our own engine rebuilds an answer's text from its tokens. Another engine may give no tokens, or other ones the
//! second time, so this string holds the text too, and a continuation is compared with it.

use std::{collections::BTreeMap, ops::Range};

use serde::{Deserialize, Deserializer, Serialize};

use smallvec::SmallVec;

use super::{Check, ChecksumVerifier, Digest, Reader, Unreadable, weights::Weights};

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
    /// The origin has been given out.
    pub has_begun: bool,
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

/// A part of a string that has yet to be written.
#[derive(Default)]
pub struct Records {
    /// At the string's start. Its `request` is filled in as it is written.
    pub origin: Option<Box<Origin>>,
    /// Each one's bytes, after their length.
    pub entries: SmallVec<[u8; 32]>,
    entries_text_len: usize,
}

impl Transcript {
    pub fn read(text: &str) -> Result<Self, Unreadable> {
        let (origin, mut reader) = Reader::open_version(text, VERSION, FIRST_CHECK)?;
        let mut transcript = Self { origin, has_begun: true, ..Self::default() };
        while let Some(record) = reader.record()? {
            transcript.apply(record);
        }
        Ok(transcript)
    }

    /// Takes in the `entries` of some `Records`.
    pub fn apply_all(&mut self, entries: &[u8]) {
        each_of(entries).for_each(|entry| self.apply(postcard::from_bytes(entry).expect("this process wrote it")));
    }

    /// Takes in what a record says.
    pub fn apply(&mut self, record: Entry) {
        let delta = match record {
            Entry::Text(..) | Entry::Reasoning(..) | Entry::Delta(_) => record.into_delta().expect("it is one"),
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

impl Records {
    pub fn new(origin: Option<&Origin>, entries: &[Entry]) -> Self {
        let mut records = Self { origin: origin.cloned().map(Box::new), ..Self::default() };
        entries.iter().for_each(|entry| records.push(entry));
        records
    }

    pub fn push(&mut self, entry: &Entry) {
        let length = size_of_record(entry);
        let write = postcard::to_io(&(length, entry), &mut self.entries);
        write.expect("records hold only plain data");
        self.entries_text_len += Check::text_len(length);
    }

    /// `None` if they hold anything else.
    pub fn only_delta(&self) -> Option<Delta> {
        let (entry, []) = postcard::take_from_bytes::<&[u8]>(&self.entries).ok()? else { return None };
        postcard::from_bytes::<Entry>(entry).ok()?.into_delta()
    }

    /// What they add to the string.
    pub fn text_len(&self) -> usize {
        self.entries_text_len + self.origin.as_ref().map_or(0, |it| VERSION.len() + Check::text_len(size_of_record(it)))
    }
}

impl ChecksumVerifier {
    /// What the string grows by, with the origin and the entries of some `Records`.
    pub fn write(&mut self, origin: Option<&Origin>, entries: &[u8], request: impl FnOnce() -> Digest) -> String {
        let mut piece = String::new();
        if let Some(origin) = origin {
            let mut check = FIRST_CHECK;
            piece += VERSION;
            check.append(&Origin { request: request(), ..origin.clone() }, &mut piece);
            *self = Self::Checking(check.0);
        }
        if let Self::Checking(state) = self {
            let mut check = Check(*state);
            each_of(entries).for_each(|entry| check.append_bytes(entry, &mut piece));
            *state = check.0;
        }
        piece
    }
}

fn size_of_record(record: &impl Serialize) -> usize {
    postcard::serialize_with_flavor(record, postcard::ser_flavors::Size::default()).expect("it is plain data")
}

fn each_of(mut entries: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let entry;
        (entry, entries) = postcard::take_from_bytes(entries).ok()?;
        Some(entry)
    })
}

impl Entry {
    fn into_delta(self) -> Option<Delta> {
        let one = |id, field, text| Delta { ids: vec![id], texts: vec![(field, text)], ..Delta::default() };
        match self {
            Self::Text(id, text) => Some(one(id, Field::Text, text)),
            Self::Reasoning(id, text) => Some(one(id, Field::Reasoning, text)),
            Self::Delta(delta) => Some(delta),
            _ => None,
        }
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
