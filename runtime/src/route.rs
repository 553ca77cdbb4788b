//! The gateway's policy: which upstream a request goes to, when it leaves, and when it is given up.
//!
//! Like `pod`, it takes an event and the time, and returns effects. It parses nothing and calls nothing. This file is the
//! life of one request, `moving` is its planned moves, and `router` is what requests have to share.

mod attempt;
mod backoff;
mod fleet;
mod moving;
mod router;
mod vocabulary;

use attempt::{Attempt, AttemptStage};
use fleet::{Fleet, Upstream, Witness};
use moving::{FailedMoves, Move};
pub use router::Router;
pub use vocabulary::*;

use crate::blame::Strikes;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum State {
    /// An upstream has been asked, and has not answered.
    Finding(Attempt),
    /// No upstream may be asked now.
    Held,
    Streaming(Attempt),
    /// It streams on from one upstream while another is made ready.
    Moving(Attempt, Box<Move>),
    Done,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Route {
    id: RequestId,
    state: State,
    arrival: Arrival,
    /// An upstream has taken it, so it may no longer be refused.
    committed: bool,
    /// It counts toward `max_held` from its first hold until it is committed.
    was_held: bool,
    /// The model that gave the tokens so far.
    model: Option<Model>,
    delivered: u64,
    attempts: AttemptId,
    client_paused: bool,
    /// When it left an upstream, until its next token.
    moved_at: Option<Time>,
    /// Upstreams that turned it down for a reason that cannot change until they restart, and when.
    refused_by: Vec<(UpstreamId, Time)>,
    trouble: Trouble,
    failed_moves: FailedMoves,
}

/// All that is held against a request. A token wipes it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
struct Trouble {
    strikes: Strikes,
    /// Each upstream is tried once in a round, and rounds are spaced by a back-off.
    tried: Vec<UpstreamId>,
    rounds: u32,
    retry_at: Time,
    stalls: u32,
    breaks: u32,
    /// The one to tell a new request if nobody takes it.
    refusal: Option<Refusal>,
    /// The time that it has spent with no upstream: before the present search, and when that began.
    waited: Time,
    searching_since: Time,
}

/// What a route may look at and do.
struct Context<'a> {
    now: Time,
    limits: &'a Limits,
    fleet: &'a mut Fleet,
    effects: &'a mut Vec<Effect>,
}

impl Route {
    fn hear(&mut self, attempt: AttemptId, news: News, cx: &mut Context) {
        match &self.state {
            State::Finding(asked) if asked.id == attempt => self.hear_answer(asked.clone(), news, cx),
            State::Streaming(source) | State::Moving(source, _) if source.id == attempt => self.hear_source(news, cx),
            State::Moving(_, planned) if planned.target.id == attempt => self.hear_target(news, cx),
            // It crossed a `Close` on the way.
            _ => {}
        }
    }

    fn hear_answer(&mut self, mut asked: Attempt, news: News, cx: &mut Context) {
        match news {
            News::Accepted(model) => {
                if !self.committed {
                    self.command(Command::Commit, cx);
                }
                asked.accept(model, cx.now);
                self.trouble.waited += cx.now - self.trouble.searching_since;
                (self.state, self.committed, self.trouble.refusal) = (State::Streaming(asked), true, None);
            }
            News::Finished => {
                cx.upstream(&asked).succeed();
                self.end(Ending::As(asked.id), cx);
            }
            News::Refused(Refusal::Invalid | Refusal::ServerError) if !self.committed => {
                self.end(Ending::As(asked.id), cx);
            }
            News::Refused(refusal) => {
                // Another may have room or, in the middle of an upgrade, the model that is asked for.
                if !self.committed && Some(refusal) > self.trouble.refusal {
                    self.trouble.refusal = Some(refusal);
                    self.command(Command::KeepRefusal(asked.id), cx);
                }
                self.command(Command::Close(asked.id), cx);
                self.note_refusal(asked.upstream, refusal, cx);
                self.find(cx);
            }
            News::Failed(cause) => self.lose_source(cause, cx),
            News::KeepAlive | News::Tokens(_) | News::Aborted => {}
        }
    }

    fn hear_source(&mut self, news: News, cx: &mut Context) {
        let Some(source) = self.source_mut() else { return };
        source.heard_at = cx.now;
        let ending = Ending::As(source.id);
        match news {
            News::Tokens(count) => self.take_tokens(count, cx),
            News::Finished | News::Aborted => self.end(ending, cx),
            News::Failed(cause) => self.lose_source(cause, cx),
            News::KeepAlive | News::Accepted(_) | News::Refused(_) => {}
        }
    }

    fn deliver(&mut self, count: u64, cx: &mut Context) {
        let Some(source) = self.source_mut() else { return };
        let (id, model, is_first) = (source.id, source.model.take(), source.stage != AttemptStage::Generating);
        source.generate(cx.now);
        let (now, upstream) = (cx.now, cx.upstream(source));
        (upstream.token_at, upstream.worked_at) = (Some(now), now);
        if is_first {
            upstream.succeed();
        }
        self.model = self.model.take().or(model);
        self.delivered += count;
        self.command(Command::Deliver(id), cx);
        if let Some(moved_at) = self.moved_at.take() {
            cx.effects.push(Effect::Paused(cx.now - moved_at));
        }
        self.trouble = Trouble::default();
    }

    /// The upstream that it was on, or was asking, has failed it.
    fn lose_source(&mut self, cause: Cause, cx: &mut Context) {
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

    fn note_refusal(&mut self, upstream: UpstreamId, refusal: Refusal, cx: &Context) {
        match refusal {
            Refusal::Full | Refusal::ServerError => self.trouble.tried.push(upstream),
            Refusal::Invalid | Refusal::OtherModel => {
                self.refused_by.retain(|(id, _)| *id != upstream && cx.fleet.contains_key(id));
                self.refused_by.push((upstream, cx.now));
            }
        }
    }

    /// Asks the next upstream of this round. When none is left, the request is refused or held.
    fn find(&mut self, cx: &mut Context) {
        self.state = State::Held;
        if self.has_waited_too_long(cx) {
            return self.end(Ending::NoUpstream, cx);
        }
        let may_ask = cx.now >= self.trouble.retry_at && !self.trouble.strikes.is_suspect();
        match self.choose(cx, |_| may_ask) {
            Some(upstream) => self.ask(upstream, cx),
            None if self.trouble.refusal.is_some() => self.end(Ending::Refused, cx),
            None if !self.trouble.tried.is_empty() => self.end_round(cx),
            None => {}
        }
    }

    fn end_round(&mut self, cx: &Context) {
        self.trouble.tried.clear();
        self.trouble.rounds += 1;
        self.trouble.retry_at = cx.now + backoff::delay(self.trouble.rounds, self.id);
    }

    /// The least full of the upstreams that may have this request and pass the test.
    fn choose(&self, cx: &Context, passes: impl Fn(&Upstream) -> bool) -> Option<UpstreamId> {
        let fit = cx.fleet.iter().filter(|(id, it)| passes(it) && it.is_open(cx.now) && self.may_use(**id, it));
        fit.min_by(|(_, a), (_, b)| a.fullness().total_cmp(&b.fullness())).map(|(id, _)| *id)
    }

    fn may_use(&self, id: UpstreamId, upstream: &Upstream) -> bool {
        let has_refused = self.refused_by.iter().any(|&(by, at)| by == id && at >= upstream.ready_since);
        let is_source = self.source().is_some_and(|source| source.upstream == id);
        let has_model = self.model.is_none() || self.model == upstream.model;
        has_model && !has_refused && !is_source && !self.trouble.tried.contains(&id)
    }

    fn ask(&mut self, upstream: UpstreamId, cx: &mut Context) {
        let attempt = self.open(upstream, Purpose::Answer(self.rank()), cx);
        self.state = State::Finding(Attempt { on_trial: self.trouble.strikes.is_suspect(), ..attempt });
    }

    fn open(&mut self, upstream: UpstreamId, purpose: Purpose, cx: &mut Context) -> Attempt {
        self.attempts += 1;
        self.command(Command::Open(self.attempts, upstream, purpose), cx);
        Attempt::new(self.attempts, upstream, cx.now)
    }

    /// Acts on the time that has passed.
    fn watch(&mut self, cx: &mut Context) {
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

    /// An upstream that goes on serving others took this request and broke it off. If it is a balancer, a pod behind it may
    /// have died unseen. That is weaker evidence than a death, so it takes twice as much.
    fn note_break(&mut self, cx: &mut Context) {
        self.trouble.breaks += 1;
        if self.trouble.breaks / 2 > cx.limits.max_moves {
            self.end(Ending::Poison(self.trouble.breaks), cx);
        }
    }

    /// The upstream died while this request made no progress on it.
    fn strike(&mut self, upstream: UpstreamId, alone: bool, cx: &mut Context) {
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

    fn set_client_paused(&mut self, paused: bool, cx: &Context) {
        self.client_paused = paused;
        if let Some(source) = self.source_mut() {
            source.restart_clocks(cx.now);
        }
    }

    fn end(&mut self, ending: Ending, cx: &mut Context) {
        self.state = State::Done;
        self.command(Command::End(ending), cx);
    }

    fn command(&self, command: Command, cx: &mut Context) {
        cx.effects.push(Effect::Request(self.id, command));
    }

    fn has_waited_too_long(&self, cx: &Context) -> bool {
        let waited = self.trouble.waited + (cx.now - self.trouble.searching_since);
        waited > cx.limits.hold_timeout && self.was_held
    }

    fn rank(&self) -> Rank {
        if self.committed { Rank::Begun } else { self.arrival.rank }
    }

    /// The attempt that its tokens come from, or are about to.
    fn source(&self) -> Option<&Attempt> {
        match &self.state {
            State::Finding(source) | State::Streaming(source) | State::Moving(source, _) => Some(source),
            State::Held | State::Done => None,
        }
    }

    fn source_mut(&mut self) -> Option<&mut Attempt> {
        match &mut self.state {
            State::Finding(source) | State::Streaming(source) | State::Moving(source, _) => Some(source),
            State::Held | State::Done => None,
        }
    }
}

impl Context<'_> {
    fn upstream(&mut self, attempt: &Attempt) -> &mut Upstream {
        self.fleet.get_mut(&attempt.upstream).expect("an upstream is kept while it has attempts")
    }

    fn fail(&mut self, attempt: &Attempt) {
        let upstream = self.fleet.get_mut(&attempt.upstream).expect("an upstream is kept while it has attempts");
        upstream.fail(attempt.upstream, self.now, self.effects);
    }
}

#[cfg(test)]
mod exploration;
#[cfg(test)]
mod tests;
#[cfg(test)]
mod world;
