//! Follows one request from pod to pod, until its client has the whole answer or has been told why not.

use std::{sync::Arc, time::Instant};

use actix_web::http::StatusCode;
use bytes::Bytes;
use futures_util::{Stream, stream};
use tracing::{info, warn};

use super::{
    backend::Health,
    leg::{Call, Cause, Event, Leg, Opened, Reply},
    pool::Pool,
};
use crate::{
    actors::{
        request::Interruption,
        ticket::{Directives, Ticket},
    },
    http::{error::ApiError, sse},
    pod::{Cut, Outcome, Refusal},
    resume,
    telemetry::{self, Metrics},
};

pub struct Relay {
    call: Call,
    ticket: Ticket,
    pool: Arc<Pool>,
    metrics: Arc<Metrics>,
    leg: Option<Box<Leg>>,
    /// The fingerprint of the model that gave the tokens so far.
    model: Option<String>,
    /// Events that the resume string does not account for: the usage, or a whole response. A new pod would send them
    /// again, so they wait for `[DONE]`.
    tail: Vec<u8>,
    /// A pod has taken it, so it may no longer be refused for lack of room.
    accepted: bool,
    /// Another pod has turned it down, so it ends where it is.
    stays: bool,
    moves: i64,
    losses: u32,
    paused_at: Option<Instant>,
    /// The last item, once those before it have gone.
    ending: Option<Reply>,
    over: bool,
}

pub enum Item {
    /// The first is empty, and comes when a pod has taken the request.
    Events(Bytes),
    /// The last item.
    Reply(Reply),
}

/// Counts a request as held for as long as it lives.
struct Held(
    Arc<Metrics>,
    #[expect(dead_code, reason = "held to be dropped")] Option<tokio::sync::OwnedSemaphorePermit>,
);

impl Relay {
    pub fn new(call: Call, ticket: Ticket, pool: Arc<Pool>, metrics: Arc<Metrics>) -> Self {
        Self {
            call,
            ticket,
            pool,
            metrics,
            leg: None,
            model: None,
            tail: Vec::new(),
            accepted: false,
            stays: false,
            moves: 0,
            losses: 0,
            paused_at: None,
            ending: None,
            over: false,
        }
    }

    /// The only directive that can come is to stop, at the gateway's own deadline.
    pub fn into_stream(self, cut: Directives) -> impl Stream<Item = Item> {
        stream::unfold(Some((Box::new(self), cut)), async |state| {
            let (mut relay, mut cut) = state?;
            let item = tokio::select! {
                biased;
                _ = cut.recv() => relay.give_up(),
                item = relay.step() => item.unwrap_or_else(|reply| relay.end(reply)),
            };
            Some((item, (!relay.over).then_some((relay, cut))))
        })
    }

    async fn step(&mut self) -> Result<Item, Reply> {
        loop {
            if let Some(reply) = self.ending.take() {
                return Err(reply);
            }
            let Some(leg) = &mut self.leg else {
                self.leg = Some(Box::pin(self.find_pod()).await?);
                if std::mem::replace(&mut self.accepted, true) {
                    continue;
                }
                return Ok(Item::Events(Bytes::new()));
            };
            if leg.stay.0.is(Health::Leaving) && !self.stays {
                Box::pin(self.move_early()).await;
            }
            let leg = self.leg.as_mut().expect("an early move leaves one");
            let mut out = Vec::new();
            let received = leg.receive(self.pool.options.silence_timeout).await;
            if let Some(cause) = received.err().or_else(|| self.pass_on(&mut out)) {
                self.leg.take().inspect(|leg| leg.stay.0.distrust());
                self.moved(cause);
            }
            if !out.is_empty() {
                return Ok(Item::Events(out.into()));
            }
        }
    }

    /// Takes in the events that have come. Returns a cause if the pod hands the request back.
    fn pass_on(&mut self, out: &mut Vec<u8>) -> Option<Cause> {
        let leg = self.leg.as_mut()?;
        while let Some(bytes) = leg.event() {
            match Event::parse(&bytes) {
                Event { status: Some(StatusCode::SERVICE_UNAVAILABLE), .. } => return Some(Cause::HandedBack),
                Event { status: Some(status), data, .. } => self.ending = Some(Reply::of(status, data)),
                Event { resume: Some(more), data, .. } => {
                    // Any start of the string will do for an answer that has yet to be delivered.
                    if self.call.streamed || self.call.resume.len() < resume::MAX_BYTES / 2 {
                        self.call.resume += more;
                    }
                    self.model = self.model.take().or(leg.model.take());
                    leg.pacing = None;
                    if let Some(paused_at) = self.paused_at.take() {
                        self.metrics.move_pause.observe(paused_at.elapsed().as_secs_f64());
                    }
                    match data {
                        _ if !self.call.streamed => {}
                        _ if self.call.resumable => out.extend(&bytes),
                        Some(data) => sse::field(out, "data", data).push(b'\n'),
                        None => {}
                    }
                }
                Event { data: Some("[DONE]"), .. } if !self.call.streamed => {
                    self.ending = Some(Reply::of(StatusCode::OK, Event::parse(&self.tail).data));
                }
                Event { data: Some("[DONE]"), .. } => {
                    (self.ticket.outcome, self.over) = (Outcome::Completed, true);
                    out.extend(self.tail.iter().chain(&bytes));
                }
                Event { data: Some(_), .. } => self.tail.extend(&bytes),
                Event { data: None, .. } => {}
            }
        }
        None
    }

    /// The old pod is let go only when the new one has taken the request.
    async fn move_early(&mut self) {
        let Some((stay, permit)) = self.pool.choose_for_early_move(self.model.as_deref()) else { return };
        let began = Instant::now();
        match self.call.open(stay).await {
            Opened::Events(mut leg) => {
                leg.pacing = Some(permit);
                self.leg = Some(leg);
                self.paused_at.get_or_insert(began);
                self.moved(Cause::Draining);
            }
            Opened::Reply(_) => self.stays = true,
            Opened::Failed(_) => {}
        }
    }

    /// Tries each ready pod, and holds the request while none will take it.
    async fn find_pod(&mut self) -> Result<Box<Leg>, Reply> {
        let pool = self.pool.clone();
        let deadline = tokio::time::Instant::now() + pool.options.hold_timeout;
        let (mut tried, mut refusal, mut held) = (Vec::new(), None, None);
        loop {
            if self.losses > pool.options.max_moves {
                let message = format!("the request was on {} pods as they died, and is given up", self.losses);
                warn!("A request was on too many pods as they died, and is given up");
                return Err(ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "too_many_moves", message).into());
            }
            let ready = pool.ready.notified();
            if let Some(stay) = pool.choose(self.model.as_deref(), |it| !tried.contains(&it.url)) {
                tried.push(stay.0.url.clone());
                match self.call.open(stay).await {
                    Opened::Events(leg) => return Ok(leg),
                    Opened::Failed(cause) => self.moved(cause),
                    // One pod took it, so another may, whatever this one says.
                    Opened::Reply(_) if self.accepted => {}
                    // Another may have room or, in the middle of an upgrade, the model that is asked for. A 429
                    // stands over the other two, because it is the one that clients retry.
                    Opened::Reply(reply) if [404, 409, 429].contains(&reply.0.as_u16()) => {
                        refusal = refusal.into_iter().chain([reply]).max_by_key(|reply: &Reply| reply.0);
                    }
                    Opened::Reply(reply) => return Err(reply),
                }
                continue;
            }
            if let Some(refusal) = refusal.take() {
                return Err(refusal);
            }
            if held.is_none() {
                held = Some(self.hold()?);
            }
            if tokio::time::timeout_at(deadline, ready).await.is_err() || tokio::time::Instant::now() >= deadline {
                let wanted = if self.model.is_some() { "with this answer's model " } else { "" };
                let message = format!("no pod {wanted}took the request within {:?}", pool.options.hold_timeout);
                return Err(self.with_resume(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "no_pod", message)));
            }
            tried.clear();
        }
    }

    fn hold(&self) -> Result<Held, Reply> {
        let permit = (!self.accepted).then(|| self.pool.holds.clone().try_acquire_owned()).transpose();
        let permit = permit.map_err(|_| {
            self.metrics.refused.with_label_values(&[Refusal::Full.reason()]).inc();
            ApiError::from(Refusal::Full)
        })?;
        self.metrics.gateway.held.inc();
        Ok(Held(self.metrics.clone(), permit))
    }

    fn moved(&mut self, cause: Cause) {
        self.tail.clear();
        self.moves += 1;
        self.losses += u32::from(matches!(cause, Cause::Lost | Cause::Silent));
        self.paused_at = self.paused_at.or(self.accepted.then(Instant::now));
        self.metrics.moves.with_label_values(&[cause.name()]).inc();
        self.ticket.span().record("lastword.moves", self.moves);
        info!(target: telemetry::SPANS_ONLY, parent: self.ticket.span(), cause = cause.name(), "moved");
    }

    fn give_up(&mut self) -> Item {
        let item = self.end(self.with_resume(Interruption::Cut(Cut::Deadline).into()));
        self.ticket.outcome = if self.call.resumable { Outcome::HandedOff } else { Outcome::Dropped };
        item
    }

    fn with_resume(&self, error: ApiError) -> Reply {
        ApiError { resume: Some(self.call.resume.clone()).filter(|it| !it.is_empty()), ..error }.into()
    }

    /// A pod's refusal of a new request has been relayed in full, so it is no failure of the gateway's.
    fn end(&mut self, reply: Reply) -> Item {
        let failed = reply.0.is_server_error() || (self.accepted && !reply.0.is_success());
        (self.ticket.outcome, self.over) = (if failed { Outcome::Failed } else { Outcome::Completed }, true);
        Item::Reply(reply)
    }
}

impl Item {
    pub fn into_events(self, resumable: bool) -> Bytes {
        match self {
            Self::Events(bytes) => bytes,
            Self::Reply(Reply(status, body)) => {
                let mut out = Vec::new();
                sse::error(&mut out, status, &String::from_utf8_lossy(&body).replace(['\r', '\n'], " "), resumable);
                out.into()
            }
        }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.0.gateway.held.dec();
    }
}
