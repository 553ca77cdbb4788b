//! The pod's policy, with the requests and the workers that its effects are for.

use std::{collections::HashMap, sync::Arc};

use actix::Recipient;
use lastword_policy::{
    outcome::Ending,
    pod::{Demand, Effect, Event, Outcome, Pod, Refusal, RequestCommand, RequestId},
};
use tokio::sync::mpsc;

use super::{
    affinity::{Affinity, Prefixes},
    board::{Board, Outcomes},
    recorder::Recorder,
    supervisor::Order,
    ticket::{Commands, Work},
};
use crate::base::telemetry::Record;

pub struct Ledger {
    pub pod: Pod,
    /// Until the cascade is over.
    pub recorder: Option<Recorder>,
    board: Arc<Board>,
    /// The actor of each slot.
    slots: Vec<Recipient<Order>>,
    requests: HashMap<RequestId, Member, ahash::RandomState>,
    next_id: RequestId,
    affinity: Affinity,
    outcomes: Outcomes,
}

pub struct Applicant {
    pub work: Option<Work>,
    pub record: Record,
    /// The request's last try, which is still in flight.
    pub replaces: Option<RequestId>,
}

struct Member {
    commands: mpsc::UnboundedSender<RequestCommand>,
    prefixes: Prefixes,
    record: Record,
    /// A later try is counted in its place.
    is_replaced: bool,
}

impl Ledger {
    pub fn new(pod: Pod, board: Arc<Board>, recorder: Recorder) -> Self {
        let (slots, requests, next_id, affinity, outcomes) = Default::default();
        Self { pod, recorder: Some(recorder), board, slots, requests, next_id, affinity, outcomes }
    }

    pub fn feed(&mut self, event: Event) -> Result<(), Refusal> {
        for effect in self.pod.handle(event, self.board.now())? {
            if let Effect::Count(id, _) = effect
                && self.requests.get(&id).is_some_and(|it| it.is_replaced)
            {
                self.requests.remove(&id);
                continue;
            }
            if let Some(recorder) = &mut self.recorder {
                recorder.record(effect, &self.pod, self.requests.values().map(|member| member.record.span()));
            }
            self.carry_out(effect);
        }
        self.board.publish(&self.pod, self.outcomes);
        Ok(())
    }

    pub fn load(&mut self, slots: Vec<Recipient<Order>>) -> Result<(), Refusal> {
        self.slots = slots;
        self.feed(Event::Loaded { workers: self.slots.len() })
    }

    pub fn admit(&mut self, Applicant { work, record, replaces }: Applicant) -> Result<(RequestId, Commands), Refusal> {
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
        let admitted = self.feed(if replaces.is_some() { Event::Retry(id) } else { Event::Arrive(id, demand) });
        admitted.inspect_err(|_| drop(self.requests.remove(&id)))?;
        record.admitted(id);
        if let Some(earlier) = replaces.and_then(|id| self.requests.get_mut(&id)) {
            earlier.is_replaced = true;
        }
        Ok((id, inbox))
    }

    fn carry_out(&mut self, effect: Effect) {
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
            Effect::Enter(_) | Effect::Begin(_) | Effect::Released(..) => {}
        }
    }
}
