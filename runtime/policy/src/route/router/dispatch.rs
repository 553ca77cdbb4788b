//! The order in which requests that wait, for an upstream or for a move, are given what has become free.

use std::{collections::VecDeque, ops::Bound};

use super::{Router, Turn};
use crate::{
    blame::{self, Strikes},
    fair,
    route::{Effect, Need, Route, State, Time, backoff},
};

impl Router {
    /// Gives upstreams to those that wait for one, in the same order as a pod gives places.
    pub(super) fn dispatch(&mut self, most_misses: usize, now: Time, effects: &mut Vec<Effect>) {
        self.start_trials(now, effects);
        self.start_held(Turn::Begun, most_misses, now, effects);
        self.start_moves(most_misses, now, effects);
        self.start_held(Turn::New, most_misses, now, effects);
        self.dispatch_due = false;
    }

    fn start_held(&mut self, turn: Turn, mut misses_left: usize, now: Time, effects: &mut Vec<Effect>) {
        // Each owner, with how far its line has been looked through.
        let mut lines: VecDeque<_> = self.owners.order(&self.held, turn).into_iter().map(|owner| (owner, 0)).collect();
        while let Some((owner, from)) = lines.pop_front() {
            let Some(id) = fair::first_in(&self.held, turn, owner, from) else { continue };
            if misses_left == 0 || !self.fleet.values().any(|it| it.is_open_to(Need::Server, now) && it.has_room()) {
                return;
            }
            if now >= self.routes[&id].trouble.retry_at {
                self.change(id, now, effects, Route::find);
            }
            if self.held.contains(&(turn, owner, id)) {
                misses_left -= 1;
            } else {
                self.owners.note(owner);
            }
            lines.push_back((owner, id + 1));
        }
    }

    fn start_trials(&mut self, now: Time, effects: &mut Vec<Effect>) {
        let suspects = self.held.range(..(Turn::Begun, 0, 0)).map(|(.., id)| *id);
        let suspects: Vec<_> = suspects.filter(|id| now >= self.routes[id].trouble.retry_at).collect();
        if suspects.is_empty() {
            return;
        }
        // The emptiest first, since a death there disturbs the fewest.
        let mut open: Vec<_> = self.fleet.iter().filter(|(_, it)| it.is_open(now)).map(|(id, _)| *id).collect();
        open.sort_by(|a, b| self.fleet[a].fullness().total_cmp(&self.fleet[b].fullness()));
        for id in open {
            let (upstream, waiting) = (&self.fleet[&id], suspects.iter().filter_map(|id| self.routes.get(id)));
            let fit = waiting.filter(|route| route.state == State::Held && route.may_use(id, upstream));
            let fit = fit.map(|route| (route.id, route.trouble.strikes));
            // Another gateway may be about to try the real poison here, and cannot tell us.
            let start =
                |strikes: &Strikes| strikes.trial_from(upstream.ready_since) + backoff::spread(id, strikes.count());
            for suspect in blame::next_group(fit.filter(|(_, strikes)| now >= start(strikes))) {
                self.change(suspect, now, effects, |route, cx| route.ask(id, cx));
            }
        }
    }

    fn start_moves(&mut self, mut misses_left: usize, now: Time, effects: &mut Vec<Effect>) {
        let mut last = Bound::Unbounded;
        while let Some(&(pace, id)) = self.leaving.range((last, Bound::Unbounded)).next() {
            let has_room =
                self.fleet.values().any(|it| it.is_open(now) && it.has_room() && pace.allows(it, &self.limits));
            if misses_left == 0 || !has_room || self.moving >= self.limits.max_moving {
                return;
            }
            self.change(id, now, effects, |route, cx| {
                route.try_to_move(cx);
                misses_left -=
                    usize::from(!matches!(route.state, State::Moving(..)) && route.reason_to_move(cx).is_some());
            });
            last = Bound::Excluded((pace, id));
        }
    }
}
