//! Upstreams that send no keep-alives, and calls that are only passed on.

use super::*;

const SECOND: Time = Time::from_secs(1);

fn foreign(servers: usize, arrival: Arrival) -> World {
    let mut world = World::new(LIMITS, servers, 1000);
    world.capabilities = Capabilities::default();
    (0..servers).for_each(|server| world.probe(server));
    world.arrive_as(arrival);
    world.carry_out(0);
    world
}

fn whole(kind: CallKind) -> Arrival {
    Arrival { streamed: false, kind, ..STREAM }
}

fn stream() -> Arrival {
    Arrival { streamed: true, ..whole(CallKind::Resumable) }
}

/// Only the probes are answered.
fn keep_quiet(world: &mut World, seconds: usize, steps_each_second: u64) {
    for _ in 0..seconds {
        world.steps += steps_each_second;
        (0..world.servers.len()).for_each(|server| world.probe(server));
        world.wait(SECOND);
        world.carry_out(0);
    }
}

fn win_race(world: &mut World) {
    (0..2).for_each(|_| world.read(|_, call, _| call.server == 1));
}

fn tell(world: &mut World, news: News) {
    world.hear(0, world.relays[0].calls[0].id, news);
    world.carry_out(0);
}

#[test]
fn an_unlisted_pod_that_passes_its_probes_is_left_by_a_planned_move() {
    let mut world = foreign(2, stream());
    run(&mut world, 3);
    world.feed(Event::Unlisted(0));
    assert_eq!(finish(&mut world), []);
    assert_eq!(world.relays[0].moves, [Cause::Draining]);
}

#[test]
fn a_request_may_queue_or_run_for_an_hour_in_silence_while_its_engine_works() {
    for (arrival, steps) in [(stream(), 1), (whole(CallKind::Resumable), 1), (whole(CallKind::Resumable), 0)] {
        let mut world = foreign(2, arrival);
        if arrival.streamed {
            tell(&mut world, News::Accepted(None));
        }
        keep_quiet(&mut world, 3600, steps);
        let relay = &world.relays[0];
        assert_eq!((relay.ending, relay.calls.len(), relay.calls[0].id), (None, 1, 1), "{arrival:?}");
    }
}

#[test]
fn a_whole_answer_leaves_an_engine_whose_count_of_steps_has_stopped() {
    let mut world = foreign(2, whole(CallKind::Resumable));
    keep_quiet(&mut world, 1, 1);
    keep_quiet(&mut world, 62, 0);
    assert_eq!((source(&world, 0), world.relays[0].calls.len()), (Some(0), 2));
    win_race(&mut world);
    assert_eq!((source(&world, 0), &world.relays[0].moves[..]), (Some(1), &[Cause::Stalled][..]));
}

#[test]
fn so_does_one_that_the_engine_was_asked_to_stream() {
    let mut world = foreign(2, whole(CallKind::Resumable));
    tell(&mut world, News::Accepted(None));
    keep_quiet(&mut world, 1, 1);
    keep_quiet(&mut world, 62, 0);
    assert_eq!((source(&world, 0), world.relays[0].calls.len()), (Some(0), 2));
    win_race(&mut world);
    assert_eq!((source(&world, 0), &world.relays[0].moves[..]), (Some(1), &[Cause::Stalled][..]));
}

#[test]
fn where_a_parser_hides_tokens_a_silent_stream_stalls_only_if_its_engine_stands_still() {
    for (hides_tokens, steps, seconds, calls) in
        [(true, 1, 200, 1), (true, 0, 20, 2), (false, 1, 20, 2), (true, 1, 320, 2)]
    {
        let mut world = foreign(2, stream());
        world.hides_tokens = hides_tokens;
        keep_quiet(&mut world, 1, 1);
        run(&mut world, 3);
        keep_quiet(&mut world, seconds, steps);
        assert_eq!(world.relays[0].calls.len(), calls, "{hides_tokens} {steps} {seconds}");
    }
}

#[test]
fn a_whole_answer_that_loses_its_source_and_then_its_moves_target_is_held() {
    let (mut router, mut opened) = (Router::new(LIMITS), Vec::new());
    let ready = || Probe::Ready {
        model: "model".into(),
        names: [].into(),
        load: 0,
        capacity: 8,
        steps: 0,
        capabilities: Capabilities::default(),
        rung: Rung::Prompt,
        hides_tokens: false,
    };
    let events = [
        (0, Event::Listed(0, 0)),
        (0, Event::Listed(1, 1)),
        (0, Event::Probed(0, ready())),
        (0, Event::Arrive(0, whole(CallKind::Resumable))),
        (0, Event::Probed(1, ready())),
        (0, Event::Attempt(0, 1, News::Accepted(None))),
        (0, Event::Attempt(0, 1, News::Tokens(1))),
        (0, Event::Unlisted(0)),
        (0, Event::Attempt(0, 2, News::Finished)),
        (1, Event::Tick),
        (2, Event::Attempt(0, 1, News::Failed(Cause::Lost))),
        (3, Event::Attempt(0, 3, News::Failed(Cause::Lost))),
        (3, Event::Tick),
    ];
    for (seconds, event) in events {
        for effect in router.handle(event, SECOND * seconds) {
            if let Effect::Request(_, Command::Open(attempt, ..)) = effect {
                opened.push(attempt);
            }
        }
    }
    assert_eq!((opened, router.held()), (vec![1, 2, 3], 1));
}

#[test]
fn a_long_whole_answer_that_was_held_at_first_is_still_sent_again() {
    let mut world = foreign(1, whole(CallKind::Resumable));
    for _ in 0..2 {
        tell(&mut world, News::Failed(Cause::Lost));
        keep_quiet(&mut world, 600, 1);
    }
    assert_eq!((world.relays[0].ending, world.relays[0].calls.len()), (None, 1));
}

#[test]
fn a_call_is_sent_again_only_where_that_is_safe() {
    let is_sent_again = |kind, has_begun, cause| {
        let mut world = foreign(2, whole(kind));
        if has_begun {
            tell(&mut world, News::Accepted(None));
        }
        tell(&mut world, News::Failed(cause));
        assert!(source(&world, 0) == Some(1) || world.relays[0].ending == Some(Conclusion::Broken));
        world.relays[0].ending.is_none()
    };
    assert!(is_sent_again(CallKind::Repeatable, false, Cause::Lost));
    assert!(!is_sent_again(CallKind::Repeatable, true, Cause::Lost));
    assert!(is_sent_again(CallKind::Once, false, Cause::Refused));
    assert!(!is_sent_again(CallKind::Once, false, Cause::Lost));
}

#[test]
fn a_sound_servers_error_is_the_clients_at_the_third() {
    let mut world = foreign(5, stream());
    (0..5).for_each(|server| world.set(server, Server::Refusing(Refusal::Faulty)));
    assert_eq!(finish(&mut world), [(0, Conclusion::As(3))]);
}
