//! What the router is told, and what it asks for.

use std::sync::Arc;

use strum::{EnumString, IntoStaticStr, VariantArray};

pub use crate::pod::{Owner, Rank, RequestId, Time};

pub type UpstreamId = u64;
/// Counts a request's attempts. News comes with it, which is how that of an abandoned attempt is told apart.
pub type AttemptId = u32;
/// A model's fingerprint.
pub type Model = Arc<str>;
/// A hash that is the same in every gateway: of a model's name, of a conversation or of an address.
pub type Key = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Limits {
    pub hold_timeout: Time,
    pub silence_timeout: Time,
    pub token_timeout: Time,
    pub max_held: usize,
    pub max_moves: u32,
    /// For each upstream that receives them.
    pub moves_at_once: usize,
    /// In all. Each takes a second connection.
    pub max_moving: usize,
    /// How long an upstream whose trial has not ended gets no request, even if there is no other.
    pub trial_patience: Time,
    /// A begun answer whose model is gone may go on with its successor, if that has the same tokenizer.
    pub continues_on_new_weights: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Event {
    Tick,
    /// With its address.
    Listed(UpstreamId, Key),
    /// It counts as leaving, and is forgotten once it has no request.
    Unlisted(UpstreamId),
    /// Whether it counts as leaving, whatever its probes say.
    Cordoned(UpstreamId, bool),
    /// The same, by its operator's word.
    TakenOut(UpstreamId, bool),
    /// Upstreams of one cohort were made from one template, as the pods of a ReplicaSet are.
    InCohort(UpstreamId, Key),
    Probed(UpstreamId, Probe),
    /// With a digest of its tokenizer, if that is known.
    Judged(UpstreamId, Fitness, Option<Key>),
    Arrive(RequestId, Arrival),
    Attempt(RequestId, AttemptId, News),
    /// The relay has stopped reading, until its client catches up.
    ClientPaused(RequestId),
    ClientResumed(RequestId),
    /// The client has hung up, or the gateway's own deadline has come.
    Left(RequestId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Arrival {
    /// Whether somebody sees each token as it comes, and so would see a pause.
    pub streamed: bool,
    /// Its client gets nothing before the end.
    pub may_start_over: bool,
    pub rank: Rank,
    pub owner: Owner,
    pub kind: CallKind,
    /// The model that it asks for, if some upstream is known to have it or to have had it. With none, each is asked.
    pub name: Option<Key>,
    pub conversation: Option<Key>,
    /// Of its body.
    pub bytes: usize,
    pub need: Need,
}

/// What a call needs of an upstream that may be paused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Need {
    Model,
    /// A paused upstream will do, if there is no other.
    Server,
    /// It ends a pause.
    Sleeper,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CallKind {
    /// An answer that can go on elsewhere.
    Resumable,
    /// It is passed on as it is, and may be sent again until its response begins.
    Repeatable,
    /// It is passed on as it is, and may change something, so it must not reach two upstreams.
    Once,
}

/// What an upstream can do, and so what its silence means. The default is that of a bare engine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Capabilities {
    /// It speaks the resume protocol, sends keep-alives in generations, and finds its own hangs.
    pub is_supervised: bool,
    /// It shows each token as it is made, also of an answer that is not streamed, and goes on from any with no replay.
    pub owns_tokens: bool,
    /// It says how many sequences it runs at once.
    pub tells_capacity: bool,
    /// It is a router. What one call finds there says nothing of the next, which may reach another pod.
    pub is_pool: bool,
}

/// How well an upstream goes on with a begun answer, from the worst.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Rung {
    /// It generates the answer again, which can fail.
    Replay,
    /// It takes prose and reasoning as a prompt, and replays the rest.
    PromptForText,
    /// It takes any answer as a prompt, and some need their last tokens forced.
    Prompt,
    #[default]
    Output,
}

/// What trials have shown of an upstream, from the best. One gets no request while a better one is ready.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, EnumString, IntoStaticStr)]
#[strum(const_into_str, serialize_all = "snake_case")]
pub enum Fitness {
    #[default]
    Sound,
    Untried,
    /// Its answers may be wrong.
    Doubted,
    /// It passes its probes, and answers with errors.
    Failing,
    /// Its answers are wrong, so it gets no request even if it is the last.
    Broken,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Probe {
    /// Load and capacity are in sequences, from every gateway.
    Ready {
        model: Model,
        /// Sorted. Empty if it does not say.
        names: Arc<[Key]>,
        load: usize,
        capacity: usize,
        /// Any count that changes while it is working, or 0 if it has none.
        steps: u64,
        capabilities: Capabilities,
        rung: Rung,
        /// Whether a stream may be silent there while its tokens are being made.
        hides_tokens: bool,
    },
    /// Draining or shutting down.
    Leaving,
    /// Its operator has paused it, or put it to sleep.
    Paused,
    NoWorker,
    Loading,
    /// The connection was refused, or a sidecar says so.
    Unreachable,
    /// No connection came about in time, or the answer makes no sense. A balancer with nothing behind it does that.
    Unclear,
    /// There is no answer yet.
    Late,
    /// This process could not send it, or chose not to.
    Unsent,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum News {
    /// A stream of events has begun.
    Accepted(Option<Model>),
    /// Bytes that hold no token, or the head of a stream that has yet to catch up.
    KeepAlive,
    /// Tokens that are not for the client: it has them already, or they must wait for the next.
    CatchingUp,
    /// The relay keeps them, and reads no more of this attempt, until it is told to deliver them.
    Tokens(u64),
    /// Tokens that the relay has delivered under `Command::Flow`. It tells of them before its other news, and
    /// whenever `Router::needs_flows_before` says so.
    Flowed(u64),
    /// The answer is whole.
    Finished,
    /// The upstream has ended the answer with an error that another would give too.
    Aborted,
    Refused(Refusal),
    Failed(Cause),
}

impl News {
    /// Whether the upstream has answered with an error that is not the client's.
    pub fn is_an_error(&self) -> bool {
        matches!(self, Self::Refused(Refusal::Faulty | Refusal::ServerError) | Self::Failed(Cause::Aborted))
    }
}

/// A response with an error's status, in place of a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Refusal {
    /// The request is at fault, or at least is not for this upstream.
    Invalid,
    ServerError,
    /// It failed this request, and has shown that it can serve another.
    Faulty,
    /// Its replay of the answer differs from what the client has.
    Diverged,
    /// It has another model.
    OtherModel,
    /// Last, because of all the refusals that a request met, this is the one to tell: a client retries it.
    Full,
}

/// Why a request leaves its upstream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr, VariantArray)]
#[strum(const_into_str, serialize_all = "snake_case")]
pub enum Cause {
    #[strum(serialize = "pod_draining")]
    Draining,
    #[strum(serialize = "pod_no_worker")]
    NoWorker,
    #[strum(serialize = "pod_stalled")]
    Stalled,
    HandedBack,
    #[strum(serialize = "pod_refused")]
    Refused,
    #[strum(serialize = "pod_lost")]
    Lost,
    /// An engine that is dying ended the request with an error, or with `abort`.
    #[strum(serialize = "pod_aborted")]
    Aborted,
    #[strum(serialize = "pod_silent")]
    Silent,
    #[strum(serialize = "pod_garbled")]
    Garbled,
    #[strum(serialize = "pod_unfit")]
    Unfit,
    /// The gateway had no memory left for what the upstream was sending.
    #[strum(serialize = "gateway_memory")]
    OverBudget,
    /// The gateway had no port or file descriptor left with which to call it.
    #[strum(serialize = "gateway_sockets")]
    NoSocket,
}

impl Cause {
    /// Whether the upstream has done nothing wrong.
    pub fn is_ours(self) -> bool {
        matches!(self, Self::OverBudget | Self::NoSocket)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Effect {
    /// A request's commands must be carried out in the order given.
    Request(RequestId, Command),
    /// Probe it now, and not at its next turn.
    Probe(UpstreamId),
    HealthChanged(UpstreamId, Health),
    /// It has requests, and does no work for anybody. Whoever owns it may restart it.
    Stuck(UpstreamId),
    /// A request that moved has its next token, after this pause.
    Paused(Time),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Command {
    /// Ask the upstream to go on from the last token delivered.
    Open(AttemptId, UpstreamId, Purpose),
    /// Hang up, and drop the tokens that have not been delivered.
    Close(AttemptId),
    /// An upstream has taken the request, so the client's response may begin.
    Commit,
    Deliver(AttemptId),
    /// Deliver this attempt's later tokens unasked, until the next command.
    Flow(AttemptId),
    /// Keep this attempt's refusal, in place of any other, in case no upstream takes the request.
    KeepRefusal(AttemptId),
    /// For logs, metrics and traces. It comes before the `Close` of the attempt that is left.
    NoteMove(Cause),
    /// Forget the tokens so far. The client has none of them.
    StartOver,
    /// From now on, let an upstream go on with the answer whatever its weights.
    AllowNewWeights,
    /// The last command, always.
    End(Conclusion),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Purpose {
    Answer(Rank),
    WarmUp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Conclusion {
    /// With whatever ended this attempt.
    As(AttemptId),
    /// With the refusal that was kept.
    Refused,
    TooManyHeld,
    /// It has waited for the hold timeout.
    NoUpstream,
    /// The model that began its answer is not coming back.
    ModelGone,
    /// Every upstream that could have it is broken, as this one is.
    Unfit(UpstreamId),
    /// This many upstreams in a row died under it.
    Poison(u32),
    /// Its upstream went away, and it may not be sent again.
    Broken,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, IntoStaticStr)]
#[strum(const_into_str, serialize_all = "snake_case")]
pub enum Health {
    Ready,
    Leaving,
    Paused,
    NoWorker,
    Unready,
    /// It has given no sign of life for the silence timeout.
    Silent,
    /// It passes its probes, and is kept from requests for its `Fitness`.
    Out,
}

/// What a held request waits for.
#[derive(Clone, Copy, Debug, PartialEq, IntoStaticStr)]
#[strum(const_into_str)]
pub enum Wait {
    #[strum(serialize = "a ready pod")]
    Upstream,
    #[strum(serialize = "a pod with the weights that began it")]
    Weights,
    #[strum(serialize = "room on a pod")]
    Room,
    #[strum(serialize = "a pod to itself, since it may crash them")]
    Trial,
}

/// What the router knows of an upstream, for those who show it or own it.
#[derive(Clone, Copy, Debug)]
pub struct View {
    pub health: Health,
    /// It has been unlisted or cordoned, whatever its probes say.
    pub is_withdrawn: bool,
    pub is_taken_out: bool,
    pub fitness: Fitness,
    /// It fails one request after another, while others serve theirs.
    pub keeps_failing: bool,
    pub attempts: usize,
    pub load: usize,
    pub worked_at: Time,
    /// When any response last came from it, keep-alives aside.
    pub responded_at: Time,
    pub token_at: Option<Time>,
    /// It has a request that has yet to get a token.
    pub is_prefilling: bool,
}
