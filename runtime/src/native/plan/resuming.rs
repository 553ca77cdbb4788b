//! Ties a resume string to its request and model, and replays it. The string is the client's, so nothing in it is
//! trusted.

use std::collections::BTreeMap;

use jiff::{Timestamp, civil::DateTime, tz::Offset};
use lastword_protocol::Logprobs;
use serde_json::Value;
use sha2::{Digest as _, Sha256};

use super::prompts;
use crate::{
    answer::{Failure, code},
    base::resume::{
        CALLS_GIVEN, Digest, Head, INCIDENTAL, OTHER_REQUEST, PROMPT_SCORE, Reader, TokenRecord, Unreadable, digest,
    },
    native::{
        Route,
        actors::generation::Piece,
        model::Model,
        text::Answer,
        writer::{Writer, shapes::raw},
    },
};

/// The head of a request's string, or a new one.
pub fn open<'a>(
    resume: Option<&'a str>,
    request: Digest,
    model: &Model,
    allows_new_weights: bool,
) -> Result<(Head, Option<Reader<'a>>), Failure> {
    let Some(text) = resume.map(str::trim).filter(|text| !text.is_empty()) else {
        let now = jiff::Zoned::now();
        let (created, utc_offset) = (now.timestamp().as_second(), now.offset().seconds());
        let (seed, id) = rand::random();
        return Ok((Head { model: model.fingerprint, request, seed, id, created, utc_offset }, None));
    };
    let (head, reader) = Reader::open(text)?;
    if head.model != model.fingerprint && !allows_new_weights {
        let message = "resume is from a model with other weights, tokenizer or template";
        return Err(Failure::new(code::MODEL_MISMATCH, message).about("resume"));
    }
    if head.request != request {
        return Err(refuse(OTHER_REQUEST));
    }
    Ok((head, Some(reader)))
}

/// The time that the first replica gave the template, so that a date in the prompt stays what it was.
pub fn local_time(head: &Head) -> Result<DateTime, Failure> {
    let time = || {
        Ok::<_, jiff::Error>(Offset::from_seconds(head.utc_offset)?.to_datetime(Timestamp::from_second(head.created)?))
    };
    time().map_err(|_| Unreadable::Damaged.into())
}

/// Brings the answers and the writer to where the string left them.
pub fn replay(
    mut reader: Reader<'_>,
    answers: &mut [Answer],
    writer: &mut Writer,
    model: &Model,
) -> Result<(), Failure> {
    let mut scores = BTreeMap::<usize, Vec<Logprobs>>::new();
    while let Some(TokenRecord { choice, token, delivered, logprobs }) = reader.entry()? {
        if let Some(choice) = choice.checked_sub(CALLS_GIVEN).filter(|choice| *choice < answers.len()) {
            writer.recall_calls_given(choice);
            continue;
        }
        if let Some(choice) = choice.checked_sub(PROMPT_SCORE).filter(|choice| *choice < answers.len()) {
            let (chosen, top) = logprobs.ok_or(Unreadable::Damaged)?;
            scores.entry(choice).or_default().push(Logprobs { chosen, rank: delivered as u32, top });
            continue;
        }
        let answer = answers.get_mut(choice).filter(|answer| answer.finish().is_none());
        let answer = answer.ok_or_else(|| refuse("resume holds more tokens than this request allows"))?;
        prompts::check_ids("resume", &[token], model)?;
        if answer.tokens().is_empty() && !writer.recall_scores(choice, scores.remove(&choice).unwrap_or_default()) {
            return Err(Unreadable::Damaged.into());
        }
        let logprobs = logprobs.zip(answer.sampling().logprobs).map(|((chosen, mut top), wanted)| {
            top.truncate(wanted);
            // An answer's ranks are neither kept nor shown.
            Logprobs { chosen, rank: 0, top }
        });
        writer.recall(Piece::pushed(answer, choice, token, logprobs), delivered);
    }
    writer.resume(reader.into_trail());
    Ok(())
}

/// The same however the fields are ordered, and with or without null ones. Order within them can change the prompt.
pub fn identity(route: Route, json: &Value) -> Digest {
    let matters = |(name, value): &(&String, &Value)| !value.is_null() && !INCIDENTAL.contains(&name.as_str());
    let fields: BTreeMap<_, _> = json.as_object().into_iter().flatten().filter(matters).collect();
    let streamed = [u8::from(json["stream"] == true)];
    digest(Sha256::new_with_prefix(route.into_str()).chain_update(streamed).chain_update(raw(&fields).get()))
}

fn refuse(message: impl ToString) -> Failure {
    Failure::new(code::INVALID_RESUME, message).about("resume")
}

impl From<Unreadable> for Failure {
    fn from(fault: Unreadable) -> Self {
        match fault {
            Unreadable::OtherEngine => Self::new(code::MODEL_MISMATCH, fault).about("resume"),
            _ => refuse(fault),
        }
    }
}
