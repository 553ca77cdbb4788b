//! Continues a stored response that has no holder: one that a client asks for, or any in the background.

use std::{cell::RefCell, collections::HashMap, rc::Rc, time::Duration};

use bytes::Bytes;
use futures_util::future::join_all;
use tokio::time::{Instant, sleep};

use super::{
    Responses,
    holder::{self, Holder, Mode, Stall, Stay},
    not_found,
    stored::{Id, Log},
};
use crate::{
    api::translate::{Change, Origin, Translator},
    base::budget,
    http::{body::Body, error::ApiError},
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
    origin: Origin,
    chat: Body,
    translator: Translator,
}

/// With the client's own headers, since the engine may want a key that this process does not know.
pub fn ask_for(api: &Rc<Responses>, key: Key, origin: Origin) {
    let api = api.clone();
    actix::spawn(async move {
        if let Ok(Some(taken)) = take(&api, key, |_| origin).await {
            taken.run().await;
        }
    });
}

pub async fn sweep(api: Rc<Responses>) {
    let resting = Rc::new(RefCell::new(HashMap::new()));
    loop {
        if api.store.check().await.is_err() {
            // No lease could be renewed meanwhile, so their holders get time to.
            while api.store.check().await.is_err() {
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
        let origin = |id, key| Origin::of_takeover(&api.chat.core, super::PATH, owners_key(&api, id, key));
        let takes = keys.into_iter().map(async |key| (key, take(&api, key, |id| origin(id, key)).await));
        for (key, taken) in join_all(takes).await {
            let resting = resting.clone();
            has_taken |= matches!(taken, Ok(Some(_)));
            actix::spawn(async move {
                let stay = match taken {
                    Ok(Some(taken)) => taken.run().await,
                    Ok(None) => Stay::Over,
                    Err(_) => Stay::CutShort,
                };
                if stay == Stay::CutShort {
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
fn owners_key(api: &Responses, id: Id, key: Key) -> Option<&str> {
    api.chat.api_keys().find(|api_key| Key::new(id.0, Some(api_key)) == key)
}

/// After an error the lease is left to lapse.
async fn take(api: &Rc<Responses>, key: Key, origin: impl FnOnce(Id) -> Origin) -> Result<Option<Taken>, ApiError> {
    let Some(permit) = api.chat.core.connections.take_permit().filter(|_| can_take(api)) else { return Ok(None) };
    let Some(lease) = api.store.take_over(key).await? else { return Ok(None) };
    let log = match Log::read(api, key).await {
        Ok(log) if !log.has_ended() => log,
        Err(error) if error.code != "response_damaged" => return Err(error),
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
    let since = if let Some(Change::Stalled(since)) = log.changes.last() { Some(*since) } else { None };
    let origin = origin(log.head.id);
    origin.record.response_id(&log.head.id.to_string());
    origin.record.stored();
    let holder = Holder {
        api: api.clone(),
        record: origin.record.clone(),
        lease,
        client: None,
        mode: Mode::Background { _permit: permit },
        size,
        stall: Some(Stall { since }),
    };
    Ok(Some(Taken { holder, origin, chat, translator }))
}

impl Taken {
    async fn run(self) -> Stay {
        let api = self.holder.api.clone();
        match api.chat.stream(self.chat, holder::origin(&api, self.origin).begun(), self.translator).await {
            Ok(answer) => {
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
