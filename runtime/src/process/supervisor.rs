//! The supervisor feeds events to the pod's policy and carries out its effects. Tokens do not pass through it.
//!
//! The cascade itself is `Pod::next_phase`: withdraw, close admission, finish, release, flush.

use std::{collections::HashMap, sync::Arc, time::Duration};

use actix::{Actor, AsyncContext, Context, Handler, Message, Recipient, SpawnHandle};
use lastword_policy::{
    outcome::Ending,
    pod::{Demand, Effect, Event, Outcome, Phase, Pod, Refusal, RequestCommand, RequestId, Time, WorkerCommand},
};
use tokio::sync::{mpsc, oneshot};

use super::{
    affinity::{Affinity, Prefixes},
    board::{Board, Outcomes},
    recorder::Recorder,
    ticket::{Admission, Ticket, Work},
};
use crate::base::telemetry::Record;

const PROGRESS_EVERY: Duration = Duration::from_secs(5);

pub struct Supervisor {
    pod: Pod,
    board: Arc<Board>,
    /// The actor of each slot.
    slots: Vec<Recipient<Order>>,
    requests: HashMap<RequestId, Member>,
    next_id: RequestId,
    affinity: Affinity,
    outcomes: Outcomes,
    alarm: Option<(Time, SpawnHandle)>,
    progress: Option<SpawnHandle>,
    /// Handed on when the cascade is over. If the actor dies instead, the receiver finds that out too.
    recorder: Option<(Recorder, oneshot::Sender<Recorder>)>,
}

struct Member {
    commands: mpsc::UnboundedSender<RequestCommand>,
    prefixes: Prefixes,
    record: Record,
    /// A later try is counted in its place.
    is_replaced: bool,
}

#[derive(Message)]
#[rtype("()")]
pub struct Tell(pub Event);

/// For the actor that owns a worker's process.
#[derive(Message)]
#[rtype("()")]
pub struct Order(pub WorkerCommand);

/// An event whose effect is published before the reply is sent.
#[derive(Message)]
#[rtype("()")]
pub struct Ask(pub Event, pub oneshot::Sender<Result<(), Refusal>>);

/// The actors that own the workers' processes.
#[derive(Message)]
#[rtype("()")]
pub struct Loaded(pub Vec<Recipient<Order>>);

#[derive(Message)]
#[rtype("()")]
pub(super) struct Arrive {
    pub work: Option<Work>,
    pub record: Record,
    /// The request's last try, which is still in flight.
    pub replaces: Option<RequestId>,
    pub reply: oneshot::Sender<Admission>,
}

impl Supervisor {
    pub fn new(pod: Pod, board: Arc<Board>, recorder: Recorder, done: oneshot::Sender<Recorder>) -> Self {
        Self {
            pod,
            board,
            slots: Vec::new(),
            requests: HashMap::new(),
            next_id: 0,
            affinity: Affinity::default(),
            outcomes: Outcomes::default(),
            alarm: None,
            progress: None,
            recorder: Some((recorder, done)),
        }
    }

    fn feed(&mut self, event: Event, ctx: &mut Context<Self>) -> Result<(), Refusal> {
        let effects = self.pod.handle(event, self.board.now())?;
        for effect in effects {
            if let Effect::Count(id, _) = effect
                && self.requests.get(&id).is_some_and(|it| it.is_replaced)
            {
                self.requests.remove(&id);
                continue;
            }
            if let Some((recorder, _)) = &mut self.recorder {
                recorder.record(effect, &self.pod, self.requests.values().map(|member| member.record.span()));
            }
            self.carry_out(effect, ctx);
        }
        self.board.publish(&self.pod, self.outcomes);
        if let Some((recorder, done)) = self.recorder.take_if(|_| self.pod.phase() == Phase::Done) {
            let _ = done.send(recorder);
        }
        self.set_alarm(ctx);
        Ok(())
    }

    fn carry_out(&mut self, effect: Effect, ctx: &mut Context<Self>) {
        match effect {
            Effect::Worker(worker, command) => self.slots[worker].do_send(Order(command)),
            Effect::Request(id, command) => {
                let member = &self.requests[&id];
                if let RequestCommand::Place(worker) = command {
                    self.affinity.record(&member.prefixes, worker);
                }
                let _ = member.commands.send(command);
            }
            Effect::Count(id, outcome) => {
                self.outcomes.add(outcome);
                if let Some(member) = self.requests.remove(&id) {
                    // The pod also drops those whose tickets have not come back by the exit.
                    if outcome == Outcome::Dropped {
                        member.record.end(Ending::Abandoned);
                    }
                    member.record.counted(outcome);
                }
            }
            Effect::Enter(phase) => {
                if let Some(progress) = self.progress.take() {
                    ctx.cancel_future(progress);
                }
                if phase == Phase::Finish {
                    let report = |this: &mut Self, _: &mut _| Recorder::progress(&this.pod);
                    self.progress = Some(ctx.run_interval(PROGRESS_EVERY, report));
                }
            }
            Effect::Begin(_) | Effect::Released(..) => {}
        }
    }

    fn set_alarm(&mut self, ctx: &mut Context<Self>) {
        let due = self.pod.next_deadline();
        if due == self.alarm.map(|(time, _)| time) {
            return;
        }
        if let Some((_, alarm)) = self.alarm.take() {
            ctx.cancel_future(alarm);
        }
        self.alarm = due.map(|due| {
            let ring = |this: &mut Self, ctx: &mut _| {
                this.alarm = None;
                let _ = this.feed(Event::Tick, ctx);
            };
            (due, ctx.run_later(due.saturating_sub(self.board.now()), ring))
        });
    }
}

impl Actor for Supervisor {
    type Context = Context<Self>;
}

impl Handler<Tell> for Supervisor {
    type Result = ();

    fn handle(&mut self, Tell(event): Tell, ctx: &mut Context<Self>) {
        let _ = self.feed(event, ctx);
    }
}

impl Handler<Ask> for Supervisor {
    type Result = ();

    fn handle(&mut self, Ask(event, reply): Ask, ctx: &mut Context<Self>) {
        let _ = reply.send(self.feed(event, ctx));
    }
}

impl Handler<Loaded> for Supervisor {
    type Result = ();

    fn handle(&mut self, Loaded(slots): Loaded, ctx: &mut Context<Self>) {
        self.slots = slots;
        let _ = self.feed(Event::Loaded { workers: self.slots.len() }, ctx);
    }
}

impl Handler<Arrive> for Supervisor {
    type Result = ();

    fn handle(&mut self, Arrive { work, record, replaces, reply }: Arrive, ctx: &mut Context<Self>) {
        let id = self.next_id;
        self.next_id += 1;
        let demand = work.as_ref().map(|work| Demand {
            width: work.sequences,
            rank: work.rank,
            owner: record.identity().owner,
            prefers: self.affinity.longest_match(&work.prefixes),
        });
        let ((commands, inbox), prefixes) =
            (mpsc::unbounded_channel(), work.map(|work| work.prefixes).unwrap_or_default());
        self.requests.insert(id, Member { commands, prefixes, record: record.clone(), is_replaced: false });
        let admitted = self.feed(if replaces.is_some() { Event::Retry(id) } else { Event::Arrive(id, demand) }, ctx);
        if admitted.is_err() {
            self.requests.remove(&id);
        } else {
            record.admitted(id);
            if let Some(earlier) = replaces.and_then(|id| self.requests.get_mut(&id)) {
                earlier.is_replaced = true;
            }
        }
        let ticket = |()| (Ticket::new(id, ctx.address(), record), inbox);
        let _ = reply.send(admitted.map(ticket));
    }
}
