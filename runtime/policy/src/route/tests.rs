//! The router's choices and times, on a virtual clock.

mod choosing;
mod fitness;
mod other_engines;
mod pacing;
mod pools;
mod rollouts;
mod slowness;

use super::{
    world::{NATIVE, STREAM, Server, World},
    *,
};

const LIMITS: Limits = Limits {
    hold_timeout: Time::from_secs(300),
    silence_timeout: Time::from_secs(3),
    token_timeout: Time::from_secs(15),
    max_held: 1024,
    max_moves: 3,
    moves_at_once: 4,
    max_moving: 512,
    trial_patience: Time::from_secs(3),
    continues_on_new_weights: false,
};
const STEP: Time = Time::from_millis(50);

/// Each of its requests has had a token.
fn streaming(servers: usize, requests: usize, length: u64) -> World {
    let mut world = World::new(LIMITS, servers, length);
    for _ in 0..requests {
        world.arrive();
    }
    run(&mut world, 2);
    assert!(world.relays.iter().all(|relay| relay.client == [0]));
    world
}

fn run(world: &mut World, steps: usize) {
    (0..steps).for_each(|_| world.step(STEP));
}

/// Returns the requests that did not end whole.
fn finish(world: &mut World) -> Vec<(usize, Conclusion)> {
    while !world.is_over() {
        assert!(world.now < Time::from_secs(100_000), "a request never ended");
        world.step(STEP);
    }
    assert!(world.router.is_empty());
    assert!(world.relays.iter().all(|relay| !relay.whole || relay.client.iter().copied().eq(0..world.length)));
    let lost = world.relays.iter().enumerate().filter(|(_, relay)| !relay.whole);
    lost.map(|(id, relay)| (id, relay.ending.unwrap())).collect()
}

/// Time passes, and no prefill finishes.
fn prefill(world: &mut World, steps: usize) {
    for _ in 0..steps {
        world.read(|_, _, news| !matches!(news, News::Tokens(_)));
        (0..world.servers.len()).for_each(|server| world.probe(server));
        world.wait(STEP);
    }
}

fn source(world: &World, id: usize) -> Option<usize> {
    world.relays[id].calls.first().map(|call| call.server)
}

#[test]
fn a_wave_of_deaths_costs_no_request_even_if_it_follows_one() {
    for requests in [1, 60] {
        let mut world = streaming(12, requests, 20);
        for turn in 0..12 {
            let alive = (0..12).find(|&server| world.servers[server] == Server::Serving).unwrap();
            world.set(source(&world, 0).unwrap_or(alive), Server::Dead);
            prefill(&mut world, 6);
            assert!(world.relays.iter().all(|relay| relay.ending.is_none()), "at death {turn}");
        }
        (0..12).for_each(|server| world.set(server, Server::Serving));
        assert_eq!(finish(&mut world), []);
    }
}

#[test]
fn hours_of_churn_cost_no_request_that_gets_a_token_now_and_then() {
    let mut world = streaming(3, 1, 5000);
    for death in 0..600 {
        let server = source(&world, 0).unwrap();
        world.set(server, Server::Dead);
        prefill(&mut world, 200);
        world.set(server, Server::Serving);
        run(&mut world, if death % 3 == 0 { 3 } else { 0 });
    }
    assert!(world.now > Time::from_secs(6000));
    assert_eq!(finish(&mut world), []);
}

#[test]
fn poison_is_found_among_many_and_only_it_is_given_up() {
    for (servers, requests, poison) in [(1, 1, 0), (1, 64, 0), (1, 64, 37), (4, 256, 200)] {
        let (mut world, mut deaths) = (streaming(servers, requests, 400), 0);
        while world.relays[poison].ending.is_none() {
            // Nothing in the poison's batch gets a token.
            let doomed = source(&world, poison);
            let mut kills = false;
            world.read(|id, call, news| {
                kills |= id == poison && matches!(news, News::Tokens(_));
                Some(call.server) != doomed || !matches!(news, News::Tokens(_))
            });
            if let Some(server) = doomed.filter(|_| kills) {
                deaths += 1;
                world.set(server, Server::Dead);
                prefill(&mut world, 20);
                world.set(server, Server::Serving);
            }
            prefill(&mut world, 1);
        }
        assert!(matches!(finish(&mut world)[..], [(id, Conclusion::Poison(_))] if id == poison));
        assert!((5..=8).contains(&deaths), "{deaths} deaths among {requests}");
    }
}

#[test]
fn poison_kills_no_more_upstreams_when_their_probes_are_slow() {
    for (max_moves, deaths) in [(0, 1), (1, 2), (3, 2)] {
        let mut world = World::new(Limits { max_moves, ..LIMITS }, 8, 20);
        world.arrive();
        for _ in 0..40 {
            world.read(|_, _, news| !matches!(news, News::Tokens(_)));
            if let Some(server) = source(&world, 0) {
                world.set(server, Server::Dead);
            }
            world.wait(STEP);
        }
        assert_eq!(world.servers.iter().filter(|server| **server == Server::Dead).count(), deaths);
        (0..8).for_each(|server| world.probe(server));
        let given_up = if max_moves < deaths as u32 { vec![(0, Conclusion::Poison(deaths as u32))] } else { vec![] };
        assert_eq!(finish(&mut world), given_up);
    }
}

#[test]
fn a_balancer_that_accepts_and_closes_costs_no_request_and_is_called_seldom() {
    let mut world = streaming(1, 64, 20);
    world.set(0, Server::Dead);
    world.set(0, Server::Closing);
    run(&mut world, 1200);
    let calls: u32 = world.relays.iter().map(|relay| relay.asked_since).sum();
    assert!((10..60).contains(&calls), "{calls} calls in a minute");
    world.set(0, Server::Serving);
    assert_eq!(finish(&mut world), []);
}

#[test]
fn poison_behind_a_balancer_is_stopped_though_no_death_is_seen() {
    let (mut world, mut deaths) = (streaming(1, 2, 2000), 0);
    while world.relays[1].ending.is_none() {
        let doomed = world.relays[1].calls.first().filter(|call| world.next_news(1, call) == Some(News::Tokens(1)));
        if let Some(attempt) = doomed.map(|call| call.id) {
            deaths += 1;
            world.hear(1, attempt, News::Failed(Cause::Lost));
        }
        world.step(STEP);
    }
    assert_eq!((finish(&mut world), deaths), (vec![(1, Conclusion::Poison(8))], 9));
}

#[test]
fn a_request_waits_as_long_as_its_upstream_works_and_no_longer() {
    let mut world = World::new(LIMITS, 1, 20);
    world.capacity = 1;
    world.set(0, Server::Wedged);
    let requests = [world.arrive(), world.arrive()];
    for _ in 0..1000 {
        world.steps += 1;
        world.step(Time::from_secs(1));
    }
    assert!(!world.is_over());
    assert_eq!(finish(&mut world), requests.map(|id| (id, Conclusion::NoUpstream)));
}

#[test]
fn a_begun_answer_backs_off_from_a_full_upstream_and_never_returns_to_one_that_refused_it() {
    for (refusal, calls) in [(Refusal::Full, 30..70), (Refusal::Invalid, 1..2), (Refusal::OtherModel, 1..2)] {
        let mut world = streaming(2, 1, 20);
        world.set(1, Server::Refusing(refusal));
        world.set(0, Server::Dead);
        // Beside a successor, a closed port is not waited for as long.
        run(&mut world, if refusal == Refusal::OtherModel { 100 } else { 1200 });
        assert!(calls.contains(&world.relays[0].asked_since), "{refusal:?}: {:?}", world.relays[0]);
        // A restart may have changed its mind.
        world.set(1, Server::Dead);
        run(&mut world, 1);
        world.set(1, Server::Serving);
        assert_eq!(finish(&mut world), []);
    }
}

#[test]
fn requests_that_failed_together_do_not_come_back_together() {
    let delays: std::collections::BTreeSet<_> = (0..64).map(|who| backoff::delay(5, who)).collect();
    assert!(delays.len() > 50);
    assert!(delays.iter().all(|delay| (800..=1600).contains(&delay.as_millis())));
}

#[test]
fn begun_answers_are_held_beyond_the_limit_and_go_first() {
    let mut world = World::new(Limits { max_held: 1, ..LIMITS }, 1, 20);
    world.set(0, Server::Dead);
    world.probe(0);
    let (new, refused) = (world.arrive(), world.arrive());
    world.relays.push(Default::default());
    let arrival = Arrival { rank: Rank::Begun, ..STREAM };
    assert_eq!(world.router.handle(Event::Arrive(2, arrival), world.now), []);
    assert_eq!(world.relays[refused].inbox, [Command::End(Conclusion::TooManyHeld)]);

    let ready = Probe::Ready {
        model: "model".into(),
        names: [].into(),
        load: 0,
        capacity: 1,
        steps: 0,
        capabilities: NATIVE,
        rung: Rung::Output,
        hides_tokens: false,
    };
    let opened = |id, rank| Effect::Request(id, Command::Open(1, 0, Purpose::Answer(rank)));
    assert_eq!(
        world.router.handle(Event::Probed(0, ready), world.now)[1..],
        [opened(2, Rank::Begun), opened(new as RequestId, Rank::New)]
    );
}

#[test]
fn a_client_that_pauses_says_nothing_about_its_upstream() {
    let mut world = streaming(2, 1, 20);
    for _ in 0..4 {
        world.set_paused(0, true);
        run(&mut world, 2000);
        world.set_paused(0, false);
        world.wait(Time::from_secs(1));
        run(&mut world, 1);
    }
    assert_eq!((finish(&mut world), &world.relays[0].moves[..]), (vec![], &[][..]));
}

#[test]
fn streams_leave_an_upstream_with_no_worker_or_no_tokens_only_when_another_takes_them() {
    for (fault, cause) in [(Server::NoWorker, Cause::NoWorker), (Server::Wedged, Cause::Stalled)] {
        let mut world = streaming(2, 1, 20);
        world.set(1, Server::Dead);
        world.set(0, fault);
        run(&mut world, 1000);
        assert_eq!((source(&world, 0), &world.relays[0].moves[..]), (Some(0), &[][..]));
        world.set(1, Server::Serving);
        assert_eq!((finish(&mut world), &world.relays[0].moves[..]), (vec![], &[cause][..]));
    }
}

#[test]
fn a_planned_move_streams_on_through_its_warm_ups_and_repeats_them_until_it_has_caught_up() {
    moves_after_rounds(&[400, 50, 6]);
    // With speculation, a stream can be nearly as fast as a prefill.
    moves_after_rounds(&[400, 360, 330, 40, 6]);
}

#[test]
fn a_planned_move_that_no_longer_gains_on_its_stream_switches() {
    moves_after_rounds(&[400, 40, 40]);
}

/// Each warm-up lasts for this many of the source's tokens.
fn moves_after_rounds(lags: &[usize]) {
    let mut world = streaming(2, 1, 2000);
    world.set(0, Server::Draining);
    world.probe(0);
    for (round, &steps) in (2..).zip(lags) {
        let had = world.relays[0].client.len();
        for _ in 0..steps {
            world.read(|_, _, news| *news != News::Finished);
        }
        assert_eq!(world.relays[0].client.len(), had + steps);
        assert_eq!((world.relays[0].calls[1].id, world.relays[0].calls[1].purpose), (round, Purpose::WarmUp));
        world.read(|_, call, _| call.server == 1);
    }
    world.read(|_, _, _| true);
    assert_eq!(world.relays[0].calls[1].purpose, Purpose::Answer(Rank::Begun));
    assert_eq!((finish(&mut world), &world.relays[0].moves[..]), (vec![], &[Cause::Draining][..]));
}
