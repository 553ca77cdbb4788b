//! Any OpenAI-compatible server, such as SGLang or llama-server. An answer is replayed with its seed, and compared.

use std::sync::Arc;

use reqwest::StatusCode;
use serde_json::json;

use super::{
    Asked, Call, Checkpoint, Finding, Hints, Kind, Needless, Pages, Profile, Promise, Request, Response, Unread,
    call::Edits,
    chunks::{Chunks, Options, WarmUp, Whole},
    http,
    models::{self, Models},
};
use crate::{
    pod::ASSUMED_PLACES,
    resume::{
        self, Unreadable,
        transcript::{Origin, Transcript},
    },
    route::{Probe, Purpose},
};

pub struct OpenAi;

impl Kind for OpenAi {
    fn examine(&self, pages: &Pages, hints: &Hints) -> Result<Option<Finding>, Unread> {
        let Some(models) = Models::read(pages.get(models::PATH)?) else { return Ok(None) };
        let (engine, paths): (_, &[_]) = match models.owner.as_deref() {
            Some("llamacpp") => ("llama-server", &["/health"]),
            // Older releases of SGLang lack the first.
            Some("sglang") => ("sglang", &["/ready", "/health"]),
            _ => ("openai", &["/ready", "/health"]),
        };
        let mut own_path = models::PATH;
        for path in paths {
            if !pages.get(path)?.status.is_client_error() {
                own_path = path;
                break;
            }
        }
        Ok(Some(if http::is_ready(pages, hints, own_path)? {
            Finding::ready(models.profile(engine, Promise::Replay, &hints.model_version), 0, ASSUMED_PLACES, 0)
        } else {
            Finding::unready(Probe::Loading)
        }))
    }

    fn request(&self, server: &Profile, call: &Arc<Call>, from: &Checkpoint, purpose: Purpose) -> Asked {
        let transcript = open(server, call, from)?;
        let edits = seeded(call, &transcript);
        if purpose == Purpose::WarmUp {
            return warm_up_for_replay(call, &transcript, edits);
        }
        if !call.streamed {
            return Ok(request(call, edits, Whole));
        }
        Ok(request(call, edits, Chunks::new(transcript, Options::default())))
    }

    fn canaries(&self, model: Option<&str>) -> Vec<(&'static str, String)> {
        let mut body = json!({"prompt": "a", "max_tokens": 1});
        if let Some(model) = model {
            body["model"] = model.into();
        }
        vec![("/v1/completions", body.to_string())]
    }
}

/// What the client has so far, once it is sure to be of this request and this server's model.
pub fn open(server: &Profile, call: &Call, from: &Checkpoint) -> Result<Transcript, Needless> {
    let adapter = call.traits.model.as_ref().and_then(|name| server.adapters.get(name));
    let model = resume::digest_of(&(&*server.model, adapter));
    // Nothing is ever delivered of an answer that is not streamed.
    if from.is_empty() || !call.streamed {
        // 31 bits, since llama-server takes -1 for "none", and vLLM adds each choice's index.
        let origin =
            Origin { model, request: call.traits.digest, seed: rand::random::<u32>() >> 1, ..Origin::default() };
        return Ok(Transcript { origin, ..Transcript::default() });
    }
    let mismatch = |cause: String| Needless::from(Response::error(StatusCode::CONFLICT, "model_mismatch", cause));
    let invalid = |cause: String| Needless::from(Response::error(StatusCode::BAD_REQUEST, "invalid_resume", cause));
    match Transcript::read(&from.resume()) {
        Err(fault @ Unreadable::OtherEngine) => Err(mismatch(fault.to_string())),
        Err(fault) => Err(invalid(fault.to_string())),
        Ok(it) if it.origin.model != model => Err(mismatch("resume is from another model".into())),
        Ok(it) if it.origin.request != call.traits.digest => Err(invalid(resume::OTHER_REQUEST.into())),
        Ok(Transcript { end: Some(tail), .. }) => Err(Needless::Finished(tail)),
        Ok(it) => Ok(it),
    }
}

/// A stream that is sampled can be replayed only with a seed.
pub fn seeded(call: &Call, transcript: &Transcript) -> Edits {
    if call.streamed && call.traits.needs_seed { vec![("seed", transcript.origin.seed.into())] } else { Vec::new() }
}

/// A replay may differ, and the answer is then lost. So one that has begun stays where it is for as long as it can.
pub fn warm_up_for_replay(call: &Call, transcript: &Transcript, mut edits: Edits) -> Asked {
    if !transcript.is_empty() {
        let cause = "this answer can only be replayed here, so it is not moved by plan";
        return Err(Response::error(StatusCode::TOO_MANY_REQUESTS, "no_planned_move", cause).into());
    }
    edits.extend(call.traits.limit_to(1));
    Ok(request(call, edits, WarmUp))
}

pub fn request(call: &Call, edits: Edits, decoder: impl super::Decoder + 'static) -> Request {
    // `curl -d` sends another type, which vLLM would refuse.
    let headers = vec![("content-type", "application/json")];
    Request { path: None, headers, body: call.body.for_another_engine(edits), decoder: Box::new(decoder) }
}
