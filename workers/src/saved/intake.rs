//! Puts saved runs into the prefix cache.

use super::file::SavedRun;
use crate::{backend::Backend, blocks::Blocks};

/// The most that is kept of runs that came before the ones that they continue.
const EARLY_BYTES: usize = 256 << 20;

pub struct Intake<'a, B> {
    cache: &'a mut Blocks,
    backend: &'a mut B,
    held: Vec<u32>,
    adopted: usize,
    /// Workers that save one prefix at the same moment can leave its files' dates out of order.
    early: Vec<SavedRun>,
}

impl<'a, B: Backend> Intake<'a, B> {
    pub fn new(cache: &'a mut Blocks, backend: &'a mut B) -> Self {
        Self { cache, backend, held: Vec::new(), adopted: 0, early: Vec::new() }
    }

    pub fn has_room(&self) -> bool {
        self.cache.room_to_adopt() > 0
    }

    pub fn add(&mut self, run: SavedRun) {
        if self.adopt(&run) {
            let mut early = std::mem::take(&mut self.early);
            early.sort_by_key(|run| run.first_block);
            early.retain(|run| !self.adopt(run));
            self.early = early;
        } else if self.early.iter().chain([&run]).map(|run| run.contents.len()).sum::<usize>() <= EARLY_BYTES {
            self.early.push(run);
        }
    }

    /// Returns whether all that comes before the run is cached.
    fn adopt(&mut self, run: &SavedRun) -> bool {
        let Some((first, blocks)) = self.cache.adopt(run.salt, &run.tokens, run.first_block, &mut self.held) else {
            return false;
        };
        if !blocks.is_empty() {
            let size = self.backend.block_bytes();
            self.backend
                .write_blocks(&blocks, &run.contents[(first - run.first_block) * size..][..blocks.len() * size]);
            self.adopted += blocks.len();
        }
        true
    }

    /// Returns how many blocks were added.
    pub fn finish(mut self) -> usize {
        self.cache.release(&mut self.held);
        self.adopted
    }
}
