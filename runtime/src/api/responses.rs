//! OpenAI's Responses API.
//!
//! `request`, `input` and `tools` turn a body into a chat. A `holder` task writes the chat's changes to the store, each with what
//! continues the answer after it, and only then does a `follower` write them out as `events`. When a holder is gone,
//! `takeover` starts another from what is stored.

mod ahead;
mod create;
mod custom;
pub(super) mod events;
mod feed;
mod follower;
mod history;
mod holder;
mod input;
mod output;
mod reasoning;
mod request;
pub(super) mod stored;
mod takeover;
mod tools;

use std::{collections::HashMap, rc::Rc};

use actix_web::{
    HttpRequest, HttpResponse,
    guard::{self, GuardContext},
    web::{self, Json, ServiceConfig},
};
use events::Events;
use follower::Follower;
use lastword_policy::{outcome::Recourse, pod::Rank};
use serde_json::{Value, json};
use stored::{Id, Log};

use super::translate::{Change, Chat, draft::invalid};
use crate::{
    answer::{Caller, Failure, code},
    base::{
        budget::{self, Claim},
        numbers::{self, Keep},
        offload,
    },
    http::{body::Body, error::resource, large, records::record_of},
    store::{Key, Lost, Part, Source, Store, StoreError},
};

const PATH: &str = "/v1/responses";
const MAX_LISTED: usize = 100;

/// Each HTTP thread has its own.
pub(super) struct Responses {
    chat: Chat,
    store: Rc<Store>,
}

/// A call about one stored response.
struct ResponseCall {
    api: Rc<Responses>,
    http: HttpRequest,
    id: Id,
    key: Key,
    query: HashMap<String, String>,
}

pub fn routes(config: &mut ServiceConfig, chat: Chat, store: &Source) {
    let api = Rc::new(Responses { store: store.open(chat.core.metrics.store.clone()), chat });
    actix::spawn(takeover::sweep(api.clone()));
    let one = resource(&format!("{PATH}/{{id}}"), "GET, DELETE")
        .get(async |http| ResponseCall::of(http).await?.retrieve().await)
        .delete(async |http| ResponseCall::of(http).await?.delete().await);
    config
        .app_data(api)
        .service(
            resource(PATH, "POST")
                .post(async |http, body| create::create(Responses::of(&http), http, body).await)
                .route(web::get().guard(guard::fn_guard(is_upgrade)).to(no_websocket)),
        )
        .service(
            resource(&format!("{PATH}/input_tokens"), "POST")
                .post(async |http, body| create::count(Responses::of(&http), http, body).await),
        )
        .service(resource(&format!("{PATH}/compact"), "POST").post(no_compaction))
        .service(one)
        .service(
            resource(&format!("{PATH}/{{id}}/cancel"), "POST")
                .post(async |http| ResponseCall::of(http).await?.cancel().await),
        )
        .service(
            resource(&format!("{PATH}/{{id}}/input_items"), "GET")
                .get(async |http| ResponseCall::of(http).await?.list().await),
        );
}

impl Responses {
    fn of(http: &HttpRequest) -> Rc<Self> {
        http.app_data::<Rc<Self>>().expect("`routes` has put it there").clone()
    }

    /// A cut loses nothing only if the store outlives this process.
    fn recourse(&self) -> Recourse {
        if self.store.is_shared { Recourse::AnyReplica } else { Recourse::ThisProcess }
    }

    async fn find(&self, id: Id, http: &HttpRequest) -> Result<Key, Failure> {
        Ok(self.store.find(id.0, record_of(http).identity()).await?)
    }

    /// `stored` bytes take a few times as much once they are read and written out again.
    fn resize(&self, claim: &mut Claim, stored: usize) -> Result<(), Failure> {
        claim.resize(4 * stored).map_err(|_| self.chat.core.refuse_for_lack_of("memory for stored responses"))
    }

    /// The items, and their size in the store.
    async fn input(&self, key: Key, claim: &mut Claim) -> Result<(Vec<Value>, usize), Failure> {
        let bytes = self.store.part(key, Part::Input).await?.ok_or_else(not_found)?;
        let size = bytes.len();
        self.resize(claim, size)?;
        let items = offload::run_if_large(size, move || numbers::parse(&bytes, Keep::All)).await?;
        let Ok(Value::Array(items)) = items else { return Err(stored::unreadable(())) };
        Ok((items, size))
    }
}

impl ResponseCall {
    async fn of(http: HttpRequest) -> Result<Self, Failure> {
        let (api, id) = (Responses::of(&http), Id::parse(http.match_info().query("id")).ok_or_else(not_found)?);
        let query = web::Query::from_query(http.query_string()).map_err(|error| Failure::invalid("", error))?.0;
        Ok(Self { key: api.find(id, &http).await?, api, http, id, query })
    }

    async fn retrieve(self) -> Result<HttpResponse, Failure> {
        let is_streamed = match self.query.get("stream").map(|it| it.to_lowercase()).as_deref() {
            None | Some("" | "false" | "0") => false,
            Some("true" | "1") => true,
            Some(_) => return Err(invalid("stream", "expected true or false")),
        };
        // -1 is the number before the first event's.
        let skipped = self.number("starting_after", -1..=i64::from(u32::MAX))?.map_or(0, |after| after + 1);
        let log = Log::read(&self.api, self.key).await?;
        let caller = Caller::translating(&self.api.chat.core, &self.http);
        caller.record.response_id(&self.id.to_string());
        if is_streamed {
            return Ok(Follower::of_log(self.api, self.key, caller, log, skipped as u64)?.respond());
        }
        if !log.is_held && !log.has_ended() {
            takeover::ask_for(&self.api, self.key, caller);
        }
        whole(log.into_events()).await
    }

    async fn cancel(self) -> Result<HttpResponse, Failure> {
        loop {
            let lease = self.api.store.seize(self.key).await?;
            let mut log = Log::read(&self.api, self.key).await?;
            let Some(mut lease) = lease else { return whole(log.into_events()).await };
            if !log.has_ended() {
                match lease.append(&stored::encode(lease.length(), &Change::Cancelled.into())).await {
                    Ok(()) => log.changes.push(Change::Cancelled),
                    Err(Lost::Store(fault)) => return Err(fault.into()),
                    // Another call to cancel or delete it has come between.
                    Err(Lost::Fenced | Lost::Damaged) => continue,
                }
            }
            lease.finish().await;
            return whole(log.into_events()).await;
        }
    }

    async fn delete(self) -> Result<Json<Value>, Failure> {
        if !self.api.store.delete(self.key).await? {
            return Err(not_found());
        }
        Ok(Json(json!({"id": self.id.to_string(), "object": "response", "deleted": true})))
    }

    async fn list(self) -> Result<HttpResponse, Failure> {
        let limit = self.number("limit", 1..=MAX_LISTED as i64)?.map_or(20, |limit| limit as usize);
        let mut claim = budget::RESPONSES.claim();
        let (mut items, size) = self.api.input(self.key, &mut claim).await?;
        match self.query.get("order").map(String::as_str) {
            None | Some("desc") => items.reverse(),
            Some("asc") => {}
            Some(_) => return Err(invalid("order", "expected asc or desc")),
        }
        if let Some(after) = self.query.get("after") {
            let at = items.iter().position(|item| item["id"] == **after);
            items.drain(..=at.ok_or_else(|| invalid("after", "this response has no such item"))?);
        }
        let has_more = items.len() > limit;
        items.truncate(limit);
        let [first, last] = [items.first(), items.last()].map(|item| item.map_or(json!(""), |item| item["id"].clone()));
        let mut list = json!({"object": "list", "first_id": first, "last_id": last, "has_more": has_more});
        list["data"] = items.into();
        let json = offload::run_if_large(size, move || numbers::to_string(&list)).await?;
        Ok(large::json(HttpResponse::Ok(), claim.attach(json.into())))
    }

    fn number(&self, name: &str, range: std::ops::RangeInclusive<i64>) -> Result<Option<i64>, Failure> {
        let wanted = || invalid(name, &format!("expected a whole number from {} to {}", range.start(), range.end()));
        let read = |text: &String| text.trim().parse().ok().filter(|number| range.contains(number)).ok_or_else(wanted);
        self.query.get(name).filter(|text| !text.is_empty()).map(read).transpose()
    }
}

async fn whole(mut events: Events) -> Result<HttpResponse, Failure> {
    let claim = events.claim.take().unwrap_or_else(|| budget::RESPONSES.claim());
    let json = offload::run_if_large(events.size(), move || events.response()).await?;
    Ok(large::json(HttpResponse::Ok(), claim.attach(json.into())))
}

fn is_upgrade(request: &GuardContext<'_>) -> bool {
    request.head().headers().contains_key("upgrade")
}

/// On this status Codex falls back on HTTP at once. On any other it first tries again.
async fn no_websocket() -> Result<HttpResponse, Failure> {
    Err(Failure::new(code::NO_WEBSOCKET, "responses are not served over a WebSocket: send a POST with `stream: true`"))
}

/// The body is read first: a refusal that leaves it unread closes the connection under the sender.
async fn no_compaction(http: HttpRequest, body: web::Payload) -> Result<HttpResponse, Failure> {
    Body::read_as_sent(&Responses::of(&http).chat.core, &http, body, Rank::New).await?;
    let message = "this server does not compact a conversation: ask the model for a summary in a response";
    Err(Failure::new(code::NO_SUCH_ROUTE, message))
}

/// The same for another key's response, so that its existence stays private too.
fn not_found() -> Failure {
    let message = "there is no such response for this API key: it was not stored, has expired or was deleted";
    Failure::new(code::RESPONSE_NOT_FOUND, message)
}

impl From<StoreError> for Failure {
    /// The cause is for the log alone, since it can name the store's address.
    fn from(fault: StoreError) -> Self {
        let (code, state) = match fault {
            StoreError::Unavailable(_) => (code::STORE_UNAVAILABLE, "is down or too slow"),
            StoreError::Full => (code::STORE_FULL, "is full"),
        };
        let message = format!("the store of responses {state}. Chat completions and `store: false` do not need it");
        Self::new(code, message)
    }
}
