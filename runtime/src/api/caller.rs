//! Makes the `Caller` of a request, from its headers.

use std::net::IpAddr;

use actix_web::HttpRequest;
use lastword_policy::{outcome::Recourse, pod::Rank};
use reqwest::header::{CONTENT_ENCODING, CONTENT_TYPE, FORWARDED, HeaderMap, HeaderName, HeaderValue, ORIGIN};

use crate::{
    answer::Caller,
    base::{
        keys::Identity,
        resume,
        telemetry::{self, Record},
    },
    http::{
        Core,
        records::{REQUEST_ID, record_of},
        sse,
    },
    relay::headers,
};

impl Caller {
    fn new(record: Record) -> Self {
        let (headers, rank) = (HeaderMap::new(), Rank::New);
        Self {
            record,
            headers,
            rank,
            only_warm_up: false,
            allows_new_weights: false,
            wants_resume: false,
            takes_events: false,
            translates: false,
            tries: None,
        }
    }

    /// With what it asks of the resume protocol. Only a gateway may say that an answer has begun.
    pub(super) fn of(request: &HttpRequest, generates: bool, is_pod: bool) -> Self {
        let text = |name: &str| request.headers().get(name).and_then(|value| value.to_str().ok());
        let wants_resume = generates && text(resume::HEADER).is_some_and(|value| !["", "0", "false"].contains(&value));
        let (record, step) = (record_of(request), text(resume::MOVE_HEADER).filter(|_| is_pod));
        let only_warm_up = step == Some(resume::WARM_UP);
        if wants_resume {
            record.set_recourse(Recourse::AnyReplica);
        }
        if only_warm_up {
            record.warm_up();
        }
        let is_moving = only_warm_up || step == Some(resume::BEGUN);
        let rank = if is_moving && record.identity().is_trusted { Rank::Begun } else { Rank::New };
        let takes_events = wants_resume && text("accept") == Some(sse::TYPE);
        let allows_new_weights = record.identity().is_gateway && text(resume::NEW_WEIGHTS_HEADER).is_some();
        Self { rank, only_warm_up, allows_new_weights, wants_resume, takes_events, ..Self::new(record) }
    }

    pub(super) fn translating(core: &Core, request: &HttpRequest) -> Self {
        let record = record_of(request);
        Self::of_a_chat(headers(core, request, &record), record)
    }

    /// For an answer that goes on with no client.
    pub(super) fn of_takeover(core: &Core, route: &str, identity: Identity) -> Self {
        let record = Record::of_background_work(Record::new_id(), route, identity, core.metrics.clone());
        let mut headers = HeaderMap::new();
        identify(&mut headers, &record);
        Self::of_a_chat(headers, record)
    }

    fn of_a_chat(mut headers: HeaderMap, record: Record) -> Self {
        set(&mut headers, CONTENT_TYPE.as_str(), "application/json");
        record.identity().key.iter().for_each(|key| headers::set_key(&mut headers, key));
        Self { headers, translates: true, ..Self::new(record) }
    }
}

/// The client's own, and ours.
pub(super) fn headers(core: &Core, request: &HttpRequest, record: &Record) -> HeaderMap {
    let mut headers =
        headers::passed_on(request.headers().iter().map(|(name, value)| (name.as_str(), value.as_bytes())));
    // The key may have come as `x-api-key`, which engines do not read.
    if let Some(key) = record.identity().key.as_ref().filter(|_| core.keys.is_required()) {
        headers::set_key(&mut headers, key);
    }
    // Otherwise an engine's own CORS headers could admit a page that our flags do not.
    if core.options.cors.allowed_origins.is_some() {
        headers.remove(ORIGIN);
    }
    // The body has been decoded.
    headers.remove(CONTENT_ENCODING);
    if let Ok(forwarded) = HeaderValue::try_from(forwarded(core, request)) {
        headers.insert(FORWARDED, forwarded);
    }
    identify(&mut headers, record);
    headers
}

/// The hops so far and then this one, as RFC 7239 writes them. A hop that leaves a quote open would swallow ours.
fn forwarded(core: &Core, request: &HttpRequest) -> String {
    let texts = |name: &str| request.headers().get_all(name).filter_map(|it| it.to_str().ok());
    let is_closed = |text: &&str| !text.contains('\\') && text.matches('"').count().is_multiple_of(2);
    let earlier: String = texts("forwarded").filter(is_closed).flat_map(|hops| [hops, ", "]).collect();
    let client = match request.peer_addr().map(|peer| peer.ip().to_canonical()) {
        Some(IpAddr::V4(ip)) => ip.to_string(),
        Some(IpAddr::V6(ip)) => format!("\"[{ip}]\""),
        None => "unknown".into(),
    };
    let host = texts("host").find(|it| !it.contains(['"', '\\'])).map(|it| format!(";host=\"{it}\""));
    format!("{earlier}for={client};proto={}{}", if core.has_tls() { "https" } else { "http" }, host.unwrap_or_default())
}

/// Adds the request's id, and our span in place of the client's if we record one.
fn identify(headers: &mut HeaderMap, record: &Record) {
    set(headers, REQUEST_ID, record.id());
    telemetry::trace_headers(record.span()).iter().for_each(|(name, value)| set(headers, name, value));
}

pub(super) fn set(headers: &mut HeaderMap, name: &str, value: &str) {
    if let (Ok(name), Ok(value)) = (HeaderName::try_from(name), HeaderValue::try_from(value)) {
        headers.insert(name, value);
    }
}
