//! The one type of every error that a client can get, from wherever it arises to the edge that writes it.

use std::{borrow::Cow, fmt};

use bytes::Bytes;
use lastword_policy::{
    outcome::{Ending, Fault, Outcome},
    pod::{Cut, Refusal},
};
use reqwest::header::HeaderMap;
use serde_json::Value;
use tracing::{error, warn};

use super::code::{self, Code};
use crate::{
    base::{offload, telemetry::Metrics},
    process::ticket::Ticket,
};

/// How vLLM, SGLang, llama-server, TGI and TensorRT-LLM say that the context is full. None has OpenAI's code for it.
const TOO_LONG: [&str; 9] = [
    "context length",
    "maximum model length",
    "max_model_len",
    "exceeds the maximum allowed length",
    "max_completion_tokens is too large",
    "context size",
    "`inputs` tokens + `max_new_tokens`",
    "`inputs` must have less than",
    "exceeds maximum input length",
];
/// llama-server says this of an image with a 500.
const NO_MEDIA: &str = "input is not supported";

#[derive(Debug)]
pub struct Failure {
    pub fault: Fault,
    pub status: u16,
    pub code: Cow<'static, str>,
    pub message: String,
    pub param: Option<String>,
    pub resume: Option<String>,
    pub original: Option<Box<Original>>,
}

/// Another server's error. A client of the OpenAI routes gets it as it came.
#[derive(Debug)]
pub struct Original {
    pub headers: HeaderMap,
    pub body: Bytes,
    /// An event is an error only by its `error` member, which not every engine's has.
    pub has_error_member: bool,
    /// For the log, where its code is only a number.
    kind: Option<String>,
}

impl Failure {
    pub fn new(Code(code, status, fault): Code, message: impl ToString) -> Self {
        Self {
            fault,
            status,
            code: code.into(),
            message: message.to_string(),
            param: None,
            resume: None,
            original: None,
        }
    }

    pub fn invalid(param: &str, message: impl ToString) -> Self {
        Self::new(code::INVALID_VALUE, message).about(param)
    }

    pub fn internal(message: impl ToString) -> Self {
        Self::new(code::INTERNAL_ERROR, message)
    }

    pub fn counted(refusal: Refusal, metrics: &Metrics) -> Self {
        let failure = Self::from(refusal);
        metrics.refused.with_label_values(&[&failure.code]).inc();
        failure
    }

    /// Reads another server's error. Their shapes differ a little.
    pub fn of_upstream(status: u16, headers: HeaderMap, body: Bytes) -> Self {
        let json: Value = serde_json::from_slice(&body).unwrap_or_default();
        let error = if json["error"].is_object() { &json["error"] } else { &json };
        let text = |name: &str| error[name].as_str().map(String::from);
        let said = error["message"].as_str().or(error["error"].as_str()).map_or(&*body, str::as_bytes);
        // An engine may quote the whole of a large input.
        let message = String::from_utf8_lossy(&said[..said.len().min(offload::SMALL)]).into_owned();
        let is_too_long = matches!(status, 400 | 413 | 422) && TOO_LONG.iter().any(|words| message.contains(words));
        let code = if is_too_long { Some(code::CONTEXT_LENGTH_EXCEEDED.0.into()) } else { text("code") };
        let usual = Self::of_status(status, message);
        let (has_error_member, kind) = (json.get("error").is_some(), text("code").or(text("type")));
        Self {
            fault: if usual.message.contains(NO_MEDIA) { Fault::Client } else { usual.fault },
            code: code.map_or(usual.code.clone(), Into::into),
            param: text("param"),
            resume: text("resume"),
            original: Some(Box::new(Original { headers, body, has_error_member, kind })),
            ..usual
        }
    }

    /// With the code and the fault that are usual for an upstream's status.
    pub fn of_status(status: u16, message: String) -> Self {
        let usual = match status {
            429 => code::QUEUE_FULL,
            ..500 => code::INVALID_VALUE,
            _ => code::ENGINE_ERROR,
        };
        Self { status, ..Self::new(usual, message) }
    }

    pub fn about(self, param: &str) -> Self {
        Self { param: Some(param.into()).filter(|_| !param.is_empty()), ..self }
    }

    pub fn is(&self, code: Code) -> bool {
        self.code == code.0
    }

    pub fn logged_code(&self) -> &str {
        self.original.as_ref().and_then(|it| it.kind.as_deref()).unwrap_or(&self.code)
    }

    /// Ends an admitted request with this error.
    pub fn end(&self, ticket: &mut Ticket) -> Outcome {
        let (outcome, code) = (ticket.end(Ending::Failed(self.fault)), self.logged_code());
        ticket.record.error(code);
        let (request_id, is_ours) = (ticket.record.id(), self.original.is_none());
        if is_ours && (self.is(code::WORKER_CRASHED) || self.is(code::TOO_MANY_MOVES)) {
            error!(request_id, code, outcome = outcome.into_str(), "Request given up");
        } else if is_ours && outcome == Outcome::Failed && matches!(self.fault, Fault::Unavailable | Fault::Engine) {
            warn!(request_id, code, outcome = outcome.into_str(), "Request lost");
        }
        outcome
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        let code = match refusal {
            Refusal::Full => code::QUEUE_FULL,
            Refusal::Loading => code::LOADING,
            Refusal::NoWorker => code::NO_WORKER,
            Refusal::Closed => code::ADMISSION_CLOSED,
            Refusal::Draining => code::DRAINING,
            Refusal::ShuttingDown => code::SHUTTING_DOWN,
            Refusal::NoSuchWorker => code::NO_SUCH_WORKER,
            Refusal::LastWorker => code::LAST_WORKER,
        };
        Self::new(code, refusal)
    }
}

impl From<Cut> for Failure {
    fn from(cut: Cut) -> Self {
        let (code, message) = match cut {
            Cut::Deadline | Cut::Stranded => (code::SHUTDOWN, "the server shut down before the answer was finished"),
            Cut::NoWorker => (code::NO_WORKER, "no worker could finish the answer"),
            Cut::Poison => {
                (code::WORKER_CRASHED, "workers kept crashing when they ran this request, also when it was tried alone")
            }
        };
        Self::new(code, message)
    }
}

impl From<tokio::task::JoinError> for Failure {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::internal(error)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}
