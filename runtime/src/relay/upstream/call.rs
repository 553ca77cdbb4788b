//! The client's request, as each upstream gets it.

mod conversation;
mod digest;
mod features;
mod tools;

use std::{
    collections::HashMap,
    ops::Range,
    sync::{LazyLock, OnceLock},
};

use bytes::Bytes;
use compact_str::CompactString;
pub use conversation::conversation_named_in;
pub use features::RequestFeatures;
use lastword_policy::route::CallKind;
use reqwest::{Method, header::HeaderMap};
use serde::Serialize;
use serde_json::{Value, value::RawValue};
pub use tools::Tools;

use super::json::{self, Object};
use crate::base::{
    keys::Identity,
    numbers::{self, Keep},
    resume::Digest,
};

/// New values for members of the body. Of two for one member, the later wins. A null adds no member.
pub type Edits = Vec<(&'static str, Value)>;
pub type Fields<'a> = HashMap<String, &'a RawValue, ahash::RandomState>;

/// No client's text has it.
static RAW: LazyLock<String> = LazyLock::new(|| format!("{:032x}", rand::random::<u128>()));

/// For an edit that is too large to be a `Value`, which takes 72 bytes for each number.
pub fn raw(value: &impl Serialize) -> Value {
    Value::Object([(RAW.clone(), serde_json::to_string(value).expect("it is plain data").into())].into_iter().collect())
}

fn written(mut edit: Value) -> String {
    if let Some(Value::String(text)) = edit.get_mut(&*RAW).map(Value::take) { text } else { edit.to_string() }
}

#[derive(Clone)]
pub struct Call {
    pub identity: Identity,
    pub method: Method,
    /// With the query.
    pub path: String,
    pub headers: HeaderMap,
    pub body: CallBody,
    pub kind: CallKind,
    /// Whether it generates, and asks for a stream.
    pub streamed: bool,
    /// Whether the caller takes typed chunks.
    pub translates: bool,
    /// If not, a paused engine can answer it.
    pub needs_model: bool,
    pub features: RequestFeatures,
}

/// A body exactly as the client wrote it, and where in it its members are.
#[derive(Clone, Default)]
pub struct CallBody {
    pub bytes: Bytes,
    /// An edit that every request to another engine has.
    pub(super) standing: Option<(&'static str, Value)>,
    /// Its messages are to have their reasoning under one name only.
    pub(super) has_one_reasoning: bool,
    values: Vec<(CompactString, Range<usize>)>,
    /// The whole of the `resume` member, with one comma.
    resume: Option<Range<usize>>,
    /// Members other than that.
    has_others: bool,
    /// These take a pass over the whole body, and most requests need neither.
    digest: OnceLock<Digest>,
    has_media: OnceLock<bool>,
}

impl Call {
    /// Ties a resume string to the request.
    pub fn digest(&self) -> Digest {
        let CallBody { bytes, values, digest, .. } = &self.body;
        let members = values.iter().map(|(name, place)| (name.as_str(), &bytes[place.clone()]));
        *digest.get_or_init(|| digest::digest(self.route(), members))
    }

    /// What `digest` has yet to read.
    pub fn bytes_to_digest(&self) -> usize {
        if self.body.digest.get().is_some() { 0 } else { self.body.bytes.len() }
    }

    /// The path without its query.
    pub fn route(&self) -> &str {
        self.path.split('?').next().unwrap_or_default()
    }

    /// A streamed generation of our own.
    pub(super) fn of(path: &str, body: &Value) -> Self {
        let text = body.to_string();
        let fields: Fields = serde_json::from_str(&text).expect("it is an object");
        let (index, features) = (CallBody::index(text.as_bytes(), &fields), RequestFeatures::of(path, &fields, None));
        let (method, headers, body) = (Method::POST, HeaderMap::new(), CallBody { bytes: text.into(), ..index });
        Self {
            identity: Identity::default(),
            method,
            path: path.into(),
            headers,
            body,
            kind: CallKind::Resumable,
            streamed: true,
            translates: false,
            needs_model: true,
            features,
        }
    }
}

impl CallBody {
    pub(super) fn has_media(&self) -> bool {
        *self.has_media.get_or_init(|| self.written("messages").is_some_and(features::has_media))
    }

    /// Finds the members. The caller then puts the text that `fields` was read from in `bytes`.
    pub fn index(text: &[u8], fields: &Fields) -> Self {
        // A raw value borrows from the text, so its address gives its place there.
        let place = |value: &RawValue| {
            let start = value.get().as_ptr().addr() - text.as_ptr().addr();
            start..start + value.get().len()
        };
        let has_others = fields.keys().any(|name| name != "resume");
        let resume = fields.get("resume").map(|value| {
            let (end, after) = (place(value).end, |byte, from: usize| text[from..].iter().position(|it| *it == byte));
            match fields.values().map(|other| place(other).end).filter(|other| *other < end).max() {
                Some(previous) => previous..end,
                None => after(b'{', 0).unwrap_or(0) + 1..end + after(b',', end).map_or(0, |comma| comma + 1),
            }
        });
        let values = fields.iter().map(|(name, value)| (name.into(), place(value))).collect();
        Self { values, resume, has_others, ..Self::default() }
    }

    fn written(&self, name: &str) -> Option<&[u8]> {
        Some(&self.bytes[self.place(name)?])
    }

    /// Null if it is missing.
    pub(super) fn get(&self, name: &str) -> Value {
        self.place(name).and_then(|place| numbers::parse(&self.bytes[place], Keep::None).ok()).unwrap_or_default()
    }

    /// As the upstream is given them, for an edit to start from.
    pub(super) fn messages(&self) -> Value {
        let Some((_, fitted)) = self.one_reasoning() else { return self.get("messages") };
        numbers::parse(written(fitted).as_bytes(), Keep::None).unwrap_or_default()
    }

    /// With this resume string, in place of the client's own if it sent one.
    pub(super) fn with_resume(&self, resume: &str) -> Vec<Bytes> {
        self.edited(if resume.is_empty() { Vec::new() } else { vec![("resume", resume.into())] }, None)
    }

    /// With no `resume`, since some engines refuse a field that they do not know.
    pub(super) fn for_another_engine(&self, edits: Edits) -> Vec<Bytes> {
        self.edited(self.standing.clone().into_iter().chain(edits).collect(), self.resume.clone())
    }

    /// For a call that is passed on.
    pub fn as_passed(&self) -> Vec<Bytes> {
        self.standing.clone().map_or_else(|| vec![self.bytes.clone()], |edit| self.edited(vec![edit], None))
    }

    pub(super) fn is_indexed(&self) -> bool {
        !self.values.is_empty()
    }

    /// A chat that we have translated has it under both, and smg refuses that. Every engine reads the older name.
    fn one_reasoning(&self) -> Option<(&'static str, Value)> {
        let messages = self.written("messages").filter(|_| self.has_one_reasoning)?;
        memchr::memmem::find(messages, br#""reasoning":"#)?;
        let mut messages: Vec<Object> = json::parse(messages).ok()?;
        messages
            .iter_mut()
            .filter(|it| it.raw("reasoning_content").is_some())
            .for_each(|it| _ = it.remove("reasoning"));
        Some(("messages", raw(&messages)))
    }

    fn place(&self, name: &str) -> Option<Range<usize>> {
        self.values.iter().find(|(known, _)| *known == name).map(|(_, place)| place.clone())
    }

    fn edited(&self, edits: Edits, cut: Option<Range<usize>>) -> Vec<Bytes> {
        let end = self.bytes.trim_ascii_end().len().saturating_sub(1);
        let mut has_members = self.has_others || (self.resume.is_some() && cut.is_none());
        let mut changes: Vec<_> = cut.map(|place| (place, String::new())).into_iter().collect();
        for (name, value) in self.one_reasoning().into_iter().chain(edits).collect::<indexmap::IndexMap<_, _>>() {
            changes.push(match self.place(name) {
                Some(place) => (place, written(value)),
                None if value.is_null() => continue,
                None => (end..end, format!("{}\"{name}\":{}", if has_members { "," } else { "" }, written(value))),
            });
            has_members = true;
        }
        changes.sort_by_key(|(place, _)| place.start);
        let (mut parts, mut at) = (Vec::new(), 0);
        for (place, text) in changes {
            parts.extend([self.bytes.slice(at..place.start), text.into()]);
            at = place.end;
        }
        parts.push(self.bytes.slice(at..));
        parts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edited(text: &'static str, edits: Edits) -> String {
        let body = CallBody::index(text.as_bytes(), &serde_json::from_str(text).unwrap());
        String::from_utf8(CallBody { bytes: text.into(), ..body }.for_another_engine(edits).concat()).unwrap()
    }

    #[test]
    fn only_the_edited_members_change_wherever_resume_stands() {
        let edits = || vec![("seed", 1.into()), ("prompt", "b".into()), ("seed", 2.into())];
        for (before, after) in [
            (r#" { "resume" : "a,}" , "x": 1.10 } "#, r#" { "x": 1.10 ,"seed":2,"prompt":"b"} "#),
            (r#"{"x":1.10, "resume":"a", "seed":null}"#, r#"{"x":1.10, "seed":2,"prompt":"b"}"#),
            (r#"{"prompt":"a","resume":"a"}"#, r#"{"prompt":"b","seed":2}"#),
            (r#"{"resume":"a"}"#, r#"{"seed":2,"prompt":"b"}"#),
            ("{}", r#"{"seed":2,"prompt":"b"}"#),
        ] {
            assert_eq!(edited(before, edits()), after);
        }
    }
}
