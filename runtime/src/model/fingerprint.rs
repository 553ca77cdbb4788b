//! Tells one model from another, wherever its files lie. Resume strings hold the result, so it must never change.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::{self, File},
    os::unix::fs::FileExt,
    path::Path,
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use sha2::{Digest as _, Sha256};

use super::{INDEX, TEXT_FILES, WHOLE, read_optional};
use crate::resume::{Digest, digest, digest_of};

/// Hashing every weight would add seconds to each start. Training changes a tensor all over, so a sample tells.
const SAMPLE: u64 = 16 << 10;
/// The format's own limit.
pub const MAX_HEADER: u64 = 100_000_000;

pub fn of_folder(folder: &Path, with_weights: bool) -> Result<Digest> {
    let mut hasher = Sha256::new();
    for path in TEXT_FILES.map(|name| folder.join(name)).iter().filter(|path| path.exists()) {
        hasher.update(Sha256::digest(fs::read(path).with_context(|| format!("cannot read {}", path.display()))?));
    }
    let index: Option<Value> = read_optional(folder, INDEX)?;
    let shards = index.as_ref().and_then(|index| index["weight_map"].as_object());
    let shards = shards.map_or([WHOLE].into(), |map| map.values().filter_map(Value::as_str).collect::<BTreeSet<_>>());
    let mut tensors = BTreeMap::new();
    for path in shards.iter().filter(|_| with_weights).map(|name| folder.join(name)) {
        tensors.extend(samples(&path).with_context(|| format!("cannot read {}", path.display()))?);
    }
    tensors.values().for_each(|sample| hasher.update(sample));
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
    let file = File::open(path)?;
    let read = |at: u64, length: u64| {
        let mut bytes = vec![0; length as usize];
        file.read_exact_at(&mut bytes, at).map(|()| bytes).context("it is cut short")
    };
    let length = u64::from_le_bytes(read(0, 8)?.try_into().expect("eight were read"));
    ensure!(length <= MAX_HEADER, "it is not a safetensors file: a clone needs `git lfs pull`");
    let header: BTreeMap<String, Value> = serde_json::from_slice(&read(8, length)?)?;
    let mut samples = BTreeMap::new();
    for (name, tensor) in header {
        if let Ok((start, end)) = serde_json::from_value::<(u64, u64)>(tensor["data_offsets"].clone()) {
            let size = end.saturating_sub(start);
            let middle = start + size.saturating_sub(SAMPLE) / 2;
            let sample = read(middle.saturating_add(8 + length), size.min(SAMPLE))?;
            samples.insert(name, digest(Sha256::new_with_prefix(sample)));
        }
    }
    Ok(samples)
}
