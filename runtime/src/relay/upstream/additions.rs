//! The fields that we add to a client's request. If an engine refuses one, the request is sent again without it.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use lastword_policy::route::ResponseEnd;
use lastword_protocol::sse;
use parking_lot::Mutex;
use tracing::warn;

use super::{Decoded, Decoder, DecoderState, Garbled, Increment, Response, continuation::Continuation};
use crate::answer::{Failure, code};

pub type Names = BTreeSet<&'static str>;

/// What makes a stream of a whole response.
pub const STREAMING: [&str; 2] = ["stream", "stream_options"];
/// The refusal may have been of one odd request, so the field is then tried again.
const REMEMBERED: Duration = Duration::from_secs(600);

/// What a server has done with each field. One request that it has taken outweighs any that it has refused, so that no
/// client can turn a field off for all.
#[derive(Default)]
pub struct Additions(Mutex<BTreeMap<&'static str, Verdict>>);

#[derive(PartialEq)]
enum Verdict {
    Taken,
    Refused(Instant),
}

/// Reads the response to a request that has added fields, or had them.
pub struct Added<D> {
    decoder: D,
    /// Until the server has taken the request.
    trying: Option<Box<(Names, Continuation)>>,
}

impl Additions {
    pub fn refused(&self) -> Names {
        let mut known = self.0.lock();
        known.retain(|_, verdict| !matches!(verdict, Verdict::Refused(at) if at.elapsed() > REMEMBERED));
        known.iter().filter(|(_, verdict)| **verdict != Verdict::Taken).map(|(name, _)| *name).collect()
    }

    fn note(&self, taken: &Names, left_out: &Names) {
        let mut known = self.0.lock();
        known.extend(taken.iter().map(|name| (*name, Verdict::Taken)));
        for field in left_out {
            known.entry(field).or_insert_with(|| {
                warn!(field, "An engine refuses a field that lastword adds, so fewer of its answers can be continued");
                Verdict::Refused(Instant::now())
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
            _ if failure.is(code::CONTEXT_LENGTH_EXCEEDED) => Names::new(),
            ResponseEnd::ErrorStatus(400 | 422) | ResponseEnd::ErrorEvent(400 | 422) if named.is_empty() => {
                let known = self.0.lock();
                let untried = added.iter().copied().filter(|name| known.get(name) != Some(&Verdict::Taken));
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

    fn judge(&mut self, item: Decoded, has_tokens: bool, is_in_stream: bool) -> Decoded {
        let Some(trying) = self.trying.take_if(|_| has_tokens || !matches!(item, Decoded::Nothing)) else {
            return item;
        };
        let (mut added, mut answer) = *trying;
        let Decoded::Failed(end, failure) = item else {
            answer.additions.note(&added, &answer.left_out);
            return item;
        };
        // A stream has been accepted for this attempt, so only a stream can follow.
        answer.has_streamed |= is_in_stream;
        added.retain(|name| !(answer.has_streamed && STREAMING.contains(name)));
        let suspects = answer.additions.suspects(&added, end, &failure);
        match end {
            _ if !suspects.is_empty() => {}
            ResponseEnd::ErrorStatus(_) if answer.has_streamed => return Decoded::error_event(*failure),
            _ => return Decoded::Failed(end, failure),
        }
        answer.left_out.extend(suspects);
        Decoded::Instead(answer.start())
    }
}

impl<D: Decoder> Decoder for Added<D> {
    fn decode(&mut self, event: sse::Event, tokens: &mut Vec<Increment>) -> Result<Decoded, Garbled> {
        let item = self.decoder.decode(event, tokens)?;
        Ok(self.judge(item, !tokens.is_empty(), true))
    }

    fn read_whole(&mut self, response: Response) -> Result<Decoded, Garbled> {
        let item = self.decoder.read_whole(response)?;
        Ok(self.judge(item, false, false))
    }

    fn skim(&mut self, bytes: &[u8], tokens: &mut Vec<Increment>) -> usize {
        self.decoder.skim(bytes, tokens)
    }

    fn ends_well(&mut self, tokens: &mut Vec<Increment>) -> bool {
        self.decoder.ends_well(tokens)
    }

    fn state(&self) -> DecoderState {
        self.decoder.state()
    }
}
