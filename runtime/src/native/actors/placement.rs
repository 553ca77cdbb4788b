//! One stay of a request's unfinished choices on one worker. Dropping it takes them off the worker.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use actix::Addr;
use lastword_policy::pod::WorkerId;
use lastword_protocol::{Logprobs, Sampling, SeqId, Sequence};

use super::{
    request::{Job, Request},
    worker::{Start, Stop, Worker},
};
use crate::native::text::Answer;

static NEXT_ID: AtomicU64 = AtomicU64::new(1);

pub struct Placement {
    /// Tokens come with it, which is how those of an earlier stay are told apart.
    pub id: u64,
    pub worker: WorkerId,
    pub address: Addr<Worker>,
    pub sequences: usize,
    /// How many tokens have come under it.
    pub tokens: usize,
    /// By choice, its prompt's log-probabilities so far. They are handed on with its first token.
    pub prompt_scores: BTreeMap<u32, Vec<Logprobs>>,
}

impl Placement {
    pub fn generate(job: &Job, worker: WorkerId, request: Addr<Request>) -> Self {
        Self::start(job, worker, request, |mut sequence| {
            sequence.sampling.grammar = job.grammar.clone();
            sequence
        })
    }

    /// Each choice draws one token, which nobody gets. What counts is that its context is then in the prefix cache.
    pub fn warm_up(job: &Job, worker: WorkerId, request: Addr<Request>) -> Self {
        Self::start(job, worker, request, |sequence| {
            let sampling = Sampling::greedy(sequence.tokens.len() - sequence.prompt_len + 1);
            Sequence { sampling, warm_up: true, ..sequence }
        })
    }

    fn start(job: &Job, worker: WorkerId, request: Addr<Request>, adapt: impl Fn(Sequence) -> Sequence) -> Self {
        let lease = NEXT_ID.fetch_add(1, Relaxed);
        let sequence = |(choice, answer): (u32, &Answer)| Sequence {
            id: SeqId { lease, choice },
            tokens: [answer.prompt(), answer.tokens()].concat(),
            prompt_len: answer.prompt().len(),
            sampling: answer.sampling().clone(),
            salt: job.salt,
            owner: job.owner,
            warm_up: false,
        };
        let unfinished = (0..).zip(&job.answers).filter(|(_, answer)| answer.finish().is_none());
        let sequences: Vec<_> = unfinished.map(sequence).map(adapt).collect();
        let (count, address) = (sequences.len(), job.workers[worker].clone());
        address.do_send(Start { lease, sequences, request });
        Self { id: lease, worker, address, sequences: count, tokens: 0, prompt_scores: BTreeMap::new() }
    }
}

impl Drop for Placement {
    fn drop(&mut self) {
        self.address.do_send(Stop::Lease(self.id));
    }
}
