//! Another engine, as a trial generation sees it. It is asked by the first of OpenAI's routes that it takes.

use std::sync::LazyLock;

use prometheus::IntCounter;
use regex::bytes::Regex;
use reqwest::header::{HeaderMap, HeaderValue};
use serde_json::{Value, json};

use super::{
    Endpoint, trial,
    upstream::{Profile, pool::has_reached_none},
};
use crate::{
    answer::Failure,
    base::{
        fitness::{Candidate, Flaw, NEW_TOKENS, RUNS, Reading},
        resume::weights::{Signature, first_sentence},
    },
};

const COMPLETIONS: &str = "/v1/completions";
const CHAT: &str = "/v1/chat/completions";
const EMBEDDINGS: &str = "/v1/embeddings";
/// JSON has no such number, so an engine writes it all the same, or says that it could not.
static NAN: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"(?i)\bnan\b|Out of range float").expect("it is valid"));

pub struct Engine<'a> {
    pub endpoint: &'a Endpoint,
    pub server: &'a Profile,
    /// A client's, for an engine whose own we lack.
    pub key: Option<HeaderValue>,
    pub tokens: &'a IntCounter,
}

impl Candidate for Engine<'_> {
    async fn read(&self, text: &str) -> Result<Reading, Flaw> {
        let scored = json!({"prompt": text, "max_tokens": NEW_TOKENS, "temperature": 0, "logprobs": 1, "echo": true});
        let requests = [
            // Twice, since one chance error would leave its weights unknown.
            (COMPLETIONS, scored.clone()),
            (COMPLETIONS, scored),
            (COMPLETIONS, json!({"prompt": text, "max_tokens": NEW_TOKENS, "temperature": 0, "logprobs": 1})),
            (COMPLETIONS, json!({"prompt": text, "max_tokens": NEW_TOKENS})),
            (CHAT, json!({"messages": [{"role": "user", "content": text}], "max_tokens": NEW_TOKENS})),
            (EMBEDDINGS, json!({"input": text})),
        ];
        Ok(reading_in(&self.first_taken(requests).await?, text))
    }

    async fn answer(&self, prompt: &str, most_tokens: usize) -> Result<String, Flaw> {
        let requests = [
            (
                CHAT,
                json!({"messages": [{"role": "user", "content": prompt}], "max_tokens": most_tokens, "temperature": 0}),
            ),
            (COMPLETIONS, json!({"prompt": prompt, "max_tokens": most_tokens, "temperature": 0})),
        ];
        let choice = &self.first_taken(requests).await?["choices"][0];
        let texts = ["/message/reasoning", "/message/reasoning_content", "/message/content", "/text"];
        Ok(texts.into_iter().filter_map(|it| choice.pointer(it)?.as_str()).collect())
    }
}

impl Engine<'_> {
    /// The signature of whichever pod of a pool gets the request. `None` if it tells no scores.
    ///
    /// The runs go in one request, so that they reach one pod. A random prompt goes first, or a router that
    /// goes by prefixes would send every sample to the same.
    pub async fn sign(&self) -> Result<Option<Signature>, Flaw> {
        let prompts = [vec![rand::random::<u32>().to_string()], vec![first_sentence().into(); RUNS]].concat();
        let body = json!({"prompt": prompts, "max_tokens": 1, "temperature": 0, "logprobs": 1, "echo": true});
        let response = match self.post(COMPLETIONS, body).await {
            // An engine may fail every request for scores, and no answer must wait for ever on that.
            Err(Flaw::Untriable | Flaw::NotANumber | Flaw::Error(_)) => return Ok(None),
            response => response?,
        };
        let scores = |choice: &Value| {
            let scores = choice["logprobs"]["token_logprobs"].as_array().into_iter().flatten();
            scores.skip(1).filter_map(Value::as_f64).map(|it| it as f32).collect()
        };
        let runs: Vec<_> =
            response["choices"].as_array().into_iter().flatten().filter(|it| it["index"] != 0).map(scores).collect();
        Ok(Signature::of(&runs).filter(|_| !runs.is_empty()))
    }

    /// A model of another kind may answer 500 to a route that it lacks, so an error counts only if none is taken.
    async fn first_taken<const N: usize>(&self, requests: [(&str, Value); N]) -> Result<Value, Flaw> {
        let mut error = None;
        for (path, body) in requests.into_iter().filter(|(path, _)| !self.server.only_embeds || *path == EMBEDDINGS) {
            match self.post(path, body).await {
                Err(Flaw::Untriable) => {}
                Err(flaw @ Flaw::Error(_)) => error = error.or(Some(flaw)),
                other => return other,
            }
        }
        Err(error.unwrap_or(Flaw::Untriable))
    }

    async fn post(&self, path: &str, mut body: Value) -> Result<Value, Flaw> {
        if let Some(model) = self.server.base_name() {
            body["model"] = model.into();
        }
        let request = trial::request(self.endpoint, path, body.to_string().into(), self.key.as_ref());
        let response = self.endpoint.fetch(request, trial::PATIENCE).await.map_err(|error| {
            let is_away = error.is_connect() || error.is_timeout();
            if is_away { Flaw::Inconclusive } else { Flaw::Unavailable("a broken connection".into()) }
        })?;
        let (status, json) = (response.status, serde_json::from_slice::<Value>(&response.body).ok());
        match (status.as_u16(), json) {
            (200, Some(json)) if json["error"].is_null() => {
                self.tokens.inc_by(json["usage"]["total_tokens"].as_u64().unwrap_or(0));
                Ok(json)
            }
            _ if NAN.is_match(&response.body) => Err(Flaw::NotANumber),
            (408 | 429, _) => Err(Flaw::Inconclusive),
            (code @ (500 | 502..), _) => {
                let is_away = has_reached_none(status, &response.body);
                let message = Failure::of_upstream(code, HeaderMap::new(), response.body).message;
                let flaw = if is_away { Flaw::Unavailable } else { Flaw::Error };
                Err(flaw(format!("{code}: {message:.300}")))
            }
            _ => Err(Flaw::Untriable),
        }
    }
}

/// A null stands for NaN, but for the first token of a prompt, which has no score.
fn reading_in(response: &Value, prompt: &str) -> Reading {
    fn list(value: &Value) -> &[Value] {
        value.as_array().map_or(&[], Vec::as_slice)
    }
    let number = |value: &Value| value.as_f64().unwrap_or(f64::NAN) as f32;
    if list(&response["data"][0]["embedding"]).iter().any(Value::is_null) {
        return Reading { generated: vec![f32::NAN], ..Reading::default() };
    }
    let (choice, logprobs) = (&response["choices"][0], &response["choices"][0]["logprobs"]);
    let text = choice["text"].as_str().unwrap_or_default();
    let in_chat_shape = list(&logprobs["content"]).iter().map(|it| &it["logprob"]);
    let mut scores: Vec<_> = list(&logprobs["token_logprobs"]).iter().chain(in_chat_shape).map(number).collect();
    let new_tokens = response["usage"]["completion_tokens"].as_u64().map_or(NEW_TOKENS, |it| it as usize);
    let generated = scores.split_off(scores.len().saturating_sub(new_tokens));
    let text = text.split_once(prompt).map_or(text, |(_, new)| new).into();
    Reading { prompt: scores.into_iter().skip(1).collect(), generated, text }
}
