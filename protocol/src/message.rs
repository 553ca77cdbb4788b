use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    KernelLevel, LoadSpec, Salt, Sampling, Token, WorkerInfo,
    grammar::{GrammarError, Lexicon},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToWorker {
    /// The first message, sent once. `release` comes first so that any release can read it.
    Load {
        release: String,
        spec: LoadSpec,
        lexicon: Lexicon,
    },
    Start(Sequence),
    /// Forget a sequence. Tokens already on their way are ignored by the runtime.
    Cancel(SeqId),
    /// Asks the thread that reads these messages for a `Listening`.
    Ping,
    /// Free everything, answer with `Released` and exit. A worker that takes longer than this is killed.
    Release {
        within: Duration,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum FromWorker {
    /// The model cannot be loaded, and trying again is unlikely to help.
    Refused(String),
    /// A sign of life while loading or idle.
    Alive,
    /// A sign of life from the thread that reads messages. The step loop's own would go on without it.
    Listening,
    /// Loaded and warmed up.
    Ready(WorkerInfo),
    Step(StepReport),
    Released(Release),
    /// It is trying kernels of this level. If it fails before `Checked`, its successor should use plainer ones.
    Checking(KernelLevel),
    Checked,
    Prefixes(PrefixNews),
}

/// What came of loading or saving the prefixes in `KvCacheDir`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum PrefixNews {
    Loaded {
        tokens: usize,
        took: Duration,
    },
    /// Those that were in the folder already count too.
    Saved {
        tokens: usize,
        took: Duration,
    },
    PassedOver {
        files: usize,
        example: String,
        reason: String,
    },
    Unwritable(String),
    NotLoaded(String),
    NotSaved(String),
}

/// What a worker's allocator of device memory counted as the model and its cache were freed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Release {
    pub bytes_freed: u64,
    pub bytes_held: u64,
}

/// One stay of one choice on one worker. A move takes a new `lease`, which is how late tokens are told apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SeqId {
    pub lease: u64,
    pub choice: u32,
}

impl SeqId {
    /// A trial generation, which leaves no trace in the prefix cache.
    pub const TRIAL: Self = Self { lease: u64::MAX, choice: 0 };
}

/// All that a worker needs to produce the next token, wherever the earlier ones were produced.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sequence {
    pub id: SeqId,
    /// The prompt, then the tokens chosen so far.
    pub tokens: Vec<Token>,
    pub prompt_len: usize,
    pub sampling: Sampling,
    pub salt: Salt,
    /// Those of different owners take turns while they wait.
    pub owner: u64,
    /// It runs only to fill the prefix cache ahead of a move, so nobody is waiting for its token.
    pub warm_up: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StepReport {
    pub emitted: Vec<Emitted>,
    /// For each sequence that asked, every token of its prompt but the first, in order, and before it emits one.
    pub scored: Vec<(SeqId, Logprobs)>,
    /// Sequences that cannot go on because of their own grammar. A fault of the worker's ends its process instead.
    pub failed: Vec<(SeqId, GrammarError)>,
    pub gauges: Gauges,
    pub preemptions: u32,
    /// Tokens looked up in the prefix cache since the last report, and how many were found.
    pub prefix_queries: u64,
    pub prefix_hits: u64,
    pub guesses: Guesses,
}

/// What speculation did since the last report.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Guesses {
    /// A draft is one sequence's guesses in one step.
    pub drafts: u64,
    pub tokens: u64,
    pub accepted: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Gauges {
    pub running: u32,
    pub waiting: u32,
    /// The share of KV blocks that sequences hold, from 0 to 1.
    pub kv_usage: f64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Emitted {
    pub id: SeqId,
    pub token: Token,
    pub logprobs: Option<Logprobs>,
    /// How many of the sequence's tokens the prefix cache had when it first ran on this worker.
    pub cached: usize,
}

/// Log-probabilities under the model's own distribution, before any penalty or temperature.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Logprobs {
    pub chosen: f32,
    /// Of the chosen token, where the likeliest has 1.
    pub rank: u32,
    /// Most likely first.
    pub top: Vec<(Token, f32)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FinishReason {
    Stop,
    Length,
}
