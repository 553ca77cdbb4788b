//! Which upstream a request goes to: by its model's name, and by its conversation.

use lastword_protocol::mix;

use super::*;

fn turn(world: &mut World, conversation: Key) -> usize {
    let id = world.arrive_as(Arrival { conversation: Some(mix(conversation)), ..STREAM });
    world.carry_out(id);
    source(world, id).unwrap()
}

#[test]
fn a_request_waits_for_its_model_and_is_never_sent_to_another() {
    let mut world = World::new(LIMITS, 2, 20);
    world.names = vec![vec![1], vec![2]];
    run(&mut world, 1);
    world.set(1, Server::Dead);
    let requests = [1, 2].map(|name| world.arrive_as(Arrival { name: Some(name), ..STREAM }));
    for _ in 0..200 {
        run(&mut world, 1);
        assert_ne!(source(&world, requests[1]), Some(0));
    }
    assert_eq!(requests.map(|id| world.relays[id].whole), [true, false]);
    world.set(1, Server::Serving);
    assert_eq!(finish(&mut world), []);
}

#[test]
fn second_turns_go_where_the_first_did_and_the_load_stays_even() {
    for (servers, at_once) in [(2, 1), (2, 10), (2, 60), (8, 240)] {
        let (mut returned, mut all) = (0, 0);
        for seed in 0..50 {
            let chats: Vec<Key> = (0..30 * servers as Key).map(|chat| seed << 32 | chat).collect();
            // Each turn goes through a gateway of its own.
            let take_turns = |chats: &[Key]| {
                let mut world = World::new(LIMITS, servers, 2);
                let mut went = std::collections::BTreeMap::new();
                for batch in chats.chunks(at_once) {
                    went.extend(batch.iter().map(|&chat| (chat, turn(&mut world, chat))));
                    assert_eq!(finish(&mut world), []);
                }
                went
            };
            let first = take_turns(&chats);
            let second = take_turns(&chats.iter().rev().copied().collect::<Vec<_>>());
            returned += chats.iter().filter(|chat| first[chat] == second[chat]).count();
            all += chats.len();
            assert!((0..servers).all(|server| first.values().filter(|it| **it == server).count() <= 45));
        }
        assert!(returned * 100 >= all * 95, "{returned} of {all} on {servers} with {at_once} at once");
    }
}

#[test]
fn one_popular_conversation_spills_over_and_never_queues_beside_a_free_place() {
    for (capacity, requests, most) in [(256, 100, 66), (2, 4, 2)] {
        let mut world = World::new(LIMITS, 2, 20);
        world.capacity = capacity;
        run(&mut world, 1);
        let went: Vec<_> = (0..requests).map(|_| turn(&mut world, 7)).collect();
        assert!((requests / 2..=most).contains(&went.iter().filter(|it| **it == went[0]).count()), "{went:?}");
    }
}

#[test]
fn a_long_prompt_stays_on_a_fuller_upstream_up_to_a_limit() {
    for (bytes, stay) in [(100, 8), (20_000, 19), (1 << 20, 43)] {
        let mut world = World::new(LIMITS, 2, 1000);
        let mut place = || {
            let id = world.arrive_as(Arrival { conversation: Some(1), bytes, ..STREAM });
            run(&mut world, 2);
            source(&world, id)
        };
        let home = place();
        assert_eq!((1..100).find(|_| place() != home), Some(stay));
    }
}

#[test]
fn an_upstream_that_goes_takes_only_its_own_conversations_with_it() {
    let homes = |dead: Option<usize>| {
        let home = |chat| {
            let mut world = World::new(LIMITS, 4, 20);
            dead.inspect(|&server| world.set(server, Server::Dead));
            run(&mut world, 1);
            turn(&mut world, chat)
        };
        (0..100).map(home).collect::<Vec<_>>()
    };
    let (before, after) = (homes(None), homes(Some(2)));
    assert!(before.contains(&2) && before.iter().zip(after).all(|(was, now)| (*was == now) == (*was != 2)));
}
