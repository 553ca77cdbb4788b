//! Reads an OpenAI stream from another engine, and makes one answer of it and what the client already has.
//!
//! What a stream repeats is compared with the transcript, and only what is new goes on. A chunk keeps every field that
//! we do not know, and loses those that we asked for ourselves.

mod assembly;
mod choice;
mod endings;
mod fields;
mod leg;
mod lookahead;
mod prompt;
mod stencil;

use std::collections::BTreeMap;

pub use assembly::Assembly;
use bytes::Bytes;
pub use choice::common_words;
use choice::{ChoiceState, Comparison};
pub use endings::{ParsedChunk, WarmUp, Whole, read_event, read_in_place_of_stream};
use lastword_protocol::sse;
pub use leg::{Check, Counts, Leg, Parser};
use lookahead::Lookahead;
use prompt::PromptIds;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};
use stencil::{Stencil, Stenciled};

use super::{
    Decoded, Decoder, DecoderState, Garbled, Increment, Piece, Response,
    json::{Object, UNEXPECTED},
    outline::Summary,
};
use crate::{
    answer::Chunk,
    base::resume::{
        Digest,
        transcript::{Entry, Origin, Records, Transcript},
    },
};

/// Where chunks are seldom alike, as with several choices, only one in so many is made a stencil.
const MISFITS: u32 = 8;

#[derive(Clone, Copy, Default)]
pub struct Options {
    /// We asked for the token ids, and the client did not.
    pub hides_ids: bool,
    /// The same for the reasoning.
    pub hides_reasoning: bool,
    /// A chunk with no text waits for the next that has some. A continuation may draw such tokens again, so a client
    /// that sees tokens must not have them yet.
    pub ends_on_text: bool,
    /// How many the request asks for.
    pub choices: u32,
    pub is_typed: bool,
    pub prompt: PromptCheck,
}

#[derive(Clone, Copy, Default)]
pub enum PromptCheck {
    /// A replay that matches is a true answer to its own prompt, even if a date in the template has changed.
    #[default]
    None,
    /// The tokens were given, so they prove nothing, and the prompt must be the first one.
    Same,
    /// The prompt ends in a part of the answer. It has this digest, if the engine tells its ids.
    Extended(Option<Digest>),
}

pub struct Chunks {
    options: Options,
    origin: Origin,
    /// The origin has been given out.
    has_begun: bool,
    choices: BTreeMap<u32, ChoiceState>,
    lacks_ids: bool,
    has_caught_up: bool,
    has_summary: bool,
    /// New tokens of one choice wait until every choice has caught up. The very last waits for `[DONE]`, and takes
    /// the tail into the resume string, so that no answer is replayed only for its usage.
    held: Vec<Increment>,
    tail: Vec<String>,
    held_bytes: usize,
    /// The latest chunk with choices, if its finish reason was empty.
    blank: Option<Bytes>,
    lookahead: Option<Lookahead>,
    extras: Option<Box<Extras>>,
    /// Of the last event, if it was an ordinary token.
    stencil: Option<Stencil>,
    /// Events that have been read in full since one last fitted a stencil.
    misfits: u32,
}

/// What only a leg or an assembled answer needs. A plain stream keeps none of its text.
#[derive(Default)]
struct Extras {
    transcript: Transcript,
    text_bytes: usize,
    leg: Option<Leg>,
    leg_has_ended: bool,
    assembly: Option<Assembly>,
    is_assembled: bool,
}

impl Chunks {
    /// For a stream that begins at the answer's start.
    pub fn new(transcript: Transcript, options: Options) -> Self {
        let has_caught_up = transcript.is_empty();
        let Transcript { origin, choices, lacks_ids, has_begun, .. } = transcript;
        Self {
            options,
            origin,
            has_begun,
            choices: choices.into_iter().map(|(index, had)| (index, ChoiceState::after(had))).collect(),
            lacks_ids,
            has_caught_up,
            has_summary: false,
            held: Vec::new(),
            tail: Vec::new(),
            held_bytes: 0,
            blank: None,
            lookahead: None,
            extras: None,
            stencil: None,
            misfits: 0,
        }
    }

    pub fn for_leg(transcript: Transcript, options: Options, mut leg: Leg) -> Self {
        let (had, repeats) = (transcript.choices.get(&leg.index), std::mem::take(&mut leg.repeats));
        let progress = had.map(|had| ChoiceState::in_leg(repeats, had.part)).unwrap_or_default();
        leg.lacks_role = had.is_none();
        let options = Options { prompt: PromptCheck::Extended(leg.prompt), ..options };
        let mut chunks = Self::new(transcript.clone(), options).keeping(transcript);
        (chunks.choices, chunks.has_caught_up) = (BTreeMap::from([(leg.index, progress)]), false);
        chunks.extras.get_or_insert_default().leg = Some(leg);
        chunks
    }

    /// Keeps this transcript up to date, for `take_transcript` or `assembling`.
    pub fn keeping(mut self, transcript: Transcript) -> Self {
        self.extras.get_or_insert_default().transcript = transcript;
        self
    }

    pub fn looking_ahead(self) -> Self {
        Self { lookahead: Some(Lookahead::default()), ..self }
    }

    /// The client gets no chunk, and this blank response at the end, filled in.
    pub fn assembling(mut self, blank: &Value) -> Self {
        self.extras.get_or_insert_default().assembly = Some(Assembly::new(blank));
        self
    }

    /// At `[DONE]`, if another stream is to follow this one. `None` if this one has not ended as it should.
    pub fn take_transcript(&mut self, tokens: &mut Vec<Increment>) -> Option<Transcript> {
        let has_ended = self.is_finished() || self.extras.as_ref()?.leg_has_ended;
        let transcript = self.extras.take_if(|_| has_ended)?.transcript;
        self.has_caught_up = true;
        self.release(tokens);
        Some(Transcript { origin: self.origin.clone(), has_begun: self.has_begun, ..transcript })
    }

    pub fn may_pause(&self) -> bool {
        self.leg().is_some_and(|leg| leg.parser.is_some())
    }

    fn leg(&self) -> Option<&Leg> {
        self.extras.as_ref()?.leg.as_ref()
    }

    /// Whether the stream has ended, and has not finished its choice.
    pub fn has_paused(&self) -> bool {
        self.extras.as_ref().is_some_and(|it| it.leg_has_ended) && !self.is_finished()
    }

    fn take(&mut self, mut chunk: ParsedChunk, tokens: &mut Vec<Increment>) -> Result<Decoded, Garbled> {
        if let Some(Extras { leg: Some(leg), leg_has_ended, .. }) = self.extras.as_deref_mut() {
            *leg_has_ended |= leg.adapt(&mut chunk)?;
        }
        if !chunk.choices.is_empty() {
            self.blank = chunk.blank.take();
            return self.take_choices(chunk, tokens);
        }
        self.restore(&mut chunk.fields)?;
        if self.is_assembling() {
            return Ok(self.assemble(Some(&chunk)).unwrap_or(Decoded::Nothing));
        }
        self.tail.push(chunk.json());
        Ok(tail(chunk.fields.read(), chunk.into_chunk(self.options.is_typed)))
    }

    fn take_choices(&mut self, mut chunk: ParsedChunk, tokens: &mut Vec<Increment>) -> Result<Decoded, Garbled> {
        let (mut records, mut shown, mut ends) = (Vec::new(), Vec::new(), Vec::new());
        let (mut count, mut prompt_tokens, mut has_text, mut is_cut_off) = (0, None, false, false);
        for mut choice in std::mem::take(&mut chunk.choices) {
            let index = choice.get("index")?.unwrap_or(0);
            let progress = self.choices.entry(index).or_default();
            let prompt = chunk.prompt_ids(&choice)?;
            if !matches!(self.options.prompt, PromptCheck::Extended(_)) {
                prompt_tokens = prompt_tokens.or(prompt.map(|ids| ids.count));
            }
            if !progress.check_prompt(index, prompt.map(|ids| ids.digest), self.options.prompt, &mut records) {
                return Ok(Decoded::diverged());
            }
            is_cut_off = choice.raw("finish_reason") == Some(r#""length""#);
            match progress.take(index, &mut choice, self.options)? {
                Comparison::Diverged => return Ok(Decoded::diverged()),
                Comparison::NothingNew => {}
                Comparison::New { delta, lacks_ids, is_shown } => {
                    if lacks_ids && !self.lacks_ids {
                        self.lacks_ids = true;
                        records.push(Entry::IdsMissing);
                    }
                    count += delta.ids.len() as u32 + u32::from(lacks_ids);
                    has_text |= !delta.texts.is_empty() || delta.ids.is_empty() || delta.finishes;
                    ends.push((index as usize, delta.finishes));
                    // The last tokens may give no text, and then only the limit tells that they were drawn.
                    let is_uncounted = self.lacks_ids || delta.ids.is_empty();
                    records.push(delta.into());
                    if is_cut_off && is_uncounted && self.options.choices > 1 {
                        records.push(Entry::CutOff(index));
                    }
                    shown.extend(is_shown.then_some(choice));
                }
            }
        }
        if !records.is_empty() {
            let mut shown = Some(ParsedChunk { choices: shown, ..chunk }).filter(|it| !it.choices.is_empty());
            shown.as_mut().map_or(Ok(()), |it| self.restore(&mut it.fields))?;
            let is_finished = self.is_finished();
            if let Some(extras) = &mut self.extras
                && !extras.note(&mut records, is_finished.then_some(!is_cut_off))
            {
                return Ok(Decoded::diverged());
            }
            if let Some(whole) = self.assemble(shown.as_ref()) {
                return Ok(whole);
            }
            let mut increment = Increment { count, prompt_tokens, choices: ends, ..Increment::default() };
            if let Some(shown) = shown.filter(|_| !self.is_assembling()) {
                let is_first = !std::mem::replace(&mut self.has_summary, true);
                increment.summary = is_first.then(|| shown.fields.read()).flatten();
                self.held_bytes += shown.size();
                let Some(chunk) = shown.into_chunk(self.options.is_typed) else {
                    return Ok(Decoded::error_event(Chunk::not_a_chat()));
                };
                increment.chunk = Some(chunk);
            }
            increment.resume = Piece::Records(self.records_of(&records));
            self.held_bytes += increment.resume.len();
            self.held.push(increment);
        }
        let is_held = self.leg().is_some_and(|leg| leg.is_held);
        let is_behind = is_held || self.choices.values().any(|it| it.is_behind(self.lacks_ids));
        self.has_caught_up = self.has_caught_up || !is_behind;
        let awaits_text = self.options.ends_on_text && !has_text;
        if self.held.is_empty() || !self.has_caught_up || awaits_text || self.is_finished() {
            return Ok(Decoded::CatchingUp);
        }
        self.release(tokens);
        Ok(Decoded::Nothing)
    }

    fn is_assembling(&self) -> bool {
        self.extras.as_ref().is_some_and(|it| it.assembly.is_some())
    }

    /// Once the answer is finished, takes a chunk into the whole response. That is ready with the usage.
    ///
    /// The resume string never gets the end of such an answer, because it does not hold the finish reason.
    fn assemble(&mut self, chunk: Option<&ParsedChunk>) -> Option<Decoded> {
        let is_finished = self.is_finished();
        let Extras { assembly, transcript, is_assembled, .. } = self.extras.as_deref_mut().filter(|_| is_finished)?;
        let assembly = assembly.as_mut()?;
        // Not `json!`, which would panic at a number that is out of range.
        let mut members = chunk.and_then(|it| serde_json::to_value(&it.fields).ok()).unwrap_or(json!({}));
        members["choices"] = chunk.and_then(|it| serde_json::to_value(&it.choices).ok()).unwrap_or_default();
        assembly.take(&members);
        let Some(choice) = transcript.choices.get(&0).filter(|_| members["usage"].is_object()) else {
            return Some(Decoded::CatchingUp);
        };
        *is_assembled = true;
        let whole = assembly.finish(choice);
        let chunk = match self.options.is_typed {
            true => Deserialize::deserialize(whole).ok().map(Chunk::Typed),
            false => Some(Chunk::Json(whole.to_string().into())),
        };
        Some(tail(Deserialize::deserialize(whole).ok(), chunk))
    }

    fn take_done(&mut self, tokens: &mut Vec<Increment>) -> Result<Decoded, Garbled> {
        // Some engines never give any but an empty finish reason, and their clients go by `[DONE]`.
        let gives_none = !self.choices.values().any(ChoiceState::is_finished) && self.extras.is_none();
        if let Some(blank) = self.blank.take().filter(|_| gives_none) {
            for index in self.choices.keys().copied().collect::<Vec<_>>() {
                if let failed @ Decoded::Failed(..) =
                    self.take_choices(ParsedChunk::stop_like(&blank, index)?, tokens)?
                {
                    return Ok(failed);
                }
            }
        }
        if self.end(tokens) { Ok(Decoded::Done) } else { Err(Garbled("the stream ended before its answer did")) }
    }

    /// At the stream's end. An engine that ignores `n` gives fewer choices, but leaves no gap among them.
    fn end(&mut self, tokens: &mut Vec<Increment>) -> bool {
        let has_gap = self.leg().is_none() && !self.choices.keys().copied().eq(0..self.choices.len() as u32);
        if !self.is_finished() || (has_gap && self.options.choices > 1) {
            return false;
        }
        self.has_caught_up = true;
        if self.is_assembling() {
            return self.extras.as_ref().is_some_and(|it| it.is_assembled);
        }
        let end = Entry::End(std::mem::take(&mut self.tail));
        if let Some(Increment { resume: Piece::Records(records), .. }) = self.held.last_mut() {
            records.push(&end);
        } else {
            let resume = Piece::Records(self.records_of(&[end]));
            self.held.push(Increment { resume, ..Increment::default() });
        }
        self.release(tokens);
        true
    }

    fn records_of(&mut self, entries: &[Entry]) -> Records {
        let is_first = !std::mem::replace(&mut self.has_begun, true);
        Records::new(is_first.then_some(&self.origin), entries)
    }

    /// For an event that has become this increment and no other. Any like it would then be treated alike.
    fn stencil_of(&self, given: &[u8], increment: &Increment) -> Option<Stencil> {
        let Piece::Records(records) = &increment.resume else { return None };
        let delta = records.only_delta()?;
        let is_steady = self.choices.get(&delta.choice)?.is_steady() && self.lookahead.is_none() && !self.may_pause();
        let shown = match &increment.chunk {
            Some(Chunk::Json(json)) => Some(&json[..]),
            None if self.is_assembling() => None,
            _ => return None,
        };
        is_steady.then(|| Stencil::of(given, &delta, shown))?
    }

    fn release(&mut self, tokens: &mut Vec<Increment>) {
        tokens.append(&mut self.held);
        self.held_bytes = 0;
    }

    fn is_finished(&self) -> bool {
        !self.choices.is_empty() && self.choices.values().all(ChoiceState::is_finished)
    }

    /// Makes the chunk what the first upstream would have given this client.
    fn restore(&mut self, fields: &mut Object) -> Result<(), Garbled> {
        for (name, first) in [("id", &mut self.origin.id), ("created", &mut self.origin.created)] {
            match (&first, fields.raw(name)) {
                (_, now) if !self.has_begun => *first = now.map(String::from),
                (Some(first), Some(now)) if first != now => {
                    fields.set(name, &RawValue::from_string(first.clone()).map_err(|_| UNEXPECTED)?);
                }
                _ => {}
            }
        }
        if self.options.hides_ids || matches!(self.options.prompt, PromptCheck::Extended(_)) {
            fields.clear("prompt_token_ids");
        }
        Ok(())
    }
}

fn tail(summary: Option<Box<Summary>>, chunk: Option<Chunk>) -> Decoded {
    match chunk {
        Some(_) => Decoded::Tail(Increment { summary, ..Increment::of(chunk) }),
        None => Decoded::error_event(Chunk::not_a_chat()),
    }
}

impl Extras {
    /// Takes in a chunk's records, and returns whether the answer is still valid. `is_whole` comes with its finish.
    fn note(&mut self, records: &mut Vec<Entry>, is_whole: Option<bool>) -> bool {
        if let Some(leg) = &mut self.leg
            && let Some(kept) = leg.kept_ids.take()
        {
            records.insert(0, Entry::Retract(leg.index, kept));
        }
        records.iter().for_each(|record| self.transcript.apply(record.clone()));
        let choices = self.transcript.choices.values();
        self.text_bytes = choices.map(|it| 4 * it.ids.len() + it.texts.values().map(String::len).sum::<usize>()).sum();
        match (&self.leg, is_whole) {
            (Some(Leg { check: Some(check), index, .. }), Some(is_whole)) => {
                check(&self.transcript.choices[index], is_whole)
            }
            _ => true,
        }
    }
}

impl Decoder for Chunks {
    fn decode(&mut self, event: sse::Event, tokens: &mut Vec<Increment>) -> Result<Decoded, Garbled> {
        (self.stencil, self.misfits) = (None, self.misfits.wrapping_add(1));
        let is_worth_a_stencil = self.misfits < MISFITS || self.misfits.is_multiple_of(MISFITS);
        let given = event.get("data").filter(|_| is_worth_a_stencil && self.held.is_empty());
        let read = if self.options.hides_ids { endings::read_event_without_prompt } else { read_event };
        let chunk = match read(event)? {
            Ok(chunk) => chunk,
            Err(Decoded::Done) => return self.take_done(tokens),
            Err(item) => return Ok(item),
        };
        let Some(lookahead) = self.lookahead.as_mut().filter(|_| !chunk.choices.is_empty()) else {
            let before = tokens.len();
            let item = self.take(chunk, tokens)?;
            if let (Some(given), [increment]) = (given, &tokens[before..]) {
                self.stencil = self.stencil_of(&given, increment);
            }
            return Ok(item);
        };
        let mut item = Decoded::CatchingUp;
        for chunk in lookahead.pass(chunk)? {
            item = self.take(chunk, tokens)?;
            if matches!(item, Decoded::Failed(..)) {
                break;
            }
        }
        Ok(item)
    }

    fn skim(&mut self, bytes: &[u8], tokens: &mut Vec<Increment>) -> usize {
        let mut taken = 0;
        while let Some(Stenciled { length, delta, shown }) =
            self.stencil.as_ref().and_then(|it| it.read(&bytes[taken..]))
        {
            let (count, entry) = (delta.ids.len().max(1) as u32, Entry::from(delta));
            let resume = Piece::Records(Records::new(None, std::slice::from_ref(&entry)));
            if let Some(extras) = &mut self.extras {
                extras.note(&mut vec![entry], None);
            }
            tokens.push(Increment { resume, count, ..Increment::of(shown.map(Chunk::Json)) });
            (taken, self.misfits) = (taken + length, 0);
        }
        taken
    }

    fn read_whole(&mut self, response: Response) -> Result<Decoded, Garbled> {
        read_in_place_of_stream(response)
    }

    /// Only `[DONE]` says that a choice which has not begun is not still to come.
    fn ends_well(&mut self, tokens: &mut Vec<Increment>) -> bool {
        (self.leg().is_some() || self.choices.len() >= self.options.choices as usize) && self.end(tokens)
    }

    fn state(&self) -> DecoderState {
        let ahead = self.lookahead.as_ref().map_or(0, Lookahead::held_bytes);
        let held_bytes = self.held_bytes + ahead + self.extras.as_ref().map_or(0, |it| it.text_bytes);
        DecoderState { is_behind: !self.has_caught_up, held_bytes, ..DecoderState::default() }
    }
}

#[cfg(test)]
mod tests;
