//! The supervisor feeds events to the pod's policy and carries out its effects. Tokens do not pass through it.
//!
//! The cascade itself is `Pod::next_phase`: withdraw, close admission, finish, release, flush.

use std::{sync::Arc, time::Duration};

use actix::{Actor, Addr, AsyncContext, Context, Handler, Message, Recipient, SpawnHandle};
use lastword_policy::pod::{Event, Phase, Pod, Refusal, Time, WorkerCommand};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::oneshot;

use super::{
    board::Board,
    ledger::{Applicant, Ledger},
    recorder::Recorder,
    ticket::{Admission, Ticket},
};

const PROGRESS_EVERY: Duration = Duration::from_secs(5);

pub struct Supervisor {
    ledger: Arc<Mutex<Ledger>>,
    board: Arc<Board>,
    alarm: Option<(Time, SpawnHandle)>,
    progress: Option<SpawnHandle>,
    /// Gets the recorder when the cascade is over. If the actor dies instead, the receiver finds that out too.
    done: Option<oneshot::Sender<Recorder>>,
}

/// Where requests come and go. Until a drain or a shutdown begins, those that need no worker write in the ledger
/// themselves, since waking the actor's thread twice would cost a short request more than its routing.
#[derive(Clone)]
pub struct Door {
    pub supervisor: Addr<Supervisor>,
    ledger: Arc<Mutex<Ledger>>,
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
struct Arrive(Applicant, Door, oneshot::Sender<Admission>);

impl Supervisor {
    pub fn new(pod: Pod, board: Arc<Board>, recorder: Recorder, done: oneshot::Sender<Recorder>) -> Self {
        let ledger = Arc::new(Mutex::new(Ledger::new(pod, board.clone(), recorder)));
        Self { ledger, board, alarm: None, progress: None, done: Some(done) }
    }

    pub fn open(self) -> Door {
        Door { ledger: self.ledger.clone(), supervisor: self.start() }
    }

    /// Makes a change in the ledger, and then sets the timers by it.
    fn write<T>(&mut self, ctx: &mut Context<Self>, change: impl FnOnce(&mut Ledger) -> T) -> T {
        let mut ledger = self.ledger.lock();
        let result = change(&mut ledger);
        let (phase, due) = timing(&ledger);
        if let Some((done, recorder)) =
            self.done.take_if(|_| phase == Phase::Done).and_then(|it| Some((it, ledger.recorder.take()?)))
        {
            let _ = done.send(recorder);
        }
        drop(ledger);
        self.set_alarm(due, ctx);
        if phase == Phase::Finish {
            let report = |this: &mut Self, _: &mut _| Recorder::progress(&this.ledger.lock().pod);
            self.progress.get_or_insert_with(|| ctx.run_interval(PROGRESS_EVERY, report));
        } else if let Some(progress) = self.progress.take() {
            ctx.cancel_future(progress);
        }
        result
    }

    fn set_alarm(&mut self, due: Option<Time>, ctx: &mut Context<Self>) {
        if due == self.alarm.map(|(time, _)| time) {
            return;
        }
        if let Some((_, alarm)) = self.alarm.take() {
            ctx.cancel_future(alarm);
        }
        self.alarm = due.map(|due| {
            let ring = |this: &mut Self, ctx: &mut _| {
                this.alarm = None;
                let _ = this.write(ctx, |ledger| ledger.feed(Event::Tick));
            };
            (due, ctx.run_later(due.saturating_sub(self.board.now()), ring))
        });
    }
}

impl Door {
    pub(super) async fn admit(&self, applicant: Applicant) -> Admission {
        if let Some(ledger) = self.ledger_if(applicant.work.is_none()) {
            let record = applicant.record.clone();
            let (id, commands) = self.write(ledger, |ledger| ledger.admit(applicant))?;
            return Ok((Ticket::new(id, self.clone(), record, false), commands));
        }
        // The supervisor makes the ticket. If the caller has left by then, the ticket is dropped with the reply, and so
        // the request is still counted out.
        let (reply, admission) = oneshot::channel();
        self.supervisor.do_send(Arrive(applicant, self.clone(), reply));
        admission.await.unwrap_or(Err(Refusal::Closed))
    }

    /// One that `has_work` has sent the supervisor other events, which this must not overtake.
    pub(super) fn leave(&self, event: Event, has_work: bool) {
        match self.ledger_if(!has_work) {
            Some(ledger) => drop(self.write(ledger, |ledger| ledger.feed(event))),
            None => self.supervisor.do_send(Tell(event)),
        }
    }

    fn ledger_if(&self, may_write: bool) -> Option<MutexGuard<'_, Ledger>> {
        may_write.then(|| self.ledger.lock()).filter(|ledger| ledger.pod.phase() == Phase::Serving)
    }

    fn write<T>(&self, mut ledger: MutexGuard<Ledger>, change: impl FnOnce(&mut Ledger) -> T) -> T {
        let (before, result) = (timing(&ledger), change(&mut ledger));
        if timing(&ledger) != before {
            self.supervisor.do_send(Tell(Event::Tick));
        }
        result
    }
}

fn timing(ledger: &Ledger) -> (Phase, Option<Time>) {
    (ledger.pod.phase(), ledger.pod.next_deadline())
}

impl Actor for Supervisor {
    type Context = Context<Self>;
}

impl Handler<Tell> for Supervisor {
    type Result = ();

    fn handle(&mut self, Tell(event): Tell, ctx: &mut Context<Self>) {
        let _ = self.write(ctx, |ledger| ledger.feed(event));
    }
}

impl Handler<Ask> for Supervisor {
    type Result = ();

    fn handle(&mut self, Ask(event, reply): Ask, ctx: &mut Context<Self>) {
        let _ = reply.send(self.write(ctx, |ledger| ledger.feed(event)));
    }
}

impl Handler<Loaded> for Supervisor {
    type Result = ();

    fn handle(&mut self, Loaded(slots): Loaded, ctx: &mut Context<Self>) {
        let _ = self.write(ctx, |ledger| ledger.load(slots));
    }
}

impl Handler<Arrive> for Supervisor {
    type Result = ();

    fn handle(&mut self, Arrive(applicant, door, reply): Arrive, ctx: &mut Context<Self>) {
        let (record, has_work) = (applicant.record.clone(), applicant.work.is_some());
        let admitted = self.write(ctx, |ledger| ledger.admit(applicant));
        let _ = reply.send(admitted.map(|(id, commands)| (Ticket::new(id, door, record, has_work), commands)));
    }
}
