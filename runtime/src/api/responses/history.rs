//! Reads what a request takes from stored responses, within the limit of a body.

use std::collections::HashMap;

use actix_web::HttpRequest;
use serde_json::Value;

use super::{
    Responses,
    input::Given,
    not_found,
    stored::{Id, Log},
};
use crate::{
    answer::{Failure, code},
    api::translate::Change,
    base::budget::{self, Claim},
    http::body,
};

pub struct History<'a> {
    api: &'a Responses,
    http: &'a HttpRequest,
    outputs: HashMap<Id, Vec<Value>>,
    /// Of the body, with what has been filled in.
    pub size: usize,
    claim: &'a mut Claim,
}

impl<'a> History<'a> {
    pub fn new(api: &'a Responses, http: &'a HttpRequest, size: usize, claim: &'a mut Claim) -> Self {
        Self { api, http, outputs: HashMap::new(), size, claim }
    }

    /// Each response keeps all of its input, so a conversation outlives its first turns' retention.
    pub async fn fill_in(&mut self, previous: Option<&str>, given: Vec<Given>) -> Result<Vec<Value>, Failure> {
        let mut items = match previous {
            Some(id) => self.conversation(id).await.map_err(|error| about("previous_response_id", error))?,
            None => Vec::new(),
        };
        for item in given {
            items.push(match item {
                Given::Item(item) => item,
                Given::Reference(id) => self.referred_to(&id).await.map_err(|error| about("input", error))?,
            });
        }
        Ok(items)
    }

    async fn conversation(&mut self, id: &str) -> Result<Vec<Value>, Failure> {
        let id = Id::parse(id).ok_or_else(not_found)?;
        let (mut items, size) =
            self.api.input(self.api.find(id, self.http).await?, &mut budget::RESPONSES.claim()).await?;
        self.count(size)?;
        items.extend_from_slice(self.output(id).await?);
        Ok(items)
    }

    async fn referred_to(&mut self, id: &str) -> Result<Value, Failure> {
        let output = self.output(Id::of_item(id).ok_or_else(not_found)?).await?;
        let item = output.iter().find(|item| item["id"] == id).cloned().ok_or_else(not_found)?;
        // Again, since a request can refer to one item many times.
        self.count(item.to_string().len())?;
        Ok(item)
    }

    async fn output(&mut self, id: Id) -> Result<&[Value], Failure> {
        // The embedded store never waits, so a long list would otherwise keep the thread from probes and streams.
        tokio::task::yield_now().await;
        if !self.outputs.contains_key(&id) {
            let log = Log::read(self.api, self.api.find(id, self.http).await?).await?;
            if !log.has_ended() {
                return Err(Failure::invalid("", "that response has not ended: wait for it, or cancel it"));
            }
            self.count(log.changes.iter().map(Change::size).sum())?;
            self.outputs.insert(id, log.into_events().into_items());
        }
        Ok(&self.outputs[&id])
    }

    fn count(&mut self, bytes: usize) -> Result<(), Failure> {
        self.size += bytes;
        if self.size > body::MAX_BYTES {
            let message = format!("the input with its history is over the limit of {} MiB", body::MAX_BYTES >> 20);
            return Err(Failure::new(code::BODY_TOO_LARGE, message));
        }
        self.claim.resize(self.size).map_err(|_| self.api.chat.core.refuse_for_lack_of(body::MEMORY))
    }
}

fn about(param: &str, error: Failure) -> Failure {
    if error.status >= 500 { error } else { Failure { message: format!("{param}: {error}"), ..error.about(param) } }
}
