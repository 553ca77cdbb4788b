//! stateright drives the real `Pod` with signals, drains, arrivals, crashes and timeouts in every order.
//!
//! Around the pod is a world that knows only what the effects told it, and checks them against what it did.

use stateright::{Checker, Model, Property};

use super::*;

const GRACE: Time = Time::from_secs(30);

/// How much may happen in one run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Allowance {
    workers: usize,
    requests: usize,
    faults: u8,
    by_hand: u8,
    signals: u8,
    first_tokens: u8,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct World {
    pod: Pod,
    now: Time,
    left: Allowance,
    requests: Vec<Seen>,
    processes: Vec<Process>,
    admission_closed: bool,
    admitted_late: bool,
    retry_refused: bool,
    released_while_holding: bool,
    misdirected: bool,
    blamed_despite_progress: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Seen {
    on: Option<WorkerId>,
    warming_on: Option<WorkerId>,
    progressed: bool,
    generated: bool,
    cut: bool,
    ended: bool,
    outcomes: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Process {
    Absent,
    Loading,
    Serving,
    Releasing,
    Confirmed,
    /// With a report that may have been sent just before the kill arrived.
    Killed(Option<Report>),
}

impl World {
    fn after(&self, event: Event) -> Self {
        let mut next = self.clone();
        next.note(event);
        let effects = next.pod.handle(event, next.now);
        let is_retry = matches!(event, Event::Retry(..));
        if (is_retry || matches!(event, Event::Arrive(..))) && effects.is_ok() {
            next.admitted_late |= next.admission_closed && !is_retry;
            next.requests.push(Seen::default());
        }
        next.retry_refused |= is_retry && effects.is_err() && self.requests.iter().any(|it| !it.ended && !it.cut);
        effects.into_iter().flatten().for_each(|effect| next.carry_out(effect));
        next
    }

    fn note(&mut self, event: Event) {
        match event {
            Event::InUse(..) => unreachable!("only a wrapper is told"),
            Event::Tick => self.now = self.now.max(self.pod.next_deadline().expect("offered only when there is one")),
            Event::Loaded { workers } => self.processes = vec![Process::Absent; workers],
            Event::Arrive(..) | Event::Retry(..) => self.left.requests -= 1,
            Event::Progressed(id) => {
                self.left.first_tokens -= 1;
                self.requests[id as usize].progressed = true;
            }
            Event::Warmed(id, _) => self.requests[id as usize].warming_on = None,
            Event::Discovered | Event::Narrowed(..) => unreachable!("they are not offered"),
            Event::Generated(id) => {
                (self.requests[id as usize].on, self.requests[id as usize].generated) = (None, true)
            }
            Event::Ended(id, _) => (self.requests[id as usize].on, self.requests[id as usize].ended) = (None, true),
            Event::Shutdown(_) => self.left.signals -= 1,
            Event::Drain(_) | Event::Undrain(_) | Event::Traffic => self.left.by_hand -= 1,
            Event::Worker(worker, report) => {
                self.processes[worker] = match (self.processes[worker], report) {
                    (_, Report::Exited) => Process::Absent,
                    (Process::Killed(_), _) => Process::Killed(None),
                    (_, Report::Ready) => Process::Serving,
                    (_, Report::Released(_)) => Process::Confirmed,
                    (_, Report::Lost | Report::Refused) => {
                        self.left.faults -= 1;
                        Process::Killed(None)
                    }
                }
            }
        }
    }

    fn carry_out(&mut self, effect: Effect) {
        match effect {
            Effect::Enter(Phase::CloseAdmission) => self.admission_closed = true,
            Effect::Enter(Phase::Serving) => self.admission_closed = false,
            Effect::Count(id, _) => self.requests[id as usize].outcomes += 1,
            Effect::Request(id, command) => {
                let request = &mut self.requests[id as usize];
                self.misdirected |= request.cut || request.ended;
                if let RequestCommand::WarmUp(worker) = command {
                    self.misdirected |= self.processes[worker] != Process::Serving || request.on.is_none();
                    request.warming_on = Some(worker);
                    return;
                }
                self.blamed_despite_progress |= command == RequestCommand::Cut(Cut::Poison) && request.progressed;
                (request.on, request.warming_on, request.progressed) = (None, None, false);
                match command {
                    RequestCommand::Place(worker) => {
                        self.misdirected |= self.processes[worker] != Process::Serving;
                        request.on = Some(worker);
                    }
                    RequestCommand::Cut(_) => request.cut = true,
                    RequestCommand::Unplace(_) | RequestCommand::WarmUp(_) => {}
                }
            }
            Effect::Worker(worker, command) => {
                let process = &mut self.processes[worker];
                self.released_while_holding |= matches!(command, WorkerCommand::Release { .. })
                    && self.requests.iter().any(|request| request.on == Some(worker));
                *process = match (command, *process) {
                    (WorkerCommand::Spawn, Process::Absent) => Process::Loading,
                    (WorkerCommand::Release { .. }, Process::Serving) => Process::Releasing,
                    (WorkerCommand::Kill, Process::Loading) => Process::Killed(Some(Report::Ready)),
                    (WorkerCommand::Kill, Process::Releasing) => {
                        Process::Killed(Some(Report::Released(Default::default())))
                    }
                    (WorkerCommand::Kill, Process::Confirmed) => Process::Killed(None),
                    (_, unchanged) => {
                        self.misdirected = true;
                        unchanged
                    }
                }
            }
            Effect::Enter(_) | Effect::Begin(_) | Effect::Released(..) => {}
        }
    }

    fn is_over(&self) -> bool {
        self.pod.phase() == Phase::Done
    }

    /// Stronger than "eventually": it ends within the budget even if nobody ever answers again.
    fn ends_unaided(&self) -> bool {
        let Some(clock) = self.pod.clock() else { return true };
        let tick =
            |world: &Self| (!world.is_over() && world.pod.next_deadline().is_some()).then(|| world.after(Event::Tick));
        let last = std::iter::successors(Some(self.clone()), tick).take(50).last().expect("it holds the first");
        last.is_over() && last.now <= clock.began + GRACE * 4 / 5
    }
}

impl Model for Allowance {
    type State = World;
    type Action = Event;

    fn init_states(&self) -> Vec<World> {
        let (withdraw_delay, stall_timeout) = (Time::from_secs(2), Time::from_secs(10));
        vec![World {
            pod: Pod::new(Limits {
                grace: GRACE,
                withdraw_delay,
                role: Role::Engine(WorkerLimits { stall_timeout, max_queue: 1, max_seqs: 1 }),
            }),
            now: Time::ZERO,
            left: *self,
            requests: Vec::new(),
            processes: Vec::new(),
            admission_closed: false,
            admitted_late: false,
            retry_refused: false,
            released_while_holding: false,
            misdirected: false,
            blamed_despite_progress: false,
        }]
    }

    fn actions(&self, world: &World, events: &mut Vec<Event>) {
        if world.is_over() {
            return;
        }
        let left = world.left;
        events.extend(world.pod.next_deadline().map(|_| Event::Tick));
        events.extend(world.processes.is_empty().then_some(Event::Loaded { workers: self.workers }));
        if left.requests > 0 {
            let (id, demand) = (world.requests.len() as u64, Some(Demand { width: 1, ..Demand::default() }));
            events.push(Event::Arrive(id, demand));
            events.extend(world.requests.iter().any(|request| !request.ended).then_some(Event::Retry(id)));
        }
        if left.signals > 0 {
            events.extend([Cause::Sigterm, Cause::Sigint, Cause::Hook].map(Event::Shutdown));
        }
        if left.by_hand > 0 {
            events.extend([None, Some(0)].into_iter().flat_map(|scope| [Event::Drain(scope), Event::Undrain(scope)]));
            events.push(Event::Traffic);
        }
        for (id, request) in (0..).zip(&world.requests).filter(|(_, request)| !request.ended) {
            // The last token may cross an order to move, so it need not be placed.
            events.extend((!request.generated).then_some(Event::Generated(id)));
            events.push(Event::Ended(id, Outcome::Completed));
            let may_progress = request.on.is_some() && !request.progressed && left.first_tokens > 0;
            events.extend(may_progress.then_some(Event::Progressed(id)));
            events.extend(request.warming_on.map(|worker| Event::Warmed(id, worker)));
        }
        for (worker, process) in world.processes.iter().enumerate() {
            let (usual, faults): (_, &[_]) = match *process {
                Process::Absent => (vec![], &[]),
                Process::Loading => (vec![Report::Ready], &[Report::Lost, Report::Refused]),
                Process::Serving => (vec![], &[Report::Lost]),
                Process::Releasing => (vec![Report::Released(Default::default())], &[Report::Lost]),
                Process::Confirmed => (vec![Report::Exited], &[]),
                Process::Killed(crossing) => (crossing.into_iter().chain([Report::Exited]).collect(), &[]),
            };
            let reports = usual.iter().chain(faults.iter().filter(|_| left.faults > 0));
            events.extend(reports.map(|&report| Event::Worker(worker, report)));
        }
    }

    fn next_state(&self, world: &World, event: Event) -> Option<World> {
        Some(world.after(event))
    }

    fn properties(&self) -> Vec<Property<Self>> {
        vec![
            Property::always("every admitted request gets exactly one outcome", |_, world: &World| {
                world.requests.iter().all(|request| request.outcomes == u8::from(request.ended || world.is_over()))
            }),
            Property::always("nothing is admitted after admission closes", |_, world: &World| !world.admitted_late),
            Property::always("a request in flight may try again until it is cut", |_, world: &World| {
                !world.retry_refused
            }),
            Property::always("no worker releases while it holds a sequence", |_, world: &World| {
                !world.released_while_holding
            }),
            Property::always("each worker has confirmed or been killed at the exit", |_, world: &World| {
                let is_gone = |it: &Process| matches!(it, Process::Absent | Process::Confirmed | Process::Killed(_));
                !world.is_over() || world.processes.iter().all(is_gone)
            }),
            Property::always("every shutdown ends", |_, world: &World| world.ends_unaided()),
            Property::always("no order goes to one who cannot take it", |_, world: &World| !world.misdirected),
            Property::always("every client is told before the exit", |_, world: &World| {
                !world.is_over() || world.requests.iter().all(|request| request.ended || request.cut)
            }),
            Property::always("no request fails for a crash at which it made progress", |_, world: &World| {
                !world.blamed_despite_progress
            }),
            Property::sometimes("a deadline cuts", |_, world: &World| world.requests.iter().any(|request| request.cut)),
            Property::sometimes("a drain comes to rest", |_, world: &World| world.pod.phase() == Phase::Drained),
        ]
    }
}

fn explore(allowance: Allowance) {
    let checker = allowance.checker().threads(2).spawn_dfs().join();
    println!("{allowance:?}: {} states", checker.unique_state_count());
    checker.assert_properties();
}

#[test]
fn two_workers_keep_every_promise_in_every_order() {
    explore(Allowance { workers: 2, requests: 2, faults: 1, by_hand: 2, signals: 2, first_tokens: 0 });
}

#[test]
fn they_keep_them_while_a_stream_moves_off_a_drained_worker() {
    explore(Allowance { workers: 2, requests: 2, faults: 1, by_hand: 1, signals: 1, first_tokens: 2 });
}

#[test]
fn one_worker_keeps_them_through_enough_crashes_to_find_poison_and_to_lose_hope() {
    explore(Allowance { workers: 1, requests: 2, faults: 4, by_hand: 1, signals: 1, first_tokens: 0 });
}

#[test]
fn it_keeps_them_when_tokens_come_between_the_crashes() {
    explore(Allowance { workers: 1, requests: 2, faults: 4, by_hand: 1, signals: 0, first_tokens: 2 });
}
