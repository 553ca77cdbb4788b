//! Tells one model from another, wherever its files lie. Resume strings hold the result, so it must never change.

use std::{collections::BTreeMap, fs, os::unix::fs::FileExt, path::Path};

use anyhow::{Context, Result};
use sha2::{Digest as _, Sha256};

use super::{
    TEXT_FILES,
    weights::{Shard, shards},
};
use crate::base::resume::{Digest, digest, digest_of};

/// Hashing every weight would add seconds to each start. Training changes a tensor all over, so a sample tells.
const SAMPLE: u64 = 16 << 10;

/// `lastword_files.py` in the plug-ins must give the same.
pub fn of_folder(folder: &Path, with_weights: bool) -> Result<Digest> {
    let mut hasher = Sha256::new();
    for path in TEXT_FILES.map(|name| folder.join(name)).iter().filter(|path| path.exists()) {
        hasher.update(Sha256::digest(fs::read(path).with_context(|| format!("cannot read {}", path.display()))?));
    }
    let mut tensors = BTreeMap::new();
    for path in shards(folder)?.iter().filter(|_| with_weights).map(|name| folder.join(name)) {
        tensors.extend(samples(&path).with_context(|| format!("cannot read {}", path.display()))?);
    }
    tensors.values().for_each(|sample| hasher.update(sample));
    Ok(digest(hasher))
}

/// For weights in a format that is not read here. The samples are spread evenly.
pub fn of_file(path: &Path) -> Result<Digest> {
    const SAMPLES: u64 = 1024;
    let (file, mut sample) = (fs::File::open(path)?, [0; SAMPLE as usize]);
    let (length, mut hasher) = (file.metadata()?.len(), Sha256::new());
    for at in 0..SAMPLES {
        let count = file.read_at(&mut sample, length / SAMPLES * at)?;
        hasher.update(&sample[..count]);
    }
    Ok(digest(hasher))
}

/// The same model, unless the operator's flags make it answer differently.
pub fn departing(own: Digest, departures: &[String]) -> Digest {
    if departures.is_empty() { own } else { digest_of(&(own, departures)) }
}

pub fn of_sim(name: &str) -> Digest {
    digest(Sha256::new_with_prefix("sim:").chain_update(name))
}

/// A digest of the middle of each tensor in a safetensors file.
fn samples(path: &Path) -> Result<BTreeMap<String, Digest>> {
    let (shard, mut samples) = (Shard::open(path)?, BTreeMap::new());
    for (name, tensor) in shard.header.tensors() {
        let (start, size) = (tensor.data_offsets.0 as u64, (tensor.data_offsets.1 - tensor.data_offsets.0) as u64);
        let middle = start + size.saturating_sub(SAMPLE) / 2;
        samples.insert(name, digest(Sha256::new_with_prefix(shard.read(middle, size.min(SAMPLE))?)));
    }
    Ok(samples)
}
