//! Decides what each step runs: continuous batching, chunked prefill and preemption.

mod speculation;
mod step;

use std::collections::{BTreeMap, VecDeque};

use lastword_protocol::{Gauges, SeqId, StepReport};

pub use self::step::Drawing;
use self::step::Share;
use crate::{
    backend::{Capacity, Chunk, logit_rows},
    blocks::{BLOCK, Blocks, PrefixId},
    masks::MaskTime,
    sequence::Seq,
};

pub struct Scheduler {
    /// Oldest first. The youngest is preempted first, so the oldest always finishes.
    running: Vec<Seq>,
    /// Begun answers first, and then each owner in turn.
    waiting: VecDeque<Seq>,
    pub blocks: Blocks,
    max_running: usize,
    prefill_tokens: usize,
    row_tile: usize,
    max_guesses: usize,
    /// What has happened since the last report.
    news: StepReport,
}

impl Scheduler {
    pub fn new(capacity: Capacity, max_running: usize) -> Self {
        Self {
            running: Vec::new(),
            waiting: VecDeque::new(),
            blocks: Blocks::new(capacity.blocks, capacity.idle_blocks),
            max_running,
            prefill_tokens: capacity.prefill_tokens,
            row_tile: capacity.row_tile,
            max_guesses: capacity.guesses,
            news: StepReport::default(),
        }
    }

    pub fn add(&mut self, mut seq: Seq) {
        match seq.fault.take() {
            None if seq.is_begun() => self.waiting.insert(self.begun_waiting(), seq),
            None => self.waiting.insert(self.next_turn_of(seq.owner), seq),
            Some(fault) => self.news.failed.push((seq.id, fault)),
        }
    }

    /// The place behind this owner's last, and behind as many of each other owner's as this one then has.
    fn next_turn_of(&self, owner: u64) -> usize {
        let (begun, mut counts) = (self.begun_waiting(), BTreeMap::new());
        let own = self.waiting.range(begun..).filter(|seq| seq.owner == owner).count();
        let mut own_left = own;
        let goes_before = |seq: &&Seq| {
            let count = counts.entry(seq.owner).or_insert(0);
            *count += 1;
            let is_before_own = own_left > 0;
            own_left -= usize::from(seq.owner == owner);
            is_before_own || *count <= own + 1
        };
        begun + self.waiting.range(begun..).take_while(goes_before).count()
    }

    fn begun_waiting(&self) -> usize {
        self.waiting.iter().take_while(|seq| seq.is_begun()).count()
    }

    pub fn cancel(&mut self, id: SeqId) {
        self.waiting.retain(|seq| seq.id != id);
        if let Some(at) = self.running.iter().position(|seq| seq.id == id) {
            self.blocks.release(&mut self.running.remove(at).blocks);
        }
    }

    pub fn is_idle(&self) -> bool {
        let idle = self.running.is_empty() && self.waiting.is_empty();
        assert!(!idle || self.blocks.held() == 0, "{} KV blocks leaked", self.blocks.held());
        idle
    }

    /// Whether the next step can be planned before the last one's tokens are known.
    pub fn can_plan_ahead(&self) -> bool {
        !self.running.iter().any(Seq::grammar_awaits_token)
    }

    /// Plans a step and hands it to `launch`. Returns `None` when there is nothing to run.
    pub fn step<T>(&mut self, launch: impl FnOnce(&[Chunk<'_>]) -> T) -> Option<(Drawing, T)> {
        let mut masks = MaskTime::for_step(&self.running);
        let mut shares = self.plan(&mut masks);
        self.speculate(&mut shares, &mut masks);
        let launched = if shares.is_empty() { None } else { Some(self.launch(shares, launch)) };
        // Only now, because the shares go by index.
        self.running.retain_mut(|seq| {
            let Some(fault) = seq.fault.take() else { return true };
            self.news.failed.push((seq.id, fault));
            self.blocks.release(&mut seq.blocks);
            false
        });
        launched
    }

    pub fn report(&mut self) -> StepReport {
        let (running, waiting) = (self.running.len() as u32, self.waiting.len() as u32);
        let gauges = Gauges { running, waiting, kv_usage: self.blocks.usage() };
        StepReport { gauges, ..std::mem::take(&mut self.news) }
    }

    /// Decoding costs nothing against the prefill budget, so a long prompt never stalls a stream.
    fn plan(&mut self, masks: &mut MaskTime) -> Vec<Share> {
        let budget = self.prefill_budget();
        let mut for_begun = self.admit_begun(budget);
        let mut for_others = budget - for_begun;
        let mut spare_logits = logit_rows(self.max_running).saturating_sub(self.running.len());
        let (mut shares, mut preempted) = (Vec::new(), false);
        for at in 0.. {
            if at == self.running.len() && !preempted && for_others > 0 && spare_logits > 0 {
                self.admit();
                spare_logits -= self.running.len() - at;
            }
            let Some(seq) = self.running.get_mut(at) else { break };
            let (backlog, budget) = (seq.backlog(), if seq.is_begun() { &mut for_begun } else { &mut for_others });
            // Each sequence has one row of logits to itself, and one that scores its prompt takes more of those to spare.
            let without_logits = seq.skippable().len().saturating_sub(seq.computed);
            let mut count = if backlog == 1 { 1 } else { backlog.min(*budget).min(without_logits + 1 + spare_logits) };
            spare_logits -= count.saturating_sub(without_logits + 1);
            let draws = count > 0 && count == backlog;
            if draws && !masks.prepare(seq) {
                count -= 1;
            }
            while at < self.running.len() && !self.grow(at, count) {
                self.preempt_youngest();
                preempted = true;
            }
            if count > 0 && at < self.running.len() {
                *budget -= if backlog == 1 { 0 } else { count };
                shares.push(Share::new(at, count));
            }
        }
        shares
    }

    /// Starts begun answers ahead of older prompts, and returns how much of the prefill budget they take. Otherwise an
    /// answer that has moved here with its context cached would pause for somebody else's whole prompt.
    fn admit_begun(&mut self, budget: usize) -> usize {
        loop {
            let backlogs = self.running.iter().filter(|seq| seq.is_begun()).map(Seq::backlog);
            let wanted: usize = backlogs.filter(|&backlog| backlog > 1).sum();
            let running = self.running.len();
            if wanted < budget && self.waiting.front().is_some_and(Seq::is_begun) {
                self.admit();
            }
            if self.running.len() == running {
                return wanted.min(budget);
            }
        }
    }

    /// The most prompt tokens that, with the decoding rows, fill whole tiles. A small budget would lose too much.
    fn prefill_budget(&self) -> usize {
        if self.prefill_tokens < 4 * self.row_tile {
            return self.prefill_tokens;
        }
        let decodes = self.running.iter().filter(|seq| seq.backlog() == 1).count();
        self.prefill_tokens - self.prefill_tokens.saturating_add(decodes) % self.row_tile
    }

    /// Starts the first waiting sequence, if all that it has so far fits.
    fn admit(&mut self) {
        let room = self.running.len() < self.max_running;
        let Some(seq) = self.waiting.front_mut().filter(|seq| room && seq.unseen == 0) else { return };
        let mut table = Vec::new();
        let prefix = self.blocks.share(seq.salt, seq.skippable(), &mut table);
        seq.blocks = table;
        let shared = seq.blocks.len();
        let needed = seq.tokens.len().div_ceil(BLOCK) - shared;
        // A spare block for each running sequence keeps the newcomer from being preempted at once.
        if needed + self.running.len() > self.blocks.available() {
            self.blocks.release(&mut seq.blocks);
            return;
        }
        self.blocks.count_use(&seq.blocks);
        seq.blocks.extend((0..needed).filter_map(|_| self.blocks.allocate()));
        seq.computed = shared * BLOCK;
        seq.cached.get_or_insert(seq.computed);
        seq.published = (shared, prefix);
        if seq.id != SeqId::TRIAL {
            self.news.prefix_queries += seq.tokens.len() as u64;
            self.news.prefix_hits += seq.computed as u64;
        }
        self.running.extend(self.waiting.pop_front());
    }

    fn grow(&mut self, at: usize, count: usize) -> bool {
        let seq = &mut self.running[at];
        while seq.blocks.len() * BLOCK < seq.computed + count {
            let Some(block) = self.blocks.allocate() else { return false };
            seq.blocks.push(block);
        }
        true
    }

    fn preempt_youngest(&mut self) {
        let mut seq = self.running.pop().expect("a sequence asked for the block");
        self.blocks.release(&mut seq.blocks);
        (seq.computed, seq.published) = (0, (0, PrefixId::root(seq.salt)));
        self.waiting.insert(if seq.is_begun() { 0 } else { self.begun_waiting() }, seq);
        self.news.preemptions += 1;
    }
}
