//! Calls this process's own chat route, with no socket in between. An answer thus moves as any chat's does.

mod changes;
pub mod draft;
mod stream;

use std::sync::Arc;

use actix_web::{HttpRequest, HttpResponse, body, http::StatusCode, web::Data};
use bytes::Bytes;
pub use changes::{Change, Finish, Item, Translator, Usage};
use lastword_policy::pod::Rank;
use reqwest::header::{AUTHORIZATION, CONTENT_TYPE, HeaderMap, HeaderValue};
use serde::Deserialize;
use serde_json::Value;
pub use stream::{Progress, Stream};

use super::passthrough;
use crate::{
    answer::caller::Caller,
    base::{
        budget::{self, Claim},
        offload,
        telemetry::Record,
    },
    http::{
        Core,
        body::{Body, MEMORY},
        error::ApiError,
        records::record_of,
    },
    native,
};

const CHAT: &str = "/v1/chat/completions";
const TOKENIZE: &str = "/tokenize";

#[derive(Clone)]
pub enum Engine {
    Own(Data<native::Api>),
    Relayed(Arc<passthrough::Front>),
}

#[derive(Clone)]
pub struct Chat {
    pub core: Data<Core>,
    pub engine: Engine,
}

/// Who a call is made for.
#[derive(Clone)]
pub struct Origin {
    headers: HeaderMap,
    pub record: Record,
    pub caller: Caller,
}

#[derive(Deserialize)]
struct Counted {
    count: u64,
}

impl Origin {
    pub fn of(core: &Core, request: &HttpRequest) -> Self {
        let record = record_of(request);
        Self::new(passthrough::headers(core, request, &record), core.api_key_of(request), record)
    }

    /// For an answer that goes on with no client.
    pub fn of_takeover(core: &Core, route: &str, api_key: Option<&str>) -> Self {
        let record = Record::of_background_work(Record::new_id(), route, core.metrics.clone());
        let mut headers = HeaderMap::new();
        passthrough::identify(&mut headers, &record);
        Self::new(headers, api_key, record)
    }

    /// So that it goes before new requests.
    pub fn begun(mut self) -> Self {
        self.caller.rank = Rank::Begun;
        self
    }

    fn new(mut headers: HeaderMap, api_key: Option<&str>, record: Record) -> Self {
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        if let Some(bearer) = api_key.and_then(|key| HeaderValue::try_from(format!("Bearer {key}")).ok()) {
            headers.insert(AUTHORIZATION, bearer);
        }
        // Resumable, since an error event then has its status.
        let caller =
            Caller { resumable: true, can_go_on: false, takes_events: false, rank: Rank::New, only_warm_up: false };
        Self { headers, record, caller }
    }
}

impl Chat {
    /// Its own, and that of the engine that it runs.
    pub fn api_keys(&self) -> impl Iterator<Item = &str> {
        let engines =
            if let Engine::Relayed(front) = &self.engine { front.dispatcher.hints.api_key.as_deref() } else { None };
        self.core.options.api_keys.iter().map(String::as_str).chain(engines)
    }

    /// Counts a chat's body toward the budget, in place of the body that it was made from.
    pub fn body(&self, bytes: Bytes, mut claim: Claim) -> Result<Body, ApiError> {
        claim.resize(bytes.len()).map_err(|_| self.core.refuse_for_lack_of(MEMORY))?;
        Ok(Body { bytes, claim })
    }

    /// Returns once the request has been taken, or is being held.
    pub async fn stream(&self, body: Body, origin: Origin, translator: Translator) -> Result<Stream, ApiError> {
        Ok(Stream::new(self.call(CHAT, body, origin).await?.into_body(), translator))
    }

    pub async fn whole(&self, body: Body, origin: Origin) -> Result<Vec<Change>, ApiError> {
        let json = read(self.call(CHAT, body, origin).await?).await?;
        let size = json.len();
        let translate = move || {
            let (mut translator, mut changes) = (Translator::default(), Vec::new());
            translator.take(&json, &mut changes)?;
            translator.end(&mut changes).map(|()| changes)
        };
        offload::run_if_large(size, translate).await?
    }

    /// Only some engines count a chat's tokens at `/tokenize`. Any says how many they were once it has run the chat, so
    /// the body should ask for one token.
    pub async fn count(&self, Body { bytes, claim }: Body, origin: Origin) -> Result<u64, ApiError> {
        let first = Body { bytes: bytes.clone(), claim: budget::REQUESTS.claim() };
        match async { read(self.call(TOKENIZE, first, origin.clone()).await?).await }.await {
            Ok(json) => {
                if let Ok(Counted { count }) = serde_json::from_slice(&json) {
                    return Ok(count);
                }
            }
            Err(error) if matches!(self.engine, Engine::Own(_)) || error.status.is_server_error() => return Err(error),
            Err(_) => {}
        }
        let usage = self.whole(Body { bytes, claim }, origin).await?.into_iter().find_map(|change| match change {
            Change::End(usage) => usage,
            _ => None,
        });
        usage.map(|usage| usage.input).ok_or_else(|| engine_error("the engine does not count tokens"))
    }

    async fn call(&self, path: &'static str, body: Body, origin: Origin) -> Result<HttpResponse, ApiError> {
        let (core, Origin { headers, record, caller }) = (self.core.clone(), origin);
        let response = match &self.engine {
            Engine::Own(api) if path == TOKENIZE => native::tokenize(api.clone(), body).await?,
            Engine::Own(api) => native::answer(native::Route::Chat, core, api.clone(), body, caller, record).await?,
            Engine::Relayed(front) => {
                let incoming =
                    passthrough::Incoming { method: reqwest::Method::POST, path: path.into(), headers, body };
                let handling =
                    if path == CHAT { passthrough::Handling::Generation } else { passthrough::Handling::Pure };
                passthrough::relay(handling, core, front, incoming, caller, record).await?
            }
        };
        match response.status() {
            status if status.is_success() => Ok(response),
            status => Err(error_of(status, &read(response).await?)),
        }
    }
}

async fn read(response: HttpResponse) -> Result<Bytes, ApiError> {
    body::to_bytes(response.into_body()).await.map_err(|error| engine_error(&error.to_string()))
}

/// Reads an error of ours or of another engine, whose shapes differ a little.
fn error_of(status: StatusCode, body: &[u8]) -> ApiError {
    let json: Value = serde_json::from_slice(body).unwrap_or_default();
    let error = if json["error"].is_object() { &json["error"] } else { &json };
    let text = |name: &str| error[name].as_str().map(String::from);
    let usual_code = if status.is_client_error() { "invalid_value" } else { "engine_error" };
    ApiError {
        status,
        code: text("code").map_or(usual_code.into(), Into::into),
        message: text("message").or(text("error")).unwrap_or_else(|| String::from_utf8_lossy(body).into()),
        param: text("param"),
        resume: text("resume"),
    }
}

pub fn engine_error(message: &str) -> ApiError {
    ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "engine_error", message)
}
