//! Remembers which worker last ran each prompt prefix, as a guess at whose cache holds it.

use std::collections::HashMap;

use lastword_policy::pod::WorkerId;
use lastword_protocol::{Salt, Token, mix};

/// A shared start shorter than this saves too little to steer by.
const STRIDE: usize = 64;
const GENERATION: usize = 1 << 15;

/// A hash of each whole stride of a prompt, and of all before it.
#[derive(Default)]
pub struct Prefixes(Vec<u64>);

impl Prefixes {
    pub fn of(salt: Salt, prompt: &[Token]) -> Self {
        let hashes = prompt.chunks_exact(STRIDE).scan(salt as u64, |hash, stride| {
            *hash = stride.iter().fold(*hash, |hash, &token| mix(hash ^ u64::from(token)));
            Some(*hash)
        });
        Self(hashes.collect())
    }
}

/// Two generations bound its size without a list to keep in order.
#[derive(Default)]
pub struct Affinity {
    young: HashMap<u64, WorkerId>,
    old: HashMap<u64, WorkerId>,
}

impl Affinity {
    pub fn longest_match(&self, prefixes: &Prefixes) -> Option<WorkerId> {
        prefixes.0.iter().rev().find_map(|hash| self.young.get(hash).or(self.old.get(hash))).copied()
    }

    pub fn record(&mut self, prefixes: &Prefixes, worker: WorkerId) {
        if self.young.len() >= GENERATION {
            self.old = std::mem::take(&mut self.young);
        }
        self.young.extend(prefixes.0.iter().map(|&hash| (hash, worker)));
    }
}
