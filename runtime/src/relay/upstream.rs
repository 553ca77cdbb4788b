//! All that a relay needs to know of a kind of server: how to probe it, how to ask it, and how to read its stream.
//!
//! The kinds are `lastword`, `vllm`, `sglang`, `llama`, `openai` and `http`. None of them does I/O or decides where a
//! request goes. All but the first share `answer`, which asks for the rest of a begun answer, and `chunks`, which reads
//! OpenAI's streams.

mod call;
mod checkpoint;
mod chunks;
mod continuation;
mod dialogue;
mod json;
mod kinds;
mod models;
mod pages;
mod prefill;
mod profile;
mod remainder;
mod summary;
mod trial;

use std::sync::Arc;

use bytes::Bytes;
pub use call::{Call, CallBody, Traits};
pub use checkpoint::Checkpoint;
pub use chunks::aborted;
use continuation::Continuer;
pub use dialogue::{Dialogue, Turn};
pub use kinds::lastword::is_not_admitted;
use kinds::{http, lastword, llama, openai, sglang, vllm};
use lastword_policy::route::{Key, Purpose};
use lastword_protocol::sse;
pub use pages::{Page, Pages, Unread};
pub use profile::{Finding, Profile, sorted_keys};
use reqwest::{StatusCode, header::HeaderMap};
use serde_json::json;
use sha2::{Digest as _, Sha256};
pub use summary::note_summary;
pub use trial::{Trial, Verdict};

pub use crate::base::resume::ways::{Promise, Way, Ways};

/// In the order that they are tried. Each later one would claim some servers of the earlier ones.
pub const KINDS: [&dyn Kind; 6] =
    [&lastword::Lastword, &vllm::Vllm, &sglang::Sglang, &llama::Llama, &openai::OpenAi, &http::Http];
/// The plug-ins' way of taking tokens. One that speaks another is passed over.
const PLUGIN_PROTOCOL: &str = "1";

pub trait Kind: Sync {
    /// `None` if the server is not of this kind. It is called again once a page that it lacks has been read.
    fn examine(&self, pages: &Pages, hints: &Hints) -> Result<Option<Finding>, Unread>;

    /// The request that goes on from a checkpoint.
    fn request(&self, server: &Profile, call: &Arc<Call>, from: &Checkpoint, purpose: Purpose) -> Asked;

    /// For a kind whose servers differ in what they can continue.
    fn continuer(&self) -> Option<&'static dyn Continuer> {
        None
    }

    fn trial(&self, server: &Profile) -> Option<Dialogue<Verdict>> {
        Some(trial::start(self.continuer()?, server))
    }

    /// The paths and bodies of small requests that reach the model. A sound server fails none, though it may lack a
    /// route. With none, the probe has to do.
    fn canaries(&self, _model: Option<&str>) -> Vec<(&'static str, String)> {
        Vec::new()
    }
}

/// What the operator has said about the servers.
#[derive(Default)]
pub struct Hints {
    /// Each must answer 2xx, in place of the kind's own test of readiness.
    pub ready_paths: Vec<String>,
    /// Tells new weights from old ones of the same name.
    pub model_version: String,
    /// Models to hold requests for, though no server may have been seen with them.
    pub model_names: Vec<String>,
    /// The servers are of several Services, and so may well have different models.
    pub has_several_services: bool,
    /// Requests go by load alone.
    pub no_affinity: bool,
    /// For probes. A request carries its client's own.
    pub api_key: Option<String>,
}

pub type Asked = Result<Request, Needless>;

/// Why there is no need to ask the server.
pub enum Needless {
    Refused(Box<Response>),
    /// All that the client lacks is the data after the last token.
    Finished(Vec<String>),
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

/// Reads one response. It must fail on anything that could leave the answer short or spliced.
pub trait Decoder: Send {
    /// Adds what the client may now be given to `tokens`. They come before the item.
    fn decode(&mut self, event: sse::Event, tokens: &mut Vec<Token>) -> Result<Item, Garbled>;

    /// Reads what came in place of a stream.
    fn read_whole(&mut self, response: Response) -> Result<Item, Garbled>;

    /// At a clean end of the body with no `[DONE]`. Returns whether the answer is whole all the same.
    fn ends_well(&mut self, _: &mut Vec<Token>) -> bool {
        false
    }

    /// Whether the stream is known to go on from the checkpoint. Until then, a planned move keeps its source.
    fn has_caught_up(&self) -> bool {
        true
    }

    /// Whether it will end the attempt, and can no longer give `Item::Answered`.
    fn is_final(&self) -> bool {
        false
    }

    /// The size of what it holds back.
    fn held_bytes(&self) -> usize {
        0
    }
}

pub enum Item {
    Nothing,
    /// The engine has worked, and there is nothing for the client yet.
    CatchingUp,
    /// Data that the resume string does not account for: the usage, or a whole response. Another upstream would send it
    /// again, so it is passed on only with `Done`.
    Tail(Bytes),
    /// The rest end the response.
    Done,
    /// The upstream cannot go on, and another can.
    HandedBack,
    /// A whole answer, or an error that another upstream would give too.
    Response(Response),
    /// An error's status with a body that is not JSON, which is a proxy's.
    ForeignError(StatusCode),
    /// An error that may be the request's fault, or a sign that the server is dying.
    Interrupted(Response),
    /// The stream is not the answer that the client has a part of.
    Diverged,
    /// Hang up, and send this to the same upstream.
    Instead(Asked),
    /// The response was for a `Dialogue`, which has it now.
    Answered,
}

#[derive(Default)]
pub struct Token {
    /// What the resume string grows by.
    pub resume: String,
    /// The chunk for the client, if the token calls for one.
    pub data: Option<Bytes>,
    /// How many of the model's tokens it stands for. A chunk of text with no ids counts as one.
    pub count: u32,
    /// The length of the prompt, if it is told here.
    pub prompt_tokens: Option<u32>,
    /// The choices in that chunk, each with whether it finishes there.
    choices: Vec<(usize, bool)>,
}

/// A whole response, or an error that ends a stream.
pub struct Response {
    pub status: StatusCode,
    /// To pass on. With no content type among them, the body is JSON.
    pub headers: HeaderMap,
    pub body: Bytes,
}

/// What was wrong, for the log. It never quotes the stream.
pub struct Garbled(pub &'static str);

/// The code of the error that ends a diverged answer.
pub const CANNOT_CONTINUE: &str = "cannot_continue";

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

impl From<Response> for Needless {
    fn from(refusal: Response) -> Self {
        Self::Refused(Box::new(refusal))
    }
}

impl Token {
    /// A part of a response that is passed on as it is.
    pub fn raw(bytes: Bytes) -> Self {
        Self { data: Some(bytes), ..Self::default() }
    }
}

impl Response {
    pub fn json(status: StatusCode, body: Bytes) -> Self {
        Self { status, headers: HeaderMap::new(), body }
    }

    pub fn error(status: StatusCode, code: &str, message: impl ToString) -> Self {
        let kind = if status.is_server_error() { "server_error" } else { "invalid_request_error" };
        let error = json!({"error": {"message": message.to_string(), "type": kind, "param": null, "code": code}});
        Self::json(status, error.to_string().into())
    }
}
