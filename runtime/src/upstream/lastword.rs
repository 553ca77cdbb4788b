//! A lastword server, which speaks the resume protocol.

use std::collections::BTreeSet;

use lastword_protocol::sse;
use reqwest::{StatusCode, header::HeaderMap};
use serde::{Deserialize, de::IgnoredAny};

use super::{Call, Checkpoint, Decoder, Garbled, Item, Kind, Outgoing, Response, Token};
use crate::{
    resume::{self, Follower},
    route::{Model, Probe, Purpose, Rank},
};

/// The last three are the standard's, and a proxy may add them.
const FIELDS: [&str; 6] = ["data", resume::FIELD, resume::STATUS_FIELD, "event", "id", "retry"];

pub struct Lastword;

#[derive(Deserialize)]
struct Readiness {
    #[serde(default)]
    model: String,
    #[serde(default)]
    load: usize,
    #[serde(default)]
    capacity: usize,
    #[serde(default)]
    steps: u64,
    error: Option<Failure>,
}

#[derive(Deserialize)]
struct Failure {
    code: String,
}

#[derive(Deserialize)]
struct Chunk {
    #[serde(default)]
    choices: Vec<Choice>,
    error: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Choice {
    index: usize,
    finish_reason: Option<IgnoredAny>,
}

struct Events {
    follower: Follower,
    /// Choices that must finish before `[DONE]`.
    unfinished: BTreeSet<usize>,
    /// Whether `[DONE]` must have data before it. A resumed stream may have nothing left to say.
    needs_data: bool,
    has_tail: bool,
}

impl Kind for Lastword {
    fn probe_path(&self) -> &'static str {
        "/health/ready"
    }

    fn read_probe(&self, status: StatusCode, body: &[u8]) -> Probe {
        match serde_json::from_slice(body) {
            Ok(Readiness { model, load, capacity, steps, error: None }) if status.is_success() => {
                Probe::Ready { model: model.into(), load, capacity, steps }
            }
            Ok(Readiness { error: Some(Failure { code }), .. }) => match code.as_str() {
                "draining" | "shutting_down" => Probe::Leaving,
                "no_worker" => Probe::NoWorker,
                "loading" => Probe::Loading,
                _ => Probe::Unclear,
            },
            _ if super::is_unavailable(status) => Probe::Unreachable,
            _ => Probe::Unclear,
        }
    }

    fn request(&self, call: &Call, from: &Checkpoint, purpose: Purpose) -> (Outgoing, Box<dyn Decoder>) {
        let mut headers =
            vec![(resume::HEADER, "1"), ("accept", "text/event-stream"), ("content-type", "application/json")];
        match purpose {
            Purpose::WarmUp => headers.push((resume::MOVE_HEADER, resume::WARM_UP)),
            Purpose::Answer(Rank::Begun) => headers.push((resume::MOVE_HEADER, resume::BEGUN)),
            Purpose::Answer(Rank::New) => {}
        }
        let answers = purpose != Purpose::WarmUp;
        let events = Events {
            follower: from.follower,
            unfinished: if answers { from.unfinished.clone() } else { BTreeSet::new() },
            needs_data: answers && (from.resume.is_empty() || !call.streamed),
            has_tail: false,
        };
        (Outgoing { headers, body: call.body.as_ref().map(|body| body.with_resume(&from.resume)) }, Box::new(events))
    }

    fn model(&self, headers: &HeaderMap) -> Option<Model> {
        Some(headers.get(resume::MODEL_HEADER)?.to_str().ok()?.into())
    }
}

impl Decoder for Events {
    fn decode(&mut self, event: sse::Event) -> Result<Item, Garbled> {
        // A client would pass over such a field, but it may be a damaged `data`.
        if !event.fields.iter().all(|(name, _)| FIELDS.iter().any(|known| name == known)) {
            return Err(Garbled("an event has an unknown field"));
        }
        match (event.get(resume::STATUS_FIELD), event.get(resume::FIELD), event.get("data")) {
            (Some(status), _, Some(body)) => match StatusCode::from_bytes(&status) {
                Ok(StatusCode::SERVICE_UNAVAILABLE) => Ok(Item::HandedBack),
                Ok(status) if status.as_u16() >= 400 && parse(&body)?.error.is_some() => {
                    Ok(Item::Error(Response { status, body }))
                }
                _ => Err(Garbled("an event has a status and is no error")),
            },
            (Some(_), _, None) => Err(Garbled("an event has a status and is no error")),
            (None, Some(_), _) if self.has_tail => Err(Garbled("an event lacks its part of the resume string")),
            (None, Some(piece), data) => {
                let resume = text(&piece)?.to_owned();
                self.follower.follow(&resume).map_err(|_| Garbled("an event is missing, repeated or damaged"))?;
                let choices = data.as_ref().map_or(Ok(Vec::new()), |data| self.take_chunk(data))?;
                Ok(Item::Token(Token { resume, data, choices }))
            }
            (None, None, Some(data)) if data == "[DONE]" => {
                let is_whole = self.unfinished.is_empty() && !self.needs_data;
                if is_whole { Ok(Item::Done) } else { Err(Garbled("the stream ended before its answer did")) }
            }
            (None, None, Some(data)) => {
                self.take_chunk(&data)?;
                self.has_tail = true;
                Ok(Item::Tail(data))
            }
            (None, None, None) => Ok(Item::Nothing),
        }
    }
}

impl Events {
    fn take_chunk(&mut self, data: &[u8]) -> Result<Vec<(usize, bool)>, Garbled> {
        let chunk = parse(data)?;
        if chunk.error.is_some() {
            return Err(Garbled("an error has no status"));
        }
        let choices: Vec<_> = chunk.choices.iter().map(|it| (it.index, it.finish_reason.is_some())).collect();
        super::note_choices(&mut self.unfinished, &choices);
        self.needs_data = false;
        Ok(choices)
    }
}

/// As text first, because serde does not check the strings that it passes over.
fn parse(data: &[u8]) -> Result<Chunk, Garbled> {
    serde_json::from_str(text(data)?).map_err(|_| Garbled("an event is not the JSON that was expected"))
}

fn text(bytes: &[u8]) -> Result<&str, Garbled> {
    str::from_utf8(bytes).map_err(|_| Garbled("an event is not UTF-8"))
}
