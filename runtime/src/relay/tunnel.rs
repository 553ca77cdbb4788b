//! A call whose bytes go both ways, as in gRPC and on a WebSocket. It is routed, counted and drained, and never moved.

use std::sync::Arc;

use futures_util::future::{self, Either};
use lastword_policy::{
    outcome::Ending,
    pod::Cut,
    route::{Arrival, AttemptId, AttemptSoFar, CallKind, Cause, Command, Event, Need, News, Rank, ResponseEnd},
};

use super::{Dispatcher, Endpoint, dispatcher::Registration, upstream};
use crate::{
    answer::Failure,
    base::telemetry::{Place, Record},
    http::Core,
    process::ticket::{Commands, Ticket},
};

/// Dropping it before its `end` counts as a client that has left.
pub struct Tunnel {
    ticket: Ticket,
    deadline: Commands,
    registration: Registration,
    attempt: AttemptId,
}

impl Tunnel {
    /// Waits for an upstream that `connect` can reach.
    pub async fn open<T, F: Future<Output = Result<T, ResponseEnd>>>(
        core: &Core,
        dispatcher: &Arc<Dispatcher>,
        record: Record,
        model: Option<&str>,
        connect: impl Fn(Arc<Endpoint>) -> F,
    ) -> Result<(Self, T), Failure> {
        let (rank, kind, name) = (Rank::New, CallKind::Once, model.and_then(|name| dispatcher.key_if_known(name)));
        let owner = record.identity().owner;
        let arrival = Arrival {
            streamed: false,
            may_start_over: false,
            rank,
            owner,
            kind,
            name,
            conversation: None,
            bytes: 0,
            need: Need::Model,
        };
        let (ticket, deadline) = core.admit(None, record, None).await?;
        let registration = dispatcher.clone().register(ticket.id, arrival, Default::default());
        let mut this = Self { ticket, deadline, registration, attempt: 0 };
        match this.reach(connect).await {
            Ok(connection) => Ok((this, connection)),
            Err(failure) => {
                this.end(Err(&failure));
                Err(failure)
            }
        }
    }

    async fn reach<T, F: Future<Output = Result<T, ResponseEnd>>>(
        &mut self,
        connect: impl Fn(Arc<Endpoint>) -> F,
    ) -> Result<T, Failure> {
        loop {
            let endpoint = self.next_upstream().await?;
            self.ticket.record.runs_on(Some(Place::Pod(endpoint.url.clone())));
            match self.unless_cut(connect(endpoint)).await? {
                Ok(connection) => {
                    self.tell(News::Accepted(None));
                    return Ok(connection);
                }
                Err(end) => self.tell(end.news(AttemptSoFar::default(), false)),
            }
        }
    }

    /// The error is the shutdown's deadline, or the router giving the call up.
    async fn next_upstream(&mut self) -> Result<Arc<Endpoint>, Failure> {
        loop {
            let command = tokio::select! {
                biased;
                _ = self.deadline.recv() => return Err(Cut::Deadline.into()),
                Some(command) = self.registration.commands.recv() => command,
            };
            let dispatcher = &self.registration.dispatcher;
            match command {
                Command::Open(attempt, upstream, _) => {
                    self.attempt = attempt;
                    return dispatcher.endpoint(upstream).ok_or_else(upstream::pod_lost);
                }
                Command::End(conclusion) => return Err(dispatcher.failure(conclusion, false)),
                _ => {}
            }
        }
    }

    /// Waits for something that belongs to the call.
    pub async fn unless_cut<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Failure> {
        let result = match future::select(std::pin::pin!(work), std::pin::pin!(self.next_upstream())).await {
            Either::Left((done, _)) => Ok(done),
            Either::Right((next, _)) => Err(next.err().unwrap_or_else(upstream::pod_lost)),
        };
        // `wrap` stops its engine right after the cut, so news of that can be here as soon as the cut is.
        if self.deadline.try_recv().is_ok() { Err(Cut::Deadline.into()) } else { result }
    }

    /// A ping shows that the upstream lives, and not that it works.
    pub fn note_bytes(&self, is_only_ping: bool) {
        self.tell(if is_only_ping { News::KeepAlive } else { News::CatchingUp });
    }

    /// For a connection that the upstream has broken.
    pub fn lose(&self) -> Failure {
        self.tell(News::Failed(Cause::Lost));
        upstream::pod_lost()
    }

    pub fn end(mut self, result: Result<(), &Failure>) {
        match result {
            Ok(()) => {
                self.tell(News::Finished);
                self.ticket.end(Ending::Delivered)
            }
            Err(failure) => failure.end(&mut self.ticket),
        };
    }

    fn tell(&self, news: News) {
        self.registration.feed(|id| Event::Attempt(id, self.attempt, news));
    }
}
