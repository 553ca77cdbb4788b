//! The fields that we add to a client's request. If an engine refuses one, the request is sent again without it.

use std::collections::{BTreeMap, BTreeSet};

use lastword_policy::route::ResponseEnd;
use lastword_protocol::sse;
use parking_lot::Mutex;
use tracing::warn;

use super::{Decoded, Decoder, DecoderState, Garbled, Increment, Response, continuation::Continuation};
use crate::answer::Failure;

pub type Names = BTreeSet<&'static str>;

/// Whether a server takes each field. One request that it has taken outweighs any that it has refused, so that no
/// client's odd request can turn a field off for all.
#[derive(Default)]
pub struct Additions(Mutex<BTreeMap<&'static str, bool>>);

/// Reads the response to a request that has added fields, or had them.
pub struct Added<D> {
    decoder: D,
    /// Until the server has taken the request.
    trying: Option<Box<(Names, Continuation)>>,
}

impl Additions {
    pub fn refused(&self) -> Names {
        self.0.lock().iter().filter(|(_, is_taken)| !**is_taken).map(|(name, _)| *name).collect()
    }

    fn note(&self, taken: &Names, left_out: &Names) {
        let mut known = self.0.lock();
        known.extend(taken.iter().map(|name| (*name, true)));
        for field in left_out {
            known.entry(field).or_insert_with(|| {
                warn!(field, "An engine refuses a field that lastword adds, so fewer of its answers can be continued");
                false
            });
        }
    }

    /// Which of the added fields may have caused a failure: those that it names, or else those never seen to work.
    fn suspects(&self, added: &Names, end: ResponseEnd, failure: &Failure) -> Names {
        let text = failure.original.as_ref().map_or(failure.message.as_bytes(), |original| &original.body);
        let text = String::from_utf8_lossy(text).to_lowercase();
        let words = text.split(|it: char| !it.is_alphanumeric() && it != '_');
        let named: Names = words.filter_map(|word| added.get(word).copied()).collect();
        match end {
            ResponseEnd::ErrorStatus(400 | 422) | ResponseEnd::ErrorEvent(400 | 422) if named.is_empty() => {
                let known = self.0.lock();
                let untried = added.iter().copied().filter(|name| known.get(name) != Some(&true));
                // One at a time, the likeliest first, so that as few as possible are lost.
                untried.max_by_key(|name| *name == "seed").into_iter().collect()
            }
            ResponseEnd::ErrorStatus(400 | 422) | ResponseEnd::ErrorEvent(400 | 422) | ResponseEnd::Interrupted => {
                named
            }
            _ => Names::new(),
        }
    }
}

impl<D: Decoder> Added<D> {
    pub fn new(decoder: D, added: Names, answer: Continuation) -> Self {
        let has_doubt = !added.is_empty() || !answer.left_out.is_empty();
        Self { decoder, trying: has_doubt.then(|| Box::new((added, answer))) }
    }

    fn judge(&mut self, item: Decoded, has_tokens: bool) -> Decoded {
        let Some(trying) = self.trying.take_if(|_| has_tokens || !matches!(item, Decoded::Nothing)) else {
            return item;
        };
        let (added, mut answer) = *trying;
        let Decoded::Failed(end, failure) = &item else {
            answer.additions.note(&added, &answer.left_out);
            return item;
        };
        let suspects = answer.additions.suspects(&added, *end, failure);
        if suspects.is_empty() {
            return item;
        }
        answer.left_out.extend(suspects);
        Decoded::Instead(answer.start())
    }
}

impl<D: Decoder> Decoder for Added<D> {
    fn decode(&mut self, event: sse::Event, tokens: &mut Vec<Increment>) -> Result<Decoded, Garbled> {
        let item = self.decoder.decode(event, tokens)?;
        Ok(self.judge(item, !tokens.is_empty()))
    }

    fn read_whole(&mut self, response: Response) -> Result<Decoded, Garbled> {
        let item = self.decoder.read_whole(response)?;
        Ok(self.judge(item, false))
    }

    fn ends_well(&mut self, tokens: &mut Vec<Increment>) -> bool {
        self.decoder.ends_well(tokens)
    }

    fn state(&self) -> DecoderState {
        self.decoder.state()
    }
}
