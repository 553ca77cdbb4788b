//! What a request does about an upstream that has gone quiet. That is only a suspicion, so the request starts elsewhere
//! too, and the first of the two to give a token keeps it. With nowhere else, it waits.

use super::{
    Attempt, AttemptStage, CallKind, Cause, Command, Context, Health, News, Purpose, Refusal, Route, State, Time,
    UpstreamId,
    moving::{Move, Pace, Step},
};

/// A call that is passed on gives no sign until its end, and Triton answers no probe while it finishes its calls.
const PASSED_CALL_PATIENCE: Time = Time::from_secs(20);

impl Route {
    pub(super) fn suspicion(&self, cx: &Context) -> Option<(Cause, Pace)> {
        // It may be what hangs or kills each upstream, and must not get through them all.
        let may_race = self.may_repeat() && self.trouble.lost_races <= cx.limits.max_moves;
        let source = self.source().filter(|_| may_race && self.is_reading_source())?;
        let upstream = &cx.fleet[&source.upstream];
        if upstream.health == Health::Silent {
            let is_passed = self.arrival.kind != CallKind::Resumable && !source.signs.keep_alives;
            let patience = match (upstream.hearing.has_closed_its_port(), source.stage) {
                _ if is_passed => PASSED_CALL_PATIENCE,
                // It may be finishing a whole response. But some engines hang with their port closed.
                (true, AttemptStage::Sent | AttemptStage::Accepted) => cx.limits.token_timeout,
                _ => Time::ZERO,
            };
            let is_due = cx.now >= upstream.hearing.heard_at + patience;
            return is_due.then_some((Cause::Silent, Pace::AtOnce));
        }
        if upstream.is_pool() {
            return self.suspicion_in_pool(source, cx);
        }
        // It would start over, so it is left alone while its upstream works for anybody.
        let has_shown_nothing = source.stage == AttemptStage::Sent || !self.arrival.streamed;
        let is_stuck = has_shown_nothing
            && !upstream.capabilities.is_supervised
            && source.shows_work(upstream)
            && source.is_stuck(0, upstream, cx.limits, cx.now);
        let is_stalled = self.arrival.kind == CallKind::Resumable
            && source.stage != AttemptStage::Sent
            && source.signs.tokens
            && !source.on_trial
            && source.is_stalled(0, cx.limits, cx.now);
        (is_stuck || is_stalled).then_some((Cause::Stalled, if is_stuck { Pace::AtOnce } else { Pace::Paced }))
    }

    /// Only the request's own silence tells of the pod that has it. One with no token yet may be in a queue, and a whole
    /// response may be in the making, so only a few of those race at a time.
    fn suspicion_in_pool(&self, source: &Attempt, cx: &Context) -> Option<(Cause, Pace)> {
        let is_due = match source.signs.tokens {
            true => source.is_stalled(0, cx.limits, cx.now),
            false => self.arrival.kind == CallKind::Resumable && cx.now >= source.due_since + cx.limits.hold_timeout,
        };
        is_due.then_some((
            Cause::Stalled,
            if source.stage == AttemptStage::Generating { Pace::AtOnce } else { Pace::Paced },
        ))
    }

    pub(super) fn race(&mut self, upstream: UpstreamId, cause: Cause, pace: Pace, cx: &mut Context) -> Box<Move> {
        let target = Attempt { paced: pace == Pace::Paced, ..self.open(upstream, Purpose::Answer(self.rank()), cx) };
        Box::new(Move { target, cause, step: Step::Racing })
    }

    pub(super) fn hear_rival(&mut self, news: News, cx: &mut Context) {
        let State::Moving(source, race) = &mut self.state else { return };
        match news {
            News::KeepAlive => race.target.hear(cx.now),
            News::CatchingUp => race.target.catch_up(cx.now),
            // That proves nothing yet: it may be as stuck as the source.
            News::Accepted(model) => race.target.accept(model, cx.now),
            News::Tokens(_) | News::Finished => {
                let (source, winner, cause) = (source.clone(), race.target.clone(), race.cause);
                let id = winner.id;
                cx.fail(&source);
                self.replace_source(&source, winner, cause, cx);
                self.hear(id, news, cx);
            }
            News::Refused(Refusal::Faulty | Refusal::Diverged)
            | News::Aborted
            | News::Failed(Cause::Lost | Cause::Aborted | Cause::Garbled) => {
                self.trouble.lost_races += 1;
                self.lose_target(news, cx);
            }
            News::Refused(_) | News::Failed(_) => self.lose_target(news, cx),
            News::Flowed(_) => {}
        }
    }

    pub(super) fn watch_race(&mut self, cx: &mut Context) {
        let State::Moving(_, race) = &self.state else { return };
        let (rival, failures) = (&race.target, self.failed_moves.count);
        let upstream = &cx.fleet[&rival.upstream];
        let is_silent_for = |time| upstream.health == Health::Silent && cx.now >= upstream.hearing.heard_at + time;
        // Each failure doubles the patience, since this very request may be what keeps an engine deaf.
        let is_silent = is_silent_for(cx.limits.silence_timeout * (1 << failures.min(16)));
        // In a pool it may only have come to the same pod, which is no reason for more patience.
        let doublings = if upstream.is_pool() { failures / 4 } else { failures };
        let is_stuck = rival.shows_work(upstream) && rival.is_stuck(doublings, upstream, cx.limits, cx.now);
        let has_another = || self.choose(cx, |other| other.address != upstream.address).is_some();
        if self.suspicion(cx).is_none() {
            self.call_off_move(cx);
        } else if is_silent && (has_another() || is_silent_for(cx.limits.hold_timeout)) {
            self.trouble.lost_races += 1;
            self.fail_move(None, cx);
        } else if is_stuck || rival.has_dead_connection(upstream, cx.now) {
            self.fail_move(Some(Refusal::Full), cx);
        }
    }

    /// The end of any move that succeeds.
    pub(super) fn replace_source(&mut self, source: &Attempt, target: Attempt, cause: Cause, cx: &mut Context) {
        self.command(Command::NoteMove(cause), cx);
        self.command(Command::Close(source.id), cx);
        if self.committed {
            self.moved_at.get_or_insert(target.opened_at);
        }
        self.failed_moves = Default::default();
        self.go_on_with(target, cx);
    }
}
