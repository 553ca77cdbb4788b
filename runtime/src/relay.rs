//! Follows one request across upstreams. It tells the router what happens and does as the router says, and decides
//! nothing.
//!
//! Each relay is a task of its own, so a client that stops reading holds up no move and no deadline.

mod candidate;
mod catalog;
mod census;
mod checkup;
mod dispatcher;
mod endpoint;
mod exchange;
mod front;
pub mod headers;
mod outbox;
pub mod sockets;
mod trial;
mod tunnel;
pub mod upstream;
mod wire;

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

pub use dispatcher::Dispatcher;
#[cfg(feature = "kubernetes")]
pub use dispatcher::Listing;
use dispatcher::Registration;
pub use endpoint::Endpoint;
use exchange::{AttemptReport, Payload};
pub use front::{FrontEnd, Handling};
use futures_util::{
    StreamExt,
    stream::{self, LocalBoxStream},
};
use lastword_policy::{
    outcome::{Ending, Fault},
    pod::Cut,
    route::{AttemptId, CallKind, Command, Conclusion, Event, News, Purpose, Rank, Refusal, UpstreamId},
};
use outbox::{Client, Frames, Outbox};
use tokio::time::timeout;
use tracing::warn;
pub use tunnel::Tunnel;
use upstream::{Call, Checkpoint, Increment};

use crate::{
    answer::{Failure, Frame, Head, code},
    base::{
        budget::{self, Claim},
        doorbell::Doorbell,
        offload, resume,
        telemetry::{Place, TokenCounts},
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
    /// Whether it gets the resume string with them.
    pub takes_resume: bool,
}

struct Relay {
    job: Job,
    ticket: Ticket,
    registration: Registration,
    mailboxes: Doorbell,
    attempts: Vec<Attempt>,
    refusal: Option<Box<Failure>>,
    /// The resume string counts toward a budget, and stops growing at a limit.
    resume_claim: Claim,
    checkpoint_is_full: bool,
    /// The most tokens that any attempt has made beyond a full checkpoint.
    past_checkpoint: usize,
    outbox: Outbox,
    /// No more tokens are read until it has caught up.
    client_paused: bool,
    /// The attempt whose tokens may be delivered with no word to the router.
    flowing: Option<AttemptId>,
    committed: bool,
    /// Of the last upstream to accept, until the client's response begins.
    head: Option<Box<Head>>,
}

struct Attempt {
    id: AttemptId,
    upstream: UpstreamId,
    endpoint: Arc<Endpoint>,
    reports: LocalBoxStream<'static, AttemptReport>,
    /// What the router has been told of and has yet to decide on. Nothing more is read meanwhile.
    pending: Option<Payload>,
    has_delivered: bool,
    past_checkpoint: usize,
}

/// What a relay waits for.
enum Input {
    Command(Command),
    Deadline,
    HungUp,
    ClientPaused(bool),
    Report(usize, AttemptReport),
}

/// Dropping the frames before the last cancels the request.
fn launch(job: Job, admitted: (Ticket, Commands), dispatcher: Arc<Dispatcher>) -> Frames {
    let ((ticket, deadline), (outbox, frames)) = (admitted, outbox::new());
    let arrival = dispatcher.arrival(&job);
    let call = if job.call.kind == CallKind::Resumable { Arc::downgrade(&job.call) } else { Default::default() };
    let relay = Relay {
        registration: dispatcher.register(ticket.id, arrival, call),
        job,
        ticket,
        mailboxes: Doorbell::default(),
        attempts: Vec::with_capacity(1),
        refusal: None,
        resume_claim: budget::CHECKPOINTS.claim(),
        checkpoint_is_full: false,
        past_checkpoint: 0,
        outbox,
        client_paused: false,
        flowing: None,
        committed: false,
        head: None,
    };
    actix::spawn(Box::new(relay).run(deadline));
    frames
}

impl Relay {
    /// The only command that the supervisor sends a relay is to stop, at the gateway's own deadline.
    async fn run(mut self: Box<Self>, mut deadline: Commands) {
        let end = loop {
            match poll_fn(|cx| self.poll_input(&mut deadline, cx)).await {
                Input::Command(command) => match self.carry_out(command) {
                    // `wrap` stops its engine right after the cut, so a failure from then on is the shutdown's.
                    Some(Err(_)) if deadline.try_recv().is_ok() => break Err(self.shutdown()),
                    Some(end) => break end,
                    None => {}
                },
                Input::Deadline => break Err(self.shutdown()),
                Input::HungUp => return self.note_hang_up(),
                Input::ClientPaused(is_paused) => {
                    self.client_paused = is_paused;
                    self.registration.feed(if is_paused { Event::ClientPaused } else { Event::ClientResumed });
                }
                Input::Report(at, report) => self.report(at, report),
            }
        };
        Box::pin(self.finish(end, deadline)).await;
    }

    /// Tokens that flow are delivered here and now.
    fn poll_input(&mut self, deadline: &mut Commands, cx: &mut Context) -> Poll<Input> {
        let mail = |cx: &mut Context| match self.registration.commands.poll_recv(cx) {
            Poll::Ready(Some(command)) => Poll::Ready(Input::Command(command)),
            _ => deadline.poll_recv(cx).map(|_| Input::Deadline),
        };
        if let input @ Poll::Ready(_) = self.mailboxes.poll(cx, mail) {
            return input;
        }
        loop {
            match self.outbox.client(cx) {
                Client::Gone => return Poll::Ready(Input::HungUp),
                Client::Behind => return Poll::Pending,
                client if (client == Client::Paused) == self.client_paused => {}
                _ => return Poll::Ready(Input::ClientPaused(!self.client_paused)),
            }
            match ready!(next_report(&mut self.attempts, self.client_paused, cx)) {
                (at, (News::Tokens(count), Some(Payload::Increments(tokens))))
                    if self.flowing == Some(self.attempts[at].id) =>
                {
                    self.registration.note_flow(count);
                    self.deliver(self.attempts[at].id, tokens);
                }
                (at, report) => return Poll::Ready(Input::Report(at, report)),
            }
        }
    }

    fn note_hang_up(&mut self) {
        let is_draining = self.registration.dispatcher.board.read(|pod| pod.unready.is_some());
        self.ticket.end(Ending::ClientLeft { is_draining });
    }

    fn report(&mut self, at: usize, (mut news, payload): AttemptReport) {
        let attempt = &mut self.attempts[at];
        if news == News::Finished {
            self.registration.dispatcher.note_success(attempt.upstream, &attempt.endpoint, &self.job.call);
        }
        match payload {
            Some(Payload::Head(head)) => self.head = Some(head).filter(|_| !self.committed),
            // Making the same tokens again is no progress, or a request that always fails later would go on for ever.
            Some(Payload::Increments(again)) if attempt.past_checkpoint + again.len() <= self.past_checkpoint => {
                attempt.past_checkpoint += again.len();
                news = News::KeepAlive;
            }
            payload => attempt.pending = payload,
        }
        self.registration.feed(|id| Event::Attempt(id, attempt.id, news));
    }

    /// Returns the end, if this is the last command.
    fn carry_out(&mut self, command: Command) -> Option<Result<Vec<Frame>, Box<Failure>>> {
        self.flowing = None;
        match command {
            Command::Open(id, upstream, purpose) => {
                let endpoint = self.registration.dispatcher.endpoint(upstream)?;
                let purpose = if self.job.only_warm_up { Purpose::WarmUp } else { purpose };
                let reports = if self.cannot_move() {
                    stream::iter([(News::Refused(Refusal::Diverged), Some(Payload::Failed(too_long())))]).boxed_local()
                } else {
                    exchange::open(endpoint.clone(), &self.job.call, &self.job.checkpoint, purpose, self.committed)
                        .boxed_local()
                };
                self.attempts.push(Attempt {
                    id,
                    upstream,
                    endpoint,
                    reports,
                    pending: None,
                    has_delivered: false,
                    past_checkpoint: 0,
                });
                self.note_place();
            }
            Command::Close(id) => {
                self.attempts.retain(|attempt| attempt.id != id);
                if self.attempts.is_empty() && self.cannot_move() {
                    return Some(Err(too_long()));
                }
                self.note_place();
            }
            Command::Commit => {
                self.committed = true;
                self.ticket.record.accepted();
                self.outbox.push([Frame::Accepted(self.head.take().unwrap_or_default())]);
            }
            Command::Deliver(id) => match self.attempt(id).pending.take() {
                Some(Payload::Increments(tokens)) => self.deliver(id, tokens),
                _ => unreachable!("the router was told of tokens"),
            },
            Command::Flow(id) => self.flowing = Some(id),
            Command::KeepRefusal(id) => self.refusal = self.take_end(id).err(),
            Command::NoteMove(cause) => self.ticket.record.moved(cause.into_str()),
            Command::StartOver => {
                (self.job.checkpoint, self.resume_claim) = (Checkpoint::default(), budget::CHECKPOINTS.claim());
                (self.checkpoint_is_full, self.past_checkpoint) = (false, 0);
                self.ticket.record.tokens(TokenCounts { output: Some(0), ..TokenCounts::default() });
            }
            Command::AllowNewWeights => {
                warn!(request_id = self.ticket.record.id(), "An answer goes on with other weights than began it");
                self.job.checkpoint.allows_new_weights = true;
            }
            Command::End(conclusion) => return Some(self.conclude(conclusion)),
        }
        None
    }

    /// The frames before the end, or else the failure.
    fn conclude(&mut self, conclusion: Conclusion) -> Result<Vec<Frame>, Box<Failure>> {
        match conclusion {
            Conclusion::As(id) => self.take_end(id),
            Conclusion::Refused => Err(self.refusal.take().expect("the router had one kept")),
            _ => Err(self.registration.dispatcher.failure(conclusion, !self.job.checkpoint.is_empty()).into()),
        }
    }

    fn shutdown(&self) -> Box<Failure> {
        // A 503 would tell a gateway that the call never ran.
        let status = if self.job.call.kind == CallKind::Once { 502 } else { 503 };
        Box::new(Failure { status, ..Cut::Deadline.into() })
    }

    fn deliver(&mut self, id: AttemptId, mut tokens: Vec<Increment>) {
        self.attempt(id).has_delivered = true;
        tokens.iter().for_each(|token| self.note_token(token));
        if self.job.takes_resume {
            tokens.iter_mut().for_each(|token| self.job.checkpoint.write(&mut token.resume, &self.job.call));
        }
        if self.job.call.kind == CallKind::Resumable {
            self.advance(id, &tokens);
        }
        if self.job.takes_tokens {
            self.outbox.push(tokens.into_iter().map(frame));
        }
    }

    fn advance(&mut self, id: AttemptId, tokens: &[Increment]) {
        if self.job.checkpoint.is_empty() {
            self.job.checkpoint.author = Some(self.attempt(id).endpoint.weights().cell);
        }
        let length = self.job.checkpoint.len() + tokens.iter().map(|it| it.resume.len()).sum::<usize>();
        self.checkpoint_is_full =
            self.checkpoint_is_full || length > resume::MAX_BYTES || self.resume_claim.resize(length).is_err();
        if !self.checkpoint_is_full {
            tokens.iter().for_each(|token| self.job.checkpoint.advance(token, &self.job.call));
        } else if self.job.takes_tokens {
            // The client has more than it holds, so it is of no use. The answer can now end only where it is.
            self.job.checkpoint.forget();
            self.resume_claim = budget::CHECKPOINTS.claim();
        } else {
            // Any start of the string will do for an answer of which nothing has been delivered.
            self.attempt(id).past_checkpoint += tokens.len();
            self.past_checkpoint = self.attempt(id).past_checkpoint.max(self.past_checkpoint);
        }
    }

    fn cannot_move(&self) -> bool {
        self.checkpoint_is_full && self.job.takes_tokens
    }

    fn take_end(&mut self, id: AttemptId) -> Result<Vec<Frame>, Box<Failure>> {
        match self.attempt(id).pending.take() {
            Some(Payload::Failed(failure)) => Err(failure),
            Some(Payload::Finished(head, tail)) => {
                tail.iter().for_each(|increment| self.note_token(increment));
                let head = head.or_else(|| (!self.committed).then(Box::default)).map(Frame::Accepted);
                Ok(head.into_iter().chain(tail.into_iter().map(frame)).collect())
            }
            _ => unreachable!("the router was told of an end"),
        }
    }

    fn attempt(&mut self, id: AttemptId) -> &mut Attempt {
        self.attempts.iter_mut().find(|attempt| attempt.id == id).expect("the router names only open attempts")
    }

    /// The oldest attempt is the source, and any other a move's target.
    fn note_place(&self) {
        self.ticket.record.runs_on(self.attempts.first().map(|attempt| Place::Pod(attempt.endpoint.url.clone())));
    }

    fn note_token(&self, token: &Increment) {
        let record = &self.ticket.record;
        if token.count > 0 {
            record.generated(token.count.into());
        }
        if let Some(input) = token.prompt_tokens {
            record.tokens(TokenCounts { input: Some(input.into()), ..TokenCounts::default() });
        }
        token.summary.as_ref().inspect(|summary| summary.note(record));
    }

    /// The request stays in flight until its client has taken the end, or the deadline comes.
    async fn finish(self: Box<Self>, end: Result<Vec<Frame>, Box<Failure>>, mut deadline: Commands) {
        let at_deadline = self.shutdown();
        let Self { job, mut ticket, registration, attempts, outbox, .. } = *self;
        let board = &registration.dispatcher.board;
        // The client must get its error before the process exits, with or without a string.
        let patience = board.read(|pod| pod.clock).map_or(Duration::MAX, |it| it.reap_by().saturating_sub(board.now()));
        drop((registration, attempts));
        let (is_whole, is_cut) = (end.is_ok(), end.as_ref().is_err_and(|failure| failure.fault == Fault::Shutdown));
        let last = match end.map_err(|failure| (failure, job)) {
            Ok(frames) => frames.into_iter().chain([Frame::End(Ok(()))]).collect(),
            Err((mut failure, job)) => {
                // A loss is a loss even if the client does not stay to hear of it.
                failure.end(&mut ticket);
                // Even a request that is given up may go on: other gateways' requests may have been to blame.
                let may_go_on = failure.original.is_none() && !matches!(failure.fault, Fault::Client | Fault::Busy);
                if may_go_on && !job.checkpoint.is_empty() {
                    let (size, write) = (job.call.bytes_to_digest(), move || job.checkpoint.resume(&job.call).0);
                    failure.resume =
                        timeout(patience, offload::run_if_large(size, write)).await.ok().and_then(Result::ok);
                }
                vec![Frame::End(Err(failure))]
            }
        };
        let mut hand_over = std::pin::pin!(outbox.finish(last));
        if !is_cut {
            tokio::select! {
                biased;
                taken = &mut hand_over => {
                    if is_whole && taken {
                        ticket.end(Ending::Delivered);
                    }
                    return;
                }
                _ = deadline.recv() => if is_whole {
                    at_deadline.end(&mut ticket);
                },
            }
        }
        drop(ticket);
        hand_over.await;
    }
}

fn too_long() -> Box<Failure> {
    let message = "the engine went away in mid-answer, and the answer was too long to be kept for another";
    Failure::new(code::CANNOT_CONTINUE, message).into()
}

fn frame(Increment { resume, chunk, .. }: Increment) -> Frame {
    Frame::Chunk { resume: resume.into_text(), chunk }
}

fn next_report(attempts: &mut [Attempt], client_paused: bool, cx: &mut Context) -> Poll<(usize, AttemptReport)> {
    // The newest first, so that a fast source cannot keep a move's target from being heard.
    for (at, attempt) in attempts.iter_mut().enumerate().rev() {
        let may_read = attempt.pending.is_none() && !(client_paused && attempt.has_delivered);
        if may_read && let Poll::Ready(Some(report)) = attempt.reports.poll_next_unpin(cx) {
            return Poll::Ready((at, report));
        }
    }
    Poll::Pending
}
