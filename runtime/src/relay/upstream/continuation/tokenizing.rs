//! Asks the engine for the ids of a text, and for the text of ids.
//!
//! A router may pass on only OpenAI's routes. A request for one token then tells the same, for the price of a prefill.

use std::collections::HashMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Continuation, Sample};
use crate::relay::upstream::call::Edits;

const COMPLETIONS: &str = "/v1/completions";

/// A response of an engine's `/tokenize`. A `Value` would take twenty times its size.
#[derive(Deserialize)]
pub struct Tokens {
    pub tokens: Vec<u32>,
    /// SGLang may give -1.
    #[serde(default)]
    pub max_model_len: Value,
}

#[derive(Serialize)]
struct Addressed<'a, T> {
    #[serde(flatten)]
    body: T,
    #[serde(skip_serializing_if = "Option::is_none")]
    model: Option<&'a str>,
}

impl Continuation {
    /// Asks another route of the engine, about this request's model.
    pub async fn ask(&self, path: &'static str, body: impl Serialize) -> Option<Bytes> {
        self.line.ask(path, self.addressed(body)).await
    }

    /// Sends the request itself to another route, such as one that renders its prompt.
    pub async fn ask_with_request(&self, path: &'static str, edits: Edits) -> Option<Bytes> {
        let unstreamed = vec![("stream", Value::from(false)), ("stream_options", Value::Null)];
        self.line.ask(path, self.call.body.for_another_engine([unstreamed, edits].concat())).await
    }

    /// The prompt of the request with these changes.
    pub async fn render(&self, edits: Edits) -> Option<Vec<u32>> {
        match ids_in(self.ask_with_request("/tokenize", edits.clone()).await) {
            None if self.may_generate_instead() => {
                Some(self.sample(edits, 1).await?.prompt).filter(|it| !it.is_empty())
            }
            ids => ids,
        }
    }

    /// `body` is for `/tokenize`, and has a `prompt`.
    pub async fn tokenize(&self, mut body: Value) -> Option<Vec<u32>> {
        match ids_in(self.ask("/tokenize", &body).await) {
            None if self.may_generate_instead() && body["prompt"] == "" => Some(Vec::new()),
            None if self.may_generate_instead() => {
                (body["max_tokens"], body["stream"], body["return_token_ids"]) = (1.into(), true.into(), true.into());
                body.as_object_mut()?.extend(self.call.body.standing.clone().map(|(name, salt)| (name.into(), salt)));
                let chunks = self.line.listen(Some(COMPLETIONS), self.addressed(body)).await.into_success()?;
                Some(Sample::of(&chunks).prompt).filter(|it| !it.is_empty())
            }
            ids => ids,
        }
    }

    /// By vLLM's routes, with special tokens spelled out.
    pub async fn detokenize(&self, ids: &[u32]) -> Option<String> {
        #[derive(Serialize)]
        struct Echo<'a> {
            prompt: &'a [u32],
            echo: bool,
            max_tokens: u32,
            #[serde(flatten)]
            salt: HashMap<&'static str, Value>,
        }
        if !self.dictionary.lock().is_empty() {
            return self.look_up(ids).await;
        }
        match text_in(self.ask("/detokenize", HashMap::from([("tokens", ids)])).await, "/prompt") {
            None if self.may_generate_instead() && ids.is_empty() => Some(String::new()),
            None if self.may_generate_instead() => {
                let salt = self.call.body.standing.clone().into_iter().collect();
                let echo = self.ask(COMPLETIONS, Echo { prompt: ids, echo: true, max_tokens: 0, salt }).await;
                if echo.is_some() { text_in(echo, "/choices/0/text") } else { self.look_up(ids).await }
            }
            text => text,
        }
    }

    fn may_generate_instead(&self) -> bool {
        self.server.capabilities.is_pool && self.has_ids()
    }

    fn addressed(&self, body: impl Serialize) -> Vec<Bytes> {
        let body = Addressed { body, model: self.call.features.model.as_deref() };
        vec![serde_json::to_vec(&body).expect("it is an object").into()]
    }
}

impl Tokens {
    pub fn of(response: Option<Bytes>) -> Option<Self> {
        serde_json::from_slice(&response?).ok()
    }
}

pub fn ids_in(response: Option<Bytes>) -> Option<Vec<u32>> {
    Some(Tokens::of(response)?.tokens)
}

pub fn text_in(response: Option<Bytes>, pointer: &str) -> Option<String> {
    match serde_json::from_slice::<Value>(&response?).ok()?.pointer_mut(pointer)?.take() {
        Value::String(text) => Some(text),
        _ => None,
    }
}
