//! Upstreams that pass their probes and are not fit to serve.

use super::*;

fn judge(world: &mut World, server: usize, fitness: Fitness) {
    world.feed(Event::Judged(server as UpstreamId, fitness, None));
}

fn healths(world: &World) -> Vec<Health> {
    (0..world.servers.len() as UpstreamId).map(|id| world.router.view(id).unwrap().health).collect()
}

#[test]
fn a_doubted_upstream_loses_its_streams_unless_it_is_the_last() {
    let mut world = streaming(2, 2, 50);
    judge(&mut world, 0, Fitness::Doubted);
    run(&mut world, 3);
    assert_eq!((healths(&world), source(&world, 0)), (vec![Health::Out, Health::Ready], Some(1)));
    assert_eq!(world.relays[0].moves, [Cause::Unfit]);
    judge(&mut world, 1, Fitness::Doubted);
    run(&mut world, 1);
    assert_eq!((healths(&world), finish(&mut world)), (vec![Health::Ready; 2], vec![]));
}

#[test]
fn a_broken_one_gives_no_more_tokens_and_nobody_waits_long_for_it() {
    let mut world = streaming(1, 1, 50);
    judge(&mut world, 0, Fitness::Broken);
    world.arrive();
    assert_eq!(finish(&mut world), [(0, Conclusion::Unfit(0)), (1, Conclusion::Unfit(0))]);
    assert_eq!(world.relays[0].client, [0]);
    assert!(world.now < Time::from_secs(3));
    judge(&mut world, 0, Fitness::Sound);
    assert_eq!(healths(&world), [Health::Ready]);
}

#[test]
fn when_all_are_failing_a_request_gets_the_first_error() {
    let mut world = World::new(LIMITS, 2, 5);
    judge(&mut world, 0, Fitness::Failing);
    for (id, ending) in [(0, None), (1, Some(Conclusion::As(1)))] {
        world.arrive();
        world.carry_out(id);
        world.hear(id, 1, News::Failed(Cause::Aborted));
        world.carry_out(id);
        assert_eq!(world.relays[id].ending, ending);
        judge(&mut world, 1, Fitness::Failing);
        world.wait(STEP);
    }
}

#[test]
fn an_untried_one_waits_a_little_for_its_trial_and_longer_if_there_is_another() {
    let mut world = World::new(LIMITS, 2, 5);
    (0..2).for_each(|server| judge(&mut world, server, Fitness::Untried));
    assert_eq!(healths(&world), [Health::Unready; 2]);
    world.step(LIMITS.trial_patience);
    assert_eq!(healths(&world), [Health::Ready; 2]);
    judge(&mut world, 0, Fitness::Sound);
    world.step(STEP);
    assert_eq!(healths(&world), [Health::Ready, Health::Unready]);
}

#[test]
fn one_that_keeps_failing_what_another_serves_is_out_for_a_while() {
    let mut world = World::new(LIMITS, 2, 1);
    world.set(0, Server::Refusing(Refusal::Faulty));
    for _ in 0..8 {
        assert_eq!(healths(&world)[0], Health::Ready);
        world.arrive();
        assert_eq!(finish(&mut world), []);
    }
    assert_eq!(healths(&world)[0], Health::Out);
    world.step(Time::from_secs(30));
    assert_eq!(healths(&world)[0], Health::Ready);
}

#[test]
fn bad_requests_do_not_take_out_one_that_is_streaming() {
    let mut world = streaming(2, 2, 1000);
    for _ in 0..30 {
        let id = world.arrive_as(Arrival { conversation: Some(1), ..STREAM });
        world.carry_out(id);
        world.hear(id, 1, News::Refused(Refusal::ServerError));
        run(&mut world, 1);
        assert_eq!(healths(&world), [Health::Ready; 2]);
    }
}

#[test]
fn the_last_with_an_adapter_stays_in_on_a_doubt_and_is_not_waited_for_if_it_fails() {
    for (fitness, lost) in [(Fitness::Doubted, vec![]), (Fitness::Failing, vec![(0, Conclusion::Unfit(0))])] {
        let mut world = World { names: vec![vec![1, 2], vec![1]], ..World::new(LIMITS, 2, 5) };
        run(&mut world, 1);
        judge(&mut world, 0, fitness);
        world.arrive_as(Arrival { name: Some(2), ..STREAM });
        world.arrive_as(Arrival { name: Some(1), ..STREAM });
        assert_eq!(finish(&mut world), lost);
    }
}
