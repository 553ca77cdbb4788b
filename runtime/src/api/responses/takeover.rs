//! Continues a stored response that has no holder: one that a client asks for, or any in the background.

use std::{cell::RefCell, collections::HashMap, rc::Rc, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::future::join_all;
use lastword_policy::{
    holding::{Holding, Takeover},
    pod::Rank,
};
use tokio::time::{Instant, sleep};

use super::{
    Responses,
    holder::Holder,
    not_found,
    stored::{Id, Log},
};
use crate::{
    answer::{Caller, Failure, code},
    api::translate::{Change, Translator},
    base::{
        budget,
        keys::{Account, Identity},
    },
    http::{body::Body, sse},
    store::{Key, LEASE, Part},
};

const SWEEP_EVERY: Duration = Duration::from_millis(200);
/// So that replicas share a dead one's responses.
const AT_ONCE: usize = 32;
/// A response that this thread could not go on with is left to others for this long.
const REST: Duration = Duration::from_secs(3);

/// All that is needed to go on.
struct Taken {
    holder: Holder,
    caller: Caller,
    chat: Body,
    may_truncate: bool,
    translator: Translator,
}

/// With the client's own headers, since the engine may want a key that this process does not know.
pub fn ask_for(api: &Rc<Responses>, key: Key, caller: Caller) {
    let api = api.clone();
    actix::spawn(async move {
        if let Ok(Some(taken)) = take(&api, key, |_| caller).await {
            taken.run().await;
        }
    });
}

pub async fn sweep(api: Rc<Responses>) {
    let resting = Rc::new(RefCell::new(HashMap::new()));
    loop {
        // The embedded store has kept room for each response that it has, and only their ends can free any.
        let is_down = async || api.store.check().await.is_err() && api.store.is_shared;
        if is_down().await {
            // No lease could be renewed meanwhile, so their holders get time to.
            while is_down().await {
                sleep(SWEEP_EVERY).await;
            }
            sleep(LEASE).await;
        }
        resting.borrow_mut().retain(|_, until| Instant::now() < *until);
        let most = AT_ONCE + resting.borrow().len();
        let mut keys = api.store.lapsed(most).await.unwrap_or_default();
        keys.retain(|key| can_take(&api) && !resting.borrow().contains_key(key));
        keys.truncate(AT_ONCE);
        let mut has_taken = false;
        let caller = |id, key| Caller::of_takeover(&api.chat.core, super::PATH, owner_of(&api, id, key));
        let takes = keys.into_iter().map(async |key| (key, take(&api, key, |id| caller(id, key)).await));
        for (key, taken) in join_all(takes).await {
            let resting = resting.clone();
            has_taken |= matches!(taken, Ok(Some(_)));
            actix::spawn(async move {
                let is_cut_short = match taken {
                    Ok(Some(taken)) => taken.run().await,
                    other => other.is_err(),
                };
                if is_cut_short {
                    resting.borrow_mut().insert(key, Instant::now() + REST);
                }
            });
        }
        if !has_taken {
            sleep(SWEEP_EVERY).await;
        }
    }
}

fn can_take(api: &Responses) -> bool {
    api.chat.core.board.read(|pod| pod.unready.is_none() && pod.admits_begun.is_ok())
}

/// No key is stored. One of this process's is used only for a response that was made with it.
fn owner_of(api: &Responses, id: Id, key: Key) -> Identity {
    let of_account = |account: Arc<Account>| Identity::of(Some(account.keys[0].clone()), Some(account));
    let engines = api.chat.engine.api_key().map(|key| Identity::of(Some(key.clone()), None));
    let mut known = api.chat.core.keys.accounts().into_iter().map(of_account).chain(engines);
    known.find(|identity| Key::all(id.0, identity).contains(&key)).unwrap_or_default()
}

/// After an error the lease is left to lapse.
async fn take(api: &Rc<Responses>, key: Key, caller: impl FnOnce(Id) -> Caller) -> Result<Option<Taken>, Failure> {
    let Some(permit) = api.chat.core.connections.take_permit().filter(|_| can_take(api)) else { return Ok(None) };
    let Some(lease) = api.store.take_over(key).await? else { return Ok(None) };
    let log = match Log::read(api, key).await {
        Ok(log) if !log.has_ended() => log,
        Err(error) if !error.is(code::RESPONSE_DAMAGED) => return Err(error),
        _ => {
            lease.finish().await;
            return Ok(None);
        }
    };
    let request = api.store.part(key, Part::Request).await?.ok_or_else(not_found)?;
    let size = log.size + request.len();
    let chat = api.chat.body(with_resume(&request, &log.resume), budget::REQUESTS.claim_for_begun_work())?;
    let mut translator = Translator::default();
    log.changes.iter().for_each(|change| translator.note(change));
    let stalled_since = if let Some(Change::Stalled(since)) = log.changes.last() { Some(*since) } else { None };
    let caller = caller(log.head.id);
    caller.record.response_id(&log.head.id.to_string());
    caller.record.set_recourse(api.recourse());
    let (stage, record) = (Takeover::Pending { stalled_since }, caller.record.clone());
    let holding = Holding { is_background: true, has_client: false, is_shared: api.store.is_shared, stage };
    let holder = Holder { api: api.clone(), record, lease, client: None, holding, size, _permit: Some(permit) };
    Ok(Some(Taken { holder, caller, chat, may_truncate: log.head.style.may_truncate, translator }))
}

impl Taken {
    async fn run(self) -> bool {
        let (api, caller) = (self.holder.api.clone(), Caller { rank: Rank::Begun, wants_resume: true, ..self.caller });
        let asked = async {
            let mut answer = api.chat.ask(self.chat, self.may_truncate, caller).await?;
            sse::unless_held(answer.accepted()).await.map(|_| answer)
        };
        match asked.await {
            Ok(mut answer) => {
                answer.translator = self.translator;
                api.chat.core.metrics.store.taken_over.inc();
                self.holder.run(answer).await
            }
            Err(error) => self.holder.refused(error).await,
        }
    }
}

/// The request is a JSON object that we wrote, with no `resume`.
fn with_resume(request: &[u8], resume: &str) -> Bytes {
    let member = format!(",\"resume\":{}}}", serde_json::Value::from(resume));
    [request.strip_suffix(b"}").unwrap_or(request), member.as_bytes()].concat().into()
}
