//! Decoders that turn a failure into a reply, so that the next way can be tried.

use lastword_policy::route::ResponseEnd;
use lastword_protocol::sse;

use crate::{
    base::resume::transcript::Transcript,
    relay::upstream::{
        Decoded, Decoder, DecoderState, Garbled, Increment, Response,
        chunks::{Chunks, WarmUp},
        dialogue::Reply,
    },
};

/// Passes a stream on. Its reply is the transcript if another stream is to follow, and `None` if it failed before it
/// had delivered anything.
pub struct Relaying {
    chunks: Chunks,
    ends_attempt: bool,
    has_delivered: bool,
    reply: Reply<Option<Transcript>>,
}

pub struct Warming {
    ends_attempt: bool,
    reply: Reply<Option<()>>,
}

impl Relaying {
    pub fn new(chunks: Chunks, ends_attempt: bool, reply: Reply<Option<Transcript>>) -> Self {
        Self { chunks, ends_attempt, has_delivered: false, reply }
    }

    fn or_fall_back(&mut self, item: Result<Decoded, Garbled>) -> Result<Decoded, Garbled> {
        self.reply.note_fault_if(matches!(item, Ok(Decoded::Failed(ResponseEnd::Interrupted, _))));
        if !self.has_delivered && has_failed(&item) { Ok(self.reply.give(None)) } else { item }
    }
}

impl Decoder for Relaying {
    fn decode(&mut self, event: sse::Event, tokens: &mut Vec<Increment>) -> Result<Decoded, Garbled> {
        let is_done = event.get("data").is_some_and(|data| data.trim_ascii() == b"[DONE]");
        if is_done
            && (!self.ends_attempt || self.chunks.has_paused())
            && let Some(transcript) = self.chunks.take_transcript(tokens)
        {
            return Ok(self.reply.give(Some(transcript)));
        }
        let item = self.chunks.decode(event, tokens);
        self.has_delivered |= !tokens.is_empty();
        self.or_fall_back(item)
    }

    fn read_whole(&mut self, response: Response) -> Result<Decoded, Garbled> {
        let item = self.chunks.read_whole(response);
        self.or_fall_back(item)
    }

    fn skim(&mut self, bytes: &[u8], tokens: &mut Vec<Increment>) -> usize {
        self.chunks.skim(bytes, tokens)
    }

    fn ends_well(&mut self, tokens: &mut Vec<Increment>) -> bool {
        self.ends_attempt && self.chunks.ends_well(tokens)
    }

    fn state(&self) -> DecoderState {
        let is_final = self.has_delivered && self.ends_attempt && !self.chunks.may_pause();
        DecoderState { is_final, ..self.chunks.state() }
    }
}

impl Warming {
    pub fn new(reply: Reply<Option<()>>, is_trial: bool) -> Self {
        Self { ends_attempt: !is_trial, reply }
    }

    fn conclude(&mut self, item: Result<Decoded, Garbled>) -> Result<Decoded, Garbled> {
        match item {
            Ok(Decoded::Done) if !self.ends_attempt => Ok(self.reply.give(Some(()))),
            item if has_failed(&item) => Ok(self.reply.give(None)),
            item => item,
        }
    }
}

impl Decoder for Warming {
    fn decode(&mut self, event: sse::Event, tokens: &mut Vec<Increment>) -> Result<Decoded, Garbled> {
        self.conclude(WarmUp.decode(event, tokens))
    }

    fn read_whole(&mut self, response: Response) -> Result<Decoded, Garbled> {
        self.conclude(WarmUp.read_whole(response))
    }
}

/// A dying server fails every way in turn, and the last one's error is then judged as any other. A full one has closed
/// no way.
fn has_failed(item: &Result<Decoded, Garbled>) -> bool {
    match item {
        Ok(Decoded::Failed(ResponseEnd::ErrorStatus(429) | ResponseEnd::ErrorEvent(429), _)) => false,
        Ok(Decoded::Failed(..)) | Err(_) => true,
        Ok(_) => false,
    }
}
