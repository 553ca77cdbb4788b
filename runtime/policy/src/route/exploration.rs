//! stateright drives the real `Router` with tokens, faults, probes, late commands and timeouts in every order.

use stateright::{Checker, HasDiscoveries, Model, Property};

use super::{
    world::{NATIVE, Server, World},
    *,
};

const LIMITS: Limits = Limits {
    hold_timeout: Time::from_secs(8),
    silence_timeout: Time::from_secs(3),
    token_timeout: Time::from_secs(1),
    max_held: 1,
    max_moves: 1,
    moves_at_once: 1,
    max_moving: 2,
    trial_patience: Time::from_secs(3),
    continues_on_new_weights: false,
};
const SERVERS: usize = 2;
const LENGTH: u64 = 2;
/// Past every back-off, wave and timeout but the hold timeout, which two of them pass.
const WAIT: Time = Time::from_secs(5);

/// How much may happen in one run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Allowance {
    requests: usize,
    /// What a server may turn into, and how often in all.
    kinds: &'static [Server],
    faults: u8,
    garbles: u8,
    waits: u8,
    pauses: u8,
    max_moves: u32,
    /// Whether a relay may read on before it has seen its latest commands.
    late_commands: bool,
    capabilities: Capabilities,
}

#[derive(Clone, Debug, PartialEq)]
enum Action {
    Arrive,
    CarryOut(usize),
    Hear(usize, AttemptId, News),
    Set(usize, Server),
    Probe(usize),
    Wait,
    SetPaused(usize, bool),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Run {
    world: World,
    left: Allowance,
    /// For each request and server: it has refused for good, and has not changed since.
    refused: [[bool; SERVERS]; 2],
    asked_in_vain: bool,
    gave_up_too_soon: bool,
    /// When each server last showed the router that it is alive.
    signs: [Time; SERVERS],
    /// What must not happen to a request whose server is only slow.
    was_left_unproved: bool,
    was_restarted: bool,
    was_given_up: bool,
}

impl Run {
    fn act(&mut self, action: Action) {
        let queued: Vec<_> = self.world.relays.iter().map(|relay| relay.inbox.len()).collect();
        // The call that each request had first, of those that its server has taken.
        let oldest = |relay: &world::Relay| relay.calls.first().filter(|it| it.accepted).map(|it| (it.id, it.server));
        let sources: Vec<_> = self.world.relays.iter().map(oldest).collect();
        match action {
            Action::Arrive => _ = self.world.arrive(),
            Action::CarryOut(id) => return self.world.carry_out(id),
            Action::Hear(id, attempt, news) => {
                let call = self.world.relays[id].calls.iter().find(|call| call.id == attempt).expect("it is open");
                let is_closed = self.world.relays[id].inbox.contains(&Command::Close(attempt));
                self.refused[id][call.server] |= news == News::Refused(Refusal::Invalid) && !is_closed;
                self.left.garbles -= u8::from(news == News::Failed(Cause::Garbled));
                if !matches!(news, News::Failed(_)) {
                    self.signs[call.server] = self.world.now;
                }
                self.world.hear(id, attempt, news);
            }
            Action::Set(server, to) => {
                self.left.faults -= u8::from(to != Server::Serving);
                self.refused.iter_mut().for_each(|by| by[server] = false);
                self.world.set(server, to);
            }
            Action::Probe(server) => {
                if matches!(self.world.servers[server], Server::Serving | Server::Paused) {
                    self.signs[server] = self.world.now;
                }
                let ready = self.world.router.ready_upstreams();
                self.world.probe(server);
                // For all that the router knows, it has restarted.
                let is_back = self.world.router.ready_upstreams() > ready;
                self.refused.iter_mut().for_each(|by| by[server] &= !is_back);
            }
            Action::Wait => {
                self.left.waits -= 1;
                self.world.wait(WAIT);
            }
            Action::SetPaused(id, paused) => {
                self.left.pauses -= u8::from(paused);
                self.world.set_paused(id, paused);
            }
        }
        for (id, relay) in self.world.relays.iter().enumerate() {
            for command in relay.inbox.iter().skip(queued.get(id).copied().unwrap_or(0)) {
                match *command {
                    Command::Open(_, server, _) => self.asked_in_vain |= self.refused[id][server as usize],
                    Command::End(Conclusion::Poison(_)) => {
                        self.gave_up_too_soon |= relay.asked_since <= self.left.max_moves
                    }
                    Command::End(Conclusion::NoUpstream) => {
                        self.gave_up_too_soon |= self.world.now <= relay.progress_at + LIMITS.hold_timeout;
                    }
                    _ => {}
                }
                let Some((source, server)) = sources.get(id).copied().flatten() else { continue };
                let is_quiet_for = |time| self.world.now >= self.signs[server] + time;
                let is_overdue = self.world.now >= relay.progress_at + LIMITS.token_timeout;
                let is_proved = |it: &Command| matches!(it, Command::Deliver(_) | Command::End(Conclusion::As(_)));
                match *command {
                    Command::Close(closed) if closed == source => {
                        self.was_left_unproved |= !relay.inbox.iter().any(is_proved)
                    }
                    Command::Open(..) => self.was_restarted |= !is_quiet_for(LIMITS.silence_timeout) && !is_overdue,
                    Command::End(Conclusion::As(_)) => {}
                    Command::End(_) => self.was_given_up |= self.world.now < relay.progress_at + LIMITS.hold_timeout,
                    _ => {}
                }
            }
        }
    }

    /// Stronger than "eventually": it ends even if no server ever gets better, and leaves nothing in the tables.
    fn ends_unaided(&self) -> bool {
        let mut world = self.world.clone();
        // A pause has no limit: its operator ends it.
        world.servers.iter_mut().filter(|it| **it == Server::Paused).for_each(|it| *it = Server::Serving);
        (0..world.relays.len()).for_each(|id| world.set_paused(id, false));
        for _ in 0..60 {
            if world.is_over() {
                return world.router.is_empty();
            }
            world.read(|_, _, _| true);
            world.read(|_, _, _| true);
            world.step(Time::from_millis(2500));
        }
        false
    }

    fn has(&self, test: impl Fn(&world::Relay) -> bool) -> bool {
        self.world.relays.iter().any(test)
    }
}

impl Model for Allowance {
    type State = Run;
    type Action = Action;

    fn init_states(&self) -> Vec<Run> {
        let mut world = World::new(Limits { max_moves: self.max_moves, ..LIMITS }, SERVERS, LENGTH);
        world.capabilities = self.capabilities;
        (0..SERVERS).for_each(|server| world.probe(server));
        vec![Run {
            world,
            left: *self,
            refused: Default::default(),
            asked_in_vain: false,
            gave_up_too_soon: false,
            signs: Default::default(),
            was_left_unproved: false,
            was_restarted: false,
            was_given_up: false,
        }]
    }

    fn actions(&self, Run { world, left, .. }: &Run, actions: &mut Vec<Action>) {
        if world.relays.len() < self.requests {
            actions.push(Action::Arrive);
        } else if world.is_over() {
            return;
        }
        for (id, relay) in world.relays.iter().enumerate().filter(|(_, relay)| relay.ending.is_none()) {
            actions.extend((!relay.inbox.is_empty()).then_some(Action::CarryOut(id)));
            for call in &relay.calls {
                let Some(news) = world.next_news(id, call) else { continue };
                actions.push(Action::Hear(id, call.id, news));
                actions.extend((left.garbles > 0).then_some(Action::Hear(id, call.id, News::Failed(Cause::Garbled))));
            }
            actions.extend((relay.paused || left.pauses > 0).then_some(Action::SetPaused(id, !relay.paused)));
        }
        for (server, &state) in world.servers.iter().enumerate() {
            actions.push(Action::Probe(server));
            let faults = self.kinds.iter().filter(|_| left.faults > 0);
            let changes = faults.chain([&Server::Serving]).filter(|to| **to != state);
            actions.extend(changes.map(|&to| Action::Set(server, to)));
        }
        actions.extend((left.waits > 0).then_some(Action::Wait));
    }

    fn next_state(&self, run: &Run, action: Action) -> Option<Run> {
        let mut next = run.clone();
        next.act(action);
        if !self.late_commands {
            (0..next.world.relays.len()).for_each(|id| next.world.carry_out(id));
        }
        Some(next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        let mut properties = vec![
            Property::always("nothing is delivered twice or skipped", |_, run: &Run| {
                let is_right = |relay: &world::Relay| {
                    let count = if relay.whole { LENGTH } else { relay.client.len() as u64 };
                    relay.client.iter().copied().eq(0..count)
                };
                run.world.relays.iter().all(is_right)
            }),
            Property::always("every request ends", |_, run: &Run| run.ends_unaided()),
            Property::always("a request that makes progress is never given up", |_, run: &Run| !run.gave_up_too_soon),
            // At one instant, each server gets at most a warm-up and a call for each state that it has been in.
            Property::always("retries are bounded", |allowance: &Self, run: &Run| {
                let most = 2 * (SERVERS as u32 + u32::from(allowance.faults));
                !run.asked_in_vain && !run.has(|relay| relay.called_now > most)
            }),
            Property::sometimes("an answer moves and ends whole", |_, run: &Run| {
                run.has(|relay| relay.whole && !relay.moves.is_empty())
            }),
        ];
        if self.kinds == SLOWNESS {
            properties.extend([
                Property::always("a slow server is left only for a token", |_, run: &Run| !run.was_left_unproved),
                Property::always("nothing starts again while its server works", |_, run: &Run| !run.was_restarted),
                Property::always("nothing is given up while its server works", |_, run: &Run| !run.was_given_up),
                Property::always("slowness is no strike", |_, run: &Run| !run.world.router.has_strikes()),
            ]);
        }
        if self.kinds == DEATHS {
            properties.push(Property::sometimes("poison is found", |_, run: &Run| {
                run.has(|relay| matches!(relay.ending, Some(Conclusion::Poison(_))))
            }));
        }
        properties
    }
}

const DEATHS: &[Server] = &[Server::Dead];
const LEAVINGS: &[Server] = &[Server::Draining, Server::NoWorker, Server::Wedged, Server::Dead];
const SLOWNESS: &[Server] = &[Server::Late, Server::Deaf, Server::Finishing, Server::Paused];
const REFUSALS: &[Server] =
    &[Server::Closing, Server::Refusing(Refusal::Full), Server::Refusing(Refusal::Invalid), Server::Draining];

fn explore(allowance: Allowance) {
    // Retries with no bound would give states with no end.
    let checker = allowance.checker().finish_when(HasDiscoveries::AnyFailures).threads(2).spawn_dfs().join();
    println!("{allowance:?}: {} states", checker.unique_state_count());
    checker.assert_properties();
}

const USUAL: Allowance = Allowance {
    requests: 1,
    kinds: LEAVINGS,
    faults: 2,
    garbles: 0,
    waits: 1,
    pauses: 0,
    max_moves: 1,
    late_commands: true,
    capabilities: NATIVE,
};

#[test]
fn a_request_keeps_every_promise_through_planned_moves() {
    explore(USUAL);
}

#[test]
fn it_keeps_them_with_a_client_that_pauses_and_a_garbled_stream() {
    explore(Allowance { faults: 1, garbles: 1, pauses: 1, ..USUAL });
}

#[test]
fn it_keeps_them_through_enough_deaths_to_be_taken_for_poison() {
    explore(Allowance { kinds: DEATHS, faults: 3, late_commands: false, ..USUAL });
}

#[test]
fn it_keeps_them_on_trial() {
    explore(Allowance { kinds: DEATHS, faults: 3, max_moves: 2, late_commands: false, ..USUAL });
}

#[test]
fn it_keeps_them_with_servers_that_look_well_and_refuse() {
    explore(Allowance { kinds: REFUSALS, garbles: 1, ..USUAL });
}

#[test]
fn two_requests_keep_them_together() {
    explore(Allowance { requests: 2, faults: 1, late_commands: false, ..USUAL });
}

#[test]
fn a_request_keeps_them_on_another_engine() {
    explore(Allowance { capabilities: Capabilities::default(), ..USUAL });
}

#[test]
fn slow_servers_cost_a_request_nothing() {
    explore(Allowance { kinds: SLOWNESS, late_commands: false, capabilities: Capabilities::default(), ..USUAL });
}

#[test]
fn nor_do_our_own_when_they_are_slow() {
    explore(Allowance { kinds: SLOWNESS, faults: 1, waits: 2, late_commands: false, ..USUAL });
}
