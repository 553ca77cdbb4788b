//! Reads what the client has so far, and makes sure that it is of this request and this server's model.

use lastword_policy::route::Model;
use reqwest::StatusCode;

use crate::{
    base::resume::{
        self, Unreadable,
        transcript::{Origin, Transcript},
    },
    relay::upstream::{Call, Checkpoint, Needless, Profile, Response},
};

pub fn open(server: &Profile, call: &Call, from: &Checkpoint) -> Result<Transcript, Needless> {
    let adapter = call.traits.model.as_ref().and_then(|name| server.adapters.get(name));
    let digest = |model: &Model| resume::digest_of(&(&**model, adapter));
    if from.is_empty() {
        // 31 bits, since llama-server takes -1 for "none", and vLLM adds each choice's index.
        let seed = rand::random::<u32>() >> 1;
        let origin = Origin { model: digest(&server.model), request: call.traits.digest, seed, ..Origin::default() };
        return Ok(Transcript { origin, ..Transcript::default() });
    }
    let mismatch = |cause: String| Needless::from(Response::error(StatusCode::CONFLICT, "model_mismatch", cause));
    let invalid = |cause: String| Needless::from(Response::error(StatusCode::BAD_REQUEST, "invalid_resume", cause));
    let models = [digest(&server.model), digest(&server.listed_model)];
    match Transcript::read(&from.resume()) {
        Err(fault @ Unreadable::OtherEngine) => Err(mismatch(fault.to_string())),
        Err(fault) => Err(invalid(fault.to_string())),
        Ok(it) if !models.contains(&it.origin.model) => Err(mismatch("resume is from another model".into())),
        Ok(it) if it.origin.request != call.traits.digest => Err(invalid(resume::OTHER_REQUEST.into())),
        Ok(Transcript { end: Some(tail), .. }) => Err(Needless::Finished(tail)),
        Ok(it) => Ok(it),
    }
}
