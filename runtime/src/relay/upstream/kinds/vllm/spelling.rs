//! The text of a choice's ids, by the engine's own tokenizer, and where in it the client's text ends.

use std::collections::HashMap;

use crate::{base::resume::transcript::Mark, relay::upstream::continuation::Continuation};

/// So much of the client's text is enough to find its end.
const SOUGHT_BYTES: usize = 32;
/// A parser holds back no more than the start of a marker.
const MOST_HELD_BYTES: usize = 64;
/// Each length costs a request.
const MOST_LENGTHS: usize = 256;

pub struct Spelling {
    pub ids: Vec<u32>,
    known: HashMap<usize, String>,
}

impl Spelling {
    pub fn of(ids: &[u32]) -> Self {
        Self { ids: ids.into(), known: HashMap::from([(0, String::new())]) }
    }

    /// The text of the first so many ids.
    pub async fn up_to(&mut self, answer: &Continuation, count: usize) -> Option<String> {
        if !self.known.contains_key(&count) && self.known.len() < MOST_LENGTHS {
            self.known.insert(count, answer.detokenize(self.ids.get(..count)?).await?);
        }
        self.known.get(&count).cloned()
    }

    /// The most ids, up to `count`, that end on a whole character and pass the test.
    pub async fn back_from(
        &mut self,
        answer: &Continuation,
        count: usize,
        passes: impl Fn(&str) -> bool + Send,
    ) -> Option<(usize, String)> {
        for count in (0..=count).rev() {
            let text = self.up_to(answer, count).await?;
            if is_whole(&text) && passes(&text) {
                return Some((count, text));
            }
        }
        None
    }

    /// Where a text that the client has ends in that of the ids. It can be short of their end: vLLM holds back as
    /// many characters as its longest stop string has less one, and a parser holds back what may be a marker's start.
    pub async fn end_of(&mut self, answer: &Continuation, text: &str, mark: &Mark) -> Option<usize> {
        let (spelled, text) = (self.up_to(answer, mark.ids).await?, text.get(..mark.bytes.end)?);
        let held = answer.stops().iter().map(|stop| stop.chars().count().saturating_sub(1)).max().unwrap_or(0);
        let released = spelled.char_indices().map(|(at, _)| at).chain([spelled.len()]).rev().nth(held).unwrap_or(0);
        let sought = &text[text.floor_char_boundary(text.len().saturating_sub(SOUGHT_BYTES))..];
        // The ids may spell special tokens that the text lacks, so the less that is compared the better.
        if spelled[..released].ends_with(if held == 0 { &text[mark.bytes.start..] } else { sought }) {
            return Some(released);
        }
        let end = spelled.rfind(sought)? + sought.len();
        (end + MOST_HELD_BYTES >= released).then_some(end)
    }
}

pub fn is_whole(text: &str) -> bool {
    !text.ends_with(char::REPLACEMENT_CHARACTER)
}
