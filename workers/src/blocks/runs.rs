//! The prefix cache in pieces that can be saved, and taken in again.

use std::collections::{BinaryHeap, HashMap};

use lastword_protocol::{Salt, Token};

use super::{BLOCK, Blocks, PrefixId};

/// A run ends at every multiple of this, so that workers mostly cut a prefix alike, and a slow disk gets whole runs.
pub const RUN_BLOCKS: usize = 16;

/// Blocks that follow each other, and that have been used equally often.
pub struct Run {
    pub salt: Salt,
    /// From the start of the prefix to the end of the run.
    pub tokens: Vec<Token>,
    /// They hold the last of those tokens.
    pub blocks: Vec<u32>,
    pub uses: u32,
    /// The index of the run that it continues.
    pub before: Option<usize>,
}

/// A cached block that a run may begin with. The greatest is the most used, and of those the last used.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Link {
    uses: u32,
    idle_since: u64,
    id: u32,
    prefix: PrefixId,
    tokens: [Token; BLOCK],
}

impl Blocks {
    /// Up to this many blocks, and no more than a new worker would adopt, most used first. A run comes after those that
    /// it continues.
    pub fn most_used(&self, room: usize) -> Vec<Run> {
        let mut room = room.min(self.max_idle);
        let mut children = HashMap::<PrefixId, Vec<Link>>::new();
        for (&(parent, tokens), &(prefix, id)) in &self.cached {
            let (uses, idle_since) = (self.blocks[id as usize].uses, self.blocks[id as usize].idle_since);
            if uses > 0 {
                children.entry(parent).or_default().push(Link { uses, idle_since, id, prefix, tokens });
            }
        }
        // Each with its salt, and the index of the run before it.
        let mut starts = BinaryHeap::<(Link, Salt, Option<usize>)>::new();
        for (parent, links) in &children {
            if let PrefixId::Root(salt) = parent {
                starts.extend(links.iter().map(|link| (*link, Salt::from_le_bytes(*salt), None)));
            }
        }
        let mut runs: Vec<Run> = Vec::new();
        while let Some((mut link, salt, before)) = starts.pop().filter(|_| room > 0) {
            let tokens = before.map_or(Vec::new(), |before| runs[before].tokens.clone());
            let mut run = Run { salt, tokens, blocks: Vec::new(), uses: link.uses, before };
            loop {
                run.tokens.extend(link.tokens);
                run.blocks.push(link.id);
                room -= 1;
                let next = children.remove(&link.prefix).unwrap_or_default();
                let may_grow = room > 0 && !run.tokens.len().is_multiple_of(RUN_BLOCKS * BLOCK);
                match next[..] {
                    [only] if may_grow && only.uses >= run.uses => link = only,
                    _ => {
                        let capped =
                            |link: Link| (Link { uses: link.uses.min(run.uses), ..link }, salt, Some(runs.len()));
                        starts.extend(next.into_iter().map(capped));
                        break;
                    }
                }
            }
            runs.push(run);
        }
        runs
    }

    /// How many more blocks `adopt` can take.
    pub fn room_to_adopt(&self) -> usize {
        self.max_idle.min(self.total).saturating_sub(self.held())
    }

    /// Caches the blocks of `tokens` from `first` on that are not cached yet, if all before `first` are. Returns where
    /// those begin, and the blocks, which the caller must fill.
    ///
    /// All are added to `held`. Once that is released, what was adopted first is evicted last.
    pub fn adopt(
        &mut self,
        salt: Salt,
        tokens: &[Token],
        first: usize,
        held: &mut Vec<u32>,
    ) -> Option<(usize, Vec<u32>)> {
        let (mut table, mut adopted) = (Vec::new(), Vec::new());
        let mut prefix = self.share(salt, tokens, &mut table);
        let (known, room) = (table.len(), self.room_to_adopt());
        if known < first {
            self.release(&mut table);
            return None;
        }
        for &tokens in tokens.as_chunks::<BLOCK>().0.iter().skip(known).take(room) {
            let id = self.allocate().expect("there is room");
            prefix = self.publish(prefix, tokens, id);
            // If nobody uses it here, it is not saved again, and its file grows old.
            self.blocks[id as usize].uses = 0;
            adopted.push(id);
        }
        held.extend(table.iter().chain(&adopted));
        Some((known, adopted))
    }
}
