//! `POST /v1/responses`. The chat is started before anything is stored, so a request that is refused leaves nothing.

use std::rc::Rc;

use actix_web::{HttpRequest, HttpResponse, web::Payload};
use bytes::Bytes;
use lastword_policy::{
    holding::{Holding, Takeover},
    outcome::Recourse,
    pod::Rank,
};
use serde_json::Value;
use tokio::{sync::mpsc, time::Instant};

use super::{
    Events, Follower, Responses,
    history::History,
    holder::{self, Holder},
    input,
    request::Request,
    stored::{self, Metadata},
    whole,
};
use crate::{
    answer::{Caller, Failure},
    api::translate::{Progress, draft::invalid},
    base::offload,
    http::{body::Body, sse},
    store::{Entry, Key, PATIENCE, RETRY_EVERY, State},
};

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
    let body = Body::read(&api.chat.core, &http, payload, Rank::New).await?;
    api.chat.core.may_admit(Rank::New)?;
    let (plan, caller) = (plan(&api, &http, body).await?, Caller::translating(&api.chat.core, &http));
    caller.record.response_id(&plan.head.id.to_string());
    if plan.entry.is_some() {
        // So that no work is done for an answer that could not be kept.
        api.store.check().await?;
    }
    let result = if plan.is_streamed || plan.is_background {
        start(api, plan, caller).await
    } else {
        run(&api, plan, caller).await
    };
    result.map_err(in_this_apis_words)
}

async fn plan(api: &Responses, http: &HttpRequest, body: Body) -> Result<Plan, Failure> {
    let size = body.bytes.len();
    let read = move || {
        let mut request = Request::of(body.parse()?)?;
        Ok::<_, Failure>((input::read(request.input.take())?, request, body.claim))
    };
    let (given, request, mut claim) = offload::run_if_large(size, read).await??;
    let mut history = History::new(api, http, size, &mut claim);
    let items = history.fill_in(request.previous.as_deref(), given).await?;
    if items.is_empty() {
        return Err(invalid("input", "it is missing or empty"));
    }
    let Request { head, mut chat, is_streamed, is_stored, is_background, .. } = request;
    let write = move || {
        items.iter().for_each(|item| input::add_to_chat(item, &mut chat));
        let input = || Value::from(items).to_string().into();
        let entry = is_stored.then(|| Entry { records: vec![head.encode()], input: input(), request: Bytes::new() });
        (head, entry, chat.finish())
    };
    let (head, entry, chat) = offload::run_if_large(history.size, write).await?;
    if let Some(entry) = &entry {
        holder::check_size(api, size_of_entry(entry))?;
    }
    Ok(Plan { key: api.key(head.id, http), head, entry, chat: api.chat.body(chat, claim)?, is_streamed, is_background })
}

/// Nobody learns the id of such a response before its end, so it is stored once, whole.
async fn run(api: &Responses, plan: Plan, caller: Caller) -> Result<HttpResponse, Failure> {
    // The request stays in flight for as long as `answer` lives, so a shutdown waits for the store.
    let mut answer = api.chat.ask(plan.chat, caller).await?;
    let progress = Progress { resume: String::new(), changes: answer.whole().await? };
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
    let Some(entry) = entry else {
        let mut answer = api.chat.ask(chat, caller).await?;
        sse::unless_held(answer.accepted()).await?;
        return Ok(super::follower::unstored(answer, Events::new(head, 0)));
    };
    let core = &api.chat.core;
    let take_permit = || core.connections.take_permit().ok_or_else(|| core.refuse_for_lack_of("open connections"));
    let permit = is_background.then(take_permit).transpose()?;
    let entry = Entry { request: chat.bytes.clone(), ..entry };
    let mut answer = api.chat.ask(chat, Caller { wants_resume: true, ..caller.clone() }).await?;
    sse::unless_held(answer.accepted()).await?;
    caller.record.set_recourse(api.recourse());
    let state = if is_background { State::Background } else { State::Foreground };
    // If that fails, the client has nothing to come back for.
    let lease = api.store.create(key, state, &entry).await.map_err(Failure::from).inspect_err(|error| {
        caller.record.set_recourse(Recourse::None);
        answer.give_up(error);
    })?;

    let (client, direct) = is_streamed.then(mpsc::unbounded_channel).unzip();
    let holding =
        Holding { is_background, has_client: is_streamed, is_shared: api.store.is_shared, stage: Takeover::None };
    let (record, size) = (caller.record.clone(), size_of_entry(&entry));
    let holder = Holder { api: api.clone(), record, lease, client, holding, size, _permit: permit };
    actix::spawn(holder.run(answer));
    match direct {
        Some(direct) => Ok(Follower::of_holder(api, key, caller, head, direct).respond()),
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
