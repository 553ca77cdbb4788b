//! Types for what must never be printed. A secret's text is to be had only from `expose_secret`.

use std::{fmt, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use percent_encoding::percent_decode_str;
use reqwest::{Url, header::HeaderValue};
pub use secrecy::{ExposeSecret, SecretString as Secret};

/// A server's URL. It may hold a user and a password, and is printed without them.
#[derive(Clone)]
pub struct Address {
    pub shown: Arc<str>,
    whole: Secret,
}

impl Address {
    /// Takes it as people write it: with or without the scheme, a last slash or `/v1`.
    pub fn new(text: &str) -> Self {
        let text = text.trim().trim_end_matches('/').trim_end_matches("/v1");
        let (scheme, rest) = text.split_once("://").unwrap_or(("http", text));
        let host = rest.rsplit('@').next().unwrap_or_default();
        Self { shown: format!("{scheme}://{host}").into(), whole: format!("{scheme}://{rest}").into() }
    }

    /// With a `/` in the password, the user's name would pass for the host.
    pub fn is_valid(&self) -> bool {
        let origin = |url: &str| Some(Url::parse(url).ok().filter(|it| it.scheme().starts_with("http"))?.origin());
        origin(&self.shown).is_some_and(|shown| Some(shown) == origin(self.whole.expose_secret()))
    }

    /// The user and the password as a value of `Authorization`, for a request that goes to `shown`.
    pub fn login(&self) -> Option<HeaderValue> {
        let url = Url::parse(Some(self.whole.expose_secret()).filter(|it| it.contains('@'))?).ok()?;
        let login = [url.username(), url.password().unwrap_or_default()].join(":");
        format!("Basic {}", BASE64_STANDARD.encode(Vec::from_iter(percent_decode_str(&login)))).try_into().ok()
    }

    /// For an HTTP client alone, which moves the user and the password to a header, and whose errors do not quote them.
    pub fn join(&self, path: &str) -> String {
        [self.whole.expose_secret(), path].concat()
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.shown)
    }
}
