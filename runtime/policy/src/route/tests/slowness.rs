//! Upstreams that are late, deaf or paused, and a gateway that is.

use super::*;

const SECOND: usize = 20;

fn on_engines(servers: usize, arrival: Arrival) -> World {
    let mut world = World::new(LIMITS, servers, 100_000);
    world.capabilities = Capabilities::default();
    (0..servers).for_each(|server| world.probe(server));
    world.arrive_as(arrival);
    run(&mut world, 2);
    world
}

fn calls(world: &World) -> Vec<AttemptId> {
    world.relays[0].calls.iter().map(|call| call.id).collect()
}

/// Only the server's probes go on.
fn make_deaf(world: &mut World, server: usize, steps: usize) {
    world.set(server, Server::Deaf);
    prefill(world, steps);
}

#[test]
fn a_pod_that_gives_anybody_tokens_keeps_a_quiet_request_whatever_its_probes_say() {
    for state in [Server::Late, Server::Finishing] {
        let mut world = on_engines(2, STREAM);
        world.set(1, Server::Dead);
        world.probe(1);
        let whole = world.arrive_as(Arrival { streamed: false, ..STREAM });
        world.set(1, Server::Serving);
        world.set(0, state);
        for _ in 0..600 * SECOND {
            world.read(|id, _, _| id != whole);
            (0..2).for_each(|server| world.probe(server));
            world.wait(STEP);
        }
        assert!(world.relays.iter().all(|it| it.calls.len() == 1 && it.calls[0].id == 1), "{state:?}");
    }
}

#[test]
fn a_silent_pod_keeps_its_request_until_another_has_given_a_token() {
    let mut world = on_engines(2, STREAM);
    make_deaf(&mut world, 0, 3 * SECOND - 2);
    assert_eq!(calls(&world), [1]);
    prefill(&mut world, 4);
    assert_eq!((calls(&world), &world.relays[0].moves[..]), (vec![1, 2], &[][..]));
    run(&mut world, 1);
    assert_eq!((calls(&world), &world.relays[0].moves[..]), (vec![2], &[Cause::Silent][..]));
}

#[test]
fn an_engine_that_has_come_back_is_excused_as_long_a_silence_unless_it_is_cut_off() {
    let mut world = on_engines(2, STREAM);
    for wanted in [vec![1, 2], vec![1], vec![1]] {
        make_deaf(&mut world, 0, 5 * SECOND);
        assert_eq!(calls(&world), wanted);
        world.set(0, Server::Serving);
        world.probe(0);
        run(&mut world, 2);
        assert_eq!(calls(&world), [1]);
    }
    world.set(0, Server::Deaf);
    world.feed(Event::Probed(0, Probe::Unclear));
    prefill(&mut world, 3 * SECOND + 2);
    assert_eq!(calls(&world), [1, 3]);
}

#[test]
fn an_engine_is_excused_the_time_that_a_long_prompt_takes() {
    let mut world = on_engines(2, STREAM);
    let long = world.arrive_as(Arrival { bytes: 400_000, ..STREAM });
    make_deaf(&mut world, 1, 10 * SECOND - 2);
    assert_eq!((source(&world, long), world.relays[long].calls.len()), (Some(1), 1));
    prefill(&mut world, 4);
    assert_eq!(world.relays[long].calls.len(), 2);
}

#[test]
fn with_nowhere_else_a_request_waits_for_the_hold_timeout() {
    for (seconds, ending) in [(290, None), (310, Some(Conclusion::NoUpstream))] {
        let mut world = on_engines(1, STREAM);
        make_deaf(&mut world, 0, seconds * SECOND);
        world.set(0, Server::Serving);
        run(&mut world, SECOND);
        assert_eq!((world.relays[0].ending, world.relays[0].moves.len()), (ending, 0));
    }
}

#[test]
fn a_request_that_hangs_each_pod_does_not_get_through_them_all() {
    let mut world = on_engines(12, STREAM);
    while world.relays[0].ending.is_none() {
        world.relays[0].calls.clone().iter().for_each(|call| world.set(call.server, Server::Deaf));
        prefill(&mut world, 1);
    }
    assert_eq!(world.servers.iter().filter(|it| **it == Server::Deaf).count(), 2 + LIMITS.max_moves as usize);
}

#[test]
fn a_paused_pod_keeps_its_requests_and_gets_only_calls_that_need_no_model() {
    let mut world = on_engines(1, STREAM);
    world.set(0, Server::Paused);
    run(&mut world, 3600 * SECOND);
    let asked = [Need::Model, Need::Server, Need::Sleeper].map(|need| world.arrive_as(Arrival { need, ..STREAM }));
    run(&mut world, 1);
    assert_eq!((calls(&world), asked.map(|id| source(&world, id))), (vec![1], [None, Some(0), Some(0)]));
    world.set(0, Server::Serving);
    run(&mut world, 3);
    assert!(world.relays.iter().all(|it| !it.client.is_empty() && it.moves.is_empty()));
}

#[test]
fn our_own_stall_is_no_silence() {
    let (mut world, mut clock) = (on_engines(2, STREAM), OwnTime::default());
    let before = clock.advance_to(STEP);
    world.feed(Event::Probed(0, Probe::Late));
    world.wait(clock.advance_to(Time::from_secs(3600)) - before);
    assert_eq!((world.router.ready_upstreams(), world.relays[0].inbox.len()), (2, 0));
}

#[test]
fn a_lack_of_sockets_is_not_held_against_a_pod() {
    let mut world = World::new(LIMITS, 1, 20);
    world.arrive_as(Arrival { kind: CallKind::Once, ..STREAM });
    world.carry_out(0);
    world.hear(0, 1, News::Failed(Cause::NoSocket));
    world.feed(Event::Probed(0, Probe::Unsent));
    let next = world.arrive();
    world.carry_out(next);
    assert_eq!((source(&world, next), finish(&mut world)), (Some(0), vec![]));
}
