//! What a request does when its upstream fails it or goes quiet, and what is then held against it.

use super::{
    Attempt, AttemptStage, Cause, Command, Context, Ending, Health, Route, State, UpstreamId, Witness, backoff,
};

impl Route {
    /// The upstream that it was on, or was asking, has failed it.
    pub(super) fn lose_source(&mut self, cause: Cause, cx: &mut Context) {
        let Some(source) = self.source().cloned() else { return };
        if cause != Cause::OverBudget {
            cx.fail(&source);
        }
        if cause == Cause::Lost && source.stage != AttemptStage::Generating && !source.struck {
            let witness = Witness {
                request: self.id,
                delivered: self.delivered,
                on_trial: source.on_trial,
                was_accepted: source.stage == AttemptStage::Accepted,
            };
            cx.upstream(&source).witnesses.push(witness);
            // The probe may be about to make it a suspect, and then it must not already be somewhere else.
            if self.trouble.strikes.count() > 0 {
                self.trouble.retry_at = cx.now + backoff::delay(1, self.id);
            }
        }
        self.leave(&source, cause, cx);
    }

    fn leave(&mut self, source: &Attempt, cause: Cause, cx: &mut Context) {
        self.command(Command::Close(source.id), cx);
        self.command(Command::NoteMove(cause), cx);
        self.trouble.tried.push(source.upstream);
        if self.committed {
            self.moved_at.get_or_insert(cx.now);
        }
        if source.stage != AttemptStage::Sent {
            self.trouble.searching_since = cx.now;
        }
        match std::mem::replace(&mut self.state, State::Held) {
            State::Moving(_, planned) => self.hurry(*planned, cx),
            _ => self.find(cx),
        }
    }

    /// Acts on the time that has passed.
    pub(super) fn watch(&mut self, cx: &mut Context) {
        self.watch_target(cx);
        if self.state == State::Held && self.has_waited_too_long(cx) {
            return self.end(Ending::NoUpstream, cx);
        }
        let is_reading = self.is_reading_source();
        let Some(source) = self.source_mut().filter(|_| is_reading) else { return };
        let upstream = &cx.fleet[&source.upstream];
        if source.is_stalled(0, cx.limits, cx.now) {
            // One prefill must not keep an upstream to itself for ever.
            source.on_trial = false;
        }
        if source.stage != AttemptStage::Generating && upstream.health == Health::Ready && upstream.fullness() > 1.0 {
            // It may be in the upstream's queue, where no token is due for as long as that moves.
            source.due_since = source.due_since.max(upstream.worked_at);
        }
        // Stalled where nothing is moving, with nobody else to take it, it is as good as held.
        let hold_began = cx.now.saturating_sub(cx.limits.hold_timeout);
        if source.is_silent(upstream, cx.limits, cx.now) {
            self.lose_source(Cause::Silent, cx);
        } else if source.is_stalled(0, cx.limits, hold_began) && upstream.worked_at <= hold_began {
            self.end(Ending::NoUpstream, cx);
        }
    }

    /// The upstream died while this request made no progress on it.
    pub(super) fn strike(&mut self, upstream: UpstreamId, alone: bool, cx: &mut Context) {
        self.trouble.strikes.add(alone, cx.now);
        let strikes = self.trouble.strikes;
        if strikes.is_poison(cx.limits.max_moves.saturating_add(1)) {
            return self.end(Ending::Poison(strikes.count()), cx);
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
            self.end(Ending::Poison(self.trouble.breaks), cx);
        }
    }
}
