//! All that a relay needs to know of a kind of server: how to probe it, how to ask it, and how to read its stream.
//!
//! None of this does I/O or decides where a request goes. Our own servers speak the resume protocol. All other `kinds`
//! share `continuation`, which asks for the rest of a begun answer, and `chunks`, which reads OpenAI's streams.

mod additions;
mod call;
mod checkpoint;
mod chunks;
mod continuation;
mod decoder;
mod dialogue;
mod isolation;
mod json;
mod kinds;
mod models;
mod outline;
mod pages;
mod passing;
pub mod pool;
mod prefill;
mod profile;
mod remainder;
mod trial;

use std::sync::{Arc, OnceLock};

use additions::Additions;
use bytes::Bytes;
pub use call::{Call, CallBody, RequestFeatures, conversation_named_in};
pub use checkpoint::{Checkpoint, Piece};
use continuation::Continuer;
pub use decoder::{Decoded, Decoder, DecoderState, Garbled, Increment, Response, pod_lost};
pub use dialogue::{Dialogue, Turn};
pub use isolation::Isolation;
pub use kinds::{KINDS, OPENAI};
use lastword_policy::route::{CallKind, Key, Model, Purpose};
pub use models::label;
pub use pages::{Pages, Unread};
pub use passing::read_passed;
pub use profile::{Finding, Profile, sorted_keys};
use reqwest::StatusCode;
use serde_json::json;
use sha2::{Digest as _, Sha256};
pub use trial::{Trial, TrialResult};

pub use crate::base::resume::ways::{Promise, Way, Ways};
use crate::{
    answer::Failure,
    base::{
        flags::{Pools, Trials},
        keys::Keyring,
        resume::{
            Digest,
            weights::{Signature, Weights},
        },
        secret::Secret,
    },
};

/// The plug-ins' way of taking tokens. One that speaks another is passed over.
const PLUGIN_PROTOCOL: &str = "1";

pub trait Kind: Continuer {
    /// `None` if the server is not of this kind. It is called again once a page that it lacks has been read.
    fn examine(&self, pages: &Pages, hints: &Hints) -> Result<Option<Finding>, Unread>;

    /// The same for the pods behind a router, by their greeting. Pages other than the list of models are read once.
    fn examine_pool(&self, _: &Pages, _: &Hints) -> Result<Option<Finding>, Unread> {
        Ok(None)
    }

    /// A page of the last probe that is not to be read again. `is_busy` if the server has requests of ours.
    fn reuses(&self, _last: &Pages, _is_busy: bool) -> Option<&'static str> {
        None
    }

    /// How one key's prompts are kept from another.
    fn isolation(&self) -> Isolation {
        Isolation::None
    }

    /// Each route that pauses it, with the one that ends that pause.
    fn pause_routes(&self) -> &[[&'static str; 2]] {
        &[]
    }

    /// The paths and bodies of small requests that reach the model. A sound server fails none, though it may lack a
    /// route. With none, the probe has to do.
    fn canaries(&self, server: &Profile, model: Option<&str>) -> Vec<(&'static str, String)> {
        if server.only_embeds {
            return Vec::new();
        }
        let mut body = json!({"prompt": "a", "max_tokens": 1});
        // smg refuses a request that names none.
        if let Some(model) = model.or(server.base_name().filter(|_| server.capabilities.is_pool)) {
            body["model"] = model.into();
        }
        vec![("/v1/completions", body.to_string())]
    }
}

/// A server as it was when it was last ready.
pub struct Server {
    pub kind: &'static dyn Kind,
    pub profile: Profile,
    pub additions: Arc<Additions>,
}

/// What a server's trial has shown of its weights.
pub struct KnownWeights {
    /// Other weights get another cell.
    pub cell: Arc<OnceLock<Weights>>,
    /// If the cell is empty, it is about to be filled.
    pub is_on_trial: bool,
}

/// Fingerprints the files of a wrapped engine, given where it says that they came from. It blocks its thread.
pub type Fingerprinter = Box<dyn Fn(Option<&str>) -> Option<Digest> + Send + Sync>;

/// What the operator has said about the servers.
pub struct Hints {
    /// Each must answer 2xx, in place of the kind's own test of readiness.
    pub ready_paths: Vec<String>,
    /// Tells new weights from old ones of the same name.
    pub model_version: String,
    /// Models to hold requests for, though no server may have been seen with them.
    pub model_names: Vec<String>,
    /// The servers are of several Services, and so may well have different models.
    pub has_several_services: bool,
    pub pools: Pools,
    pub has_one_address: bool,
    /// No call reaches the servers but through this process.
    pub is_only_caller: bool,
    /// Requests go by load alone.
    pub no_affinity: bool,
    pub keys: Arc<Keyring>,
    /// That of the engine that this process runs.
    pub engine_key: Option<Secret>,
    pub trials: Trials,
    pub fingerprinter: Option<Fingerprinter>,
}

pub enum Prepared {
    Send(Request),
    Refuse(Box<Failure>),
    /// All that the client lacks is these chunks, which follow the last token.
    AlreadyComplete(Vec<String>),
    /// A pod of a pool has failed it, and the next attempt may reach a sound one.
    TryAgain,
}

pub struct Request {
    /// In place of the call's own.
    pub path: Option<&'static str>,
    /// In place of the call's own of these names.
    pub headers: Vec<(&'static str, &'static str)>,
    /// In parts, so that a large body is not copied for each attempt.
    pub body: Vec<Bytes>,
    pub decoder: Box<dyn Decoder>,
}

impl Server {
    /// The request that goes on from a checkpoint. `None` if the call is passed on as it is.
    pub fn request(
        &self,
        weights: &KnownWeights,
        call: &Arc<Call>,
        from: &Checkpoint,
        purpose: Purpose,
    ) -> Option<Prepared> {
        (call.kind == CallKind::Resumable || self.profile.has_our_routes).then(|| {
            if self.profile.capabilities.is_supervised {
                Prepared::Send(kinds::lastword::request(&self.profile, call, from, purpose))
            } else {
                continuation::request(self, weights, call, from, purpose)
            }
        })
    }

    pub fn trial(&self) -> Dialogue<TrialResult> {
        trial::start(self.kind, &self.profile)
    }

    pub fn signature(&self) -> Dialogue<Option<Signature>> {
        trial::signature(self.kind, &self.profile)
    }

    pub fn tokenizer(&self) -> Dialogue<Option<Key>> {
        trial::tokenizer(self.kind, &self.profile)
    }

    /// The model that a stream is bound to, given the one that its headers name.
    pub fn model_of_stream(&self, call: &Call, named: Option<&str>) -> Option<Model> {
        let can = self.profile.capabilities;
        match named {
            // It may be refused there for its weights, and only an answer with a model is then started over.
            _ if can.is_pool => Some(self.profile.model.clone()),
            // The client has nothing of such an answer, so it may start over on other weights.
            _ if !call.streamed && !can.owns_tokens => None,
            _ if !can.is_supervised => Some(self.profile.model.clone()),
            named => named.map(Into::into),
        }
    }
}

/// The route of the pause that a call begins or ends, and whether it begins it.
pub fn pause_of(path: &str) -> Option<(&'static str, bool)> {
    let route = path.split('?').next()?;
    let mut pairs = KINDS.iter().flat_map(|kind| kind.pause_routes());
    pairs.find(|pair| pair.contains(&route)).map(|[pause, _]| (*pause, *pause == route))
}

/// 503 may be the server's own. All three may be from a sidecar whose server has gone.
pub fn is_unavailable(status: StatusCode) -> bool {
    (502..=504).contains(&status.as_u16())
}

pub fn key_of(text: impl AsRef<[u8]>) -> Key {
    Key::from_le_bytes(*Sha256::digest(text).first_chunk().expect("it has 32 bytes"))
}

impl Request {
    fn json(path: Option<&'static str>, body: Vec<Bytes>, decoder: impl Decoder + 'static) -> Self {
        // `curl -d` sends another type, which vLLM would refuse.
        Self { path, headers: vec![("content-type", "application/json")], body, decoder: Box::new(decoder) }
    }
}
