//! Which headers are passed on, in either direction.

use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderName, HeaderValue};

use crate::base::secret::{ExposeSecret, Secret};

/// They are about one connection, or are set afresh on the next. A compressed stream could not be read.
const NOT_PASSED: [&str; 14] = [
    "accept-encoding",
    "connection",
    "content-length",
    "date",
    "expect",
    "host",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "server",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

/// Copies, since the originals keep the whole buffer that they came in. Ours are for the next hop alone.
pub fn passed_on<'a>(headers: impl Iterator<Item = (&'a str, &'a [u8])>) -> HeaderMap {
    let passes = |(name, _): &(&str, _)| !NOT_PASSED.contains(name) && !name.starts_with("lastword-");
    let copy = |(name, value)| Some((HeaderName::try_from(name).ok()?, HeaderValue::from_bytes(value).ok()?));
    headers.filter(passes).filter_map(copy).collect()
}

pub fn of(response: &reqwest::Response) -> HeaderMap {
    passed_on(response.headers().iter().map(|(name, value)| (name.as_str(), value.as_bytes())))
}

pub fn has_type(headers: &HeaderMap, wanted: &str) -> bool {
    let content_type = headers.get("content-type").and_then(|value| value.to_str().ok());
    content_type.and_then(|value| value.split(';').next()).is_some_and(|it| it.trim().eq_ignore_ascii_case(wanted))
}

pub fn set_key(headers: &mut HeaderMap, key: &Secret) {
    if let Ok(mut value) = HeaderValue::try_from(format!("Bearer {}", key.expose_secret())) {
        value.set_sensitive(true);
        headers.insert(AUTHORIZATION, value);
    }
}
