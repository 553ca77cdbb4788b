//! Decompresses a request's body, within the limit and the budget that a plain one has.

use std::io::Read;

use actix_web::{HttpRequest, http::header};
use flate2::bufread::{MultiGzDecoder, ZlibDecoder};

use crate::answer::{Failure, code};

/// The most that deflate can shrink data by.
pub const MAX_RATIO: usize = 1032;
const STEP: u64 = 64 << 10;

#[derive(Clone, Copy)]
pub enum Encoding {
    Gzip,
    Deflate,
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

    /// `allow` is asked about each size that it reaches.
    pub fn decode(self, sent: &[u8], mut allow: impl FnMut(usize) -> Result<(), Failure>) -> Result<Vec<u8>, Failure> {
        let mut decoder: Box<dyn Read> = match self {
            Self::Gzip => Box::new(MultiGzDecoder::new(sent)),
            Self::Deflate => Box::new(ZlibDecoder::new(sent)),
        };
        let mut bytes = Vec::new();
        let damaged =
            |error| Failure::invalid("", format!("the body is not compressed as Content-Encoding says: {error}"));
        while decoder.by_ref().take(STEP).read_to_end(&mut bytes).map_err(damaged)? > 0 {
            allow(bytes.len())?;
        }
        Ok(bytes)
    }
}
