//! What the router does when it hears of an upstream: a probe, a trial, its operator's word, or its death.

use std::collections::BTreeMap;

use super::Router;
use crate::{
    blame,
    route::{
        Attempt, Effect, Fitness, Health, Key, PendingStrike, Probe, RequestId, Route, Time, Upstream, UpstreamId,
        pacing::{BURST, Backlog},
    },
};

impl Router {
    pub(super) fn review(&mut self, id: UpstreamId, now: Time, effects: &mut Vec<Effect>) {
        if self.update_health(id, now, effects) {
            self.watch_all_on(id, now, effects);
        }
    }

    /// Returns whether it has changed.
    fn update_health(&mut self, id: UpstreamId, now: Time, effects: &mut Vec<Effect>) -> bool {
        let Some(upstream) = self.fleet.get(&id) else { return false };
        let (is_set_aside, was_ready) =
            (upstream.should_be_set_aside(&self.fleet, &self.limits, now), upstream.is_ready());
        let upstream = self.fleet.get_mut(&id).expect("it was just found");
        upstream.standing.is_set_aside = is_set_aside;
        let has_changed = upstream.review(&self.limits, now);
        if has_changed {
            effects.push(Effect::HealthChanged(id, upstream.health));
        }
        if was_ready != upstream.is_ready() {
            self.homes.note(&self.fleet[&id], &self.fleet, now);
        }
        has_changed
    }

    pub(super) fn judged(
        &mut self,
        id: UpstreamId,
        fitness: Fitness,
        tokenizer: Option<Key>,
        now: Time,
        effects: &mut Vec<Effect>,
    ) {
        let Some(upstream) = self.fleet.get_mut(&id) else { return };
        upstream.tokenizer = tokenizer;
        upstream.judge(fitness, now);
        self.review(id, now, effects);
    }

    /// An upstream leaves at once, and comes back only with a probe.
    pub(super) fn mark(
        &mut self,
        id: UpstreamId,
        now: Time,
        effects: &mut Vec<Effect>,
        mark: impl FnOnce(&mut Upstream),
    ) {
        let Some(upstream) = self.fleet.get_mut(&id) else { return };
        mark(upstream);
        if upstream.is_in_service() {
            effects.push(Effect::Probe(id));
        } else if matches!(upstream.said, Health::Ready | Health::Paused) {
            upstream.said = Health::Leaving;
            self.review(id, now, effects);
        }
    }

    fn watch_all_on(&mut self, id: UpstreamId, now: Time, effects: &mut Vec<Effect>) {
        self.watch(self.requests_on(id, |_| true), now, effects);
        self.dispatch_due = true;
    }

    fn requests_on(&self, id: UpstreamId, passes: impl Fn(&Attempt) -> bool) -> Vec<RequestId> {
        let is_there = |route: &&Route| route.open_attempts().any(|attempt| attempt.upstream == id && passes(attempt));
        self.routes.values().filter(is_there).map(|route| route.id).collect()
    }

    pub(super) fn probed(&mut self, id: UpstreamId, probe: Probe, now: Time, effects: &mut Vec<Effect>) {
        let Some(upstream) = self.fleet.get_mut(&id) else { return };
        let was_open = upstream.is_open(now);
        let died = upstream.probed(probe, &self.limits, now);
        let mut pending_strikes = std::mem::take(&mut upstream.pending_strikes);
        let has_changed = self.update_health(id, now, effects);
        let upstream = &self.fleet[&id];
        self.dispatch_due |= !was_open && upstream.is_open(now);
        let (serves_others, has_room) = (upstream.is_streaming(now), upstream.has_room());
        pending_strikes.retain(|it| self.routes.get(&it.request).is_some_and(|route| route.delivered == it.delivered));
        if died {
            self.blame(id, pending_strikes, now, effects);
        } else if serves_others {
            for witness in pending_strikes.into_iter().filter(|witness| witness.was_broken_off) {
                self.change(witness.request, now, effects, Route::note_break);
            }
        }
        if has_changed {
            self.watch_all_on(id, now, effects);
        } else if !has_room {
            for request in self.requests_on(id, |attempt| attempt.backlog != Backlog::default()) {
                self.change(request, now, effects, |route, cx| route.watch_backlog(cx));
            }
        }
        let upstream = &self.fleet[&id];
        if upstream.usage.backlog.unread >= BURST && upstream.is_ready() && upstream.hearing.answers_probes() {
            effects.push(Effect::Probe(id));
        }
    }

    fn blame(&mut self, dead: UpstreamId, pending_strikes: Vec<PendingStrike>, now: Time, effects: &mut Vec<Effect>) {
        let mut stuck: BTreeMap<_, _> = pending_strikes.into_iter().map(|it| (it.request, it.on_trial)).collect();
        let waiting = self.sources_on(dead).filter(|(_, it)| it.awaits_first_token() && !it.struck);
        stuck.extend(waiting.map(|(request, source)| (request, source.on_trial)));
        let struck = blame::struck(stuck.into_iter().collect());
        for &request in &struck {
            self.change(request, now, effects, |route, cx| route.strike(dead, struck.len() == 1, cx));
        }
    }

    fn sources_on(&self, upstream: UpstreamId) -> impl Iterator<Item = (RequestId, &Attempt)> {
        let sources = self.routes.values().filter_map(|route| Some((route.id, route.source()?)));
        sources.filter(move |(_, source)| source.upstream == upstream)
    }
}
