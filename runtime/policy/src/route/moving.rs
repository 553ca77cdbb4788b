//! A planned move: make before break. The old upstream is let go only when the new one has taken the request.

use super::{
    Attempt, AttemptStage, CallKind, Cause, Command, Context, Health, Limits, News, Purpose, Rank, Refusal, Route,
    State, Time, Upstream, UpstreamId, backoff,
};
use crate::warm_up::Round;

/// How long a switch waits for the source's next token.
const NEXT_TOKEN: Time = Time::from_millis(250);
/// Into a drain. After that, freeing the GPU matters more than a prefill.
const WAIT_FOR_HEIR: Time = Time::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Move {
    pub target: Attempt,
    pub cause: Cause,
    pub step: Step,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Step {
    /// The target computes the context, and the source streams on.
    WarmingUp(Round),
    /// The warm-up is over. The switch waits for the source's next token, so that the pause has not already begun.
    Warm { since: Time },
    /// The target has been asked to go on from the last token delivered, so the source's later ones are held back. They
    /// are delivered only if the target fails.
    Switching { since: Time, held_back: u64 },
    /// The same request is on both, and the first token decides. `racing` has the rules.
    Racing,
}

/// Moves that have failed. The source is still giving tokens, so this cannot be part of what a token wipes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct FailedMoves {
    pub count: u32,
    retry_at: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Pace {
    /// As fast as an upstream has room, since the answer has nothing to lose.
    AtOnce,
    /// Only to an upstream that can start on it, and a few at a time, so that their prefills do not swamp it.
    Paced,
}

impl Pace {
    pub fn allows(self, upstream: &Upstream, limits: &Limits) -> bool {
        let has_place = upstream.fullness() < 1.0 || upstream.is_pool();
        self == Self::AtOnce || (has_place && upstream.usage.moves_in < limits.moves_at_once.max(1))
    }
}

impl Route {
    /// Why it should leave an upstream that has not failed it.
    pub(super) fn reason_to_move(&self, cx: &Context) -> Option<(Cause, Pace)> {
        let (State::Finding(source) | State::Streaming(source)) = &self.state else { return None };
        let can_go_on = self.arrival.kind == CallKind::Resumable && source.stage != AttemptStage::Sent;
        match cx.fleet[&source.upstream].health {
            _ if cx.now < self.failed_moves.retry_at => None,
            _ if !can_go_on || source.on_trial => self.suspicion(cx),
            Health::NoWorker => Some((Cause::NoWorker, Pace::AtOnce)),
            Health::Out => Some((Cause::Unfit, Pace::AtOnce)),
            // With no tokens it would start over, and may well finish where it is.
            Health::Leaving if source.signs.tokens && cx.limits.moves_at_once > 0 => {
                Some((Cause::Draining, Pace::Paced))
            }
            _ => self.suspicion(cx),
        }
    }

    pub(super) fn try_to_move(&mut self, cx: &mut Context) {
        let (Some((cause, pace)), Some(source)) = (self.reason_to_move(cx), self.source().cloned()) else { return };
        if cause == Cause::Draining && self.awaits_heir(source.upstream, cx) {
            return;
        }
        let Some(target) = self.choose(cx, |upstream| pace.allows(upstream, cx.limits)) else {
            self.trouble.tried.clear();
            return;
        };
        // Only a warm-up shows whether another engine would go on with an answer that is not streamed, or start over.
        let needs_warm_up = self.arrival.streamed || !cx.fleet[&target].capabilities.owns_tokens;
        let planned = match cause {
            Cause::Silent | Cause::Stalled => self.race(target, cause, pace, cx),
            Cause::Draining if needs_warm_up && source.stage == AttemptStage::Generating => {
                self.warm_up(target, cause, Round::first(self.delivered), cx)
            }
            _ => self.switch(target, cause, pace, cx),
        };
        self.state = State::Moving(source, planned);
    }

    /// Its conversation's next turn will go there, so a move to any other would cost a second prefill.
    fn awaits_heir(&self, source: UpstreamId, cx: &Context) -> bool {
        let heir =
            cx.homes.inherited_by(self.arrival).filter(|_| cx.now < cx.fleet[&source].changed_at + WAIT_FOR_HEIR);
        let Some((&id, heir)) = cx.fleet.iter().find(|(_, it)| Some(it.address) == heir) else { return false };
        let is_taking_others = heir.is_open(cx.now) && heir.fullness() < 1.0 && !Pace::Paced.allows(heir, cx.limits);
        heir.is_joining(cx.now) || (is_taking_others && self.may_use(id, heir))
    }

    fn warm_up(&mut self, upstream: UpstreamId, cause: Cause, round: Round, cx: &mut Context) -> Box<Move> {
        let target = Attempt { paced: true, ..self.open(upstream, Purpose::WarmUp, cx) };
        Box::new(Move { target, cause, step: Step::WarmingUp(round) })
    }

    fn switch(&mut self, upstream: UpstreamId, cause: Cause, pace: Pace, cx: &mut Context) -> Box<Move> {
        let target = Attempt { paced: pace == Pace::Paced, ..self.open(upstream, Purpose::Answer(Rank::Begun), cx) };
        Box::new(Move { target, cause, step: Step::Switching { since: cx.now, held_back: 0 } })
    }

    pub(super) fn take_tokens(&mut self, count: u64, cx: &mut Context) {
        if let State::Moving(_, planned) = &mut self.state {
            match &mut planned.step {
                Step::Racing => self.call_off_move(cx),
                Step::Switching { held_back, .. } => return *held_back += count,
                Step::WarmingUp(_) | Step::Warm { .. } => {}
            }
        }
        self.deliver(count, cx);
        self.switch_if_warm(cx);
    }

    fn switch_if_warm(&mut self, cx: &mut Context) {
        let State::Moving(source, planned) = &self.state else { return };
        if let Step::Warm { .. } = planned.step {
            let (source, target, cause) = (source.clone(), planned.target.clone(), planned.cause);
            self.command(Command::Close(target.id), cx);
            self.state = State::Moving(source, self.switch(target.upstream, cause, Pace::AtOnce, cx));
        }
    }

    pub(super) fn hear_target(&mut self, news: News, cx: &mut Context) {
        let State::Moving(source, planned) = &mut self.state else { return };
        match (news, planned.step) {
            (news, Step::Racing) => self.hear_rival(news, cx),
            (News::KeepAlive, _) => planned.target.hear(cx.now),
            (News::CatchingUp, _) => planned.target.catch_up(cx.now),
            (News::Accepted(model), Step::WarmingUp(_)) => planned.target.accept(model, cx.now),
            (News::Finished, Step::WarmingUp(round)) => {
                let (source, target, cause) = (source.clone(), planned.target.clone(), planned.cause);
                cx.upstream(&target).succeed();
                if let Some(round) = round.next(self.delivered) {
                    self.command(Command::Close(target.id), cx);
                    self.state = State::Moving(source, self.warm_up(target.upstream, cause, round, cx));
                    return;
                }
                planned.target.generate(cx.now);
                planned.step = Step::Warm { since: cx.now };
            }
            (_, Step::Warm { .. }) => {}
            (News::Accepted(model), Step::Switching { .. }) => {
                let (source, mut target, cause) = (source.clone(), planned.target.clone(), planned.cause);
                target.accept(model, cx.now);
                self.replace_source(&source, target, cause, cx);
            }
            (news, _) => self.lose_target(news, cx),
        }
    }

    pub(super) fn lose_target(&mut self, news: News, cx: &mut Context) {
        let refusal = match news {
            News::Refused(refusal) => Some(refusal),
            News::Aborted => Some(Refusal::ServerError),
            News::Failed(cause) if cause.is_ours() => Some(Refusal::ServerError),
            _ => None,
        };
        self.fail_move(refusal, cx);
    }

    pub(super) fn watch_target(&mut self, cx: &mut Context) {
        let State::Moving(_, planned) = &self.state else { return };
        let (target, failures) = (&planned.target, self.failed_moves.count);
        // Each failure doubles the patience, or a target that is only slow would never be moved to.
        let is_late = match planned.step {
            Step::Racing => return self.watch_race(cx),
            Step::WarmingUp(_) => target.is_stalled(failures, cx.limits, cx.now),
            Step::Warm { since } if cx.now >= since + NEXT_TOKEN => return self.switch_if_warm(cx),
            Step::Warm { .. } => false,
            // The source may have tokens, which the client is not getting.
            Step::Switching { since, .. } if planned.cause == Cause::Draining => {
                cx.now >= since + cx.limits.silence_timeout * (1 << failures.min(16))
            }
            // With no keep-alives, nothing else would find a target that is stuck too.
            Step::Switching { .. } => !target.signs.keep_alives && target.is_stalled(failures, cx.limits, cx.now),
        };
        let upstream = &cx.fleet[&target.upstream];
        if upstream.health == Health::Silent || target.has_dead_connection(upstream, cx.now) {
            self.fail_move(None, cx);
        } else if is_late {
            self.fail_move(Some(Refusal::Full), cx);
        }
    }

    /// With no refusal, the target has failed, and other requests keep away from it too.
    pub(super) fn fail_move(&mut self, refusal: Option<Refusal>, cx: &mut Context) {
        let State::Moving(_, planned) = &self.state else { return };
        let target = planned.target.clone();
        match refusal {
            Some(refusal) => self.note_refusal(target.upstream, refusal, cx),
            None => {
                cx.fail(&target);
                self.trouble.tried.push(target.upstream);
            }
        }
        let count = self.failed_moves.count + 1;
        self.failed_moves = FailedMoves { count, retry_at: cx.now + backoff::delay(count, self.id) };
        self.call_off_move(cx);
    }

    pub(super) fn call_off_move(&mut self, cx: &mut Context) {
        let State::Moving(source, planned) = &self.state else { return };
        let (target, step) = (planned.target.id, planned.step);
        self.go_on_with(source.clone(), cx);
        self.command(Command::Close(target), cx);
        if let Step::Switching { held_back: held_back @ 1.., .. } = step {
            self.deliver(held_back, cx);
        }
    }

    /// The source has gone before the move was complete.
    pub(super) fn hurry(&mut self, planned: Move, cx: &mut Context) {
        if let Step::Switching { .. } | Step::Racing = planned.step {
            self.go_on_with(planned.target, cx);
        } else {
            self.command(Command::Close(planned.target.id), cx);
            // What the warm-up has computed so far is in that upstream's cache.
            self.ask(planned.target.upstream, cx);
        }
    }

    /// If not, the source's silence says nothing about it.
    pub(super) fn is_reading_source(&self) -> bool {
        match &self.state {
            State::Moving(_, planned) if matches!(planned.step, Step::Switching { held_back: 1.., .. }) => false,
            _ => !self.client_paused || self.source().is_some_and(|source| source.stage != AttemptStage::Generating),
        }
    }
}
