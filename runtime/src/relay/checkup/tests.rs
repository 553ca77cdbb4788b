use super::*;
use crate::base::resume::weights::tests::shifted;

fn at(seconds: u64) -> Circumstances {
    Circumstances { now: Time::from_secs(seconds), ..Circumstances::default() }
}

fn computing(nats: f32) -> Outcome {
    Outcome { signature: Some(shifted(nats)), flaw: None }
}

fn flawed(flaw: Flaw) -> Outcome {
    Outcome { signature: None, flaw: Some(flaw) }
}

fn error() -> Outcome {
    flawed(Flaw::Error("500".into()))
}

fn sound() -> Checkup {
    let mut checkup = Checkup::untried();
    checkup.take(computing(0.0), &at(0));
    checkup
}

#[test]
fn errors_count_soon_on_an_idle_engine_later_on_a_busy_one_and_never_while_our_streams_go_on() {
    type Seen = fn(Time) -> Signs;
    let cases: [(Seen, _); 3] =
        [(|_| (Time::ZERO, None), Some(3)), (|now| (now, None), Some(15)), (|now| (now, Some(now)), None)];
    for (signs, fails_at) in cases {
        let mut checkup = sound();
        let is_failing = |second: &u64| {
            checkup.take(error(), &Circumstances { signs: signs(at(*second).now), ..at(*second) });
            checkup.fitness == Fitness::Failing
        };
        assert_eq!((0..100).find(is_failing), fails_at);
    }
}

#[test]
fn an_engine_that_serves_its_clients_and_has_never_taken_a_trial_is_left_alone() {
    let mut checkup = Checkup::untried();
    [0, 3].into_iter().for_each(|second| checkup.take(error(), &at(second)));
    assert_eq!(checkup.fitness, Fitness::Failing);
    checkup.note_success();
    checkup.take(error(), &at(8));
    checkup.has_erred = true;
    assert_eq!((checkup.fitness, checkup.is_due(Some(Time::ZERO), Time::MAX)), (Fitness::Sound, false));
}

#[test]
fn garbage_is_only_a_doubt_from_a_strangers_model_that_has_never_made_sense() {
    for (mut checkup, is_owner, wanted) in [
        (Checkup::untried(), false, Fitness::Doubted),
        (Checkup::untried(), true, Fitness::Broken),
        (sound(), false, Fitness::Broken),
    ] {
        checkup.take(flawed(Flaw::Garbage), &Circumstances { is_owner, ..at(1) });
        assert_eq!(checkup.fitness, wanted);
        checkup.take(computing(0.0), &at(2));
        assert_eq!(checkup.verdict(), (Fitness::Sound, None));
    }
}

#[test]
fn a_change_is_a_doubt_only_while_a_peer_has_the_old_weights_and_none_the_new() {
    for (peers, is_doubted) in [(&[0.0][..], true), (&[0.0, 1.0], false), (&[], false)] {
        let mut checkup = sound();
        checkup.take(computing(1.0), &Circumstances { peers: peers.iter().copied().map(shifted).collect(), ..at(1) });
        assert_eq!(checkup.fitness == Fitness::Doubted, is_doubted);
        // The streams of a doubted one must be able to move to its peers.
        assert_eq!(checkup.weights.get().unwrap().signature, Some(shifted(if is_doubted { 0.0 } else { 1.0 })));
    }
}

#[test]
fn only_a_server_that_has_had_requests_is_tried_again() {
    let (mut checkup, every) = (sound(), Some(Time::from_secs(30)));
    assert!(!checkup.is_due(every, at(1000).now));
    checkup.is_used = true;
    assert_eq!([29, 30].map(|second| checkup.is_due(every, at(second).now)), [false, true]);
}

#[test]
fn it_takes_two_that_agree_to_make_a_third_odd() {
    let kin: [&[f32]; 4] = [&[0.0], &[0.0, 0.0], &[0.0, 2.0], &[0.0, 0.0, 1.0]];
    let is_odd =
        |kin: &[f32]| odd_one_out(&shifted(1.0), &kin.iter().copied().map(shifted).collect::<Vec<_>>()).is_some();
    assert_eq!(kin.map(is_odd), [false, true, false, false]);
}

#[test]
fn one_that_turns_trials_away_is_broken_only_if_it_has_nothing_to_do() {
    for (is_busy, is_broken_at) in [(false, Some(10)), (true, None)] {
        let mut checkup = sound();
        let is_broken = |second: &u64| {
            checkup.take(flawed(Flaw::Unavailable("503".into())), &Circumstances { is_busy, ..at(*second) });
            checkup.fitness == Fitness::Broken
        };
        assert_eq!((0..100).find(is_broken), is_broken_at);
    }
}

#[test]
fn scores_that_its_first_trial_lacked_come_from_a_later_one() {
    let mut checkup = Checkup::untried();
    [Outcome::default(), computing(0.0)].into_iter().for_each(|outcome| checkup.take(outcome, &at(0)));
    assert_eq!(checkup.weights.get().unwrap().signature, Some(shifted(0.0)));
}
