//! The search for an upstream: in rounds, with a back-off between them, and never where it has been refused for good.

use super::{
    Attempt, Command, Conclusion, Context, Need, Purpose, Rank, Refusal, Route, Signs, State, Upstream, UpstreamId,
    backoff, pacing::Backlog,
};

/// So many of a pool's pods must turn a begun answer down before all of them are taken to. That takes about 25 s.
const REFUSALS_IN_A_POOL: u32 = 20;

impl Route {
    /// Asks the next upstream of this round. When none is left, the request is refused or held.
    pub(super) fn find(&mut self, cx: &mut Context) {
        self.state = State::Held;
        let was_queued = self.leave_queue(cx);
        if self.has_waited_too_long(cx) {
            return self.end(Conclusion::NoUpstream, cx);
        }
        let may_ask = cx.now >= self.trouble.retry_at && !self.trouble.strikes.is_suspect() && !self.awaits_verdict(cx);
        let fit = self.fit(cx, |_| may_ask);
        let (chosen, has_any) = (self.pick(&fit, cx), !fit.is_empty());
        self.was_held |= was_queued && !has_any;
        match chosen {
            Some(upstream) => self.ask(upstream, cx),
            None if has_any => self.is_queued = true,
            None if self.trouble.refusal.is_some() => self.end(Conclusion::Refused, cx),
            None if !self.trouble.tried.is_empty() => self.end_round(cx),
            None => {}
        }
    }

    /// A queue moves, so the time in it is no wait for an upstream. Returns whether it was in one.
    fn leave_queue(&mut self, cx: &Context) -> bool {
        if self.is_queued {
            self.trouble.searching_since = cx.now;
        }
        std::mem::take(&mut self.is_queued)
    }

    /// If its queue's upstreams have gone, it is held. It was here first, so the limit on those does not turn it away.
    pub(super) fn watch_queue(&mut self, cx: &Context) {
        if self.is_queued && self.fit(cx, |_| true).is_empty() {
            self.was_held = self.leave_queue(cx);
        }
    }

    /// Probes that are on their way may make it a suspect, or poison, and then it must not already be somewhere else.
    fn awaits_verdict(&self, cx: &Context) -> bool {
        let pending_strikes = cx.fleet.values().flat_map(|upstream| &upstream.pending_strikes);
        let pending = pending_strikes.filter(|it| it.request == self.id && it.delivered == self.delivered);
        let mut at_worst = self.trouble.strikes;
        pending.for_each(|_| at_worst.add(true, cx.now));
        at_worst.count() > self.trouble.strikes.count()
            && (at_worst.is_suspect() || at_worst.is_poison(cx.limits.max_moves.saturating_add(1)))
    }

    fn end_round(&mut self, cx: &Context) {
        self.trouble.tried.clear();
        self.trouble.rounds += 1;
        self.trouble.retry_at = cx.now + backoff::delay(self.trouble.rounds, self.id);
    }

    pub(super) fn choose(&self, cx: &Context, passes: impl Fn(&Upstream) -> bool) -> Option<UpstreamId> {
        self.pick(&self.fit(cx, passes), cx)
    }

    /// The upstreams that may have this request and pass the test. For a begun answer, only those on the highest rung.
    pub(super) fn fit<'a>(
        &self,
        cx: &'a Context,
        passes: impl Fn(&Upstream) -> bool,
    ) -> Vec<(UpstreamId, &'a Upstream)> {
        let need = self.arrival.need;
        let fit =
            cx.fleet.iter().filter(|(id, it)| passes(it) && it.is_open_to(need, cx.now) && self.may_use(**id, it));
        let mut fit: Vec<_> = fit.map(|(id, upstream)| (*id, upstream)).collect();
        let merit =
            |it: &Upstream| (it.is_ready() != (need == Need::Sleeper), (self.rank() == Rank::Begun).then_some(it.rung));
        let best = fit.iter().map(|(_, upstream)| merit(upstream)).max();
        fit.retain(|(_, upstream)| Some(merit(upstream)) == best);
        fit
    }

    /// Of those that have room, its conversation's own, or else the least full.
    fn pick(&self, fit: &[(UpstreamId, &Upstream)], cx: &Context) -> Option<UpstreamId> {
        let with_room: Vec<_> = fit.iter().copied().filter(|(_, upstream)| upstream.has_room()).collect();
        let least_full =
            || with_room.iter().min_by(|(_, a), (_, b)| a.fullness().total_cmp(&b.fullness())).map(|it| it.0);
        cx.homes.choose(self.arrival, &with_room).or_else(least_full)
    }

    pub(super) fn may_use(&self, id: UpstreamId, upstream: &Upstream) -> bool {
        let has_refused = self.refusal_by(id, upstream).is_some();
        let is_source = self.source().is_some_and(|source| source.upstream == id) && !upstream.is_pool();
        // In a pool, the pod that answers shows whether it has.
        let has_model =
            upstream.is_pool() || self.author.as_ref().is_none_or(|it| Some(&it.model) == upstream.model.as_ref());
        let has_name = self.arrival.name.is_none_or(|name| upstream.may_have(name));
        has_model && has_name && !has_refused && !is_source && !self.trouble.tried.contains(&id)
    }

    pub(super) fn refusal_by(&self, id: UpstreamId, upstream: &Upstream) -> Option<Refusal> {
        self.refused_by.iter().find(|&&(by, _, at)| by == id && at >= upstream.ready_since).map(|it| it.1)
    }

    pub(super) fn ask(&mut self, upstream: UpstreamId, cx: &mut Context) {
        let attempt = self.open(upstream, Purpose::Answer(self.rank()), cx);
        self.leave_queue(cx);
        self.state = State::Finding(Attempt { on_trial: self.trouble.strikes.is_suspect(), ..attempt });
    }

    pub(super) fn open(&mut self, upstream: UpstreamId, purpose: Purpose, cx: &mut Context) -> Attempt {
        self.attempts += 1;
        self.command(Command::Open(self.attempts, upstream, purpose), cx);
        let signs = Signs::of(self.arrival, cx.fleet[&upstream].capabilities);
        Attempt::new(self.attempts, upstream, signs, Backlog::of(self.arrival, purpose), cx.now)
    }

    /// Whether a refusal that would last is only from one pod of a pool, as far as a begun answer knows yet.
    pub(super) fn may_be_one_pods(&self, upstream: UpstreamId, refusal: Refusal, cx: &Context) -> bool {
        // One that may start over has little to lose by giving up.
        let most = if self.arrival.may_start_over { 2 } else { REFUSALS_IN_A_POOL };
        let is_lasting = matches!(refusal, Refusal::Invalid | Refusal::OtherModel);
        is_lasting
            && self.rank() == Rank::Begun
            && cx.fleet[&upstream].is_pool()
            && self.trouble.refusals_in_pools < most
    }

    pub(super) fn note_refusal(&mut self, upstream: UpstreamId, refusal: Refusal, cx: &Context) {
        if self.may_be_one_pods(upstream, refusal, cx) {
            self.trouble.refusals_in_pools += 1;
            return self.trouble.tried.push(upstream);
        }
        match refusal {
            Refusal::Full | Refusal::ServerError | Refusal::Faulty | Refusal::Diverged => {
                self.trouble.tried.push(upstream)
            }
            Refusal::Invalid | Refusal::OtherModel => {
                self.refused_by.retain(|(id, ..)| *id != upstream && cx.fleet.contains_key(id));
                self.refused_by.push((upstream, refusal, cx.now));
            }
        }
    }

    pub(super) fn has_waited_too_long(&self, cx: &Context) -> bool {
        let waited = self.trouble.waited + (cx.now - self.trouble.searching_since);
        waited > cx.limits.hold_timeout && self.was_held && !self.is_queued
    }
}
