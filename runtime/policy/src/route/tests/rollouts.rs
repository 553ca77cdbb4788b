//! What becomes of answers and conversations when upstreams are replaced.

use super::*;

/// A request has had a token from server 0, which has just died. Server 1 has new weights.
fn orphaned(limits: Limits, arrival: Arrival, tokenizers: [Key; 2]) -> World {
    let mut world = World { new_from: 1, ..World::new(limits, 1, 5) };
    world.feed(Event::Judged(0, Fitness::Sound, Some(tokenizers[0])));
    world.arrive_as(arrival);
    run(&mut world, 2);
    world.add(Server::Serving);
    world.feed(Event::Judged(1, Fitness::Sound, Some(tokenizers[1])));
    world.set(0, Server::Dead);
    world
}

#[test]
fn an_answer_whose_model_has_been_replaced_ends_starts_over_or_goes_on_at_once() {
    let (allowing, whole) =
        (Limits { continues_on_new_weights: true, ..LIMITS }, Arrival { may_start_over: true, ..STREAM });
    for (limits, arrival, tokenizers, is_lost) in [
        (LIMITS, STREAM, [1, 1], true),
        (LIMITS, whole, [1, 2], false),
        (allowing, STREAM, [1, 1], false),
        (allowing, STREAM, [1, 2], true),
    ] {
        let mut world = orphaned(limits, arrival, tokenizers);
        world.feed(Event::Unlisted(0));
        assert_eq!(finish(&mut world), Vec::from_iter(is_lost.then_some((0, Conclusion::ModelGone))));
        assert!(world.now < Time::from_secs(1));
    }
}

#[test]
fn it_waits_while_a_pod_that_may_have_its_model_is_on_the_way() {
    for (cohort, has_hope) in [(7, true), (8, false)] {
        let mut world = orphaned(LIMITS, STREAM, [1, 1]);
        world.feed(Event::Unlisted(0));
        world.add(Server::Dead);
        [(1, 8), (2, cohort)].into_iter().for_each(|(id, cohort)| world.feed(Event::InCohort(id, cohort)));
        run(&mut world, 1000);
        assert_eq!(world.router.waits_for(0), has_hope.then_some(Wait::Weights));
    }
}

#[test]
fn it_does_not_wait_for_a_pod_of_another_model() {
    let mut world = orphaned(LIMITS, STREAM, [1, 1]);
    world.names = vec![vec![], vec![], vec![5]];
    [Server::Serving, Server::Dead].into_iter().for_each(|server| _ = world.add(server));
    [2, 3].into_iter().for_each(|id| world.feed(Event::InCohort(id, 9)));
    world.feed(Event::Unlisted(0));
    assert_eq!(finish(&mut world), [(0, Conclusion::ModelGone)]);
}

#[test]
fn with_no_orchestrator_a_closed_port_is_waited_for_only_briefly() {
    let mut world = orphaned(LIMITS, STREAM, [1, 1]);
    assert_eq!(finish(&mut world), [(0, Conclusion::ModelGone)]);
    assert_eq!(world.now.as_secs(), 10);
}

#[test]
fn a_rollout_with_a_spare_pod_moves_each_conversation_once() {
    let mut world = World::new(LIMITS, 3, 1);
    let mut visited = vec![std::collections::BTreeSet::new(); 60];
    let mut take_turns = |world: &mut World| {
        for (conversation, servers) in visited.iter_mut().enumerate() {
            let id = world.arrive_as(Arrival { conversation: Some(conversation as Key), ..STREAM });
            world.carry_out(id);
            servers.extend(source(world, id));
            run(world, 3);
        }
    };
    for leaving in [2, 0, 1] {
        take_turns(&mut world);
        world.add(Server::Serving);
        take_turns(&mut world);
        world.feed(Event::Unlisted(leaving));
    }
    take_turns(&mut world);
    assert!(visited.iter().all(|servers| servers.len() == 2), "{visited:?}");
}

#[test]
fn streams_move_to_the_pod_that_replaces_theirs_though_others_are_ready_sooner() {
    let mut world = World::new(LIMITS, 3, 1000);
    run(&mut world, 40);
    let arrivals = (0..18).map(|conversation| Arrival { conversation: Some(conversation), ..STREAM });
    let ids: Vec<_> = arrivals.map(|arrival| world.arrive_as(arrival)).collect();
    run(&mut world, 2);
    let leaving = (0..3).max_by_key(|server| ids.iter().filter(|id| source(&world, **id) == Some(*server)).count());
    let moving: Vec<_> = ids.into_iter().filter(|id| source(&world, *id) == leaving).collect();
    assert!(moving.len() > LIMITS.moves_at_once);
    world.add(Server::Dead);
    world.feed(Event::Unlisted(leaving.unwrap() as UpstreamId));
    run(&mut world, 2);
    world.set(3, Server::Serving);
    run(&mut world, 40);
    assert!(moving.iter().all(|id| source(&world, *id) == Some(3)));
}
