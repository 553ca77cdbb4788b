//! `lastword serve` and `lastword wrap`, which speak the resume protocol.

use std::collections::BTreeSet;

use lastword_policy::route::{CallKind, Capabilities, Probe, Purpose, Rank, ResponseEnd};
use lastword_protocol::sse;
use reqwest::{StatusCode, header::HeaderMap};
use serde::de::IgnoredAny;

use super::vllm;
use crate::{
    answer::{Chunk, Failure, code},
    base::resume::{self, ChecksumVerifier},
    http::probes::Readiness,
    relay::upstream::{
        Call, Checkpoint, Decoded, Decoder, DecoderState, Finding, Garbled, Hints, Increment, Kind, Pages, Piece,
        Profile, Promise, Request, Response, Trial, Unread, Way,
        checkpoint::note_choices,
        continuation::Continuer,
        is_unavailable,
        json::{self, text},
        models,
        outline::{Outline, Summary},
    },
};

/// The last three are the standard's, and a proxy may add them.
const FIELDS: [&str; 6] = ["data", resume::FIELD, resume::STATUS_FIELD, "event", "id", "retry"];

pub struct Lastword;

struct ResumeDecoder {
    verifier: ChecksumVerifier,
    /// Choices that must finish before `[DONE]`.
    unfinished: BTreeSet<usize>,
    /// Whether `[DONE]` must have data before it. A resumed stream may have nothing left to say.
    needs_data: bool,
    has_tail: bool,
    has_summary: bool,
    /// If so, the answer must come as events.
    generates: bool,
    is_pool: bool,
    /// `wrap` answers 200 after a few seconds, even while its engine is still catching up.
    awaits_replay: bool,
}

impl Kind for Lastword {
    fn examine(&self, pages: &Pages, _: &Hints) -> Result<Option<Finding>, Unread> {
        let page = pages.get("/health/ready")?;
        if let Some(readiness) = page.json() {
            return Ok(Some(finding_of(readiness)));
        }
        let error = Failure::of_upstream(page.status.as_u16(), HeaderMap::new(), page.body.clone());
        if error.is(code::TRIAL_FAILED) {
            return Ok(Some(Finding { failed_trial: Some(error.message), ..Finding::unready(Probe::NoWorker) }));
        }
        Ok(Some(Finding::unready(if error.is(code::DRAINING) || error.is(code::SHUTTING_DOWN) {
            Probe::Leaving
        } else if error.is(code::NO_WORKER) {
            Probe::NoWorker
        } else if error.is(code::LOADING) {
            Probe::Loading
        } else if is_unavailable(page.status) {
            Probe::Unreachable
        } else {
            return Ok(None);
        })))
    }

    fn examine_pool(&self, pages: &Pages, _: &Hints) -> Result<Option<Finding>, Unread> {
        let Some(greeting) = pages.greeting() else { return Ok(None) };
        // An earlier release answers a greeting as any request.
        let is_earlier = greeting.headers.contains_key(resume::MODEL_HEADER);
        let readiness = if is_earlier { pages.get("/health/ready")?.json() } else { greeting.json() };
        let Some(readiness) = readiness else { return Ok(None) };
        let is_there = pages.get(models::PATH)?.status.is_success();
        Ok(Some(if is_there {
            finding_of(Readiness { paused: false, ..readiness })
        } else {
            Finding::unready(Probe::Unclear)
        }))
    }

    fn canaries(&self, _: &Profile, _: Option<&str>) -> Vec<(&'static str, String)> {
        Vec::new()
    }
}

impl Continuer for Lastword {}

fn finding_of(readiness: Readiness) -> Finding {
    let Readiness { model, label, trial, names, load, capacity, steps, engine, promise, passed, paused, .. } =
        readiness;
    // A `wrap` that lists none is sure only to replay.
    let passed = if engine.is_some() { passed.unwrap_or_default() } else { [Way::Output].into() };
    let is_serve = engine.is_none();
    let profile = Profile {
        capabilities: Capabilities {
            is_supervised: true,
            owns_tokens: is_serve,
            tells_capacity: is_serve,
            is_pool: false,
        },
        has_our_routes: is_serve,
        takes_any_name: engine.as_ref().is_some_and(|engine| engine != vllm::NAME),
        engine: engine.map_or("lastword".into(), |engine| format!("{engine:.40} (wrapped)")),
        promise: promise.unwrap_or(Promise::Continue),
        model: model.into(),
        label,
        report: trial.map(Into::into),
        names,
        // `wrap` finds its own engine's hangs.
        hides_tokens: !passed.contains(&Way::Output),
        claims: passed.clone(),
        trial: Trial { passed, ..Trial::default() },
        ..Profile::default()
    };
    Finding::ready(profile, load, capacity, steps).paused_if(paused)
}

pub fn request(server: &Profile, call: &Call, from: &Checkpoint, purpose: Purpose) -> Request {
    // A router holds back all of a response whose request asks for no stream, so events would be of no use.
    let (is_pool, is_whole) = (server.capabilities.is_pool, server.capabilities.is_pool && !call.streamed);
    let accepted = if is_whole { "application/json" } else { "text/event-stream" };
    let mut headers = vec![(resume::HEADER, "1"), ("accept", accepted), ("content-type", "application/json")];
    match purpose {
        Purpose::WarmUp => headers.push((resume::MOVE_HEADER, resume::WARM_UP)),
        Purpose::Answer(Rank::Begun) => headers.push((resume::MOVE_HEADER, resume::BEGUN)),
        Purpose::Answer(Rank::New) => {}
    }
    headers.extend(from.allows_new_weights.then_some((resume::NEW_WEIGHTS_HEADER, "1")));
    let (answers, (resume, verifier)) = (purpose != Purpose::WarmUp, from.resume(call));
    let events = ResumeDecoder {
        verifier,
        unfinished: if answers { from.unfinished.clone() } else { BTreeSet::new() },
        needs_data: answers && (from.is_empty() || !call.streamed),
        has_tail: false,
        has_summary: false,
        generates: call.kind == CallKind::Resumable && !is_whole,
        is_pool,
        awaits_replay: answers && !server.may(Way::Output) && !from.is_empty(),
    };
    Request { path: None, headers, body: call.body.with_resume(&resume), decoder: Box::new(events) }
}

impl Decoder for ResumeDecoder {
    fn read_whole(&mut self, response: Response) -> Result<Decoded, Garbled> {
        let (status, is_json) = (response.status, json::parse::<IgnoredAny>(&response.body).is_ok());
        match status.as_u16() {
            // It has tried its engine several times, so rounds until the hold timeout would be in vain.
            500 if is_json && self.awaits_replay => Ok(or_diverged(response.failed(ResponseEnd::Interrupted))),
            400.. if is_json => Ok(or_diverged(response.refused())),
            400.. => Ok(Decoded::proxy_error(status)),
            200..300 if is_json && !self.generates => Ok(Decoded::Whole(response)),
            _ => Err(Garbled("the response is neither an answer nor an error")),
        }
    }

    fn state(&self) -> DecoderState {
        DecoderState { is_behind: self.awaits_replay, ..DecoderState::default() }
    }

    fn decode(&mut self, event: sse::Event, tokens: &mut Vec<Increment>) -> Result<Decoded, Garbled> {
        // A client would pass over such a field, but it may be a damaged `data`.
        if !event.fields.iter().all(|(name, _)| FIELDS.iter().any(|known| name == known)) {
            return Err(Garbled("an event has an unknown field"));
        }
        match (event.get(resume::STATUS_FIELD), event.get(resume::FIELD), event.get("data")) {
            (Some(status), _, Some(body)) => match StatusCode::from_bytes(&status) {
                Ok(StatusCode::SERVICE_UNAVAILABLE) => Ok(Decoded::lost(ResponseEnd::HandedBack)),
                Ok(status) if status.as_u16() >= 400 && json::parse::<Outline>(&body)?.error.is_some() => {
                    Ok(or_diverged(Decoded::error_event(Failure::of_upstream(status.as_u16(), HeaderMap::new(), body))))
                }
                _ => Err(Garbled("an event has a status and is no error")),
            },
            (Some(_), _, None) => Err(Garbled("an event has a status and is no error")),
            (None, Some(_), _) if self.has_tail => Err(Garbled("an event lacks its part of the resume string")),
            (None, Some(piece), data) => {
                let resume = text(&piece)?.to_owned();
                self.verifier.follow(&resume).map_err(|_| Garbled("an event is missing, repeated or damaged"))?;
                let choices = data.as_ref().map_or(Ok(Vec::new()), |data| self.take_chunk(data))?;
                self.awaits_replay = false;
                let first = data.as_ref().filter(|_| !std::mem::replace(&mut self.has_summary, true));
                let (summary, chunk) = (first.and_then(|json| Summary::of_json(json)), data.map(Chunk::Json));
                let resume = Piece::Text(resume, self.verifier);
                tokens.push(Increment { resume, chunk, count: 1, prompt_tokens: None, summary, choices });
                Ok(Decoded::Nothing)
            }
            (None, None, Some(data)) if data == "[DONE]" => {
                self.awaits_replay = false;
                let is_whole = self.unfinished.is_empty() && !self.needs_data;
                if is_whole { Ok(Decoded::Done) } else { Err(Garbled("the stream ended before its answer did")) }
            }
            // smg writes this where a pod's stream breaks off.
            (None, None, Some(data)) if self.is_pool && json::parse::<Outline>(&data)?.error.is_some() => {
                Ok(Decoded::lost(ResponseEnd::Broken))
            }
            (None, None, Some(data)) => {
                self.take_chunk(&data)?;
                self.has_tail = true;
                Ok(Decoded::Tail(Increment::verbatim(data)))
            }
            (None, None, None) => Ok(Decoded::Nothing),
        }
    }
}

impl ResumeDecoder {
    fn take_chunk(&mut self, data: &[u8]) -> Result<Vec<(usize, bool)>, Garbled> {
        let chunk: Outline = json::parse(data)?;
        if chunk.error.is_some() {
            return Err(Garbled("an error has no status"));
        }
        let choices = chunk.choices.into_iter().flatten().map(|it| Some((it.index?, it.finish_reason.is_some())));
        let choices: Vec<_> = choices.collect::<Option<_>>().ok_or(json::UNEXPECTED)?;
        note_choices(&mut self.unfinished, &choices);
        self.needs_data = false;
        Ok(choices)
    }
}

/// Whether a server of ours has turned the call away before it could run.
pub fn is_not_admitted(failure: &Failure) -> bool {
    failure.status == 503
        && [code::LOADING, code::NO_WORKER, code::ADMISSION_CLOSED].into_iter().any(|it| failure.is(it))
}

fn or_diverged(error: Decoded) -> Decoded {
    if matches!(&error, Decoded::Failed(_, failure) if failure.is(code::CANNOT_CONTINUE)) {
        Decoded::diverged()
    } else {
        error
    }
}
