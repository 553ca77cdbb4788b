//! What a request does when its upstream fails it or goes quiet, and what is then held against it.

use super::{
    Attempt, AttemptStage, CallKind, Cause, Command, Conclusion, Context, Effect, Fitness, Health, PendingStrike,
    Refusal, Route, State, Time, UpstreamId,
};

/// After this many faults, return the error to the client. One may be chance, or from a dying pod behind a balancer.
const FAULTS: u32 = 3;
/// For a begun answer, since a router may choose the same dying pod again and again.
const FAULTS_IN_A_POOL: u32 = 8;
/// A router says at once that it has reached no pod. If it takes longer, a pod had the request and went away.
const REACHED_A_POD: Time = Time::from_secs(1);

impl Route {
    /// The upstream that it was on, or was asking, has failed it.
    pub(super) fn lose_source(&mut self, cause: Cause, cx: &mut Context) {
        let Some(source) = self.source().cloned() else { return };
        let upstream = cx.upstream(&source);
        if cause == Cause::Aborted && upstream.standing.fitness == Fitness::Failing && upstream.is_ready() {
            // There is no better one, or it would have been set aside.
            return self.end(Conclusion::As(source.id), cx);
        }
        if !cause.is_ours() {
            cx.fail(&source);
        }
        let is_pool = cx.upstream(&source).is_pool();
        let has_lost_a_pod = is_pool && cause == Cause::Refused && cx.now >= source.opened_at + REACHED_A_POD;
        if (has_lost_a_pod || matches!(cause, Cause::Lost | Cause::Aborted))
            && source.stage != AttemptStage::Generating
            && !source.struck
        {
            let strike = PendingStrike {
                request: self.id,
                delivered: self.delivered,
                on_trial: source.on_trial,
                was_broken_off: has_lost_a_pod || (source.stage == AttemptStage::Accepted && cause == Cause::Lost),
            };
            cx.upstream(&source).pending_strikes.push(strike);
        }
        self.leave(&source, cause, cx);
    }

    fn leave(&mut self, source: &Attempt, cause: Cause, cx: &mut Context) {
        let was_not_sent = !self.committed && matches!(cause, Cause::Refused | Cause::NoSocket);
        if !self.may_repeat() && !was_not_sent {
            return self.end(Conclusion::Broken, cx);
        }
        self.command(Command::NoteMove(cause), cx);
        self.command(Command::Close(source.id), cx);
        self.trouble.tried.push(source.upstream);
        if self.committed {
            self.moved_at.get_or_insert(cx.now);
        }
        if source.stage != AttemptStage::Sent {
            self.trouble.searching_since = cx.now;
        } else if !source.signs.tokens {
            // A whole response may have been in the making all this time, which was then no wait for an upstream.
            // A move's target was opened before the search began.
            self.trouble.searching_since += cx.now - source.opened_at.max(self.trouble.searching_since);
        }
        match std::mem::replace(&mut self.state, State::Held) {
            State::Moving(_, planned) => self.hurry(*planned, cx),
            _ => self.find(cx),
        }
    }

    /// An upstream that can serve others has failed it. A replay is slow, so one that differs is not tried there again.
    pub(super) fn note_fault(&mut self, fault: Refusal, cx: &mut Context) {
        let Some(source) = self.source().cloned() else { return };
        self.trouble.faults += 1;
        let most = if cx.upstream(&source).is_pool() && self.committed { FAULTS_IN_A_POOL } else { FAULTS };
        if self.trouble.faults >= most || (fault == Refusal::Diverged && self.fit(cx, |_| true).is_empty()) {
            self.end(Conclusion::As(source.id), cx);
        } else {
            self.leave(&source, Cause::Aborted, cx);
        }
    }

    /// Acts on the time that has passed.
    pub(super) fn watch(&mut self, cx: &mut Context) {
        self.watch_backlog(cx);
        self.watch_target(cx);
        self.watch_queue(cx);
        self.watch_hope(cx);
        if self.state == State::Held && self.has_waited_too_long(cx) {
            return self.end(Conclusion::NoUpstream, cx);
        }
        let is_broken = |source: &&Attempt| cx.fleet[&source.upstream].standing.fitness == Fitness::Broken;
        if let Some(source) = self.source().filter(is_broken).filter(|_| self.may_repeat()).cloned() {
            // With or without somewhere to go, since its next tokens would be wrong.
            return self.leave(&source, Cause::Unfit, cx);
        }
        let (is_reading, kind) = (self.is_reading_source(), self.arrival.kind);
        let is_moving = matches!(self.state, State::Moving(..));
        let Some(source) = self.source_mut().filter(|_| is_reading) else { return };
        let upstream = &cx.fleet[&source.upstream];
        let is_unseen = !source.signs.tokens && cx.now >= source.opened_at + cx.limits.token_timeout;
        if is_unseen || source.is_stalled(0, cx.limits, cx.now) {
            // One prefill, or one answer that is not streamed, must not keep an upstream to itself for ever.
            source.on_trial = false;
        }
        let may_queue = upstream.fullness() > 1.0 || !upstream.capabilities.tells_capacity;
        if source.stage != AttemptStage::Generating && upstream.health == Health::Ready && may_queue {
            // It may be in the upstream's queue, where no token is due for as long as that moves.
            source.due_since = source.due_since.max(upstream.pod_worked_at());
        }
        if upstream.hides_tokens && upstream.counts_steps() && cx.now < source.heard_at + cx.limits.hold_timeout {
            // Its parser may be holding a long tool call back.
            source.due_since = source.due_since.max(upstream.worked_at);
        }
        // Without a count of steps, a quiet engine may be busy with an answer that is not streamed.
        let is_sure = (source.stage == AttemptStage::Generating && source.signs.tokens) || upstream.counts_steps();
        let is_watched = !upstream.capabilities.is_supervised && kind != CallKind::Once;
        if is_watched && is_sure && source.is_stuck(0, upstream, cx.limits, cx.now) {
            cx.effects.push(Effect::Stuck(source.upstream));
        }
        // Where nothing is moving, with nobody else to take it, it is as good as held.
        let hold_began = cx.now.saturating_sub(cx.limits.hold_timeout);
        let stands_still = (source.signs.tokens || (is_watched && is_sure))
            && source.is_stalled(0, cx.limits, hold_began)
            && upstream.worked_at <= hold_began;
        let stays_silent = upstream.health == Health::Silent && cx.now >= upstream.changed_at + cx.limits.hold_timeout;
        if source.has_dead_connection(upstream, cx.now) {
            self.lose_source(Cause::Silent, cx);
        } else if (stands_still || stays_silent) && !is_moving {
            self.end(if self.may_repeat() { Conclusion::NoUpstream } else { Conclusion::Broken }, cx);
        }
    }

    pub(super) fn watch_backlog(&mut self, cx: &Context) {
        let review = |attempt: &mut Attempt| attempt.review_backlog(&cx.fleet[&attempt.upstream], cx.limits);
        self.source_mut().into_iter().for_each(review);
        if let State::Moving(_, planned) = &mut self.state {
            review(&mut planned.target);
        }
    }

    /// The upstream died while this request made no progress on it.
    pub(super) fn strike(&mut self, upstream: UpstreamId, alone: bool, cx: &mut Context) {
        self.trouble.strikes.add(alone, cx.now);
        let strikes = self.trouble.strikes;
        if strikes.is_poison(cx.limits.max_moves.saturating_add(1)) {
            return self.end(Conclusion::Poison(strikes.count()), cx);
        }
        let Some(source) = self.source_mut().filter(|source| source.upstream == upstream) else { return };
        source.struck = true;
        if strikes.is_suspect() {
            // From here on it goes only where a trial puts it.
            let source = source.clone();
            self.call_off_move(cx);
            self.leave(&source, Cause::NoWorker, cx);
        }
    }

    /// An upstream that goes on serving others took this request and broke it off. If it is a balancer, a pod behind it
    /// may have died unseen. That is weaker evidence than a death, so it takes twice as much.
    pub(super) fn note_break(&mut self, cx: &mut Context) {
        self.trouble.breaks += 1;
        if self.trouble.breaks / 2 > cx.limits.max_moves {
            self.end(Conclusion::Poison(self.trouble.breaks), cx);
        }
    }
}
