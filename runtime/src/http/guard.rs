//! Who may call what.

use std::net::IpAddr;

use actix_web::{
    Error, HttpMessage, HttpRequest,
    body::{EitherBody, MessageBody},
    dev::{ServiceRequest, ServiceResponse},
    http::{
        Uri,
        header::{self, HeaderName, HeaderValue},
    },
    middleware::Next,
    web::Data,
};
use lastword_policy::pod::{Event, Phase};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tracing::warn;

use super::{Core, probes};
use crate::{
    answer::{Failure, code},
    base::{
        keys::{Identity, bearer},
        resume,
        secret::{ExposeSecret, Secret},
        telemetry::Record,
    },
    process::supervisor::Tell,
};

/// The port that an admin route was reached through.
#[derive(Clone, Copy)]
pub enum Door {
    Api,
    Admin,
}

type Guarded<B> = Result<ServiceResponse<EitherBody<B>>, Error>;

/// Wraps every route of the API port that is not a probe or an admin route.
pub async fn api<B: MessageBody>(core: Data<Core>, request: ServiceRequest, next: Next<B>) -> Guarded<B> {
    match core.let_in(&identity_of(&core, request.request())) {
        Ok(()) if core.is_pod && request.headers().contains_key(resume::READINESS_HEADER) => {
            match probes::ready(core).await {
                Ok(mut response) => {
                    let name = HeaderName::from_static(resume::READINESS_HEADER);
                    response.headers_mut().insert(name, HeaderValue::from_static("1"));
                    Ok(request.into_response(response).map_into_right_body())
                }
                Err(error) => refuse(request, error),
            }
        }
        Ok(()) => Ok(next.call(request).await?.map_into_left_body()),
        Err(error) => refuse(request, error),
    }
}

pub async fn admin<B: MessageBody>(door: Door, core: Data<Core>, request: ServiceRequest, next: Next<B>) -> Guarded<B> {
    let (options, head) = (&core.options, request.request());
    let from_loopback = head.peer_addr().is_some_and(|peer| peer.ip().to_canonical().is_loopback());
    let verdict = match door {
        Door::Admin => from_this_site(head),
        Door::Api if options.admin_token.as_ref().is_some_and(|token| bears(head, token)) => Ok(()),
        Door::Api if options.trust_loopback && from_loopback => from_this_site(head),
        Door::Api => {
            let way_in = "use the admin port, or set --admin-token and send it as `Authorization: Bearer <token>`; \
                --trust-loopback admits a hook that calls localhost";
            let (route, peer) = (head.match_pattern(), head.peer_addr().map(|peer| peer.ip().to_string()));
            warn!(route, peer, way_in, "Admin request refused on the API port");
            let status = if options.admin_token.is_some() { 401 } else { 403 };
            Err(Failure { status, ..Failure::new(code::ADMIN_ONLY, format!("this is an admin route: {way_in}")) })
        }
    };
    match verdict {
        Ok(()) => Ok(next.call(request).await?.map_into_left_body()),
        Err(error) => refuse(request, error),
    }
}

fn refuse<B>(request: ServiceRequest, error: Failure) -> Guarded<B> {
    let response = error.response_to(request.request());
    Ok(request.into_response(response).map_into_right_body())
}

impl Core {
    /// Checks a caller's key, and notes that traffic is still coming.
    pub fn let_in(&self, identity: &Identity) -> Result<(), Failure> {
        if self.keys.is_required() && identity.account.is_none() {
            let message = "this server needs the header `Authorization: Bearer <API key>`, or `x-api-key`";
            return Err(Failure::new(code::INVALID_API_KEY, message));
        }
        if self.board.read(|pod| pod.phase == Phase::Withdraw) {
            self.supervisor.do_send(Tell(Event::Traffic));
        }
        Ok(())
    }
}

pub fn identity_of(core: &Core, request: &HttpRequest) -> Identity {
    let known = request.extensions().get::<Record>().map(|record| record.identity().clone());
    known.unwrap_or_else(|| core.keys.identify(|name| text_of(request, name), core.is_pod))
}

fn bears(request: &HttpRequest, secret: &Secret) -> bool {
    let token = text_of(request, header::AUTHORIZATION.as_str()).and_then(bearer);
    token.is_some_and(|token| is_same(token, secret.expose_secret()))
}

fn text_of<'a>(request: &'a HttpRequest, name: &str) -> Option<&'a str> {
    str::from_utf8(request.headers().get(name)?.as_bytes()).ok()
}

/// Digests are compared, so that the time says nothing of the secret's length either.
fn is_same(given: &str, secret: &str) -> bool {
    Sha256::digest(given).ct_eq(&Sha256::digest(secret)).into()
}

/// A browser on this machine reaches loopback too, on behalf of any page, and by any name that resolves there.
fn from_this_site(request: &HttpRequest) -> Result<(), Failure> {
    let text = |name: &str| request.headers().get(name).map(|value| value.to_str().unwrap_or("?"));
    let forbidden = |message| Err(Failure::new(code::FOREIGN_REQUEST, message));
    let host = text("host").unwrap_or("localhost");
    let is_local = |uri: Uri| {
        let name = uri.host().unwrap_or_default().trim_matches(['[', ']']);
        name.eq_ignore_ascii_case("localhost") || name.parse::<IpAddr>().is_ok_and(|ip| ip.is_loopback())
    };
    if !host.parse().is_ok_and(is_local) {
        return forbidden("admin routes answer only to the names localhost and 127.0.0.1");
    }
    let is_ours = |url: &str| url.parse::<Uri>().is_ok_and(|uri| uri.authority().is_some_and(|it| it == host));
    let same_site = text("sec-fetch-site").is_none_or(|site| ["same-origin", "none"].contains(&site));
    // An address bar that preloads `GET /shutdown` is not the operator's wish either.
    if !same_site || text("sec-purpose").is_some() || !text("origin").or(text("referer")).is_none_or(is_ours) {
        return forbidden("admin routes refuse requests that another site made");
    }
    Ok(())
}
