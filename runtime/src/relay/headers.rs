//! Which headers are passed on, in either direction.

use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderName, HeaderValue};

use crate::base::{
    resume,
    secret::{ExposeSecret, Secret},
};

/// They are about one connection, or are set afresh on the next. A compressed stream could not be read.
const NOT_PASSED: [&str; 16] = [
    "accept-encoding",
    "connection",
    "content-length",
    "date",
    "expect",
    "host",
    "http2-settings",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "server",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

/// Copies, since the originals keep the whole buffer that they came in. Ours are for the next hop alone, and so are
/// those that `Connection` names.
pub fn passed_on<'a>(headers: impl Iterator<Item = (&'a str, &'a [u8])>) -> HeaderMap {
    let headers: Vec<_> = headers.collect();
    let lists = headers.iter().filter(|(name, _)| *name == "connection").map(|(_, list)| *list);
    let named: Vec<_> = lists.flat_map(|list| list.split(|it| *it == b',')).map(<[u8]>::trim_ascii).collect();
    let is_named = |name: &str| named.iter().any(|it| it.eq_ignore_ascii_case(name.as_bytes()));
    let passes = |(name, _): &(&str, _)| !NOT_PASSED.contains(name) && !is_ours(name) && !is_named(name);
    let copy = |(name, value)| Some((HeaderName::try_from(name).ok()?, HeaderValue::from_bytes(value).ok()?));
    headers.into_iter().filter(passes).filter_map(copy).collect()
}

fn is_ours(name: &str) -> bool {
    name.starts_with("lastword-") || name.starts_with(resume::MIRRORED)
}

/// Adds ours again, under names that every router passes on.
pub fn mirror(headers: &mut HeaderMap) {
    let ours = headers.iter().filter(|(name, _)| name.as_str().starts_with("lastword-"));
    let mirrored = |name| HeaderName::try_from(format!("{}{name}", resume::MIRROR)).expect("it is a name");
    let copies: Vec<_> = ours.map(|(name, value)| (mirrored(name), value.clone())).collect();
    headers.extend(copies);
}

pub fn of(response: &HeaderMap) -> HeaderMap {
    passed_on(response.iter().map(|(name, value)| (name.as_str(), value.as_bytes())))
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
