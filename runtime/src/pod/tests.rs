//! The pod's times and choices, on a virtual clock.

use super::*;

const ONE: Demand = Demand { width: 1, prefers: None };

fn seconds(count: f64) -> Time {
    Time::from_secs_f64(count)
}

struct Rig {
    pod: Pod,
    now: Time,
}

impl Rig {
    fn serving(workers: usize, grace: f64, withdraw_delay: f64) -> Self {
        let (grace, withdraw_delay) = (seconds(grace), seconds(withdraw_delay));
        let limits = Limits { grace, withdraw_delay, stall_timeout: seconds(10.0), max_queue: 2, max_seqs: 8 };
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

    /// Returns the orders given at the crash, and those given when the worker is back.
    fn crash(&mut self, worker: WorkerId) -> [Vec<(RequestId, Order)>; 2] {
        let at_crash = orders(self.feed(Event::Worker(worker, Report::Lost)));
        self.feed(Event::Worker(worker, Report::Exited));
        assert_eq!(self.wait(), [Effect::Command(worker, Command::Spawn)]);
        [at_crash, orders(self.feed(Event::Worker(worker, Report::Ready)))]
    }

    fn place(&mut self, id: RequestId, demand: Demand) -> Option<WorkerId> {
        match orders(self.feed(Event::Arrive(id, demand)))[..] {
            [(_, Order::Place(worker))] => Some(worker),
            _ => None,
        }
    }
}

fn orders(effects: Vec<Effect>) -> Vec<(RequestId, Order)> {
    effects
        .into_iter()
        .filter_map(|effect| if let Effect::Tell(id, order) = effect { Some((id, order)) } else { None })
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
    assert_eq!((orders(rig.wait()), rig.now), (vec![(0, Order::Cut(Cut::Deadline))], seconds(1043.0)));
}

#[test]
fn a_suspect_runs_alone_and_fails_alone() {
    let mut rig = Rig::serving(1, 60.0, 0.0);
    (0..2).for_each(|id| assert_eq!(rig.place(id, ONE), Some(0)));
    assert_eq!(rig.crash(0)[1], [(0, Order::Place(0)), (1, Order::Place(0))]);
    assert_eq!(rig.crash(0)[1], [(0, Order::Place(0))]);
    assert_eq!(rig.place(2, ONE), None);
    assert_eq!(rig.crash(0), [[(0, Order::Cut(Cut::Poison))], [(1, Order::Place(0))]]);
    assert_eq!(orders(rig.feed(Event::Generated(1))), [(2, Order::Place(0))]);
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
    let placed: Vec<_> = (0..8).filter_map(|id| rig.place(id, Demand { width: 1, prefers: Some(1) })).collect();
    assert_eq!(placed, [1, 0, 1, 1, 1, 1, 1, 0]);
}

#[test]
fn a_wide_request_is_not_overtaken_and_the_queue_is_bounded() {
    let mut rig = Rig::serving(1, 60.0, 0.0);
    assert_eq!(
        [(0, 1), (1, 20), (2, 1)].map(|(id, width)| rig.place(id, Demand { width, ..ONE })),
        [Some(0), None, None]
    );
    assert_eq!(rig.pod.handle(Event::Arrive(3, ONE), rig.now), Err(Refusal::Full));
    assert_eq!(orders(rig.feed(Event::Ended(0, Outcome::Cancelled))), [(1, Order::Place(0))]);
}
