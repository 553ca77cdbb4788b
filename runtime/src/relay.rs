//! Follows one request across upstreams. It tells the router what happens and does as the router says, and decides
//! nothing.
//!
//! Each relay is a task of its own, so a client that stops reading holds up no move and no deadline.

mod catalog;
mod dispatcher;
mod endpoint;
mod exchange;
pub mod headers;
mod output;
mod trial;
pub mod upstream;

use std::{
    collections::VecDeque,
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll},
};

pub use dispatcher::Dispatcher;
use dispatcher::Registration;
pub use endpoint::Endpoint;
use exchange::Received;
use futures_util::{StreamExt, stream::LocalBoxStream};
use lastword_policy::{
    pod::Outcome,
    route::{AttemptId, CallKind, Command, Ending, Event, News, Purpose, Rank, Refusal},
};
pub use output::{End, Output};
use reqwest::{StatusCode, header::HeaderMap};
use tokio::sync::mpsc;
use upstream::{Call, Checkpoint, Token, note_summary};

use crate::{
    base::{
        budget::{self, Claim},
        resume,
        telemetry::{Place, Tokens},
    },
    process::ticket::{Commands, Ticket},
};

pub struct Job {
    pub call: Arc<Call>,
    pub checkpoint: Checkpoint,
    pub rank: Rank,
    /// Whether only upstreams that have the model that it names may be asked.
    pub goes_by_name: bool,
    /// A gateway is about to move the answer here, and wants only its context computed.
    pub only_warm_up: bool,
    /// Whether the client gets each token. If not, it gets only the end.
    pub takes_tokens: bool,
    /// Whether it asked for what it needs to continue elsewhere.
    pub resumable: bool,
}

struct Relay {
    job: Job,
    ticket: Ticket,
    registration: Registration,
    attempts: Vec<Attempt>,
    refusal: Option<End>,
    /// The resume string of a client that gets only the end counts toward the budget, and stops growing at a limit.
    resume_claim: Claim,
    checkpoint_is_full: bool,
    /// The most tokens that any attempt has made beyond a full checkpoint.
    past_checkpoint: usize,
    client: mpsc::Sender<Output>,
    /// What the client has not had room for. While there is any, no more tokens are read.
    outbox: VecDeque<Output>,
    client_paused: bool,
    committed: bool,
    /// Of the last upstream to accept, until the client's response begins.
    headers: Option<Box<HeaderMap>>,
    has_read_a_chunk: bool,
}

struct Attempt {
    id: AttemptId,
    pod: Arc<str>,
    received: LocalBoxStream<'static, Received>,
    /// What the router has been told of and has yet to decide on. Nothing more is read meanwhile.
    pending: Option<Pending>,
    has_delivered: bool,
    past_checkpoint: usize,
}

enum Pending {
    Tokens(Vec<Token>),
    End(End),
    Nothing,
}

/// Dropping the receiver before the last item cancels the request.
pub fn launch(job: Job, admitted: (Ticket, Commands), dispatcher: Arc<Dispatcher>) -> mpsc::Receiver<Output> {
    let ((ticket, deadline), (client, outputs)) = (admitted, mpsc::channel(1));
    let rank = if job.checkpoint.is_empty() { job.rank } else { Rank::Begun };
    let relay = Relay {
        registration: dispatcher.register(ticket.id, &job, rank),
        job,
        ticket,
        attempts: Vec::with_capacity(1),
        refusal: None,
        resume_claim: budget::RESPONSES.claim(),
        checkpoint_is_full: false,
        past_checkpoint: 0,
        client,
        outbox: VecDeque::new(),
        client_paused: false,
        committed: false,
        headers: None,
        has_read_a_chunk: false,
    };
    actix::spawn(Box::new(relay).run(deadline));
    outputs
}

impl Relay {
    /// The only command that the supervisor sends a relay is to stop, at the gateway's own deadline.
    async fn run(mut self: Box<Self>, mut deadline: Commands) {
        let end = loop {
            let (client, paused) = (&self.client, self.client_paused);
            let client_ready = async {
                if paused {
                    client.reserve().await.is_ok()
                } else {
                    client.closed().await;
                    false
                }
            };
            tokio::select! {
                biased;
                Some(command) = self.registration.commands.recv() => if let Some(end) = self.carry_out(command) {
                    break end;
                },
                _ = deadline.recv() => break End::Shutdown { resume: self.job.checkpoint.resume() },
                is_there = client_ready => if !is_there { return self.note_hang_up() },
                (at, received) = poll_fn(|cx| next_received(&mut self.attempts, paused, cx)) => self.report(at, received),
            }
            self.pass_on();
        };
        Box::pin(self.finish(end, deadline)).await;
    }

    /// A caller that can resume, and leaves a server that is going away, has moved its answer.
    fn note_hang_up(&mut self) {
        if self.job.resumable && self.registration.dispatcher.board.read(|pod| pod.unready.is_some()) {
            self.ticket.outcome = Outcome::HandedOff;
        }
    }

    fn report(&mut self, at: usize, received: Received) {
        let (news, pending) = match received {
            Received::Accepted(model, headers) => {
                self.headers = Some(headers).filter(|_| !self.committed);
                (News::Accepted(model), None)
            }
            Received::KeepAlive => (News::KeepAlive, None),
            Received::CatchingUp => (News::CatchingUp, None),
            // Making the same tokens again is no progress, or a request that always fails later would go on for ever.
            Received::Tokens(tokens) if self.attempts[at].past_checkpoint + tokens.len() <= self.past_checkpoint => {
                self.attempts[at].past_checkpoint += tokens.len();
                (News::KeepAlive, None)
            }
            Received::Tokens(tokens) => (News::Tokens(tokens.len() as u64), Some(Pending::Tokens(tokens))),
            Received::Done { tail } => (News::Finished, Some(Pending::End(End::Done { tail }))),
            Received::Aborted(response) => (News::Aborted, Some(Pending::End(End::Response(response)))),
            Received::Response(response) => (news_of(response.status), Some(Pending::End(End::Response(response)))),
            Received::Faulty(error) => (News::Refused(Refusal::Faulty), Some(Pending::End(End::Response(error)))),
            // The string is put in only if this ends the request. It may be a planned move that fails.
            Received::Diverged => {
                (News::Refused(Refusal::Diverged), Some(Pending::End(End::Diverged { resume: String::new() })))
            }
            // A proxy's refusal of what a pod has taken before may pass, unless it is of the size.
            Received::ForeignError(status) if self.committed && status != StatusCode::PAYLOAD_TOO_LARGE => {
                (News::Refused(Refusal::ServerError), Some(Pending::Nothing))
            }
            Received::ForeignError(status) => (news_of(status), Some(Pending::End(End::ForeignError(status)))),
            Received::Failed(cause) => (News::Failed(cause), Some(Pending::Nothing)),
        };
        self.attempts[at].pending = pending;
        self.registration.dispatcher.feed(Event::Attempt(self.registration.id, self.attempts[at].id, news));
    }

    /// Returns the end, if this is the last command.
    fn carry_out(&mut self, command: Command) -> Option<End> {
        match command {
            Command::Open(id, upstream, purpose) => {
                let endpoint = self.registration.dispatcher.endpoint(upstream)?;
                let purpose = if self.job.only_warm_up { Purpose::WarmUp } else { purpose };
                let pod = endpoint.url.clone();
                let received = exchange::open(endpoint, &self.job.call, &self.job.checkpoint, purpose).boxed_local();
                self.attempts.push(Attempt {
                    id,
                    pod,
                    received,
                    pending: None,
                    has_delivered: false,
                    past_checkpoint: 0,
                });
                self.note_place();
            }
            Command::Close(id) => {
                self.attempts.retain(|attempt| attempt.id != id);
                self.note_place();
            }
            Command::Commit => {
                self.committed = true;
                self.outbox.push_back(Output::Committed(self.headers.take().unwrap_or_default()));
            }
            Command::Deliver(id) => self.deliver(id),
            Command::KeepRefusal(id) => self.refusal = Some(self.take_end(id)),
            Command::NoteMove(cause) => self.ticket.record.moved(cause.name()),
            Command::End(ending) => {
                return Some(match ending {
                    Ending::As(id) => match self.take_end(id) {
                        End::Diverged { .. } => End::Diverged { resume: self.job.checkpoint.resume() },
                        end => end,
                    },
                    Ending::Refused => self.refusal.take().expect("the router had one kept"),
                    Ending::TooManyHeld => End::TooManyHeld,
                    Ending::NoUpstream => End::NoUpstream { resume: self.job.checkpoint.resume() },
                    Ending::Poison(deaths) => End::Poison { deaths, resume: self.job.checkpoint.resume() },
                    Ending::Broken => End::Broken,
                });
            }
        }
        None
    }

    fn deliver(&mut self, id: AttemptId) {
        let attempt = self.attempt(id);
        attempt.has_delivered = true;
        let Some(Pending::Tokens(tokens)) = attempt.pending.take() else {
            unreachable!("the router was told of tokens")
        };
        tokens.iter().for_each(|token| self.note_token(token));
        if !self.job.takes_tokens && !self.checkpoint_is_full {
            // Any start of the string will do for an answer of which nothing has been delivered.
            let length = self.job.checkpoint.len() + tokens.iter().map(|it| it.resume.len()).sum::<usize>();
            self.checkpoint_is_full = length > resume::MAX_BYTES || self.resume_claim.resize(length).is_err();
        }
        if self.checkpoint_is_full {
            self.attempt(id).past_checkpoint += tokens.len();
            self.past_checkpoint = self.attempt(id).past_checkpoint.max(self.past_checkpoint);
        } else if self.job.call.kind == CallKind::Generation {
            tokens.iter().for_each(|token| self.job.checkpoint.advance(token));
        }
        if self.job.takes_tokens {
            self.outbox.push_back(Output::Tokens(tokens));
        }
    }

    fn take_end(&mut self, id: AttemptId) -> End {
        let Some(Pending::End(end)) = self.attempt(id).pending.take() else {
            unreachable!("the router was told of an end")
        };
        end
    }

    fn attempt(&mut self, id: AttemptId) -> &mut Attempt {
        self.attempts.iter_mut().find(|attempt| attempt.id == id).expect("the router names only open attempts")
    }

    /// The oldest attempt is the source, and any other a move's target.
    fn note_place(&self) {
        self.ticket.record.runs_on(self.attempts.first().map(|attempt| Place::Pod(attempt.pod.clone())));
    }

    fn note_token(&mut self, token: &Token) {
        let record = &self.ticket.record;
        if token.count > 0 {
            record.generated(token.count.into());
        }
        if let Some(input) = token.prompt_tokens {
            record.tokens(Tokens { input: Some(input.into()), ..Tokens::default() });
        }
        if let Some(data) = token.data.as_ref().filter(|_| !self.has_read_a_chunk) {
            self.has_read_a_chunk = true;
            note_summary(data, record);
        }
    }

    /// Gives the client what it has room for, and tells the router when that stops or starts the reading.
    fn pass_on(&mut self) {
        while !self.outbox.is_empty() {
            let Ok(room) = self.client.try_reserve() else { break };
            room.send(self.outbox.pop_front().expect("it is not empty"));
        }
        let (paused, id) = (!self.outbox.is_empty(), self.registration.id);
        if paused != self.client_paused {
            self.client_paused = paused;
            self.registration.dispatcher.feed(if paused { Event::ClientPaused(id) } else { Event::ClientResumed(id) });
        }
    }

    /// The request stays in flight until its client has taken the end, or the deadline comes.
    async fn finish(self: Box<Self>, end: End, mut deadline: Commands) {
        let Self { job, mut ticket, registration, attempts, client, mut outbox, committed, .. } = *self;
        let at_deadline = if job.resumable { Outcome::HandedOff } else { Outcome::Dropped };
        end.note(&ticket.record, job.resumable && job.call.kind == CallKind::Generation);
        drop((job, registration, attempts));
        let (outcome, is_cut) = (end.outcome(committed).unwrap_or(at_deadline), matches!(end, End::Shutdown { .. }));
        outbox.push_back(Output::End(Box::new(end)));
        let mut hand_over = std::pin::pin!(async {
            for output in outbox {
                client.send(output).await.ok()?;
            }
            client.closed().await;
            Some(())
        });
        if !is_cut {
            tokio::select! {
                biased;
                taken = &mut hand_over => {
                    // A loss is a loss even if the client has not stayed to hear of it.
                    ticket.outcome = if taken.is_some() || outcome == Outcome::Failed { outcome } else { Outcome::Cancelled };
                    return;
                }
                _ = deadline.recv() => {}
            }
        }
        ticket.outcome = at_deadline;
        drop(ticket);
        hand_over.await;
    }
}

fn next_received(attempts: &mut [Attempt], client_paused: bool, cx: &mut Context) -> Poll<(usize, Received)> {
    // The newest first, so that a fast source cannot keep a move's target from being heard.
    for (at, attempt) in attempts.iter_mut().enumerate().rev() {
        let may_read = attempt.pending.is_none() && !(client_paused && attempt.has_delivered);
        if may_read && let Poll::Ready(Some(received)) = attempt.received.poll_next_unpin(cx) {
            return Poll::Ready((at, received));
        }
    }
    Poll::Pending
}

fn news_of(status: StatusCode) -> News {
    match status.as_u16() {
        ..400 => News::Finished,
        404 | 409 => News::Refused(Refusal::OtherModel),
        429 => News::Refused(Refusal::Full),
        408 | 500.. => News::Refused(Refusal::ServerError),
        _ => News::Refused(Refusal::Invalid),
    }
}
