//! All that the gateway needs to know of a kind of server: how to probe it, how to ask it, and how to read its stream.
//!
//! Each kind is one file in `upstream/`. None of them does I/O or decides anything.

mod lastword;

use std::{collections::BTreeSet, ops::Range};

use bytes::Bytes;
pub use lastword::Lastword;
use lastword_protocol::sse;
use reqwest::{StatusCode, header::HeaderMap};
use serde_json::Value;

use crate::{
    resume::Follower,
    route::{Model, Probe, Purpose},
};

pub trait Kind: Sync {
    fn probe_path(&self) -> &'static str;

    fn read_probe(&self, status: StatusCode, body: &[u8]) -> Probe;

    /// The request that goes on from a checkpoint.
    fn request(&self, call: &Call, from: &Checkpoint, purpose: Purpose) -> (Outgoing, Box<dyn Decoder>);

    /// The model that gives a stream, by its response's headers.
    fn model(&self, headers: &HeaderMap) -> Option<Model>;
}

/// Reads one stream. It must fail on anything that could leave the answer short or spliced.
pub trait Decoder: Send {
    fn decode(&mut self, event: sse::Event) -> Result<Item, Garbled>;
}

/// The client's request, as each upstream gets it.
pub struct Call {
    pub path: String,
    pub headers: HeaderMap,
    /// `None` for a GET.
    pub body: Option<JsonBody>,
    /// Whether the route generates. The others answer with one JSON value.
    pub generates: bool,
    /// Whether the body asks for a stream.
    pub streamed: bool,
}

/// A JSON object, exactly as the client wrote it.
pub struct JsonBody {
    pub bytes: Bytes,
    /// Where the value of its `resume` field is.
    pub resume_at: Option<Range<usize>>,
}

/// How far an answer has been delivered.
#[derive(Default)]
pub struct Checkpoint {
    /// It starts as the client's own if it sent one, and otherwise empty.
    pub resume: String,
    /// At the end of that string.
    follower: Follower,
    /// Choices of which the client has a part.
    unfinished: BTreeSet<usize>,
}

pub struct Outgoing {
    /// Beside the call's own.
    pub headers: Vec<(&'static str, &'static str)>,
    /// In parts, so that a large body is not copied for each attempt.
    pub body: Option<Vec<Bytes>>,
}

pub enum Item {
    Token(Token),
    /// Data that the resume string does not account for: the usage, or a whole response. Another upstream would send it
    /// again, so it is passed on only with `Done`.
    Tail(Bytes),
    Done,
    /// The upstream cannot go on, and another can.
    HandedBack,
    Error(Response),
    /// An event that says nothing.
    Nothing,
}

pub struct Token {
    /// What the resume string grows by.
    pub resume: String,
    /// The chunk for the client, if the token calls for one.
    pub data: Option<Bytes>,
    /// The choices in that chunk, each with whether it finishes there.
    choices: Vec<(usize, bool)>,
}

/// A whole response, or an error that ends a stream. The body is JSON.
pub struct Response {
    pub status: StatusCode,
    pub body: Bytes,
}

/// What was wrong, for the log. It never quotes the stream.
pub struct Garbled(pub &'static str);

/// 503 may be the server's own. All three may be from a sidecar whose server has gone.
pub fn is_unavailable(status: StatusCode) -> bool {
    (502..=504).contains(&status.as_u16())
}

impl Checkpoint {
    pub fn new(resume: String) -> Self {
        let mut follower = Follower::default();
        // A pod will refuse a damaged string, and say why.
        let _ = follower.follow(&resume);
        Self { resume, follower, unfinished: BTreeSet::new() }
    }

    pub fn advance(&mut self, token: &Token) {
        self.resume += &token.resume;
        // The decoder has already followed it from the same state.
        let _ = self.follower.follow(&token.resume);
        note_choices(&mut self.unfinished, &token.choices);
    }
}

fn note_choices(unfinished: &mut BTreeSet<usize>, choices: &[(usize, bool)]) {
    for &(index, finishes) in choices {
        if finishes {
            unfinished.remove(&index);
        } else {
            unfinished.insert(index);
        }
    }
}

impl JsonBody {
    /// The body with this resume string, in place of the client's own if it sent one.
    pub fn with_resume(&self, resume: &str) -> Vec<Bytes> {
        let bytes = &self.bytes;
        match &self.resume_at {
            _ if resume.is_empty() => vec![bytes.clone()],
            Some(at) => vec![bytes.slice(..at.start), Value::from(resume).to_string().into(), bytes.slice(at.end..)],
            None => {
                let open = bytes.slice(..bytes.trim_ascii_end().len() - 1);
                vec![open, format!(",\"resume\":{}}}", Value::from(resume)).into()]
            }
        }
    }
}
