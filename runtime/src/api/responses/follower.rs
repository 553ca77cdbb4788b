//! Streams a response's events to one client: from its holder if that is at hand, and otherwise from the store.

use std::{cell::Cell, collections::VecDeque, rc::Rc, time::Duration};

use actix_web::HttpResponse;
use futures_util::{Stream, StreamExt, stream};
use lastword_policy::pod::{Cut, Phase};
use tokio::time::{Instant, sleep};

use super::{
    Events, Responses, events,
    feed::{Feed, Next},
    holder, not_found,
    stored::{self, Log, Metadata},
    takeover,
};
use crate::{
    answer::{Caller, Failure},
    api::translate::{Change, Translation, draft::invalid},
    http::sse::{self, BATCH_BYTES},
    store::{Key, LEASE, PATIENCE},
};

/// The store is asked again this soon after it has had news, and less often while it has none.
const POLL: [Duration; 2] = [Duration::from_millis(40), Duration::from_millis(250)];
/// The most records in one read, so that a client that has stopped reading holds little.
const PAGE: usize = 32;
const ASK_EVERY: Duration = Duration::from_secs(1);

pub struct Follower {
    api: Rc<Responses>,
    key: Key,
    /// For a takeover on this client's behalf.
    caller: Caller,
    events: Events,
    waiting: VecDeque<Change>,
    /// How many records have been read.
    length: usize,
    holder: Option<Feed>,
    /// The store is known to have more.
    is_behind: bool,
    asked_at: Option<Instant>,
}

impl Follower {
    pub fn of_holder(api: Rc<Responses>, key: Key, caller: Caller, head: Metadata, holder: Feed) -> Self {
        let (events, waiting) = (Events::new(head, 0), VecDeque::new());
        Self { api, key, caller, events, waiting, length: 1, holder: Some(holder), is_behind: false, asked_at: None }
    }

    /// The client has the first `skipped` events.
    pub fn of_log(api: Rc<Responses>, key: Key, caller: Caller, log: Log, skipped: u64) -> Result<Self, Failure> {
        let needs_holder = !log.is_held && !log.has_ended();
        let (mut events, mut waiting) =
            (Events::new(log.head, skipped).counted_by(log.claim), VecDeque::from(log.changes));
        while events.count() < skipped {
            // Going on from here could splice two answers, if the store has lost what the client has.
            let beyond = || invalid("starting_after", &format!("the last stored event is {}", events.count() - 1));
            let change = waiting.pop_front().ok_or_else(beyond)?;
            events.apply(change);
        }
        let mut follower = Self {
            api,
            key,
            caller,
            events,
            waiting,
            length: log.length,
            holder: None,
            is_behind: false,
            asked_at: None,
        };
        if needs_holder {
            follower.ask_for_holder();
        }
        Ok(follower)
    }

    pub fn respond(self) -> HttpResponse {
        let count = self.events.count();
        let events = stream::unfold(Some(Box::new(self)), async |follower| {
            let mut follower = follower?;
            let goes_on = match follower.fill().await {
                Ok(()) => !follower.events.has_ended(),
                Err(error) => {
                    follower.caller.record.error(&error.code);
                    follower.events.interrupt(error);
                    false
                }
            };
            Some(((follower.events.take(), follower.events.count()), goes_on.then_some(follower)))
        });
        respond(count, events)
    }

    /// Returns once there is something to send, or the response has ended.
    async fn fill(&mut self) -> Result<(), Failure> {
        loop {
            while let Some(change) = self.waiting.pop_front() {
                self.events.apply(change);
                if self.events.unsent() >= BATCH_BYTES {
                    tokio::task::yield_now().await;
                    break;
                }
            }
            if self.events.unsent() > 0 || self.events.has_ended() {
                return Ok(());
            }
            let Some(holder) = &mut self.holder else {
                Box::pin(self.poll_store()).await?;
                continue;
            };
            match holder.next(self.length).await {
                Next::Changes(changes) => (self.waiting, self.length) = (changes.into(), self.length + 1),
                Next::InTheStore => {
                    self.is_behind = true;
                    Box::pin(self.poll_store()).await?;
                }
                Next::Stopped(None) => self.holder = None,
                Next::Stopped(Some(failure)) => return Err(*failure),
            }
        }
    }

    async fn poll_store(&mut self) -> Result<(), Failure> {
        let (mut answered_at, mut held_at, mut pause) = (Instant::now(), Instant::now(), POLL[0]);
        loop {
            let is_behind = std::mem::take(&mut self.is_behind);
            if !is_behind {
                sleep(pause).await;
            }
            pause = (pause * 3 / 2).min(POLL[1]);
            let board = &self.api.chat.core.board;
            let (phase, clock) = board.read(|pod| (pod.phase, pod.clock));
            let is_late = clock.is_some_and(|clock| board.now() >= clock.deadline());
            if !is_behind && (is_late || (phase != Phase::Serving && held_at.elapsed() > LEASE)) {
                return Err(Cut::Deadline.into());
            }
            let page = match self.api.store.read(self.key, self.length, PAGE).await {
                Ok(page) => page.ok_or_else(not_found)?,
                Err(fault) if answered_at.elapsed() > PATIENCE => return Err(fault.into()),
                Err(_) => continue,
            };
            answered_at = Instant::now();
            self.waiting.extend(stored::decode(&page, self.length)?.into_iter().flat_map(|it| it.changes));
            self.length += page.records.len();
            self.is_behind = self.length < page.length;
            if !page.records.is_empty() {
                return Ok(());
            } else if page.is_held {
                held_at = answered_at;
            } else {
                self.ask_for_holder();
            }
        }
    }

    fn ask_for_holder(&mut self) {
        if self.asked_at.is_none_or(|at| at.elapsed() >= ASK_EVERY) {
            self.asked_at = Some(Instant::now());
            takeover::ask_for(&self.api, self.key, self.caller.clone());
        }
    }
}

/// With `store: false`, the client reads the chat itself, and nothing can go on without it.
pub fn unstored(answer: Translation, events: Events) -> HttpResponse {
    let events = stream::unfold(Some(Box::new((answer, events))), async |state| {
        let mut state = state?;
        let (answer, events) = &mut *state;
        if events.unsent() == 0 {
            match answer.next().await {
                Ok(mut progress) => {
                    stored::stamp(&mut progress.changes);
                    progress.changes.into_iter().for_each(|change| events.apply(change));
                }
                Err(error) => events.apply(holder::failure(&error)),
            }
        }
        let (batch, goes_on) = ((events.take(), events.count()), !events.has_ended());
        Some((batch, goes_on.then_some(state)))
    });
    respond(0, events)
}

/// A stream that fails as it begins.
pub fn refused(head: Metadata, error: &Failure) -> HttpResponse {
    let mut events = Events::new(head, 0);
    events.apply(holder::failure(error));
    respond(0, stream::iter([(events.take(), events.count())]))
}

/// Each batch comes with how many events there have been. `count` is that before the first.
fn respond(count: u64, batches: impl Stream<Item = (Vec<u8>, u64)> + 'static) -> HttpResponse {
    let count = Rc::new(Cell::new(count));
    let latest = count.clone();
    let events = batches.map(move |(bytes, count)| {
        latest.set(count);
        bytes.into()
    });
    sse::respond_with(HttpResponse::Ok(), events, move || events::keep_alive(count.get()).into())
}
