//! `POST /v1/responses`. The chat is started before anything is stored, so a request that is refused leaves nothing.

use std::rc::Rc;

use actix_web::{HttpRequest, HttpResponse, web::Payload};
use bytes::Bytes;
use lastword_policy::{
    holding::{Holding, Takeover},
    outcome::Recourse,
};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    Events, Follower, Responses, feed, follower,
    history::History,
    holder::{self, Holder},
    input, reasoning,
    request::Request,
    stored::{self, Metadata},
    whole,
};
use crate::{
    answer::{Caller, Failure, code},
    api::{
        Engine,
        translate::{
            Progress,
            draft::{EXACT, Rules, Task, is_set},
        },
    },
    base::{numbers, offload},
    http::{body::Body, records::record_of, sse},
    store::{Entry, Key, PATIENCE, RETRY_EVERY, State},
};

/// About what a token takes in the store, with its part of the resume string.
const TOKEN_BYTES: usize = 96;
/// Room is kept for no more tokens than these, since most answers end long before their limit.
const USUAL_TOKENS: usize = 2048;

/// A request with its history filled in.
struct Plan {
    key: Key,
    head: Metadata,
    /// The first record and the input, unless it is not to be stored.
    entry: Option<Entry>,
    chat: Body,
    is_streamed: bool,
    is_background: bool,
}

pub async fn create(api: Rc<Responses>, http: HttpRequest, payload: Payload) -> Result<HttpResponse, Failure> {
    let translated = async |body, rules, caller: Caller| {
        api.chat.core.may_admit_try(&caller)?;
        let plan = plan(&api, &http, body, rules, Task::Answer).await?;
        caller.record.response_id(&plan.head.id.to_string());
        if plan.entry.is_some() {
            // So that no work is done for an answer that could not be kept.
            api.store.check().await?;
        }
        let is_whole = !plan.is_streamed && !plan.is_background;
        let result = if is_whole { run(&api, plan, caller).await } else { start(api.clone(), plan, caller).await };
        result.map_err(in_this_apis_words)
    };
    api.chat.serve(&http, payload, for_own_route, translated).await
}

/// `POST /v1/responses/input_tokens`.
pub async fn count(api: Rc<Responses>, http: HttpRequest, payload: Payload) -> Result<HttpResponse, Failure> {
    let translated = async |body, rules, caller| {
        let chat = plan(&api, &http, body, rules, Task::Count).await?.chat;
        let count = api.chat.count(chat, caller).await.map_err(in_this_apis_words)?;
        Ok(HttpResponse::Ok().json(json!({"object": "response.input_tokens", "input_tokens": count})))
    };
    api.chat.serve(&http, payload, for_own_route, translated).await
}

fn for_own_route(json: &mut Value, failure: &Failure) -> bool {
    json.get_mut("input").and_then(Value::as_array_mut).into_iter().flatten().for_each(reasoning::unseal);
    // Nobody could fetch a response that the engine keeps, and it has none of those that we keep.
    let needs_store = json["background"] == true || is_set(&json["previous_response_id"]);
    !needs_store && (!failure.is(code::CONTEXT_LENGTH_EXCEEDED) || json["truncation"] == "auto")
}

async fn plan(api: &Responses, http: &HttpRequest, body: Body, rules: Rules, task: Task) -> Result<Plan, Failure> {
    let size = body.bytes.len();
    let read = move || {
        let mut json = body.parse_exactly(EXACT)?;
        let input = json.get_mut("input").map(Value::take).unwrap_or_default();
        Ok::<_, Failure>((Request::of(json, rules, task)?, input::read(input)?, body.claim))
    };
    let (request, given, mut claim) = offload::run_if_large(size, read).await??;
    let (mut history, own) = (History::new(api, http, size, &mut claim), given.len());
    let items = history.fill_in(request.previous.as_deref(), given).await?;
    let Request { is_streamed, is_stored, is_background, .. } = request;
    let room = TOKEN_BYTES * request.max_tokens.unwrap_or(USUAL_TOKENS).min(USUAL_TOKENS);
    let write = move || {
        let (head, chat) = request.finish(&items, own)?;
        let input = || numbers::to_string(&items.into()).into();
        let entry =
            is_stored.then(|| Entry { records: vec![head.encode()], input: input(), request: Bytes::new(), room });
        Ok::<_, Failure>((head, entry, chat))
    };
    let (head, entry, chat) = offload::run_if_large(history.size, write).await??;
    if let Some(entry) = &entry {
        holder::check_size(api, size_of_entry(entry))?;
    }
    let key = Key::all(head.id.0, record_of(http).identity())[0];
    Ok(Plan { key, head, entry, chat: api.chat.body(chat, claim)?, is_streamed, is_background })
}

/// Nobody learns the id of such a response before its end, so it is stored once, whole.
async fn run(api: &Responses, plan: Plan, caller: Caller) -> Result<HttpResponse, Failure> {
    // The request stays in flight for as long as `answer` lives, so a shutdown waits for the store.
    let mut answer = api.chat.ask(plan.chat, plan.head.style.may_truncate, caller).await?;
    let mut progress = Progress { resume: String::new(), changes: answer.whole().await? };
    stored::stamp(&mut progress.changes);
    if let Some(mut entry) = plan.entry {
        entry.records.push(stored::encode(1, &progress).into());
        holder::check_size(api, size_of_entry(&entry)).inspect_err(|error| answer.give_up(error))?;
        let give_up_at = Instant::now() + PATIENCE;
        while let Err(fault) = api.store.create(plan.key, State::Finished, &entry).await {
            if Instant::now() >= give_up_at {
                return Err(fault.into()).inspect_err(|error| answer.give_up(error));
            }
            tokio::time::sleep(RETRY_EVERY).await;
        }
    }
    whole(Events::after(plan.head, progress.changes)).await
}

async fn start(api: Rc<Responses>, plan: Plan, caller: Caller) -> Result<HttpResponse, Failure> {
    let Plan { key, head, entry, chat, is_streamed, is_background } = plan;
    let (core, may_truncate) = (&api.chat.core, head.style.may_truncate);
    let take_permit = || core.connections.take_permit().ok_or_else(|| core.refuse_for_lack_of("open connections"));
    let permit = is_background.then(take_permit).transpose()?;
    let entry = entry.map(|entry| Entry { request: chat.bytes.clone(), ..entry });
    let asked = async {
        let mut answer =
            api.chat.ask(chat, may_truncate, Caller { wants_resume: entry.is_some(), ..caller.clone() }).await?;
        sse::unless_held(answer.accepted()).await.map(|_| answer)
    };
    // An engine's own route may truncate a single turn too.
    let may_fit_there = may_truncate && matches!(api.chat.engine, Engine::Relayed(_));
    let answer = match asked.await {
        // As from OpenAI. Codex compacts its conversation on this event, and not on a status.
        Err(error) if error.is(code::CONTEXT_LENGTH_EXCEEDED) && !is_background && !may_fit_there => {
            caller.record.give_up(error.fault, &error.code);
            return Ok(follower::refused(head, &error));
        }
        other => other?,
    };
    let Some(entry) = entry else { return Ok(follower::unstored(answer, Events::new(head, 0))) };
    caller.record.set_recourse(api.recourse());
    let state = if is_background { State::Background } else { State::Foreground };
    // If that fails, the client has nothing to come back for.
    let lease = api.store.create(key, state, &entry).await.map_err(Failure::from).inspect_err(|error| {
        caller.record.set_recourse(Recourse::None);
        answer.give_up(error);
    })?;

    let (client, direct) = is_streamed.then(feed::pair).unzip();
    let holding =
        Holding { is_background, has_client: is_streamed, is_shared: api.store.is_shared, stage: Takeover::None };
    let (record, size) = (caller.record.clone(), size_of_entry(&entry));
    let holder = Holder { api: api.clone(), record, lease, client, holding, size, _permit: permit };
    actix::spawn(holder.run(answer));
    match direct {
        // A follower may outlive the answer's stay here, and must not keep it in flight.
        Some(direct) => Ok(Follower::of_holder(api, key, Caller { tries: None, ..caller }, head, direct).respond()),
        None => whole(Events::after(head, Vec::new())).await,
    }
}

fn size_of_entry(entry: &Entry) -> usize {
    entry.input.len() + entry.records.iter().map(Bytes::len).sum::<usize>()
}

fn in_this_apis_words(error: Failure) -> Failure {
    match error.param.as_deref() {
        Some("messages") => error.about("input"),
        Some("max_tokens") => error.about("max_output_tokens"),
        Some("response_format") => error.about("text"),
        Some("reasoning_effort") => error.about("reasoning"),
        _ => error,
    }
}
