//! Reads an OpenAI stream from another engine, and makes one answer of it and what the client already has.
//!
//! A stream that starts over is compared with the transcript, and only what is new goes on. A chunk keeps every field
//! that we do not know, and loses those that we asked for ourselves.

mod choice;
mod endings;
mod fields;

use std::collections::BTreeMap;

use choice::{Progress, Verdict};
pub use endings::{Chunk, WarmUp, Whole, aborted, read_event, read_in_place_of_stream};
use lastword_protocol::sse;
use serde_json::value::RawValue;

use super::{
    Decoder, Garbled, Item, Response, Token,
    json::{Object, UNEXPECTED},
};
use crate::resume::{
    Digest,
    transcript::{Origin, Record, Transcript, Writer},
};

#[derive(Clone, Copy, Default)]
pub struct Options {
    /// We asked for the token ids, and the client did not.
    pub hides_ids: bool,
    /// The same for the reasoning.
    pub hides_reasoning: bool,
    /// Tokens that give no text wait for the next that does, so that a cut never falls inside a character.
    pub ends_on_text: bool,
    pub prompt: PromptCheck,
}

#[derive(Clone, Copy, Default)]
pub enum PromptCheck {
    /// A replay that matches is a true answer to its own prompt, even if a date in the template has changed.
    #[default]
    None,
    /// The tokens were given, so they prove nothing, and the prompt must be the first one.
    Same,
    /// The prompt must have this digest. It ends in this many tokens of the answer, which are not replayed.
    WithAnswer { digest: Digest, given: usize },
}

pub struct Chunks {
    options: Options,
    origin: Origin,
    writer: Writer,
    choices: BTreeMap<u32, Progress>,
    lacks_ids: bool,
    has_caught_up: bool,
    /// New tokens of one choice wait until every choice has caught up. The very last waits for `[DONE]`, and takes
    /// the tail into the resume string, so that no answer is replayed only for its usage.
    held: Vec<Token>,
    tail: Vec<String>,
    held_bytes: usize,
}

impl Chunks {
    pub fn new(transcript: Transcript, options: Options) -> Self {
        let has_caught_up = transcript.is_empty();
        let Transcript { origin, choices, lacks_ids, writer, .. } = transcript;
        let is_replayed = !matches!(options.prompt, PromptCheck::WithAnswer { .. });
        let choices = choices.into_iter().map(|(index, had)| (index, Progress::after(had, is_replayed))).collect();
        Self {
            options,
            origin,
            writer,
            choices,
            lacks_ids,
            has_caught_up,
            held: Vec::new(),
            tail: Vec::new(),
            held_bytes: 0,
        }
    }

    fn take_chunk(&mut self, mut chunk: Chunk, tokens: &mut Vec<Token>) -> Result<Item, Garbled> {
        let (mut records, mut shown, mut ends) = (Vec::new(), Vec::new(), Vec::new());
        let (mut count, mut prompt_tokens) = (0, None);
        for mut choice in std::mem::take(&mut chunk.choices) {
            let index = choice.get("index")?.unwrap_or(0);
            let progress = self.choices.entry(index).or_default();
            let prompt = chunk.prompt_ids(&choice)?;
            if !matches!(self.options.prompt, PromptCheck::WithAnswer { .. }) {
                prompt_tokens = prompt_tokens.or(prompt.as_ref().map(|ids| ids.len() as u32));
            }
            if !progress.check_prompt(index, prompt, self.options.prompt, &mut records) {
                return Ok(Item::Diverged);
            }
            match progress.take(index, &mut choice, self.options)? {
                Verdict::Diverged => return Ok(Item::Diverged),
                Verdict::NothingNew => {}
                Verdict::New { delta, lacks_ids, is_shown } => {
                    if lacks_ids && !self.lacks_ids {
                        self.lacks_ids = true;
                        records.push(Record::IdsMissing);
                    }
                    count += delta.ids.len() as u32 + u32::from(lacks_ids);
                    ends.push((index as usize, delta.finishes));
                    records.push(delta.into());
                    shown.extend(is_shown.then_some(choice));
                }
            }
        }
        if !records.is_empty() {
            let data = if shown.is_empty() { None } else { Some(self.write(chunk.fields, &shown)?) };
            let resume = self.writer.write(&self.origin, &records);
            self.held_bytes += resume.len() + data.as_ref().map_or(0, |data| data.len());
            self.held.push(Token { resume, data: data.map(Into::into), count, prompt_tokens, choices: ends });
        }
        self.has_caught_up = self.has_caught_up || !self.choices.values().any(|it| it.is_behind(self.lacks_ids));
        if self.held.is_empty() || !self.has_caught_up || self.is_finished() {
            return Ok(Item::CatchingUp);
        }
        self.release(tokens);
        Ok(Item::Nothing)
    }

    fn release(&mut self, tokens: &mut Vec<Token>) {
        tokens.append(&mut self.held);
        self.held_bytes = 0;
    }

    fn is_finished(&self) -> bool {
        !self.choices.is_empty() && self.choices.values().all(Progress::is_finished)
    }

    /// The chunk as the first upstream would have given it to this client.
    fn write(&mut self, mut fields: Object, choices: &[Object]) -> Result<String, Garbled> {
        for (name, first) in [("id", &mut self.origin.id), ("created", &mut self.origin.created)] {
            match (&first, fields.raw(name)) {
                (_, now) if !self.writer.has_begun() => *first = now.map(String::from),
                (Some(first), Some(now)) if first != now => {
                    fields.set(name, &RawValue::from_string(first.clone()).map_err(|_| UNEXPECTED)?);
                }
                _ => {}
            }
        }
        if self.options.hides_ids {
            fields.clear("prompt_token_ids");
        }
        if let (PromptCheck::WithAnswer { given, .. }, Some(usage)) = (self.options.prompt, fields.get("usage")?) {
            fields.set("usage", &count_as_output(usage, given)?);
        }
        if fields.0.contains_key("choices") {
            fields.set("choices", &choices);
        }
        Ok(serde_json::to_string(&fields).expect("it was read as JSON"))
    }
}

impl Decoder for Chunks {
    fn decode(&mut self, event: sse::Event, tokens: &mut Vec<Token>) -> Result<Item, Garbled> {
        match read_event(event)? {
            Ok(chunk) if chunk.choices.is_empty() => {
                let data = self.write(chunk.fields, &[])?;
                self.tail.push(data.clone());
                Ok(Item::Tail(data.into()))
            }
            Ok(chunk) => self.take_chunk(chunk, tokens),
            Err(Item::Done) if self.ends_well(tokens) => Ok(Item::Done),
            Err(Item::Done) => Err(Garbled("the stream ended before its answer did")),
            Err(item) => Ok(item),
        }
    }

    fn read_whole(&mut self, response: Response) -> Result<Item, Garbled> {
        read_in_place_of_stream(response)
    }

    fn ends_well(&mut self, tokens: &mut Vec<Token>) -> bool {
        if !self.is_finished() {
            return false;
        }
        let end = self.writer.write(&self.origin, &[Record::End(std::mem::take(&mut self.tail))]);
        match self.held.last_mut() {
            Some(last) => last.resume += &end,
            None => self.held.push(Token { resume: end, ..Token::default() }),
        }
        self.release(tokens);
        true
    }

    fn has_caught_up(&self) -> bool {
        self.has_caught_up
    }

    fn held_bytes(&self) -> usize {
        self.held_bytes
    }
}

/// Moves the tokens that were sent as prompt to where they belong.
fn count_as_output(mut usage: Object, given: usize) -> Result<Object, Garbled> {
    let prompt = usage.get::<usize>("prompt_tokens")?.unwrap_or(0).saturating_sub(given);
    let output = usage.get::<usize>("completion_tokens")?.unwrap_or(0).saturating_add(given);
    usage.set("prompt_tokens", &prompt);
    usage.set("completion_tokens", &output);
    if let Some(mut details) = usage.get::<Object>("prompt_tokens_details")?
        && let Some(cached) = details.get::<usize>("cached_tokens")?
    {
        details.set("cached_tokens", &cached.min(prompt));
        usage.set("prompt_tokens_details", &details);
    }
    Ok(usage)
}
