//! One upstream that stands for many pods.

use super::*;

fn in_a_pool(requests: usize, arrival: Arrival) -> World {
    let mut world = World::new(LIMITS, 1, 100_000);
    world.capabilities = Capabilities { is_pool: true, ..Capabilities::default() };
    world.probe(0);
    (0..requests).for_each(|_| _ = world.arrive_as(arrival));
    run(&mut world, 2);
    world
}

#[test]
fn one_requests_failures_hold_no_other_back() {
    let mut world = in_a_pool(1, STREAM);
    for _ in 0..200 {
        if let Some(call) = world.relays[0].calls.first() {
            world.hear(0, call.id, News::Failed(Cause::Refused));
        }
        let new = world.arrive();
        world.carry_out(new);
        assert_eq!(source(&world, new), Some(0));
        world.read(|id, _, _| id != 0);
        world.wait(STEP);
    }
}

#[test]
fn a_stream_that_stalls_beside_others_races_at_the_same_address() {
    let mut world = in_a_pool(2, STREAM);
    while world.now < LIMITS.token_timeout + Time::from_secs(1) {
        world.read(|id, call, _| (id, call.id) != (0, 1));
        world.probe(0);
        world.wait(STEP);
    }
    assert_eq!(world.relays.iter().map(|it| &it.moves[..]).collect::<Vec<_>>(), [&[Cause::Stalled][..], &[]]);
    assert!(world.relays[0].client.iter().copied().eq(0..world.relays[0].client.len() as u64));
}

#[test]
fn only_a_few_of_those_in_a_long_queue_race_at_a_time() {
    let mut world = in_a_pool(0, STREAM);
    (0..50).for_each(|_| _ = world.arrive());
    prefill(&mut world, 100 * 20);
    assert_eq!(world.relays.iter().map(|it| it.calls.len()).sum::<usize>(), 50 + LIMITS.moves_at_once);
}

#[test]
fn an_answer_looks_for_its_weights_for_a_while_and_no_longer() {
    for (steps, ending) in [(200, None), (1200, Some(Conclusion::ModelGone))] {
        let mut world = in_a_pool(1, STREAM);
        world.hear(0, 1, News::Failed(Cause::Lost));
        world.set(0, Server::Refusing(Refusal::OtherModel));
        run(&mut world, steps);
        world.set(0, Server::Serving);
        run(&mut world, 60);
        assert_eq!((world.relays[0].ending, world.relays[0].client.len() > 1), (ending, ending.is_none()));
    }
}
