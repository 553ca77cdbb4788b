//! The request actor owns a generation's tokens, and so can start it on any worker at any token.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use actix::{Actor, ActorContext, Addr, ArbiterHandle, AsyncContext, Context, Handler, Message, StreamHandler};
use futures_util::stream;
use lastword_protocol::{Emitted, Logprobs, SeqId, Sequence, Token, grammar::GrammarError};
use tokio::sync::mpsc;
use tracing::info;

use super::{
    board::Board,
    ticket::{Directive, Directives, Ticket},
    timings::Timings,
    worker::{Start, Stop, Worker},
};
use crate::{
    pod::{Cut, Outcome, Phase},
    telemetry::Metrics,
    text::{Answer, Finish},
};

/// A client that falls this far behind is cut off, which bounds what is kept for it.
const MAX_LAG: Duration = Duration::from_secs(60);
/// At the deadline, how long a finished answer may still take to be read.
const LAST_READ: Duration = Duration::from_millis(200);

static LEASES: AtomicU64 = AtomicU64::new(1);

pub struct Request {
    /// `None` once the outcome is settled.
    ticket: Option<Ticket>,
    answers: Vec<Answer>,
    /// Whether the caller asked for what it needs to continue elsewhere.
    resumable: bool,
    board: Arc<Board>,
    /// `None` while it is queued or moving.
    lease: Option<(u64, Addr<Worker>)>,
    outbox: mpsc::UnboundedSender<(Instant, Output)>,
    timings: Timings,
}

pub enum Output {
    Piece(Piece),
    /// The last item, always.
    End(Result<(), Interruption>),
}

/// One token, and the text that it lets out.
pub struct Piece {
    pub choice: usize,
    pub token: Token,
    pub logprobs: Option<Box<Logprobs>>,
    pub text: String,
    pub finish: Option<Finish>,
}

pub enum Interruption {
    Cut(Cut),
    Grammar(GrammarError),
    SlowReader,
    /// The actor vanished.
    Fault,
}

/// The client's end. Dropping it before the last item cancels the request.
pub struct Generation {
    outputs: mpsc::UnboundedReceiver<(Instant, Output)>,
    request: Addr<Request>,
    delivered: bool,
}

#[derive(Message)]
#[rtype("()")]
pub(super) struct Drawn(pub Emitted);

#[derive(Message)]
#[rtype("()")]
pub(super) struct GrammarFailed(pub SeqId, pub GrammarError);

#[derive(Message)]
#[rtype("()")]
struct Closed(Outcome);

pub struct Job {
    pub answers: Vec<Answer>,
    pub resumable: bool,
    pub board: Arc<Board>,
    pub arrived: Instant,
}

impl Request {
    /// The arbiter is not an HTTP worker's, so a slow handler delays no token.
    pub fn launch(job: Job, admitted: (Ticket, Directives), on: &ArbiterHandle, metrics: Arc<Metrics>) -> Generation {
        let (ticket, mut directives) = admitted;
        let (outbox, outputs) = mpsc::unbounded_channel();
        let request = Self::start_in_arbiter(on, move |ctx| {
            ctx.add_stream(stream::poll_fn(move |cx| directives.poll_recv(cx)));
            let timings = Timings::new(metrics, job.arrived, job.answers.len());
            Self {
                ticket: Some(ticket),
                answers: job.answers,
                resumable: job.resumable,
                board: job.board,
                lease: None,
                outbox,
                timings,
            }
        });
        Generation { outputs, request, delivered: false }
    }

    fn place(&mut self, worker: Addr<Worker>, ctx: &mut Context<Self>) {
        let lease = LEASES.fetch_add(1, Ordering::Relaxed);
        let sequence = |(choice, answer): (u32, &Answer)| Sequence {
            id: SeqId { lease, choice },
            tokens: [answer.prompt(), answer.tokens()].concat(),
            prompt_len: answer.prompt().len(),
            sampling: answer.sampling().clone(),
            warm_up: false,
        };
        let unfinished = (0..).zip(&self.answers).filter(|(_, answer)| answer.finish().is_none());
        worker.do_send(Start { lease, sequences: unfinished.map(sequence).collect(), request: ctx.address() });
        self.lease = Some((lease, worker));
        self.timings.placed();
    }

    fn vacate(&mut self) {
        if let Some((lease, worker)) = self.lease.take() {
            worker.do_send(Stop::Lease(lease));
        }
    }

    fn is_generated(&self) -> bool {
        self.answers.iter().all(|answer| answer.finish().is_some())
    }

    fn end_if_generated(&mut self) {
        if self.is_generated() {
            self.vacate();
            self.ticket.as_ref().inspect(|ticket| ticket.generated());
            self.send(Output::End(Ok(())));
        }
    }

    fn cut(&mut self, why: Cut, ctx: &mut Context<Self>) {
        let outcome = match why {
            Cut::Deadline | Cut::Stranded if self.resumable => Outcome::HandedOff,
            Cut::Deadline | Cut::Stranded => Outcome::Dropped,
            Cut::NoWorker | Cut::Poison => Outcome::Failed,
        };
        if self.is_generated() {
            ctx.run_later(LAST_READ, move |this, ctx| this.settle(outcome, ctx));
        } else {
            self.send(Output::End(Err(Interruption::Cut(why))));
            self.settle(outcome, ctx);
        }
    }

    fn settle(&mut self, outcome: Outcome, ctx: &mut Context<Self>) {
        if let Some(mut ticket) = self.ticket.take() {
            ticket.outcome = outcome;
            self.timings.ended(outcome, &self.answers, ticket.span());
        }
        self.vacate();
        ctx.stop();
    }

    fn send(&self, output: Output) {
        let _ = self.outbox.send((Instant::now(), output));
    }
}

impl Actor for Request {
    type Context = Context<Self>;

    /// A resumed answer may have nothing left to generate.
    fn started(&mut self, _: &mut Context<Self>) {
        self.end_if_generated();
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        self.vacate();
    }
}

impl StreamHandler<Directive> for Request {
    fn handle(&mut self, directive: Directive, ctx: &mut Context<Self>) {
        match directive {
            Directive::Cut(why) => self.cut(why, ctx),
            _ if self.is_generated() || self.ticket.is_none() => {}
            Directive::Place(worker) => self.place(worker, ctx),
            Directive::Unplace(why) => {
                self.vacate();
                self.timings.moved(why);
                if let Some(ticket) = self.ticket.as_ref().filter(|ticket| !ticket.span().is_disabled()) {
                    info!(target: crate::telemetry::SPANS_ONLY, parent: ticket.span(), cause = why.name(), "moved");
                }
            }
        }
    }
}

impl Handler<Drawn> for Request {
    type Result = ();

    fn handle(&mut self, Drawn(Emitted { id, token, logprobs }): Drawn, _: &mut Context<Self>) {
        let choice = id.choice as usize;
        let Some((_, worker)) = self.lease.as_ref().filter(|(lease, _)| *lease == id.lease) else { return };
        let Some(answer) = self.answers.get_mut(choice).filter(|answer| answer.finish().is_none()) else { return };
        let text = answer.push(token);
        let finish = answer.finish();
        if matches!(finish, Some(Finish::StopString(_))) {
            // The worker knows of every other reason.
            worker.do_send(Stop::Choice(id));
        }
        self.timings.token(choice, answer.prompt().len());
        self.send(Output::Piece(Piece { choice, token, logprobs: logprobs.map(Box::new), text, finish }));
        if finish.is_some() {
            self.end_if_generated();
        }
    }
}

impl Handler<GrammarFailed> for Request {
    type Result = ();

    fn handle(&mut self, GrammarFailed(id, error): GrammarFailed, ctx: &mut Context<Self>) {
        if self.lease.as_ref().is_some_and(|(lease, _)| *lease == id.lease) {
            self.send(Output::End(Err(Interruption::Grammar(error))));
            self.settle(Outcome::Failed, ctx);
        }
    }
}

impl Handler<Closed> for Request {
    type Result = ();

    fn handle(&mut self, Closed(outcome): Closed, ctx: &mut Context<Self>) {
        // A gateway takes a stream off a leaving pod by hanging up.
        let taken =
            outcome == Outcome::Cancelled && self.resumable && self.board.read(|pod| pod.phase != Phase::Serving);
        self.settle(if taken { Outcome::HandedOff } else { outcome }, ctx);
    }
}

impl Generation {
    pub async fn next(&mut self) -> Output {
        let item = self.outputs.recv().await;
        self.take(item)
    }

    /// An item that is already there.
    pub fn next_ready(&mut self) -> Option<Output> {
        let item = self.outputs.try_recv().ok()?;
        Some(self.take(Some(item)))
    }

    fn take(&mut self, item: Option<(Instant, Output)>) -> Output {
        match item {
            None => Output::End(Err(Interruption::Fault)),
            Some((sent, Output::Piece(_))) if sent.elapsed() > MAX_LAG => Output::End(Err(Interruption::SlowReader)),
            Some((_, output)) => {
                self.delivered = matches!(output, Output::End(Ok(())));
                output
            }
        }
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        self.request.do_send(Closed(if self.delivered { Outcome::Completed } else { Outcome::Cancelled }));
    }
}
