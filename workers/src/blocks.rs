//! The pool of KV blocks, and the prefix cache over it. It holds integers, never tensors.

mod runs;

use std::collections::{BTreeMap, HashMap};

use lastword_protocol::{Salt, Token};

pub use self::runs::{RUN_BLOCKS, Run};

pub const BLOCK: usize = lastword_protocol::KV_BLOCK;

/// What a full block holds: its tokens, and the id of the prefix before it.
///
/// Prefixes are numbered once and never reused, so equal keys mean equal prefixes. No hash is trusted.
type Key = (PrefixId, [Token; BLOCK]);

#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum PrefixId {
    /// The empty prefix, of which each salt has its own. It is in bytes, since a `u128` would pad every key.
    Root([u8; 16]),
    Numbered(u64),
}

impl PrefixId {
    pub fn root(salt: Salt) -> Self {
        Self::Root(salt.to_le_bytes())
    }
}

pub struct Blocks {
    total: usize,
    max_idle: usize,
    /// Grows as blocks are first used, so that memory which is never needed is never touched.
    blocks: Vec<Block>,
    free: Vec<u32>,
    cached: HashMap<Key, (PrefixId, u32)>,
    /// Cached blocks that nobody holds, oldest first.
    idle: BTreeMap<u64, u32>,
    clock: u64,
}

#[derive(Default)]
struct Block {
    holders: u32,
    key: Option<Key>,
    idle_since: u64,
    /// How many sequences have had its prefix on this worker.
    uses: u32,
}

impl Blocks {
    pub fn new(total: usize, max_idle: usize) -> Self {
        Self { total, max_idle, blocks: vec![], free: vec![], cached: HashMap::new(), idle: BTreeMap::new(), clock: 0 }
    }

    pub fn held(&self) -> usize {
        self.blocks.len() - self.free.len() - self.idle.len()
    }

    pub fn available(&self) -> usize {
        self.total - self.held()
    }

    pub fn usage(&self) -> f64 {
        self.held() as f64 / self.total as f64
    }

    /// Idle blocks past `max_idle` are evicted here and not as they are released, which would give no memory back. So
    /// a warm-up's long context is still whole when its answer comes to it.
    pub fn allocate(&mut self) -> Option<u32> {
        if self.free.is_empty() && self.blocks.len() < self.total && self.idle.len() <= self.max_idle {
            self.free.push(self.blocks.len() as u32);
            self.blocks.push(Block::default());
        } else if self.free.is_empty() {
            self.evict();
        }
        let block = self.free.pop()?;
        self.blocks[block as usize] = Block { holders: 1, ..Block::default() };
        Some(block)
    }

    /// Gives back a sequence's blocks, last first, so that a prefix outlives what follows it.
    pub fn release(&mut self, table: &mut Vec<u32>) {
        for id in table.drain(..).rev() {
            let block = &mut self.blocks[id as usize];
            block.holders -= 1;
            if block.holders == 0 && block.key.is_some() {
                self.clock += 1;
                block.idle_since = self.clock;
                self.idle.insert(self.clock, id);
            } else if block.holders == 0 {
                self.free.push(id);
            }
        }
    }

    /// Takes hold of the cached blocks that `tokens` begins with, and returns the id of that prefix.
    pub fn share(&mut self, salt: Salt, tokens: &[Token], table: &mut Vec<u32>) -> PrefixId {
        let mut parent = PrefixId::root(salt);
        for tokens in tokens.as_chunks::<BLOCK>().0 {
            let Some(&(prefix, id)) = self.cached.get(&(parent, *tokens)) else { break };
            let block = &mut self.blocks[id as usize];
            if block.holders == 0 {
                self.idle.remove(&block.idle_since);
            }
            block.holders += 1;
            table.push(id);
            parent = prefix;
        }
        parent
    }

    /// Offers a block that has just been filled to later sequences.
    pub fn publish(&mut self, parent: PrefixId, tokens: [Token; BLOCK], id: u32) -> PrefixId {
        if self.max_idle == 0 {
            return parent;
        }
        let key = (parent, tokens);
        let &mut (prefix, id) = self.cached.entry(key).or_insert_with(|| {
            self.clock += 1;
            self.blocks[id as usize].key = Some(key);
            (PrefixId::Numbered(self.clock), id)
        });
        self.count_use(&[id]);
        prefix
    }

    pub fn count_use(&mut self, table: &[u32]) {
        for &id in table {
            let uses = &mut self.blocks[id as usize].uses;
            *uses = uses.saturating_add(1);
        }
    }

    fn evict(&mut self) {
        if let Some((_, id)) = self.idle.pop_first() {
            let key = self.blocks[id as usize].key.take().expect("an idle block is cached");
            self.cached.remove(&key);
            self.free.push(id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cached_blocks_past_the_limit_stay_until_their_memory_is_needed() {
        let mut blocks = Blocks::new(100, 4);
        for token in 0..5 {
            let (mut table, mut prefix) = (Vec::new(), PrefixId::root(0));
            for _ in 0..10 {
                table.extend(blocks.allocate());
                prefix = blocks.publish(prefix, [token; BLOCK], table[table.len() - 1]);
            }
            blocks.release(&mut table);
            blocks.share(0, &[token; 10 * BLOCK], &mut table);
            assert_eq!(table.len(), 10);
            blocks.release(&mut table);
        }
        assert_eq!(blocks.blocks.len(), 10 + 4);
        assert_eq!(blocks.most_used(100).iter().map(|run| run.blocks.len()).sum::<usize>(), 4);
    }
}
