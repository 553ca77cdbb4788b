//! How far an answer has been delivered.

use std::collections::BTreeSet;

use super::Token;
use crate::resume::Follower;

#[derive(Default)]
pub struct Checkpoint {
    /// It starts as the client's own if it sent one, and otherwise empty.
    pub resume: String,
    /// At the end of that string.
    pub(super) follower: Follower,
    /// Choices of which the client has a part.
    pub(super) unfinished: BTreeSet<usize>,
}

impl Checkpoint {
    pub fn new(resume: String) -> Self {
        let mut follower = Follower::default();
        // A damaged string is refused where it is read, with the cause.
        let _ = follower.follow(&resume);
        Self { resume, follower, unfinished: BTreeSet::new() }
    }

    pub fn advance(&mut self, token: &Token) {
        self.resume += &token.resume;
        // The decoder has already followed or written it from the same state.
        let _ = self.follower.follow(&token.resume);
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
