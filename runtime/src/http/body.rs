//! Reads a request's body within stated limits, and turns it into typed fields.

use std::{collections::HashMap, sync::Arc, time::Duration};

use actix_web::{HttpRequest, http::header, web::Payload};
use bytes::Bytes;
use futures_util::StreamExt;
use lastword_policy::pod::{Phase, Rank, Refusal};
use serde::Deserialize;
use serde_json::{Value, value::RawValue};

use super::{
    Core,
    encoding::{self, Encoding},
    guard,
};
use crate::{
    answer::{Failure, claim_for, code},
    base::{
        budget::Claim,
        numbers::{self, Keep},
        offload, resume,
    },
};

/// This and `MAX_VALUES` leave out a resume string, or a request at a limit could not be continued.
pub const MAX_BYTES: usize = 16 << 20;
/// A parsed value takes some 70 bytes, however short it is written.
pub const MAX_VALUES: usize = 1 << 20;
pub const MAX_DEPTH: usize = 64;
pub const TIMEOUT: Duration = Duration::from_secs(30);
/// What a refusal says is lacking when `budget::REQUESTS` is used up.
pub const MEMORY: &str = "memory for bodies and prompts";
const BYTE_ORDER_MARK: &[u8] = "\u{FEFF}".as_bytes();
/// The name of the resume field, its punctuation, and some white space.
const AROUND_RESUME: usize = 32;
const MAX_READ: usize = MAX_BYTES + AROUND_RESUME + resume::MAX_BYTES;
/// A declared length is believed this far, so that most bodies are not copied as they grow.
const MOST_RESERVED: usize = 2 << 20;

pub struct Body {
    pub bytes: Bytes,
    pub claim: Claim,
}

impl Body {
    /// Decompressed, if it came compressed.
    pub async fn read(core: &Arc<Core>, request: &HttpRequest, payload: Payload, rank: Rank) -> Result<Self, Failure> {
        let mut body = Self::read_as_sent(core, request, payload, rank).await?;
        if let Some(encoding) = Encoding::of(request)?.filter(|_| !body.bytes.is_empty()) {
            // Its size says little of the work, so it takes the lane of the largest bodies that it could hold.
            let most = body.bytes.len().saturating_mul(encoding::MAX_RATIO);
            let core = core.clone();
            let decode = move || {
                let Self { bytes: sent, mut claim } = body;
                let bytes = encoding.decode(&sent, |size| allow(&core, &mut claim, size, sent.len()))?;
                Ok::<_, Failure>(Self { bytes: bytes.into_boxed_slice().into(), claim })
            };
            body = offload::run(most, decode).await??;
        }
        if body.bytes.starts_with(BYTE_ORDER_MARK) {
            body.bytes = body.bytes.slice(BYTE_ORDER_MARK.len()..);
        }
        Ok(body)
    }

    pub async fn read_as_sent(
        core: &Core,
        request: &HttpRequest,
        mut payload: Payload,
        rank: Rank,
    ) -> Result<Self, Failure> {
        let mut claim = claim_for(&guard::identity_of(core, request), rank);
        let declared =
            request.headers().get(header::CONTENT_LENGTH).and_then(|it| it.to_str().ok()?.parse::<usize>().ok());
        if declared.is_some_and(|length| length > MAX_READ) {
            return Err(too_large());
        }
        let whole = async {
            let mut bytes = Vec::with_capacity(declared.unwrap_or(0).min(MOST_RESERVED));
            while let Some(chunk) = payload.next().await {
                let chunk =
                    chunk.map_err(|error| Failure::invalid("", format!("the body could not be read: {error}")))?;
                allow(core, &mut claim, bytes.len() + chunk.len(), 0)?;
                bytes.extend_from_slice(&chunk);
            }
            // Only now: a refusal that leaves the body unread closes the connection under the sender.
            if !core.connections.try_admit(request, rank) {
                return Err(core.refuse_for_lack_of("open connections"));
            }
            Ok(Self { bytes: bytes.into_boxed_slice().into(), claim })
        };
        tokio::select! {
            biased;
            body = whole => body,
            () = core.board.reached(Phase::Flush) => Err(core.refuse(Refusal::Closed)),
            () = tokio::time::sleep(TIMEOUT) => {
                let message = format!("the body took over the limit of {TIMEOUT:?} to arrive");
                Err(Failure::new(code::SLOW_SENDER, message))
            }
        }
    }

    /// The content type is not looked at, because `curl -d` sends the wrong one.
    pub fn parse(&self) -> Result<Value, Failure> {
        let values = self.count_values()?;
        let json: Value = serde_json::from_slice(&self.bytes).map_err(not_json)?;
        if !json.is_object() {
            return Err(not_an_object());
        }
        self.check_limits(values, json["resume"].as_str().map(str::len))?;
        Ok(json)
    }

    /// With its numbers as they were written, for a body that is to be written out again.
    pub fn parse_exactly(&self, keep: Keep) -> Result<Value, Failure> {
        let mut json = self.parse()?;
        numbers::restore(&mut json, str::from_utf8(&self.bytes).unwrap_or_default(), keep);
        Ok(json)
    }

    /// For what a chat's template may print of `json`, which is this body parsed.
    pub fn restore_numbers(&self, json: &mut Value) {
        const SHOWN: [&str; 3] = ["messages", "tools", "chat_template_kwargs"];
        if SHOWN.iter().any(|name| numbers::has_float(&json[name])) {
            numbers::restore(json, str::from_utf8(&self.bytes).unwrap_or_default(), Keep::Integers);
            let others = json.as_object_mut().into_iter().flatten().filter(|(name, _)| !SHOWN.contains(&name.as_str()));
            others.for_each(|(_, value)| numbers::round(value));
        }
    }

    /// The top-level fields as they were written, which takes far less memory than their values.
    pub fn raw_fields(&self) -> Result<HashMap<String, &RawValue, ahash::RandomState>, Failure> {
        let values = self.count_values()?;
        let refuse = |error: serde_json::Error| if error.is_data() { not_an_object() } else { not_json(error) };
        let fields: HashMap<String, &RawValue, _> = serde_json::from_slice(&self.bytes).map_err(refuse)?;
        self.check_limits(values, fields.get("resume").map(|resume| resume.get().len()))?;
        Ok(fields)
    }

    fn check_limits(&self, values: usize, resume_bytes: Option<usize>) -> Result<(), Failure> {
        if self.bytes.len() > MAX_BYTES + resume_bytes.map_or(0, |bytes| bytes + AROUND_RESUME) {
            Err(too_large())
        } else if values > MAX_VALUES + usize::from(resume_bytes.is_some()) {
            Err(too_many_values())
        } else {
            Ok(())
        }
    }

    /// Fails as soon as the body is not safe to parse.
    fn count_values(&self) -> Result<usize, Failure> {
        let (mut values, mut depth, mut rest) = (0, 0, &self.bytes[..]);
        while let Some(&byte) = rest.split_off_first() {
            match byte {
                b'"' => rest = after_string(rest),
                b',' => values += 1,
                b'[' | b'{' => (values, depth) = (values + 1, depth + 1),
                b']' | b'}' => depth = usize::saturating_sub(depth, 1),
                _ => {}
            }
            if depth > MAX_DEPTH {
                return Err(Failure::invalid(
                    "",
                    format!("the body's nesting is over the limit of {MAX_DEPTH} levels"),
                ));
            }
            if values > MAX_VALUES + 1 {
                return Err(too_many_values());
            }
        }
        Ok(values)
    }
}

/// The bytes begin just inside a string.
fn after_string(bytes: &[u8]) -> &[u8] {
    let is_unescaped = |at: &usize| bytes[..*at].iter().rev().take_while(|it| **it == b'\\').count().is_multiple_of(2);
    memchr::memchr_iter(b'"', bytes).find(is_unescaped).map_or(&[], |end| &bytes[end + 1..])
}

/// Whether a body may grow to this size, while other bytes are held beside it.
fn allow(core: &Core, claim: &mut Claim, size: usize, beside: usize) -> Result<(), Failure> {
    if size > MAX_READ {
        return Err(too_large());
    }
    claim.resize(size + beside).map_err(|_| core.refuse_for_lack_of(MEMORY))
}

fn too_large() -> Failure {
    let message = format!("the body is over the limit of {} MiB", MAX_BYTES >> 20);
    Failure::new(code::BODY_TOO_LARGE, message)
}

fn too_many_values() -> Failure {
    Failure::invalid("", format!("the body is over the limit of {MAX_VALUES} JSON values"))
}

fn not_an_object() -> Failure {
    Failure::invalid("", "the body must be a JSON object")
}

fn not_json(error: serde_json::Error) -> Failure {
    Failure::invalid("", format!("the body is not valid JSON in UTF-8: {error}"))
}

/// An error names the field, and gives the top-level one as its `param`.
pub fn fields<'a, T: Deserialize<'a>>(json: &'a Value) -> Result<T, Failure> {
    serde_path_to_error::deserialize(json).map_err(|error| {
        let (path, mut cause) = (error.path().to_string(), error.inner().to_string());
        // serde quotes the whole of a wrong value.
        cause.truncate(cause.floor_char_boundary(300));
        match path.split(['.', '[']).next().unwrap_or_default() {
            "" => Failure::invalid(cause.split('`').nth(1).unwrap_or_default(), &cause),
            param => Failure::invalid(param, format!("{path}: {cause}")),
        }
    })
}
