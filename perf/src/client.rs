//! Sends one streamed completion, with no retry, and records all that came back.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use lastword_protocol::sse;
use reqwest::RequestBuilder;
use serde::Deserialize;
use serde_json::Value;

const ENDED_EARLY: &str = "the stream ended before its answer did";

#[derive(Clone)]
pub struct Client {
    http: reqwest::Client,
    base: String,
    api_key: Option<String>,
}

pub struct Exchange {
    pub sent: Instant,
    /// When each chunk of the answer came.
    pub arrivals: Vec<Instant>,
    pub text: String,
    /// By the server's usage, where it gives one.
    pub tokens: Option<usize>,
    /// Where the server gives them.
    pub token_ids: Option<Vec<u32>>,
    pub logprobs: Vec<f64>,
    pub end: End,
}

pub enum End {
    /// A finish reason came, and then `[DONE]`.
    Whole,
    /// It began with 200 and was not whole.
    Cut(String),
    Status(u16, String),
    /// No response came at all.
    Unanswered(String),
}

#[derive(Deserialize)]
struct Chunk {
    #[serde(default)]
    choices: Vec<Choice>,
    usage: Option<Usage>,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct Choice {
    text: Option<String>,
    token_ids: Option<Vec<u32>>,
    logprobs: Option<Logprobs>,
    finish_reason: Option<String>,
}

#[derive(Deserialize)]
struct Logprobs {
    #[serde(default)]
    token_logprobs: Vec<f64>,
}

#[derive(Deserialize)]
struct Usage {
    completion_tokens: usize,
}

impl Client {
    /// `patience` is the longest silence that is waited out.
    pub fn new(url: &str, api_key: Option<String>, pooled: bool, patience: Duration) -> Result<Self> {
        let url = url.trim().trim_end_matches('/').trim_end_matches("/v1");
        let base = if url.contains("://") { url.into() } else { format!("http://{url}") };
        let http = reqwest::Client::builder().no_proxy().retry(reqwest::retry::never()).read_timeout(patience);
        let http = http.pool_max_idle_per_host(if pooled { usize::MAX } else { 0 }).build()?;
        Ok(Self { http, base, api_key })
    }

    /// The first that the server lists.
    pub async fn model(&self) -> Result<String> {
        let ask = async {
            self.authorised(self.http.get(format!("{}/v1/models", self.base)))
                .send()
                .await?
                .error_for_status()?
                .json()
                .await
        };
        let list: Value = ask.await.with_context(|| format!("cannot list the models at {}", self.base))?;
        list["data"][0]["id"].as_str().map(String::from).context("the server lists no model")
    }

    pub async fn stream(&self, body: &Value) -> Exchange {
        let mut exchange = Exchange {
            sent: Instant::now(),
            arrivals: Vec::new(),
            text: String::new(),
            tokens: None,
            token_ids: None,
            logprobs: Vec::new(),
            end: End::Whole,
        };
        exchange.end = match self.post("/v1/completions", body).await {
            Ok(response) => exchange.read(response).await.map_or_else(End::Cut, |()| End::Whole),
            Err(end) => end,
        };
        exchange
    }

    /// The response, if its status is a success.
    pub async fn post(&self, path: &str, body: &Value) -> Result<reqwest::Response, End> {
        match self.authorised(self.http.post(format!("{}{path}", self.base))).json(body).send().await {
            Err(error) => Err(End::Unanswered(root_cause(error))),
            Ok(response) if response.status().is_success() => Ok(response),
            Ok(response) => Err(End::Status(response.status().as_u16(), response.text().await.unwrap_or_default())),
        }
    }

    fn authorised(&self, request: RequestBuilder) -> RequestBuilder {
        match &self.api_key {
            Some(key) => request.bearer_auth(key),
            None => request,
        }
    }
}

/// Hands over the data of each event before `[DONE]`. Fails if that does not come.
pub async fn read_events(
    mut response: reqwest::Response,
    mut take: impl FnMut(&[u8]) -> Result<(), String>,
) -> Result<(), String> {
    let (mut reader, mut done) = (sse::Reader::default(), false);
    // To the very end, so that a connection which may be pooled is.
    while let Some(bytes) =
        response.chunk().await.or_else(|error| if done { Ok(None) } else { Err(root_cause(error)) })?
    {
        reader.push(&bytes);
        while let Some(event) = reader.next_event() {
            match event.get("data") {
                Some(data) if data.trim_ascii() == b"[DONE]" => done = true,
                Some(data) => take(&data)?,
                None => {}
            }
        }
    }
    if done { Ok(()) } else { Err(ENDED_EARLY.into()) }
}

impl Exchange {
    async fn read(&mut self, response: reqwest::Response) -> Result<(), String> {
        let mut finished = false;
        let take = |data: &[u8]| {
            finished |= self.take(serde_json::from_slice(data).map_err(|error| error.to_string())?)?;
            Ok(())
        };
        read_events(response, take).await?;
        if finished { Ok(()) } else { Err(ENDED_EARLY.into()) }
    }

    /// Returns whether the chunk had a finish reason.
    fn take(&mut self, chunk: Chunk) -> Result<bool, String> {
        if let Some(error) = chunk.error {
            return Err(error["message"].as_str().map_or_else(|| error.to_string(), String::from));
        }
        self.tokens = chunk.usage.map(|usage| usage.completion_tokens).or(self.tokens);
        let Some(choice) = chunk.choices.first() else { return Ok(false) };
        if let Some(ids) = &choice.token_ids {
            self.token_ids.get_or_insert_default().extend(ids);
        }
        self.logprobs.extend(choice.logprobs.iter().flat_map(|it| &it.token_logprobs));
        let text = choice.text.as_deref().unwrap_or_default();
        if !text.is_empty() || choice.token_ids.as_ref().is_some_and(|ids| !ids.is_empty()) {
            self.arrivals.push(Instant::now());
            self.text += text;
        }
        Ok(choice.finish_reason.is_some())
    }

    pub fn first_token(&self) -> Option<Duration> {
        self.arrivals.first().map(|first| *first - self.sent)
    }

    pub fn gaps(&self) -> impl Iterator<Item = Duration> {
        self.arrivals.windows(2).map(|pair| pair[1] - pair[0])
    }
}

impl End {
    pub fn fault(&self) -> Option<String> {
        match self {
            Self::Whole => None,
            Self::Cut(cause) | Self::Unanswered(cause) => Some(cause.clone()),
            Self::Status(status, body) => {
                Some(format!("{status} {:.200}", body.split_whitespace().collect::<Vec<_>>().join(" ")))
            }
        }
    }
}

pub fn root_cause(error: reqwest::Error) -> String {
    anyhow::Error::from(error).root_cause().to_string()
}
