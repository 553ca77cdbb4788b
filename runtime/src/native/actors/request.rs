//! The request actor owns a generation's tokens, and so can start it on any worker at any token.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use actix::{
    Actor, ActorContext, ActorFutureExt, Addr, ArbiterHandle, AsyncContext, Context, Handler, Message, StreamHandler,
    WrapFuture,
};
use futures_util::stream;
use lastword_policy::{
    outcome::{Ending, Outcome},
    pod::{Cut, Event, Owner, RequestCommand, RequestId, WorkerId},
    warm_up::Round,
};
use lastword_protocol::{Emitted, Logprobs, Salt, SeqId, grammar::GrammarError};
use tokio::sync::{mpsc, oneshot};
use tracing::warn;

use super::{
    generation::{Generation, Output, Piece},
    placement::Placement,
    timings::Timings,
    worker::{Stop, Worker},
};
use crate::{
    answer::{Failure, code},
    base::{
        budget::Claim,
        telemetry::{Metrics, Place},
    },
    native::text::{Answer, Finish},
    process::{
        board::Board,
        ticket::{Commands, Ticket},
    },
};

/// At the deadline, how long a finished answer may still take to be read.
const LAST_READ: Duration = Duration::from_millis(200);

pub struct Request {
    job: Job,
    /// `None` once the outcome is settled.
    ticket: Option<Ticket>,
    /// `None` while it is queued.
    placement: Option<Placement>,
    /// On the worker that it is about to move to.
    warm_up: Option<(Placement, Round)>,
    outbox: mpsc::UnboundedSender<(Instant, Output)>,
    timings: Timings,
}

pub struct Job {
    pub answers: Vec<Answer>,
    pub grammar: Option<Arc<str>>,
    pub salt: Salt,
    pub owner: Owner,
    /// The answers to one prompt stand together.
    pub choices_per_prompt: usize,
    /// A gateway is about to move the answer here, and wants no more than its context cached.
    pub only_warm_up: bool,
    /// With none, a warm-up would be wasted.
    pub has_prefix_cache: bool,
    pub workers: Arc<[Addr<Worker>]>,
    pub board: Arc<Board>,
    pub arrived: Instant,
    /// For the prompts' memory.
    pub _claim: Arc<Claim>,
}

#[derive(Message)]
#[rtype("()")]
pub(super) struct Drawn(pub Emitted);

#[derive(Message)]
#[rtype("()")]
pub(super) struct PromptScored(pub SeqId, pub Logprobs);

#[derive(Message)]
#[rtype("()")]
pub(super) struct GrammarFailed(pub SeqId, pub GrammarError);

impl Request {
    /// The arbiter is not an HTTP worker's, so a slow handler delays no token.
    pub fn launch(job: Job, admitted: (Ticket, Commands), on: &ArbiterHandle, metrics: Arc<Metrics>) -> Generation {
        let (ticket, mut commands) = admitted;
        let ((outbox, outputs), (receipt, closed)) = (mpsc::unbounded_channel(), oneshot::channel());
        Self::start_in_arbiter(on, move |ctx| {
            let timings = Timings::new(metrics, ticket.record.clone(), job.arrived, job.answers.len());
            let request = Self { job, ticket: Some(ticket), placement: None, warm_up: None, outbox, timings };
            ctx.add_stream(stream::poll_fn(move |cx| commands.poll_recv(cx)));
            ctx.spawn(closed.into_actor(&request).map(|receipt, this, ctx| this.closed(receipt.is_ok(), ctx)));
            request
        });
        Generation { outputs, receipt: Some(receipt), delivered: false }
    }

    fn take_token(&mut self, Emitted { id, token, logprobs, cached }: Emitted, ctx: &mut Context<Self>) {
        let (choice, Some(lease)) = (id.choice as usize, &mut self.placement) else { return };
        let Some(answer) = self.job.answers.get_mut(choice).filter(|answer| answer.finish().is_none()) else { return };
        let piece = Piece::pushed(answer, choice, token, logprobs);
        if matches!(piece.finish, Some(Finish::StopString(_))) {
            // The worker knows of every other reason.
            lease.address.do_send(Stop::Choice(id));
        }
        let prompt_len = answer.prompt().len();
        // The other choices of a prompt find what its first has computed.
        let tells_of_cache = self.timings.token(choice, prompt_len) && choice % self.job.choices_per_prompt == 0;
        let cached_tokens = if tells_of_cache { cached.min(prompt_len) } else { 0 };
        if tells_of_cache {
            self.timings.found_cached(cached_tokens);
        }
        lease.tokens += 1;
        let (is_first, worker) = (lease.tokens == 1, lease.worker);
        if let Some(scores) = lease.prompt_scores.remove(&id.choice) {
            self.send(Output::PromptScores(choice, scores));
        }
        self.send(Output::Piece(Piece { cached_tokens, ..piece }));
        if is_first {
            self.report(Event::Progressed);
        }
        let is_forced = self.add_forced(choice);
        match self.job.answers[choice].finish().map(|_| self.unfinished()) {
            Some(0) => return self.end_generation(),
            Some(width) => self.report(|id| Event::Narrowed(id, width)),
            None => {}
        }
        if is_forced {
            // The worker has gone on with other tokens. It finds all before these in its cache.
            self.placement = None;
            self.placement = Some(Placement::generate(&self.job, worker, ctx.address()));
        }
    }

    /// Ends reasoning that has spent its budget. Returns whether it has.
    fn add_forced(&mut self, choice: usize) -> bool {
        let is_due = self.job.answers[choice].forced().is_some();
        while let Some(token) = self.job.answers[choice].forced() {
            let answer = &mut self.job.answers[choice];
            let certain = |top: usize| Logprobs { chosen: 0.0, rank: 1, top: vec![(token, 0.0); top.min(1)] };
            let logprobs = answer.sampling().logprobs.map(certain);
            let piece = Piece::pushed(answer, choice, token, logprobs);
            self.timings.token(choice, answer.prompt().len());
            self.send(Output::Piece(piece));
        }
        is_due
    }

    fn start_warm_up(&mut self, worker: WorkerId, round: Round, ctx: &mut Context<Self>) {
        if self.job.has_prefix_cache {
            self.warm_up = Some((Placement::warm_up(&self.job, worker, ctx.address()), round));
        } else {
            self.end_warm_up(worker);
        }
    }

    fn take_warm_up_token(&mut self, ctx: &mut Context<Self>) {
        let Some((lease, round)) = &mut self.warm_up else { return };
        lease.tokens += 1;
        if lease.tokens == lease.sequences {
            let (worker, round) = (lease.worker, *round);
            match round.next(self.tokens()) {
                Some(next) => self.start_warm_up(worker, next, ctx),
                None => self.end_warm_up(worker),
            }
        }
    }

    fn end_warm_up(&mut self, worker: WorkerId) {
        self.warm_up = None;
        if self.job.only_warm_up {
            self.end_generation();
        } else {
            self.report(|id| Event::Warmed(id, worker));
        }
    }

    fn end_generation(&mut self) {
        self.vacate();
        self.report(Event::Generated);
        self.send(Output::End(Ok(())));
    }

    fn cut(&mut self, why: Cut, ctx: &mut Context<Self>) {
        if self.unfinished() == 0 {
            ctx.run_later(LAST_READ, move |this, ctx| _ = this.fail(why.into(), ctx));
        } else if let Some(outcome) = self.fail(why.into(), ctx).filter(|_| why == Cut::Stranded) {
            warn!(
                request_id = self.timings.record.id(),
                code = "no_worker",
                outcome = outcome.into_str(),
                "Request lost"
            );
        }
    }

    fn fail(&mut self, failure: Failure, ctx: &mut Context<Self>) -> Option<Outcome> {
        self.vacate();
        ctx.stop();
        let mut ticket = self.ticket.take()?;
        let outcome = failure.end(&mut ticket);
        self.send(Output::End(Err(failure.into())));
        Some(outcome)
    }

    fn closed(&mut self, delivered: bool, ctx: &mut Context<Self>) {
        let is_draining = self.job.board.read(|pod| pod.unready.is_some());
        let ending = if delivered { Ending::Delivered } else { Ending::ClientLeft { is_draining } };
        if let Some(mut ticket) = self.ticket.take() {
            self.timings.ended(ticket.end(ending), &self.job.answers);
        }
        self.vacate();
        ctx.stop();
    }

    fn vacate(&mut self) {
        (self.placement, self.warm_up) = (None, None);
    }

    fn unfinished(&self) -> usize {
        self.job.answers.iter().filter(|answer| answer.finish().is_none()).count()
    }

    fn tokens(&self) -> u64 {
        self.job.answers.iter().map(|answer| answer.tokens().len() as u64).sum()
    }

    fn report(&self, event: impl FnOnce(RequestId) -> Event) {
        if let Some(ticket) = &self.ticket {
            ticket.report(event);
        }
    }

    fn send(&self, output: Output) {
        let _ = self.outbox.send((Instant::now(), output));
    }
}

impl Actor for Request {
    type Context = Context<Self>;

    /// A resumed answer may have nothing left to generate.
    fn started(&mut self, _: &mut Context<Self>) {
        if !self.job.only_warm_up {
            (0..self.job.answers.len()).for_each(|choice| _ = self.add_forced(choice));
        }
        if self.unfinished() == 0 {
            self.end_generation();
        }
    }
}

impl StreamHandler<RequestCommand> for Request {
    fn handle(&mut self, command: RequestCommand, ctx: &mut Context<Self>) {
        match command {
            RequestCommand::Cut(why) => self.cut(why, ctx),
            _ if self.unfinished() == 0 || self.ticket.is_none() => {}
            RequestCommand::Place(worker) if !self.job.only_warm_up => {
                self.timings.placed(worker);
                self.placement = Some(Placement::generate(&self.job, worker, ctx.address()));
            }
            RequestCommand::Place(worker) | RequestCommand::WarmUp(worker) => {
                if self.job.only_warm_up {
                    self.timings.record.runs_on(Some(Place::Worker(worker)));
                }
                self.start_warm_up(worker, Round::first(self.tokens()), ctx);
            }
            RequestCommand::Unplace(why) => {
                self.vacate();
                self.timings.moved(why);
            }
        }
    }
}

impl Handler<Drawn> for Request {
    type Result = ();

    fn handle(&mut self, Drawn(emitted): Drawn, ctx: &mut Context<Self>) {
        if self.placement.as_ref().is_some_and(|lease| lease.id == emitted.id.lease) {
            self.take_token(emitted, ctx);
        } else if self.warm_up.as_ref().is_some_and(|(lease, _)| lease.id == emitted.id.lease) {
            self.take_warm_up_token(ctx);
        }
    }
}

impl Handler<PromptScored> for Request {
    type Result = ();

    fn handle(&mut self, PromptScored(id, logprobs): PromptScored, _: &mut Context<Self>) {
        if let Some(lease) = self.placement.as_mut().filter(|lease| lease.id == id.lease) {
            lease.prompt_scores.entry(id.choice).or_default().push(logprobs);
        }
    }
}

impl Handler<GrammarFailed> for Request {
    type Result = ();

    fn handle(&mut self, GrammarFailed(id, GrammarError(cause)): GrammarFailed, ctx: &mut Context<Self>) {
        let is_wanted = self.job.answers.get(id.choice as usize).is_some_and(|answer| answer.finish().is_none());
        if is_wanted && self.placement.as_ref().is_some_and(|lease| lease.id == id.lease) {
            self.fail(Failure::new(code::GENERATION_FAILED, format!("the grammar cannot be followed: {cause}")), ctx);
        }
    }
}
