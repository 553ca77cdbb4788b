//! How far an answer has been delivered.

use std::{
    collections::BTreeSet,
    sync::{Arc, OnceLock},
};

use super::Increment;
use crate::base::resume::{ChecksumVerifier, Digest, Reader, transcript::Transcript, weights::Weights};

const PAGE_BYTES: usize = 1024;

#[derive(Default)]
pub struct Checkpoint {
    /// The resume string, which starts as the client's own if it sent one. It is kept in pages, because one buffer that
    /// doubles costs twice as much, in spare room and in the holes that it leaves.
    pages: Vec<String>,
    length: usize,
    /// At the end of that string.
    pub(super) verifier: ChecksumVerifier,
    /// Choices of which the client has a part.
    pub(super) unfinished: BTreeSet<usize>,
    /// Those of the upstream that began it, which may have been found only after the string's start was written.
    pub author: Option<Arc<OnceLock<Weights>>>,
    pub allows_new_weights: bool,
}

impl Checkpoint {
    pub fn new(resume: String) -> Self {
        let mut verifier = ChecksumVerifier::default();
        // A damaged string is refused where it is read, with the cause.
        let _ = verifier.follow(&resume);
        Self { length: resume.len(), pages: vec![resume], verifier, ..Self::default() }
    }

    pub fn resume(&self) -> String {
        self.pages.concat()
    }

    /// Whether a client's string is whole, and holds a part of an answer to this request. Only our own engine can tell
    /// which request a string of its own is for, and it refuses one of another.
    pub fn has_begun(&self, request: Digest) -> bool {
        let text = self.resume();
        let has_token = |(_, mut reader): (_, Reader)| reader.entry().is_ok_and(|entry| entry.is_some());
        let is_ours =
            matches!(self.verifier, ChecksumVerifier::Checking(_)) && Reader::open(&text).is_ok_and(has_token);
        is_ours || Transcript::read(&text).is_ok_and(|it| it.origin.request == request && !it.is_empty())
    }

    pub fn len(&self) -> usize {
        self.length
    }

    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    pub fn advance(&mut self, token: &Increment) {
        let piece = token.resume.as_str();
        match self.pages.last_mut().filter(|page| page.capacity() - page.len() >= piece.len()) {
            Some(page) => page.push_str(piece),
            None => self.pages.push(String::with_capacity(PAGE_BYTES.max(piece.len())) + piece),
        }
        self.length += piece.len();
        // The decoder has already followed or written it from the same state.
        let _ = self.verifier.follow(&token.resume);
        note_choices(&mut self.unfinished, &token.choices);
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
    use super::*;

    #[test]
    fn a_long_string_comes_back_whole_and_wastes_little_room() {
        let (mut checkpoint, mut whole) = (Checkpoint::new("lw2".into()), String::from("lw2"));
        for size in (0..3000).map(|at| if at == 700 { 3 * PAGE_BYTES } else { at % 40 }) {
            let resume = format!(".{size}{}", "a".repeat(size));
            whole += &resume;
            checkpoint.advance(&Increment { resume, ..Increment::default() });
        }
        assert_eq!((checkpoint.len(), checkpoint.resume()), (whole.len(), whole));
        assert!(checkpoint.pages.iter().map(String::capacity).sum::<usize>() < checkpoint.len() * 21 / 20);
    }
}
