//! Reads a chunk that differs from the one before only in its text and its ids, as nearly all do, with no parsing of
//! the rest. The earlier chunk was read in full, and shows what becomes of all the bytes around those two.

use std::ops::Range;

use bytes::Bytes;
use memchr::memmem;
use serde::de::DeserializeOwned;

use crate::base::resume::transcript::{Delta, Field};

/// A longer chunk has something in it that will not come again.
const MAX_BYTES: usize = 2048;
const IDS: &str = "token_ids";

pub struct Stencil {
    /// All the parts, one after another, so that they share a few lines of the processor's cache.
    bytes: Box<[u8]>,
    /// Of an event as it comes.
    given: Parts,
    /// Of the chunk that the client gets, if it gets one.
    shown: Option<Parts>,
    choice: u32,
    field: Field,
}

struct Parts {
    before_text: Range<usize>,
    after_text: Range<usize>,
    /// `None` if it has no ids.
    after_ids: Option<Range<usize>>,
}

pub struct Stenciled {
    /// Of the event.
    pub length: usize,
    pub delta: Delta,
    pub shown: Option<Bytes>,
}

impl Stencil {
    /// For a chunk that added this to the answer, and of which the client gets `shown`. `None` unless it added only
    /// a text and its ids, just as they came.
    pub fn of(given: &[u8], delta: &Delta, shown: Option<&[u8]>) -> Option<Self> {
        let is_plain = !delta.finishes && delta.logprobs == 0 && given.len() <= MAX_BYTES && !given.contains(&b'\n');
        let [(field, _)] = &delta.texts[..] else { return None };
        is_plain.then_some(())?;
        let mut bytes = Vec::new();
        let given = Parts::of(&[b"data: ", given, b"\n\n"].concat(), delta, &mut bytes)?;
        (given.after_ids.is_some() != delta.ids.is_empty()).then_some(())?;
        let shown = shown.map_or(Some(None), |shown| Parts::of(shown, delta, &mut bytes).map(Some))?;
        Some(Self { bytes: bytes.into(), given, shown, choice: delta.choice, field: field.clone() })
    }

    /// `None` unless the bytes begin with a whole event of this shape.
    pub fn read(&self, bytes: &[u8]) -> Option<Stenciled> {
        let part = |place: &Range<usize>| &self.bytes[place.clone()];
        let rest = bytes.strip_prefix(part(&self.given.before_text))?;
        let (text, raw_text) = value_at::<String>(rest).filter(|(text, _)| !text.is_empty())?;
        let mut rest = rest[raw_text.len()..].strip_prefix(part(&self.given.after_text))?;
        let (mut ids, mut raw_ids) = (Vec::new(), &[][..]);
        if let Some(after_ids) = &self.given.after_ids {
            (ids, raw_ids) = value_at::<Vec<u32>>(rest).filter(|(ids, _)| !ids.is_empty())?;
            rest = rest[raw_ids.len()..].strip_prefix(part(after_ids))?;
        }
        let shown = self.shown.as_ref().map(|Parts { before_text, after_text, after_ids }| {
            let (raw_ids, after_ids) = after_ids.as_ref().map_or((&[][..], &[][..]), |after| (raw_ids, part(after)));
            [part(before_text), raw_text, part(after_text), raw_ids, after_ids].concat().into()
        });
        let delta = Delta { choice: self.choice, ids, texts: vec![(self.field.clone(), text)], ..Delta::default() };
        Some(Stenciled { length: bytes.len() - rest.len(), delta, shown })
    }
}

impl Parts {
    fn of(json: &[u8], delta: &Delta, bytes: &mut Vec<u8>) -> Option<Self> {
        let (field, text) = &delta.texts[0];
        let start = match field {
            Field::Text => only_member(json, "content").xor(only_member(json, "text")),
            Field::Reasoning => only_member(json, "reasoning"),
            Field::CallArguments(_) => only_member(json, "arguments"),
            Field::Other(name) => only_member(json, name),
            Field::CallId(_) | Field::CallName(_) => None,
        }?;
        let end = start + value_at::<String>(&json[start..]).filter(|(found, _)| found == text)?.1.len();
        let ids = only_member(json, IDS).and_then(|at| Some((at, value_at::<Vec<u32>>(&json[at..])?)));
        let mut keep = |part: &[u8]| {
            bytes.extend(part);
            bytes.len() - part.len()..bytes.len()
        };
        let before_text = keep(&json[..start]);
        match ids {
            Some((at, (ids, raw))) if ids == delta.ids => Some(Self {
                before_text,
                after_text: keep(json.get(end..at)?),
                after_ids: Some(keep(&json[at + raw.len()..])),
            }),
            // The ids may be hidden, but must not be there in a place that cannot be told.
            None if memmem::find_iter(json, format!("\"{IDS}\"").as_bytes()).count() <= 1 => {
                Some(Self { before_text, after_text: keep(&json[end..]), after_ids: None })
            }
            _ => None,
        }
    }
}

/// Where the value of the one member of this name begins, at any depth. Within a string, its quotes would be escaped.
fn only_member(json: &[u8], name: &str) -> Option<usize> {
    let key = format!("\"{name}\":");
    let mut places = memmem::find_iter(json, key.as_bytes());
    let end = places.next().filter(|_| places.next().is_none())? + key.len();
    Some(json.len() - json[end..].trim_ascii_start().len())
}

/// The value that the bytes begin with, and its own bytes. A line's end in them would have ended the event's data.
fn value_at<T: DeserializeOwned>(bytes: &[u8]) -> Option<(T, &[u8])> {
    let mut values = serde_json::Deserializer::from_slice(bytes).into_iter();
    let (value, raw) = (values.next()?.ok()?, &bytes[..values.byte_offset()]);
    (!raw.iter().any(|byte| matches!(byte, b'\n' | b'\r'))).then_some((value, raw))
}
