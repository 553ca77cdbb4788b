//! Reads a request's body within stated limits, and turns it into typed fields.

use std::time::Duration;

use actix_web::{
    HttpRequest,
    http::{StatusCode, header},
    web::Payload,
};
use futures_util::StreamExt;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::{Semaphore, SemaphorePermit};

use super::{Core, error::ApiError};
use crate::pod::{Phase, Refusal};

pub const MAX_BYTES: usize = 16 << 20;
/// A parsed value takes some 70 bytes, however short it is written.
pub const MAX_VALUES: usize = 1 << 20;
pub const MAX_DEPTH: usize = 64;
pub const TIMEOUT: Duration = Duration::from_secs(30);
/// What all bodies that are being read or tokenised may hold together.
pub const MAX_TOTAL_BYTES: usize = 256 << 20;
/// This much of each body is free, so that large ones cannot lock ordinary ones out.
const FREE_BYTES: usize = 64 << 10;

static ROOM: Semaphore = Semaphore::const_new(MAX_TOTAL_BYTES);

pub struct Body {
    pub bytes: Vec<u8>,
    _room: Vec<SemaphorePermit<'static>>,
}

impl Body {
    pub async fn read(core: &Core, request: &HttpRequest, mut payload: Payload) -> Result<Self, ApiError> {
        let too_large = || {
            let message = format!("the body is over the limit of {} MiB", MAX_BYTES >> 20);
            ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message)
        };
        let declared =
            request.headers().get(header::CONTENT_LENGTH).and_then(|it| it.to_str().ok()?.parse::<usize>().ok());
        if declared.is_some_and(|length| length > MAX_BYTES) {
            return Err(too_large());
        }
        let whole = async {
            let (mut bytes, mut room) = (Vec::new(), Vec::new());
            while let Some(chunk) = payload.next().await {
                let chunk =
                    chunk.map_err(|error| ApiError::invalid("", format!("the body could not be read: {error}")))?;
                if bytes.len() + chunk.len() > MAX_BYTES {
                    return Err(too_large());
                }
                while bytes.len() + chunk.len() > FREE_BYTES * (room.len() + 1) {
                    room.push(ROOM.try_acquire_many(FREE_BYTES as u32).map_err(|_| core.refuse(Refusal::Full))?);
                }
                bytes.extend(chunk);
            }
            Ok(Self { bytes, _room: room })
        };
        tokio::select! {
            biased;
            body = whole => body,
            () = core.board.reached(Phase::Flush) => Err(core.refuse(Refusal::Closed)),
            () = tokio::time::sleep(TIMEOUT) => {
                let message = format!("the body took over the limit of {TIMEOUT:?} to arrive");
                Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, "slow_sender", message))
            }
        }
    }

    /// Without its byte-order mark, once its size and depth are known to be safe to parse.
    pub fn checked(&self) -> Result<&[u8], ApiError> {
        let (mut values, mut depth, mut quoted, mut escaped) = (0, 0, false, false);
        for &byte in &self.bytes {
            match byte {
                _ if escaped => escaped = false,
                b'\\' => escaped = quoted,
                b'"' => quoted = !quoted,
                b',' if !quoted => values += 1,
                b'[' | b'{' if !quoted => (values, depth) = (values + 1, depth + 1),
                b']' | b'}' if !quoted => depth = usize::saturating_sub(depth, 1),
                _ => {}
            }
            if depth > MAX_DEPTH {
                return Err(ApiError::invalid(
                    "",
                    format!("the body's nesting is over the limit of {MAX_DEPTH} levels"),
                ));
            }
            if values > MAX_VALUES {
                return Err(ApiError::invalid("", format!("the body is over the limit of {MAX_VALUES} JSON values")));
            }
        }
        Ok(self.bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&self.bytes))
    }

    /// The content type is not looked at, because `curl -d` sends the wrong one.
    pub fn parse(&self) -> Result<Value, ApiError> {
        match serde_json::from_slice(self.checked()?) {
            Ok(object @ Value::Object(_)) => Ok(object),
            Ok(_) => Err(ApiError::invalid("", "the body must be a JSON object")),
            Err(error) => Err(ApiError::invalid("", format!("the body is not valid JSON in UTF-8: {error}"))),
        }
    }
}

/// An error names the field, and gives the top-level one as its `param`.
pub fn fields<'a, T: Deserialize<'a>>(json: &'a Value) -> Result<T, ApiError> {
    serde_path_to_error::deserialize(json).map_err(|error| {
        let (path, mut cause) = (error.path().to_string(), error.inner().to_string());
        // serde quotes the whole of a wrong value.
        cause.truncate(cause.floor_char_boundary(300));
        match path.split(['.', '[']).next().unwrap_or_default() {
            "" => ApiError::invalid(cause.split('`').nth(1).unwrap_or_default(), &cause),
            param => ApiError::invalid(param, format!("{path}: {cause}")),
        }
    })
}
