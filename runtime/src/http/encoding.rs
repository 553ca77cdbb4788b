//! Decompresses a request's body, within the limit and the budget that a plain one has.

use std::io::{self, Read};

use actix_web::{HttpRequest, http::header};
use flate2::bufread::{MultiGzDecoder, ZlibDecoder};

use crate::{
    answer::{Failure, code},
    base::budget::Claim,
};

/// The most that deflate can shrink data by.
pub const MAX_RATIO: usize = 1032;
const STEP: u64 = 64 << 10;

#[derive(Clone, Copy)]
pub enum Encoding {
    Gzip,
    Deflate,
}

pub enum DecodeError {
    TooLarge,
    NoMemory,
    Damaged(io::Error),
}

impl Encoding {
    pub fn of(request: &HttpRequest) -> Result<Option<Self>, Failure> {
        let given = request.headers().get_all(header::CONTENT_ENCODING).map(|it| it.to_str().unwrap_or("?"));
        match given.collect::<Vec<_>>().join(", ").trim().to_lowercase().as_str() {
            // Some clients give the character set here.
            "" | "identity" | "utf-8" | "utf8" => Ok(None),
            "gzip" | "x-gzip" => Ok(Some(Self::Gzip)),
            "deflate" => Ok(Some(Self::Deflate)),
            other => {
                let message = format!("Content-Encoding {other:.100} is not supported, only gzip or deflate");
                Err(Failure::new(code::UNSUPPORTED_ENCODING, message))
            }
        }
    }

    pub fn decode(self, sent: &[u8], limit: usize, claim: &mut Claim) -> Result<Vec<u8>, DecodeError> {
        let mut decoder: Box<dyn Read> = match self {
            Self::Gzip => Box::new(MultiGzDecoder::new(sent)),
            Self::Deflate => Box::new(ZlibDecoder::new(sent)),
        };
        let mut bytes = Vec::new();
        while decoder.by_ref().take(STEP).read_to_end(&mut bytes).map_err(DecodeError::Damaged)? > 0 {
            if bytes.len() > limit {
                return Err(DecodeError::TooLarge);
            }
            claim.resize(sent.len() + bytes.len()).map_err(|_| DecodeError::NoMemory)?;
        }
        Ok(bytes)
    }
}
