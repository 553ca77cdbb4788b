//! The gateway's policy: which upstream a request goes to, when it leaves, and when it is given up.
//!
//! Like `pod`, it takes an event and the time, and returns effects. It parses nothing and calls nothing. This file
//! has the states of one request, and `finding`, `moving`, `racing`, `faults` and `hope` the ways between them. `router` has
//! what requests must share.

mod affinity;
mod attempt;
mod backoff;
mod faults;
mod finding;
mod fleet;
mod hearing;
mod hope;
mod moving;
mod own_time;
mod pacing;
mod racing;
mod response;
mod router;
mod standing;
mod vocabulary;

use affinity::Homes;
use attempt::{Attempt, AttemptStage, Signs};
use fleet::{Fleet, PendingStrike, Upstream};
use hope::Author;
use moving::{FailedMoves, Move};
pub use own_time::OwnTime;
pub use response::{AttemptSoFar, ResponseEnd};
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
    /// It stays on one upstream while another is made ready, or races that one.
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
    /// It is held only until an upstream has room for it, which counts toward no limit.
    is_queued: bool,
    author: Option<Author>,
    delivered: u64,
    attempts: AttemptId,
    client_paused: bool,
    /// When it left an upstream, until its next token.
    moved_at: Option<Time>,
    /// Upstreams that turned it down for a reason that cannot change until they restart, and when.
    refused_by: Vec<(UpstreamId, Refusal, Time)>,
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
    /// Races in which the other upstream died, hung or could not go on.
    lost_races: u32,
    breaks: u32,
    refusals_in_pools: u32,
    /// Errors from upstreams that could serve others.
    faults: u32,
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
    homes: &'a Homes,
    effects: &'a mut Vec<Effect>,
}

impl Route {
    fn hear(&mut self, attempt: AttemptId, news: News, cx: &mut Context) {
        match &self.state {
            State::Finding(asked) if asked.id == attempt => self.hear_answer(asked.clone(), news, cx),
            State::Moving(asked, _) if asked.id == attempt && asked.stage == AttemptStage::Sent => match news {
                News::Failed(cause) => self.lose_source(cause, cx),
                News::KeepAlive => {}
                // It has answered after all.
                _ => {
                    self.call_off_move(cx);
                    self.hear(attempt, news, cx);
                }
            },
            State::Streaming(source) | State::Moving(source, _) if source.id == attempt => self.hear_source(news, cx),
            State::Moving(_, planned) if planned.target.id == attempt => self.hear_target(news, cx),
            // It crossed a `Close` on the way.
            _ => {}
        }
    }

    fn open_attempts(&self) -> impl Iterator<Item = &Attempt> {
        let target = if let State::Moving(_, planned) = &self.state { Some(&planned.target) } else { None };
        self.source().into_iter().chain(target)
    }

    /// Makes this attempt the only one.
    fn go_on_with(&mut self, attempt: Attempt, cx: &mut Context) {
        if attempt.stage == AttemptStage::Sent {
            self.state = State::Finding(attempt);
            return;
        }
        if !self.committed {
            self.command(Command::Commit, cx);
        }
        (self.state, self.committed, self.trouble.refusal) = (State::Streaming(attempt), true, None);
    }

    fn hear_answer(&mut self, mut asked: Attempt, news: News, cx: &mut Context) {
        match news {
            News::Accepted(model) => {
                asked.accept(model, cx.now);
                self.trouble.waited += cx.now - self.trouble.searching_since;
                self.go_on_with(asked, cx);
            }
            News::Finished => {
                cx.upstream(&asked).succeed();
                self.end(Conclusion::As(asked.id), cx);
            }
            News::Refused(_) if self.arrival.kind == CallKind::Once => self.end(Conclusion::As(asked.id), cx),
            News::Refused(fault @ (Refusal::Faulty | Refusal::Diverged)) => self.note_fault(fault, cx),
            News::Refused(Refusal::Invalid | Refusal::ServerError) if !self.committed => {
                self.end(Conclusion::As(asked.id), cx);
            }
            News::Refused(refusal) => {
                // A name that is known is worth waiting for, whatever one that only might have had it says.
                let was_a_guess = refusal == Refusal::OtherModel
                    && self.arrival.name.is_some()
                    && cx.upstream(&asked).tells_no_names();
                let was_a_guess = was_a_guess || self.may_be_one_pods(asked.upstream, refusal, cx);
                // Another may have room or, in the middle of an upgrade, the model that is asked for.
                if !self.committed && !was_a_guess && Some(refusal) > self.trouble.refusal {
                    self.trouble.refusal = Some(refusal);
                    self.command(Command::KeepRefusal(asked.id), cx);
                }
                self.command(Command::Close(asked.id), cx);
                self.note_refusal(asked.upstream, refusal, cx);
                self.find(cx);
            }
            News::Failed(cause) => self.lose_source(cause, cx),
            News::CatchingUp => self.note_work(cx),
            News::KeepAlive => {
                asked.hear(cx.now);
                self.state = State::Finding(asked);
            }
            News::Tokens(_) | News::Flowed(_) | News::Aborted => {}
        }
    }

    fn hear_source(&mut self, news: News, cx: &mut Context) {
        let Some(source) = self.source_mut() else { return };
        source.heard_at = cx.now;
        let ending = Conclusion::As(source.id);
        match news {
            News::Tokens(count) => self.take_tokens(count, cx),
            News::Flowed(count) => self.note_tokens(count, cx),
            News::CatchingUp => self.note_work(cx),
            News::Finished | News::Aborted => self.end(ending, cx),
            News::Refused(fault @ (Refusal::Faulty | Refusal::Diverged)) => self.note_fault(fault, cx),
            News::Failed(cause) => self.lose_source(cause, cx),
            News::KeepAlive | News::Accepted(_) | News::Refused(_) => {}
        }
    }

    /// It is no stall, and yet no progress: a request that kills its upstream during a replay is still blamed.
    fn note_work(&mut self, cx: &mut Context) {
        if let Some(source) = self.source_mut() {
            cx.upstream(source).recovered += source.backlog.recovering;
            source.catch_up(cx.now);
            cx.upstream(source).worked_at = cx.now;
            cx.upstream(source).succeed();
        }
    }

    fn deliver(&mut self, count: u64, cx: &mut Context) {
        let Some(id) = self.source().map(|source| source.id) else { return };
        self.note_tokens(count, cx);
        self.command(Command::Deliver(id), cx);
        // No way out of this state lacks a command, so no token need wait for the router until then.
        if let State::Streaming(_) = self.state {
            self.command(Command::Flow(id), cx);
        }
    }

    fn note_tokens(&mut self, count: u64, cx: &mut Context) {
        let generates = self.arrival.kind == CallKind::Resumable;
        let Some(source) = self.source_mut() else { return };
        // Another engine may be streaming an answer that the client gets whole. It can then stall and move as any other.
        source.signs.tokens |= generates;
        let (model, is_first) = (source.model.take(), source.stage != AttemptStage::Generating);
        let (now, upstream) = (cx.now, cx.upstream(source));
        upstream.recovered += source.backlog.recovering;
        source.generate(now);
        (upstream.token_at, upstream.worked_at) = (Some(now), now);
        if is_first {
            upstream.succeed();
        }
        let author = |model| Author { model, names: upstream.names.clone(), tokenizer: upstream.tokenizer };
        self.author = self.author.take().or_else(|| model.map(author));
        self.delivered += count;
        if let Some(moved_at) = self.moved_at.take() {
            cx.effects.push(Effect::Paused(cx.now - moved_at));
        }
        self.trouble = Trouble::default();
    }

    fn set_client_paused(&mut self, paused: bool, cx: &Context) {
        self.client_paused = paused;
        if let Some(source) = self.source_mut() {
            source.restart_clocks(cx.now);
        }
    }

    fn end(&mut self, ending: Conclusion, cx: &mut Context) {
        self.state = State::Done;
        self.command(Command::End(ending), cx);
    }

    fn command(&self, command: Command, cx: &mut Context) {
        cx.effects.push(Effect::Request(self.id, command));
    }

    /// Whether it may be sent again, though an upstream may have begun on it.
    fn may_repeat(&self) -> bool {
        match self.arrival.kind {
            CallKind::Resumable => true,
            CallKind::Repeatable => !self.committed,
            CallKind::Once => false,
        }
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
