//! The one interface to any engine, for the APIs that are translated to chats.

use std::sync::Arc;

use reqwest::Method;
use serde::Deserialize;

use crate::{
    answer::{Answer, Caller, Failure},
    base::secret::Secret,
    http::{Core, body::Body},
    native::{self, Route, tokens},
    relay::{self, Handling},
};

#[derive(Clone)]
pub enum Engine {
    Native(Arc<native::FrontEnd>),
    Relayed(Arc<relay::FrontEnd>),
}

#[derive(Deserialize)]
struct Counted {
    count: u64,
}

impl Engine {
    /// Returns once the request has been admitted. It may yet be held, and then refused.
    pub async fn chat(&self, core: &Arc<Core>, body: Body, caller: Caller) -> Result<Answer, Failure> {
        match self {
            Self::Native(front) => front.clone().answer(core, Route::Chat, body, caller).await,
            Self::Relayed(front) => {
                front.answer(core, Handling::Resumable, Method::POST, Route::Chat.into_str(), body, caller).await
            }
        }
    }

    /// The length of a chat's prompt. `None` if the engine cannot tell without running it.
    pub async fn count(&self, core: &Core, body: Body, caller: Caller) -> Result<Option<u64>, Failure> {
        let front = match self {
            Self::Native(front) => {
                return Ok(Some(tokens::run(front.clone(), body, tokens::tokenize).await?.count as u64));
            }
            Self::Relayed(front) => front,
        };
        let ask =
            async { front.answer(core, Handling::Pure, Method::POST, "/tokenize", body, caller).await?.whole().await };
        match ask.await {
            Ok(response) => Ok(serde_json::from_slice(&response.into_json()).ok().map(|Counted { count }| count)),
            Err(failure) if failure.status >= 500 => Err(failure),
            Err(_) => Ok(None),
        }
    }

    /// That of the engine that this process runs.
    pub fn api_key(&self) -> Option<&Secret> {
        if let Self::Relayed(front) = self { front.dispatcher.hints.engine_key.as_ref() } else { None }
    }
}
