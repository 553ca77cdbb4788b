//! How fast a burst reaches an upstream.

use super::*;
use crate::route::pacing::{BURST, FIRST_WAVE};

fn on(world: &mut World, server: usize) -> Vec<usize> {
    (0..world.relays.len()).for_each(|id| world.carry_out(id));
    (0..world.relays.len()).filter(|&id| source(world, id) == Some(server)).collect()
}

/// Server 0 had this many streams, and has just died.
fn after_a_kill(streams: usize) -> World {
    let mut world = World::new(LIMITS, 2, 50);
    world.set(1, Server::Dead);
    world.probe(1);
    (0..streams).for_each(|_| _ = world.arrive());
    while world.relays.iter().any(|relay| relay.client.is_empty()) {
        run(&mut world, 1);
    }
    world.set(1, Server::Serving);
    world.probe(1);
    world.set(0, Server::Dead);
    world.read(|_, _, _| true);
    world
}

#[test]
fn each_first_token_makes_room_for_two_more_begun_answers_and_new_requests_come_last() {
    let mut world = after_a_kill(8 * FIRST_WAVE);
    let new = world.arrive();
    for wanted in [FIRST_WAVE, 3 * FIRST_WAVE, 7 * FIRST_WAVE] {
        (0..10).for_each(|_| world.read(|_, _, news| matches!(news, News::Accepted(_))));
        assert_eq!((on(&mut world, 1).len(), source(&world, new)), (wanted, None));
        let going = on(&mut world, 1);
        world.read(|id, _, _| going.contains(&id));
    }
    assert_eq!(finish(&mut world), []);
}

#[test]
fn first_tokens_that_are_hidden_slow_a_recovery_and_do_not_stop_it() {
    let mut world = after_a_kill(3 * FIRST_WAVE);
    prefill(&mut world, 150);
    assert_eq!(on(&mut world, 1).len(), 3 * FIRST_WAVE);
}

#[test]
fn a_burst_goes_as_fast_as_probes_show_it_read_and_no_limit_on_holding_applies() {
    let mut world = World::new(Limits { max_held: 1, hold_timeout: Time::from_secs(1), ..LIMITS }, 1, 2);
    world.capabilities = Capabilities::default();
    world.probe(0);
    (0..10 * BURST).for_each(|_| _ = world.arrive_as(Arrival { streamed: false, ..STREAM }));
    for round in 1..=10 {
        world.wait(Time::from_secs(2));
        assert_eq!(on(&mut world, 0), (0..round * BURST).collect::<Vec<_>>());
        // The first may have been sent before them.
        world.probe(0);
        assert_eq!(on(&mut world, 0).len(), round * BURST);
        world.probe(0);
    }
    assert_eq!(finish(&mut world), []);
}

#[test]
fn large_bodies_go_a_few_at_a_time() {
    let mut world = World::new(LIMITS, 1, 2);
    (0..BURST).for_each(|_| _ = world.arrive_as(Arrival { bytes: 500_000, ..STREAM }));
    assert_eq!((on(&mut world, 0).len(), finish(&mut world)), (8, vec![]));
}
