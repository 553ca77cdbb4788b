//! How far an answer has been delivered.
//!
//! Most answers never move, and most that do stay in this process. So another engine's records are kept as they are,
//! and become a resume string only if one has to leave. That string needs a digest of the whole request.

use std::{
    collections::BTreeSet,
    sync::{Arc, OnceLock},
};

use super::{Call, Increment};
use crate::base::resume::{
    ChecksumVerifier, Digest, Reader, Unreadable,
    transcript::{Origin, Records, Transcript},
    weights::Weights,
};

const PAGE_BYTES: usize = 1024;

/// What a checkpoint grows by.
#[derive(Default)]
pub enum Piece {
    #[default]
    Nothing,
    /// A part of the resume string, and the checksum after it.
    Text(String, ChecksumVerifier),
    Records(Records),
}

#[derive(Default)]
pub struct Checkpoint {
    /// The resume string as far as it has been written. It starts as the client's own if it sent one.
    text: Pages,
    /// At the end of that text.
    verifier: ChecksumVerifier,
    /// What follows it.
    origin: Option<Box<Origin>>,
    entries: Pages,
    /// Of the whole string, were it written.
    length: usize,
    /// Choices of which the client has a part.
    pub(super) unfinished: BTreeSet<usize>,
    /// Those of the upstream that began it, which may have been found only after the string's start was written.
    pub author: Option<Arc<OnceLock<Weights>>>,
    pub allows_new_weights: bool,
}

/// One buffer that doubles would cost twice as much, in spare room and in the holes that it leaves.
#[derive(Default)]
struct Pages {
    full: Vec<Vec<u8>>,
    last: Vec<u8>,
}

impl Piece {
    pub fn len(&self) -> usize {
        match self {
            Self::Nothing => 0,
            Self::Text(text, _) => text.len(),
            Self::Records(records) => records.text_len(),
        }
    }

    /// For an answer's first piece, if its stream has told which weights gave it.
    pub fn stamp(&mut self, files: Digest) {
        if let Self::Records(Records { origin: Some(origin), .. }) = self {
            origin.weights = Some(Weights { files: Some(files), signature: None }.into());
        }
    }

    pub fn into_text(self) -> String {
        if let Self::Text(text, _) = self { text } else { String::new() }
    }
}

impl Checkpoint {
    pub fn new(resume: String) -> Self {
        let mut verifier = ChecksumVerifier::default();
        // A damaged string is refused where it is read, with the cause.
        let _ = verifier.follow(&resume);
        let (length, text) = (resume.len(), Pages { full: Vec::new(), last: resume.into() });
        Self { length, text, verifier, ..Self::default() }
    }

    /// The string, and the checksum at its end.
    pub fn resume(&self, call: &Call) -> (String, ChecksumVerifier) {
        let mut verifier = self.verifier;
        let rest = verifier.write(self.origin.as_deref(), &self.entries.concat(), || call.digest());
        (self.written() + &rest, verifier)
    }

    fn written(&self) -> String {
        String::from_utf8(self.text.concat()).expect("it was made of strings")
    }

    /// `None` if it is from a string of another request.
    pub(super) fn transcript(&self, call: &Call) -> Result<Option<Transcript>, Unreadable> {
        let mut transcript = match &self.origin {
            Some(origin) => Transcript { origin: Origin::clone(origin), has_begun: true, ..Transcript::default() },
            None => Transcript::read(&self.written())?,
        };
        transcript.apply_all(&self.entries.concat());
        Ok(Some(transcript).filter(|it| self.origin.is_some() || it.origin.request == call.digest()))
    }

    /// Whether a client's string is whole, and holds a part of an answer to this request. Only our own engine can tell
    /// which request a string of its own is for, and it refuses one of another.
    pub fn has_begun(&self, call: &Call) -> bool {
        let text = self.written();
        let has_token = |(_, mut reader): (_, Reader)| reader.entry().is_ok_and(|entry| entry.is_some());
        let is_ours =
            matches!(self.verifier, ChecksumVerifier::Checking(_)) && Reader::open(&text).is_ok_and(has_token);
        is_ours || self.transcript(call).is_ok_and(|it| it.is_some_and(|it| !it.is_empty()))
    }

    /// As far as its start says.
    pub fn weights(&self, call: &Call) -> Option<Weights> {
        self.transcript(call).ok()??.origin.weights.map(|it| *it)
    }

    pub fn len(&self) -> usize {
        self.length
    }

    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// Makes text of a piece, for a client that gets the string as it grows.
    pub fn write(&mut self, piece: &mut Piece, call: &Call) {
        match piece {
            Piece::Nothing => {}
            Piece::Text(_, after) => self.verifier = *after,
            Piece::Records(Records { origin, entries, .. }) => {
                let text = self.verifier.write(origin.as_deref(), entries, || call.digest());
                *piece = Piece::Text(text, self.verifier);
            }
        }
    }

    pub fn advance(&mut self, token: &Increment, call: &Call) {
        match &token.resume {
            Piece::Nothing => {}
            Piece::Text(text, after) => {
                // The answer has moved to a server of ours, which was given these as text.
                let (origin, entries) = (self.origin.take(), std::mem::take(&mut self.entries).concat());
                self.text.push(self.verifier.write(origin.as_deref(), &entries, || call.digest()).as_bytes());
                self.text.push(text.as_bytes());
                self.verifier = *after;
            }
            Piece::Records(records) => {
                self.origin = self.origin.take().or_else(|| records.origin.clone());
                self.entries.push(&records.entries);
            }
        }
        self.length += token.resume.len();
        note_choices(&mut self.unfinished, &token.choices);
    }

    /// Keeps only what `write` needs.
    pub fn forget(&mut self) {
        *self = Self { verifier: self.verifier, ..Self::default() };
    }
}

impl Pages {
    fn push(&mut self, bytes: &[u8]) {
        if self.last.capacity() - self.last.len() < bytes.len() {
            let full = std::mem::replace(&mut self.last, Vec::with_capacity(PAGE_BYTES.max(bytes.len())));
            self.full.extend(Some(full).filter(|page| !page.is_empty()));
        }
        self.last.extend_from_slice(bytes);
    }

    fn concat(&self) -> Vec<u8> {
        let mut whole = self.full.concat();
        whole.extend_from_slice(&self.last);
        whole
    }
}

pub(super) fn note_choices(unfinished: &mut BTreeSet<usize>, choices: &[(usize, bool)]) {
    for &(index, finishes) in choices {
        if finishes {
            unfinished.remove(&index);
        } else {
            unfinished.insert(index);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::base::resume::transcript::Entry;

    #[test]
    fn the_string_is_the_same_whenever_it_is_written() {
        let (call, origin) = (Call::of("/v1/completions", &json!({"prompt": "a"})), Origin::default());
        let increment = |at: usize| {
            let entry = Entry::Text(at as u32, "a".repeat(if at == 700 { 3 * PAGE_BYTES } else { at % 40 }));
            let resume = Piece::Records(Records::new((at == 0).then_some(&origin), &[entry]));
            Increment { resume, ..Increment::default() }
        };
        let (mut at_once, mut late, mut moved) = <(Checkpoint, Checkpoint, Checkpoint)>::default();
        let mut given = String::new();
        for at in 0..3000 {
            let (records, mut text) = (increment(at), increment(at));
            at_once.write(&mut text.resume, &call);
            at_once.advance(&text, &call);
            late.advance(&records, &call);
            // Between a bare engine and one under `wrap`.
            moved.advance(if at / 500 % 2 == 0 { &records } else { &text }, &call);
            given += &text.resume.into_text();
        }
        let read = Transcript::read(&given).unwrap();
        assert_eq!((read.origin.request, read.choices[&0].ids.len()), (call.digest(), 3000));
        for checkpoint in [at_once, late, moved] {
            assert_eq!((checkpoint.len(), &checkpoint.resume(&call).0), (given.len(), &given));
            assert_eq!(checkpoint.transcript(&call).unwrap().unwrap().choices, read.choices);
            let pages = checkpoint.text.full.iter().chain(&checkpoint.entries.full);
            assert!(pages.map(Vec::capacity).sum::<usize>() < given.len() * 21 / 20);
        }
    }
}
