use super::*;

const START: Time = Time::from_secs(600);
const STALL: Time = Time::from_secs(30);

fn seen(health: Health) -> Observation {
    let view = View {
        health,
        is_withdrawn: false,
        is_taken_out: false,
        fitness: Fitness::Sound,
        keeps_failing: false,
        attempts: 0,
        load: 0,
        worked_at: Time::ZERO,
        token_at: None,
        responded_at: Time::ZERO,
        is_prefilling: false,
    };
    Observation { view, has_closed: false, is_stuck: false, is_drained: false }
}

fn serving() -> Watchdog {
    let mut watchdog = Watchdog::new(START, STALL);
    assert_eq!(watchdog.tick(Some(seen(Health::Ready)), Time::ZERO), Some(Action::Ready));
    watchdog
}

/// The first action while the same is seen at each tick, and when it comes.
fn first_action(watchdog: &mut Watchdog, seen: Observation) -> Option<(Time, Action)> {
    (1..20_000).find_map(|ticks| Some((TICK * ticks, watchdog.tick(Some(seen), TICK * ticks)?)))
}

#[test]
fn each_sign_of_death_has_its_own_patience() {
    let closed = Observation { has_closed: true, ..seen(Health::Unready) };
    let silent = seen(Health::Silent);
    for (mut watchdog, seen, patience) in [
        (Watchdog::new(START, STALL), closed, START),
        (serving(), seen(Health::NoWorker), TICK),
        (serving(), closed, CLOSED_PORT),
        (serving(), seen(Health::Silent), CLOSED_PORT),
        (serving(), seen(Health::Unready), STALL),
        (serving(), Observation { view: View { attempts: 1, ..closed.view }, ..closed }, STALL),
        (serving(), Observation { view: View { is_prefilling: true, ..silent.view }, ..silent }, 3 * STALL),
    ] {
        assert!(matches!(first_action(&mut watchdog, seen), Some((at, Action::Lose(_))) if at == patience));
    }
    assert_eq!(first_action(&mut serving(), seen(Health::Ready)), None);
}

#[test]
fn an_engine_is_ready_only_once_it_has_passed_its_trial_and_is_not_restarted_on_a_doubt() {
    let judged = |health, fitness| Observation { view: View { fitness, ..seen(health).view }, ..seen(health) };
    let (failing, broken) = (judged(Health::Ready, Fitness::Failing), judged(Health::Out, Fitness::Broken));
    for (mut watchdog, seen, patience) in [
        (Watchdog::new(START, STALL), failing, Some(STALL)),
        (Watchdog::new(START, STALL), broken, Some(BROKEN_START)),
        (serving(), failing, Some(STALL)),
        (serving(), broken, Some(TICK)),
        (serving(), judged(Health::Out, Fitness::Doubted), Some(STALL)),
        (serving(), judged(Health::Ready, Fitness::Doubted), None),
    ] {
        assert_eq!(first_action(&mut watchdog, seen), patience.map(|at| (at, Action::Lose(UNFIT))));
    }
}

#[test]
fn a_pause_of_this_process_is_not_held_against_the_engine() {
    assert_eq!(serving().tick(Some(seen(Health::Silent)), 100 * STALL), None);
}

#[test]
fn a_stuck_engine_is_lost_only_if_it_fails_a_canary_and_does_no_other_work() {
    let stuck = Observation { is_stuck: true, ..seen(Health::Ready) };
    for (is_sound, worked_at, is_lost) in [(true, Time::ZERO, false), (false, TICK, false), (false, Time::ZERO, true)] {
        let mut watchdog = serving();
        assert_eq!([0, 1].map(|_| watchdog.tick(Some(stuck), STALL)), [Some(Action::SendCanary), None]);
        assert_eq!(watchdog.canary_returned(is_sound, Some(View { worked_at, ..stuck.view })).is_some(), is_lost);
    }
}

#[test]
fn a_drained_engine_is_cordoned_before_it_counts_as_unused() {
    let (mut watchdog, idle) = (serving(), Observation { is_drained: true, ..seen(Health::Leaving) });
    assert_eq!(watchdog.tick(Some(idle), TICK), Some(Action::Cordon(true)));
    assert_eq!(first_action(&mut watchdog, Observation { view: View { attempts: 1, ..idle.view }, ..idle }), None);
    assert_eq!(watchdog.tick(Some(idle), TICK), Some(Action::InUse(false)));
    let undrained = [0, 1].map(|_| watchdog.tick(Some(seen(Health::Ready)), TICK));
    assert_eq!(undrained, [Some(Action::Cordon(false)), Some(Action::InUse(true))]);
}

#[test]
fn an_engine_that_ignores_sigterm_is_killed_once() {
    let mut watchdog = Watchdog { stage: Stage::Releasing { kill_at: Some(STALL) }, ..serving() };
    assert_eq!([STALL - TICK, STALL, 2 * STALL].map(|now| watchdog.tick(None, now)), [None, Some(Action::Kill), None]);
}

#[test]
fn an_engine_that_is_paused_or_still_answering_is_left_alone() {
    assert_eq!(first_action(&mut serving(), Observation { is_stuck: true, ..seen(Health::Paused) }), None);
    let (mut watchdog, unready) = (serving(), seen(Health::Unready).view);
    for now in (1..20_000).map(|ticks| TICK * ticks) {
        let view = View { attempts: 1, responded_at: Time::from_secs(now.as_secs()), ..unready };
        assert_eq!(watchdog.tick(Some(Observation { view, has_closed: true, ..seen(Health::Unready) }), now), None);
    }
}
