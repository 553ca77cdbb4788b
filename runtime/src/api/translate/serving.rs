//! Takes a request of a translated API. What cannot be translated goes to the engine's own route, where it has one.

use actix_web::{HttpRequest, HttpResponse, web::Payload};
use bytes::Bytes;
use lastword_policy::pod::Rank;
use reqwest::Method;
use serde_json::Value;

use super::{
    Chat,
    draft::{self, Rules, is_set},
};
use crate::{
    answer::{Caller, Failure, code},
    api::{Engine, chat},
    base::{numbers::Keep, offload},
    http::body::Body,
    process::ticket::Tries,
    relay::Handling,
};

/// Readies a request for the engine's own route. It returns false if that would not help with this failure.
pub type ForOwnRoute = fn(&mut Value, &Failure) -> bool;

impl Chat {
    pub async fn serve(
        &self,
        http: &HttpRequest,
        payload: Payload,
        for_own_route: ForOwnRoute,
        translated: impl AsyncFn(Body, Rules, Caller) -> Result<HttpResponse, Failure>,
    ) -> Result<HttpResponse, Failure> {
        let body = Body::read(&self.core, http, payload, Rank::New).await?;
        let sent = body.claim.attach(body.bytes);
        let caller = Caller { tries: Some(Tries::default()), ..Caller::translating(&self.core, http) };
        let body = || Body { bytes: sent.clone(), claim: caller.claim() };
        let mut result = translated(body(), Rules::Current, caller.clone()).await;
        if result.as_ref().is_err_and(|failure| failure.is(code::INVALID_RESUME)) {
            caller.record.retry();
            result = translated(body(), Rules::Earlier, caller.clone()).await;
        }
        if let Err(failure) = result {
            result = Box::pin(self.untranslated(http, body(), caller, failure, for_own_route)).await;
        }
        // An engine's own bytes may be an error of another API than the client's.
        result.map_err(|failure| Failure { original: None, ..failure })
    }

    /// The answer is drained, but it cannot move. If that route refuses it too, the client gets the first failure.
    async fn untranslated(
        &self,
        http: &HttpRequest,
        body: Body,
        caller: Caller,
        failure: Failure,
        for_own_route: ForOwnRoute,
    ) -> Result<HttpResponse, Failure> {
        let Engine::Relayed(front) = &self.engine else { return Err(failure) };
        // Also what is not valid by the API's own rules, since an engine may be more lenient than we are.
        if !matches!(failure.status, 400 | 422) {
            return Err(failure);
        }
        let size = body.bytes.len();
        let ready = move || {
            let json = body.parse_exactly(Keep::All).ok().filter(|json| !is_set(&json["resume"]));
            let bytes = json.and_then(|mut json| for_own_route(&mut json, &failure).then(|| draft::to_bytes(&json)));
            (bytes, failure)
        };
        let (bytes, failure): (Option<Bytes>, _) = offload::run_if_large(size, ready).await?;
        let Some(bytes) = bytes else { return Err(failure) };
        let caller = Caller { translates: false, ..caller };
        let (record, body) = (caller.record.clone(), self.body(bytes, caller.claim())?);
        let path = http.uri().path_and_query().map_or(http.path(), |path| path.as_str());
        record.retry();
        record.untranslated(failure.param.as_deref().unwrap_or(&failure.code));
        let answer = front.answer(&self.core, Handling::Pure, Method::POST, path, body, caller).await?;
        let response = chat::respond(&self.core, answer, false).await;
        response.map_err(|own| if matches!(own.status, 400 | 404 | 405 | 422 | 500 | 501) { failure } else { own })
    }
}
