//! The pod's times and choices, on a virtual clock.

use super::*;

const ONE: Demand = Demand { width: 1, rank: Rank::New, owner: 0, prefers: None };

fn seconds(count: f64) -> Time {
    Time::from_secs_f64(count)
}

struct Rig {
    pod: Pod,
    now: Time,
}

impl Rig {
    fn serving(workers: usize, grace: f64, withdraw_delay: f64) -> Self {
        Self::with_places(workers, 8, grace, withdraw_delay)
    }

    fn with_places(workers: usize, max_seqs: usize, grace: f64, withdraw_delay: f64) -> Self {
        let (grace, withdraw_delay) = (seconds(grace), seconds(withdraw_delay));
        let role = Role::Engine(WorkerLimits { stall_timeout: seconds(10.0), max_queue: 2, max_seqs });
        let limits = Limits { grace, withdraw_delay, role };
        let mut rig = Self { pod: Pod::new(limits), now: Time::ZERO };
        rig.feed(Event::Loaded { workers });
        (0..workers).for_each(|worker| drop(rig.feed(Event::Worker(worker, Report::Ready))));
        rig
    }

    fn feed(&mut self, event: Event) -> Vec<Effect> {
        self.pod.handle(event, self.now).unwrap()
    }

    fn wait(&mut self) -> Vec<Effect> {
        self.now = self.pod.next_deadline().unwrap();
        self.feed(Event::Tick)
    }

    /// Returns the commands given at the crash, and those given when the worker is back.
    fn crash(&mut self, worker: WorkerId) -> [Vec<(RequestId, RequestCommand)>; 2] {
        let at_crash = commands(self.feed(Event::Worker(worker, Report::Lost)));
        self.feed(Event::Worker(worker, Report::Exited));
        while self.wait() != [Effect::Worker(worker, WorkerCommand::Spawn)] {}
        [at_crash, commands(self.feed(Event::Worker(worker, Report::Ready)))]
    }

    fn place(&mut self, id: RequestId, demand: Demand) -> Option<WorkerId> {
        match commands(self.feed(Event::Arrive(id, Some(demand))))[..] {
            [(_, RequestCommand::Place(worker))] => Some(worker),
            _ => None,
        }
    }
}

fn commands(effects: Vec<Effect>) -> Vec<(RequestId, RequestCommand)> {
    effects
        .into_iter()
        .filter_map(|effect| if let Effect::Request(id, order) = effect { Some((id, order)) } else { None })
        .collect()
}

#[test]
fn the_grace_sets_the_deadline_and_everything_ends_inside_the_budget() {
    for (grace, deadline) in [(3, 1600), (30, 21_000), (60, 43_000), (90, 67_000)] {
        let clock = Clock::start(Time::ZERO, Time::from_secs(grace));
        assert_eq!(clock.deadline(), Time::from_millis(deadline));
        let times = [
            clock.withdraw_by(),
            clock.release_by(),
            clock.reap_by(),
            clock.linger(),
            clock.export_by(),
            clock.exit_by(),
        ];
        assert!(times.is_sorted() && clock.exit_by() < Time::from_secs(grace) * 4 / 5);
    }
}

#[test]
fn withdrawing_lasts_until_requests_stop_within_both_of_its_limits() {
    for (grace, last_request, closes) in [(60.0, 1.0, 5.0), (60.0, 6.5, 7.5), (60.0, 60.0, 10.0), (25.0, 60.0, 8.0)] {
        let mut rig = Rig::serving(1, grace, 5.0);
        rig.feed(Event::Shutdown(Cause::Sigterm));
        while rig.pod.phase() == Phase::Withdraw {
            rig.now += seconds(0.25);
            rig.feed(if rig.now <= seconds(last_request) { Event::Traffic } else { Event::Tick });
        }
        assert_eq!(rig.now, seconds(closes), "with a grace of {grace} and requests until {last_request}");
    }
}

#[test]
fn a_drain_has_no_clock_and_a_shutdown_goes_on_from_it() {
    let mut rig = Rig::serving(1, 60.0, 5.0);
    rig.place(0, ONE);
    rig.feed(Event::Drain(None));
    rig.wait();
    assert_eq!((rig.pod.phase(), rig.pod.next_deadline()), (Phase::Finish, None));

    rig.now = seconds(1000.0);
    assert_eq!(rig.feed(Event::Shutdown(Cause::Sigterm)), [Effect::Begin(Cause::Sigterm)]);
    assert_eq!(rig.pod.handle(Event::Undrain(None), rig.now), Err(Refusal::ShuttingDown));
    assert_eq!((commands(rig.wait()), rig.now), (vec![(0, RequestCommand::Cut(Cut::Deadline))], seconds(1043.0)));
}

#[test]
fn crashes_strike_nobody_who_made_progress_so_the_batch_stays_whole() {
    let mut rig = Rig::serving(1, 60.0, 0.0);
    (0..8).for_each(|id| assert_eq!(rig.place(id, ONE), Some(0)));
    for _ in 0..20 {
        (0..8).for_each(|id| drop(rig.feed(Event::Progressed(id))));
        assert_eq!(rig.crash(0)[1], (0..8).map(|id| (id, RequestCommand::Place(0))).collect::<Vec<_>>());
        assert_eq!(rig.pod.capacity(), 8);
    }
}

#[test]
fn poison_is_found_by_halving_and_fails_alone() {
    for (requests, poison) in [(1, 0), (2, 1), (256, 0), (256, 100), (256, 255)] {
        let mut rig = Rig::with_places(1, 256, 60.0, 0.0);
        let mut batch: Vec<_> = (0..requests).filter(|&id| rig.place(id, ONE).is_some()).collect();
        let (mut crashes, mut cut) = (0, Vec::new());
        while !batch.is_empty() {
            let mut given = Vec::new();
            if batch.contains(&poison) {
                crashes += 1;
                given = rig.crash(0).concat();
            } else {
                batch.iter().for_each(|&id| given.extend(commands(rig.feed(Event::Progressed(id)))));
            }
            let with = |wanted| given.iter().filter(move |it| it.1 == wanted).map(|it| it.0);
            batch = with(RequestCommand::Place(0)).collect();
            cut.extend(with(RequestCommand::Cut(Cut::Poison)));
        }
        assert_eq!((cut, rig.pod.queued(), rig.pod.load()), (vec![poison], 0, requests as usize - 1));
        assert!((3..=7).contains(&crashes), "{crashes} crashes among {requests}");
    }
}

#[test]
fn a_wave_of_crashes_that_follows_a_request_does_not_fail_it() {
    let mut rig = Rig::serving(8, 60.0, 0.0);
    rig.place(0, ONE);
    let given: Vec<_> = (0..8).flat_map(|worker| commands(rig.feed(Event::Worker(worker, Report::Lost)))).collect();
    let unplace = RequestCommand::Unplace(Move::WorkerLost);
    assert_eq!(given, [(0, unplace), (0, RequestCommand::Place(1)), (0, unplace)]);
    rig.feed(Event::Worker(5, Report::Exited));
    rig.wait();
    assert_eq!(commands(rig.feed(Event::Worker(5, Report::Ready))), [(0, RequestCommand::Place(5))]);
    assert_eq!(rig.pod.capacity(), 0, "a worker that holds a trial takes nothing else");
}

#[test]
fn a_request_is_not_failed_for_crashes_beside_another_even_if_that_one_made_progress() {
    let mut rig = Rig::serving(2, 60.0, 0.0);
    rig.feed(Event::Drain(Some(1)));
    (0..2).for_each(|id| assert_eq!(rig.place(id, ONE), Some(0)));
    for placed in [&[0, 1][..], &[1]] {
        rig.feed(Event::Progressed(0));
        assert_eq!(rig.crash(0)[1].iter().map(|it| it.0).collect::<Vec<_>>(), placed);
    }
    assert_eq!(commands(rig.feed(Event::Progressed(1))), [(0, RequestCommand::Place(0))]);
}

#[test]
fn a_drained_worker_streams_on_until_another_has_the_context() {
    let mut rig = Rig::serving(2, 60.0, 0.0);
    rig.place(0, ONE);
    rig.feed(Event::Progressed(0));
    assert_eq!(rig.feed(Event::Drain(Some(0))), [Effect::Request(0, RequestCommand::WarmUp(1))]);
    assert_eq!(rig.pod.capacity(), 8);
    // The receiver's crash does not touch the stream.
    assert_eq!(rig.crash(1), [vec![], vec![(0, RequestCommand::WarmUp(1))]]);
    let switch =
        [RequestCommand::Unplace(Move::WorkerDrained), RequestCommand::Place(1)].map(|it| Effect::Request(0, it));
    assert_eq!(
        rig.feed(Event::Warmed(0, 1)),
        [switch[0], switch[1], Effect::Worker(0, WorkerCommand::Release { within: seconds(10.0) })]
    );
}

#[test]
fn a_begun_answer_passes_a_full_queue_and_gets_the_place_of_a_finished_choice() {
    let mut rig = Rig::serving(1, 60.0, 0.0);
    rig.place(0, Demand { width: 8, ..ONE });
    assert_eq!([1, 2].map(|id| rig.place(id, ONE)), [None, None]);
    assert_eq!(rig.pod.would_admit(Some(ONE)), Err(Refusal::Full));
    assert_eq!(rig.place(3, Demand { rank: Rank::Begun, ..ONE }), None);
    assert_eq!(commands(rig.feed(Event::Narrowed(0, 7))), [(3, RequestCommand::Place(0))]);
}

#[test]
fn restarts_back_off_until_a_worker_has_been_stable() {
    let mut rig = Rig::serving(1, 60.0, 0.0);
    let mut wait_after = |serving: u64| {
        rig.now += Time::from_secs(serving);
        let crashed = rig.now;
        rig.crash(0);
        (rig.now - crashed).as_millis()
    };
    assert_eq!([0, 0, 0, 61, 0].map(&mut wait_after), [100, 200, 400, 100, 200]);
    assert_eq!([0; 20].map(wait_after)[19], 30_000);
}

#[test]
fn a_cached_prefix_steers_a_request_until_its_worker_is_too_busy() {
    let mut rig = Rig::serving(2, 60.0, 0.0);
    let placed: Vec<_> = (0..8).filter_map(|id| rig.place(id, Demand { prefers: Some(1), ..ONE })).collect();
    assert_eq!(placed, [1, 0, 1, 1, 1, 1, 1, 0]);
}

#[test]
fn a_wide_request_is_not_overtaken_and_the_queue_is_bounded() {
    let mut rig = Rig::serving(1, 60.0, 0.0);
    assert_eq!(
        [(0, 1), (1, 20), (2, 1)].map(|(id, width)| rig.place(id, Demand { width, ..ONE })),
        [Some(0), None, None]
    );
    assert_eq!(rig.pod.handle(Event::Arrive(3, Some(ONE)), rig.now), Err(Refusal::Full));
    assert_eq!(commands(rig.feed(Event::Ended(0, Outcome::Cancelled))), [(1, RequestCommand::Place(0))]);
}

#[test]
fn a_wrapped_engine_is_released_only_once_it_is_out_of_use() {
    let role = Role::Wrapper { release_timeout: seconds(10.0) };
    let mut rig =
        Rig { pod: Pod::new(Limits { grace: seconds(30.0), withdraw_delay: Time::ZERO, role }), now: Time::ZERO };
    rig.feed(Event::Loaded { workers: 2 });
    for worker in 0..2 {
        rig.feed(Event::InUse(worker, true));
        rig.feed(Event::Worker(worker, Report::Ready));
    }
    assert_eq!(rig.feed(Event::Drain(Some(0))), []);
    assert_eq!(rig.feed(Event::InUse(0, false)), [Effect::Worker(0, WorkerCommand::Release { within: seconds(10.0) })]);
    // A shutdown counts the requests itself.
    assert!(
        rig.feed(Event::Shutdown(Cause::Sigterm))
            .contains(&Effect::Worker(1, WorkerCommand::Release { within: seconds(10.0) }))
    );
}
