//! Which files hold a model's weights, and where each tensor lies in one.

use std::{collections::BTreeSet, fs::File, os::unix::fs::FileExt, path::Path};

use anyhow::{Context, Result, ensure};
use safetensors::tensor::Metadata;
use serde_json::Value;

use super::{INDEX, WHOLE, read_optional};

/// The format's own limit.
const MAX_HEADER: u64 = 100_000_000;

/// A safetensors file.
pub struct Shard {
    file: File,
    /// Where the data begins, which the tensors' places are counted from.
    start: u64,
    pub header: Metadata,
}

pub fn shards(folder: &Path) -> Result<BTreeSet<String>> {
    let index: Option<Value> = read_optional(folder, INDEX)?;
    let listed = index.as_ref().and_then(|index| index["weight_map"].as_object());
    Ok(listed.map_or([WHOLE.into()].into(), |map| map.values().filter_map(Value::as_str).map(String::from).collect()))
}

impl Shard {
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(path)?;
        let length = u64::from_le_bytes(read(&file, 0, 8)?.try_into().expect("eight were read"));
        ensure!(length <= MAX_HEADER, "it is not a safetensors file: a clone needs `git lfs pull`");
        Ok(Self { header: serde_json::from_slice(&read(&file, 8, length)?)?, file, start: 8 + length })
    }

    pub fn read(&self, at: u64, length: u64) -> Result<Vec<u8>> {
        read(&self.file, at.saturating_add(self.start), length)
    }

    /// Whether the file ends where its last tensor does.
    pub fn is_whole(&self) -> bool {
        self.file
            .metadata()
            .is_ok_and(|metadata| metadata.len() == self.start.saturating_add(self.header.data_len() as u64))
    }
}

fn read(file: &File, at: u64, length: u64) -> Result<Vec<u8>> {
    let mut bytes = vec![0; length as usize];
    file.read_exact_at(&mut bytes, at).map(|()| bytes).context("it is cut short")
}
