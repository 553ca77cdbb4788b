//! Sends one request of an attempt. In a pool it may reach any pod, so what answers is checked.

use std::{
    pin::pin,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use bytes::Bytes;
use hyper::{HeaderMap, Request, Response};
use lastword_policy::route::{CallKind, ResponseEnd};
use tokio::time::sleep;

use super::Exchange;
use crate::{
    answer::{Failure, code},
    base::resume::{self, Digest, weights::Weights},
    relay::{
        upstream::{
            Call, Checkpoint, Decoded, Profile,
            pool::{self, Announcement},
        },
        wire,
    },
};

/// An attempt's first request is sent so often with no wait.
const FIRST_TRIES: usize = 3;
/// In a pool, the request may have reached a pod that hangs, and others must not wait for that.
const HOLDS_ROOM_FOR: Duration = Duration::from_secs(5);

const MIXED: &str = "the pods behind a router have had two sets of weights, and do not say which";

/// How an answer is kept to its weights, where a router chooses the pod.
pub enum WeightsCheck {
    None,
    /// It is new. Its stream may tell the files that give it, which then go with its first token.
    Learn(Option<Digest>),
    /// Each stream must tell these files.
    Stamp(Digest),
    /// A census must find that all the pods have these.
    Census(Arc<OnceLock<Weights>>),
}

impl WeightsCheck {
    pub fn of(server: &Profile, call: &Call, from: &Checkpoint) -> Self {
        // A server of ours checks for itself.
        if !server.capabilities.is_pool || server.capabilities.is_supervised || from.allows_new_weights {
            return Self::None;
        }
        if from.is_empty() {
            return Self::Learn(None);
        }
        match from.weights(call) {
            Some(weights @ Weights { files: Some(files), .. }) if weights != Weights::UNKNOWABLE => Self::Stamp(files),
            Some(weights) => Self::Census(Arc::new(weights.into())),
            None => Self::Census(from.author.clone().unwrap_or_default()),
        }
    }
}

impl Exchange {
    pub(super) fn is_pool(&self) -> bool {
        self.server.profile.capabilities.is_pool
    }

    fn is_preparing(&self) -> bool {
        self.decoder.as_ref().is_some_and(|decoder| decoder.state().is_preparing)
    }

    pub(super) async fn ask(&mut self, mut request: Request<Vec<Bytes>>) -> Result<Response<wire::Body>, Decoded> {
        let is_first = !std::mem::replace(&mut self.is_under_way, true);
        if let (true, WeightsCheck::Census(theirs)) = (is_first, &self.weights_check) {
            match Box::pin(self.endpoint.all_pods_have(theirs)).await {
                Some(true) => {}
                Some(false) => return Err(other_weights(MIXED)),
                None => return Err(Decoded::lost(ResponseEnd::Unreachable)),
            }
        }
        if !self.is_preparing() {
            self.room_to_prepare = None;
        } else if self.room_to_prepare.is_none() {
            self.room_to_prepare = self.endpoint.room_to_prepare(self.call.body.bytes.len(), self.is_pool()).await;
        }
        // One pod that is down must not end a chain of requests, or a router that goes in turns would end them all.
        let mut tries = match self.is_pool() && self.call.kind != CallKind::Once {
            true if is_first => FIRST_TRIES,
            true => pool::TRIES,
            false => 1,
        };
        loop {
            tries -= 1;
            let (again, sent_at) = ((tries > 0).then(|| request.clone()), Instant::now());
            let connection = self.endpoint.sockets.connect(request.uri(), self.call.kind == CallKind::Once);
            let mut sending = pin!(wire::send(connection.await.map_err(Decoded::lost)?, request));
            let holds_room = self.is_pool() && self.room_to_prepare.is_some();
            let response = tokio::select! {
                biased;
                response = &mut sending => response,
                () = async { sleep(HOLDS_ROOM_FOR).await }, if holds_room => {
                    self.room_to_prepare = None;
                    sending.await
                }
            };
            let response = response.map_err(|end| match end {
                ResponseEnd::ErrorStatus(_) => {
                    Decoded::error_event(Failure::invalid("", "the request cannot be passed on"))
                }
                end => Decoded::lost(end),
            })?;
            match again.filter(|_| pool::is_worth_another_try(response.status(), sent_at)) {
                Some(again) => request = again,
                None => return Ok(response),
            }
        }
    }

    /// Why a stream with this head must not be read, if so.
    pub(super) fn objection_to_pod(&mut self, headers: &HeaderMap) -> Option<Decoded> {
        // Any other server would pass over the resume string, and start again.
        if self.is_pool() && self.so_far.is_supervised && !headers.contains_key(resume::MODEL_HEADER) {
            self.endpoint.greet_again();
            return Some(Decoded::lost(ResponseEnd::Unreachable));
        }
        let stamp = || Announcement::in_headers(headers).and_then(|it| it.stamp());
        match self.weights_check {
            WeightsCheck::Learn(_) => self.weights_check = WeightsCheck::Learn(stamp()),
            WeightsCheck::Stamp(first) if !self.is_preparing() && stamp() != Some(first) => {
                return Some(other_weights("the pod that a router chose has other weights than began this answer"));
            }
            _ => {}
        }
        None
    }

    /// Why an attempt's first tokens must not be delivered, if so. A pod that was too slow for the census has been asked
    /// for its sample before it was asked for these.
    pub(super) fn objection_to_tokens(&self) -> Option<Decoded> {
        let WeightsCheck::Census(theirs) = &self.weights_check else { return None };
        (!self.so_far.has_tokens && self.endpoint.rules_out(theirs)).then(|| other_weights(MIXED))
    }
}

fn other_weights(message: &str) -> Decoded {
    let failure = Failure::new(code::MODEL_MISMATCH, message);
    Decoded::Failed(ResponseEnd::ErrorStatus(failure.status), failure.into())
}
