//! `lastword serve` and `lastword wrap`, which speak the resume protocol.

use crate::relay::upstream::is_unavailable;
use std::{collections::BTreeSet, sync::Arc};

use lastword_policy::route::{CallKind, Probe, Protocol, Purpose, Rank};
use lastword_protocol::sse;
use reqwest::StatusCode;
use serde::{Deserialize, de::IgnoredAny};

use crate::{
    base::resume::{self, Follower},
    relay::upstream::{
        Asked, CANNOT_CONTINUE, Call, Checkpoint, Decoder, Finding, Garbled, Hints, Item, Kind, Pages, Profile,
        Promise, Request, Response, Token, Trial, Unread, Way, Ways,
        checkpoint::note_choices,
        json::{self, text},
    },
};

/// The last three are the standard's, and a proxy may add them.
const FIELDS: [&str; 6] = ["data", resume::FIELD, resume::STATUS_FIELD, "event", "id", "retry"];

pub struct Lastword;

#[derive(Deserialize)]
struct Readiness {
    model: String,
    #[serde(default)]
    names: Vec<String>,
    load: usize,
    capacity: usize,
    #[serde(default)]
    steps: u64,
    /// The rest come from `wrap`.
    engine: Option<String>,
    promise: Option<String>,
    passed: Option<Ways>,
}

#[derive(Deserialize)]
struct Failure {
    error: Code,
}

#[derive(Deserialize)]
struct Code {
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
    generates: bool,
    /// `wrap` answers 200 after a few seconds, even while its engine is still catching up.
    awaits_replay: bool,
}

impl Kind for Lastword {
    fn examine(&self, pages: &Pages, _: &Hints) -> Result<Option<Finding>, Unread> {
        let page = pages.get("/health/ready")?;
        if let Some(Readiness { model, names, load, capacity, steps, engine, promise, passed }) = page.json() {
            let passed = if engine.is_some() { passed.unwrap_or_default() } else { [Way::Output].into() };
            let named = |name: String| Promise::ALL.into_iter().find(|it| it.name() == name).unwrap_or(Promise::Drain);
            let profile = Profile {
                protocol: if engine.is_some() { Protocol::Wrapped } else { Protocol::Native },
                engine: engine.map_or("lastword".into(), |engine| format!("{engine:.40} (wrapped)")),
                promise: promise.map_or(Promise::Continue, named),
                model: model.into(),
                names,
                // `wrap` finds its own engine's hangs.
                hides_tokens: !passed.contains(&Way::Output),
                claims: passed.clone(),
                trial: Trial { passed, ..Trial::default() },
                ..Profile::default()
            };
            return Ok(Some(Finding::ready(profile, load, capacity, steps)));
        }
        Ok(Some(Finding::unready(match code(&page.body).as_deref() {
            Some("draining" | "shutting_down") => Probe::Leaving,
            Some("no_worker") => Probe::NoWorker,
            Some("loading") => Probe::Loading,
            _ if is_unavailable(page.status) => Probe::Unreachable,
            _ => return Ok(None),
        })))
    }

    fn request(&self, server: &Profile, call: &Arc<Call>, from: &Checkpoint, purpose: Purpose) -> Asked {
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
            needs_data: answers && (from.is_empty() || !call.streamed),
            has_tail: false,
            generates: call.kind == CallKind::Generation,
            awaits_replay: answers && !server.may(Way::Output) && !from.is_empty(),
        };
        Ok(Request { path: None, headers, body: call.body.with_resume(&from.resume()), decoder: Box::new(events) })
    }
}

impl Decoder for Events {
    fn read_whole(&mut self, response: Response) -> Result<Item, Garbled> {
        let (status, is_json) = (response.status, json::parse::<IgnoredAny>(&response.body).is_ok());
        match status.as_u16() {
            // It has tried its engine several times, so rounds until the hold timeout would be in vain.
            500 if is_json && self.awaits_replay && !is_diverged(&response) => Ok(Item::Interrupted(response)),
            400.. if is_json => Ok(error(response)),
            400.. => Ok(Item::ForeignError(status)),
            200..300 if is_json && !self.generates => Ok(Item::Response(response)),
            _ => Err(Garbled("the response is neither an answer nor an error")),
        }
    }

    fn has_caught_up(&self) -> bool {
        !self.awaits_replay
    }

    fn decode(&mut self, event: sse::Event, tokens: &mut Vec<Token>) -> Result<Item, Garbled> {
        // A client would pass over such a field, but it may be a damaged `data`.
        if !event.fields.iter().all(|(name, _)| FIELDS.iter().any(|known| name == known)) {
            return Err(Garbled("an event has an unknown field"));
        }
        match (event.get(resume::STATUS_FIELD), event.get(resume::FIELD), event.get("data")) {
            (Some(status), _, Some(body)) => match StatusCode::from_bytes(&status) {
                Ok(StatusCode::SERVICE_UNAVAILABLE) => Ok(Item::HandedBack),
                Ok(status) if status.as_u16() >= 400 && json::parse::<Chunk>(&body)?.error.is_some() => {
                    Ok(error(Response::json(status, body)))
                }
                _ => Err(Garbled("an event has a status and is no error")),
            },
            (Some(_), _, None) => Err(Garbled("an event has a status and is no error")),
            (None, Some(_), _) if self.has_tail => Err(Garbled("an event lacks its part of the resume string")),
            (None, Some(piece), data) => {
                let resume = text(&piece)?.to_owned();
                self.follower.follow(&resume).map_err(|_| Garbled("an event is missing, repeated or damaged"))?;
                let choices = data.as_ref().map_or(Ok(Vec::new()), |data| self.take_chunk(data))?;
                self.awaits_replay = false;
                tokens.push(Token { resume, data, count: 1, prompt_tokens: None, choices });
                Ok(Item::Nothing)
            }
            (None, None, Some(data)) if data == "[DONE]" => {
                self.awaits_replay = false;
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
        let chunk: Chunk = json::parse(data)?;
        if chunk.error.is_some() {
            return Err(Garbled("an error has no status"));
        }
        let choices: Vec<_> = chunk.choices.iter().map(|it| (it.index, it.finish_reason.is_some())).collect();
        note_choices(&mut self.unfinished, &choices);
        self.needs_data = false;
        Ok(choices)
    }
}

/// Whether a server of ours has turned the call away before it could run.
pub fn is_not_admitted(response: &Response) -> bool {
    response.status == StatusCode::SERVICE_UNAVAILABLE
        && matches!(code(&response.body).as_deref(), Some("loading" | "no_worker" | "admission_closed"))
}

fn code(body: &[u8]) -> Option<String> {
    Some(serde_json::from_slice::<Failure>(body).ok()?.error.code)
}

fn error(response: Response) -> Item {
    if is_diverged(&response) { Item::Diverged } else { Item::Response(response) }
}

fn is_diverged(response: &Response) -> bool {
    code(&response.body).as_deref() == Some(CANNOT_CONTINUE)
}
