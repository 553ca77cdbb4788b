//! Relays and upstreams around the real `Router`, for tests. They know only what its commands told them.

use std::collections::VecDeque;

use super::*;

/// Our own engine's.
pub const NATIVE: Capabilities =
    Capabilities { is_supervised: true, owns_tokens: true, tells_capacity: true, is_pool: false };

pub const STREAM: Arrival = Arrival {
    streamed: true,
    may_start_over: false,
    rank: Rank::New,
    owner: 0,
    kind: CallKind::Resumable,
    name: None,
    conversation: None,
    bytes: 0,
    need: Need::Model,
};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct World {
    pub router: Router,
    pub now: Time,
    pub servers: Vec<Server>,
    pub relays: Vec<Relay>,
    /// How many tokens an answer has.
    pub length: u64,
    /// What each server reports.
    pub capacity: usize,
    pub steps: u64,
    pub hides_tokens: bool,
    pub capabilities: Capabilities,
    /// Of each server's model and adapters, if they say.
    pub names: Vec<Vec<Key>>,
    /// The servers from this one on have new weights.
    pub new_from: usize,
}

/// What an upstream truly does, whatever the router believes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Server {
    Serving,
    Draining,
    NoWorker,
    Dead,
    /// It works, and is late for each probe.
    Late,
    /// It answers nothing for now.
    Deaf,
    /// It has closed its port, and finishes what it has taken.
    Finishing,
    Paused,
    /// The rest pass their probes. This one sends only keep-alives.
    Wedged,
    /// It closes each new connection at once.
    Closing,
    Refusing(Refusal),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Relay {
    pub inbox: VecDeque<Command>,
    pub calls: Vec<Call>,
    /// The place in the answer of each token that the client has.
    pub client: Vec<u64>,
    pub ending: Option<Conclusion>,
    /// The client was told that its answer is whole.
    pub whole: bool,
    pub paused: bool,
    /// The attempt that may flow, and the one whose tokens the router has yet to hear of.
    flowing: Option<AttemptId>,
    flowed: Option<(AttemptId, u64)>,
    pub moves: Vec<Cause>,
    /// When the router last passed a token on, how many upstreams it has asked to answer since, and how many it has
    /// called at the present instant.
    pub progress_at: Time,
    pub asked_since: u32,
    pub called_now: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Call {
    pub id: AttemptId,
    pub server: usize,
    pub purpose: Purpose,
    /// The place of the next token that the server will send.
    next: u64,
    pub accepted: bool,
    pub has_delivered: bool,
    /// Its server has died since it was made.
    broken: bool,
    /// What the router has yet to decide on.
    pending: Option<News>,
}

impl World {
    pub fn new(limits: Limits, servers: usize, length: u64) -> Self {
        let mut world = Self {
            router: Router::new(limits),
            now: Time::ZERO,
            servers: Vec::new(),
            relays: Vec::new(),
            length,
            capacity: 256,
            steps: 0,
            hides_tokens: false,
            capabilities: NATIVE,
            names: Vec::new(),
            new_from: usize::MAX,
        };
        (0..servers).for_each(|_| _ = world.add(Server::Serving));
        world
    }

    pub fn feed(&mut self, event: Event) {
        if self.router.needs_flows_before(&event) {
            (0..self.relays.len()).for_each(|id| self.tell_of_flow(id));
        }
        for effect in self.router.handle(event, self.now) {
            let Effect::Request(id, command) = effect else { continue };
            let relay = &mut self.relays[id as usize];
            match command {
                Command::Deliver(_) => (relay.progress_at, relay.asked_since, relay.called_now) = (self.now, 0, 0),
                Command::Open(_, _, purpose) => {
                    relay.asked_since += u32::from(purpose != Purpose::WarmUp);
                    relay.called_now += 1;
                }
                _ => {}
            }
            relay.inbox.push_back(command);
        }
    }

    pub fn arrive(&mut self) -> usize {
        self.arrive_as(STREAM)
    }

    pub fn arrive_as(&mut self, arrival: Arrival) -> usize {
        self.relays.push(Relay { progress_at: self.now, ..Relay::default() });
        let id = self.relays.len() - 1;
        self.feed(Event::Arrive(id as RequestId, arrival));
        id
    }

    pub fn set(&mut self, server: usize, to: Server) {
        self.servers[server] = to;
        for call in self.relays.iter_mut().flat_map(|relay| &mut relay.calls) {
            call.broken |= call.server == server && to == Server::Dead;
        }
    }

    pub fn probe(&mut self, server: usize) {
        let probe = match self.servers[server] {
            Server::Draining => Probe::Leaving,
            Server::NoWorker => Probe::NoWorker,
            Server::Dead | Server::Finishing => Probe::Unreachable,
            Server::Late | Server::Deaf => Probe::Late,
            Server::Paused => Probe::Paused,
            _ => Probe::Ready {
                model: self.model_of(server),
                names: self.names.get(server).cloned().unwrap_or_default().into(),
                load: 0,
                capacity: self.capacity,
                steps: self.steps,
                capabilities: self.capabilities,
                rung: super::Rung::Output,
                hides_tokens: self.hides_tokens,
            },
        };
        self.feed(Event::Probed(server as UpstreamId, probe));
    }

    fn model_of(&self, server: usize) -> Model {
        if server < self.new_from { "model" } else { "successor" }.into()
    }

    /// Lists one more, and returns its number.
    pub fn add(&mut self, state: Server) -> usize {
        let server = self.servers.len();
        self.servers.push(state);
        self.feed(Event::Listed(server as UpstreamId, lastword_protocol::mix(server as Key)));
        self.probe(server);
        server
    }

    pub fn wait(&mut self, time: Time) {
        self.now += time;
        self.relays.iter_mut().for_each(|relay| relay.called_now = 0);
        self.feed(Event::Tick);
    }

    fn tell_of_flow(&mut self, id: usize) {
        if let Some((attempt, count)) = self.relays[id].flowed.take() {
            self.feed(Event::Attempt(id as RequestId, attempt, News::Flowed(count)));
        }
    }

    pub fn set_paused(&mut self, id: usize, paused: bool) {
        self.relays[id].paused = paused;
        self.tell_of_flow(id);
        self.feed(if paused { Event::ClientPaused(id as RequestId) } else { Event::ClientResumed(id as RequestId) });
    }

    pub fn carry_out(&mut self, id: usize) {
        let relay = &mut self.relays[id];
        while let Some(command) = relay.inbox.pop_front() {
            relay.flowing = None;
            match command {
                Command::Flow(id) => relay.flowing = Some(id),
                Command::Open(id, server, purpose) => relay.calls.push(Call {
                    id,
                    server: server as usize,
                    purpose,
                    next: relay.client.len() as u64,
                    accepted: false,
                    has_delivered: false,
                    broken: false,
                    pending: None,
                }),
                Command::Close(id) => relay.calls.retain(|call| call.id != id),
                Command::Deliver(id) => {
                    let call = relay.calls.iter_mut().find(|call| call.id == id).expect("it is open");
                    let Some(News::Tokens(count)) = call.pending.take() else { panic!("it has no tokens") };
                    relay.client.extend(call.next - count..call.next);
                    call.has_delivered = true;
                }
                Command::NoteMove(cause) => relay.moves.push(cause),
                Command::StartOver => relay.client.clear(),
                Command::Commit | Command::KeepRefusal(_) | Command::AllowNewWeights => {}
                Command::End(ending) => {
                    let is_last =
                        |call: &Call| ending == Conclusion::As(call.id) && call.pending == Some(News::Finished);
                    (relay.ending, relay.whole) = (Some(ending), relay.calls.iter().any(is_last));
                    relay.calls.clear();
                }
            }
        }
    }

    /// What the relay would read next on this call, if it is reading it.
    pub fn next_news(&self, id: usize, call: &Call) -> Option<News> {
        Some(match (self.servers[call.server], call.accepted) {
            _ if call.pending.is_some() || (self.relays[id].paused && call.has_delivered) => return None,
            _ if call.broken => News::Failed(Cause::Lost),
            (Server::Deaf, _) | (Server::Paused, true) => return None,
            (Server::Dead, _) | (Server::Finishing, false) => News::Failed(Cause::Refused),
            (Server::Closing, false) => News::Failed(Cause::Lost),
            (Server::Refusing(refusal), false) => News::Refused(refusal),
            (_, false) => News::Accepted(Some(self.model_of(call.server))),
            (Server::NoWorker | Server::Wedged, true) => News::KeepAlive,
            _ if call.purpose == Purpose::WarmUp || call.next >= self.length => News::Finished,
            _ => News::Tokens(1),
        })
    }

    pub fn hear(&mut self, id: usize, attempt: AttemptId, news: News) {
        let relay = &mut self.relays[id];
        let call = relay.calls.iter_mut().find(|call| call.id == attempt).expect("it is open");
        match news {
            News::Tokens(count) if relay.flowing == Some(attempt) => {
                relay.client.extend(call.next..call.next + count);
                call.next += count;
                relay.flowed.get_or_insert((attempt, 0)).1 += count;
                return (relay.progress_at, relay.asked_since, relay.called_now) = (self.now, 0, 0);
            }
            News::Accepted(_) => call.accepted = true,
            News::KeepAlive => {}
            News::Tokens(count) => (call.next, call.pending) = (call.next + count, Some(news.clone())),
            _ => call.pending = Some(news.clone()),
        }
        self.tell_of_flow(id);
        self.feed(Event::Attempt(id as RequestId, attempt, news));
    }

    /// Each relay carries out its commands and reads once from each call that the test lets through.
    pub fn read(&mut self, mut passes: impl FnMut(usize, &Call, &News) -> bool) {
        for id in 0..self.relays.len() {
            self.carry_out(id);
            for call in self.relays[id].calls.clone() {
                if let Some(news) = self.next_news(id, &call).filter(|news| passes(id, &call, news)) {
                    self.hear(id, call.id, news);
                }
            }
            self.carry_out(id);
        }
    }

    /// Everything that can happen in this time does, once.
    pub fn step(&mut self, time: Time) {
        self.read(|_, _, _| true);
        (0..self.servers.len()).for_each(|server| self.probe(server));
        self.wait(time);
    }

    pub fn is_over(&self) -> bool {
        self.relays.iter().all(|relay| relay.ending.is_some())
    }
}
