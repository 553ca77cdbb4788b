//! Reads what the client has so far, and makes sure that it is of this request and this server's model.

use lastword_policy::route::Model;

use crate::{
    answer::{Failure, code},
    base::resume::{
        self, Unreadable,
        transcript::{Origin, Transcript},
    },
    relay::upstream::{Call, Checkpoint, KnownWeights, Profile},
};

pub fn open(server: &Profile, weights: &KnownWeights, call: &Call, from: &Checkpoint) -> Result<Transcript, Failure> {
    let adapter = call.features.model.as_ref().and_then(|name| server.adapters.get(name));
    let digest = |model: &Model| resume::digest_of(&(&**model, adapter));
    if from.is_empty() {
        // 31 bits, since llama-server takes -1 for "none", and vLLM adds each choice's index.
        let seed = rand::random::<u32>() >> 1;
        let (model, weights) = (digest(&server.model), weights.cell.get().cloned().map(Box::new));
        let origin = Origin { model, seed, weights, ..Origin::default() };
        return Ok(Transcript { origin, ..Transcript::default() });
    }
    let mismatch = |cause: String| Failure::new(code::MODEL_MISMATCH, cause);
    let invalid = |cause: String| Failure::new(code::INVALID_RESUME, cause);
    let models = [digest(&server.model), digest(&server.listed_model)];
    // A pool's model is that of some pod, while the files are those of the very one. They say nothing of an adapter.
    let has_files = |it: &Transcript| it.origin.weights.as_ref().is_some_and(|it| it.files.is_some());
    let is_stamped = |it: &Transcript| server.capabilities.is_pool && adapter.is_none() && has_files(it);
    match from.transcript(call) {
        Err(fault @ Unreadable::OtherEngine) => Err(mismatch(fault.to_string())),
        Err(fault) => Err(invalid(fault.to_string())),
        Ok(None) => Err(invalid(resume::OTHER_REQUEST.into())),
        Ok(Some(it)) if !from.allows_new_weights && !models.contains(&it.origin.model) && !is_stamped(&it) => {
            Err(mismatch("resume is from another model".into()))
        }
        // In a pool, that depends on the pod that the request reaches.
        Ok(Some(it)) if from.allows_new_weights || server.capabilities.is_pool => Ok(it),
        Ok(Some(it)) => {
            match (it.origin.weights.as_deref().or_else(|| from.author.as_ref()?.get()), weights.cell.get()) {
                (None, _) => Ok(it),
                (Some(theirs), Some(ours)) if theirs.matches(ours) => Ok(it),
                (_, None) if weights.is_on_trial => {
                    Err(Failure::new(code::QUEUE_FULL, "the pod's trial has yet to show which weights it has"))
                }
                _ => Err(mismatch("resume is from a model of the same name with other weights".into())),
            }
        }
    }
}
