//! Tells a file that came whole from one that did not.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Read},
    path::Path,
};

use anyhow::{Result, ensure};
use serde::de::IgnoredAny;
use serde_json::Value;
use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::{super::fingerprint::MAX_HEADER, repo::Blob};

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Damaged(pub String);

/// The hub's ETag is a large file's SHA-256, and git's hash of any other. A mirror's may be no hash at all.
pub fn verify(path: &Path, name: &str, blob: &Blob) -> Result<()> {
    let size = fs::metadata(path)?.len();
    if let Some(expected) = blob.size {
        ensure!(size == expected, Damaged(format!("it has {size} bytes, and should have {expected}")));
    }
    let etag = blob.etag.to_lowercase();
    let is_right = match etag.len() {
        _ if !etag.bytes().all(|byte| byte.is_ascii_hexdigit()) => is_whole(path, name),
        64 => hash(Sha256::new(), path)? == etag,
        // Some mirrors hash the bare content.
        40 => hash(Sha1::new_with_prefix(format!("blob {size}\0")), path)? == etag || hash(Sha1::new(), path)? == etag,
        _ => is_whole(path, name),
    };
    ensure!(is_right, Damaged("its content is not what the hub described".into()));
    Ok(())
}

/// Quick enough for each start, and it leaves alone a file that its user has edited.
pub fn is_whole(path: &Path, name: &str) -> bool {
    match name.rsplit_once('.') {
        Some((_, "json")) => fs::read(path).is_ok_and(|bytes| serde_json::from_slice::<IgnoredAny>(&bytes).is_ok()),
        Some((_, "safetensors")) => has_all_tensors(path).unwrap_or(false),
        _ => path.exists(),
    }
}

fn has_all_tensors(path: &Path) -> Result<bool> {
    let (mut file, mut length) = (File::open(path)?, [0; 8]);
    file.read_exact(&mut length)?;
    let length = u64::from_le_bytes(length);
    ensure!(length <= MAX_HEADER);
    let header: BTreeMap<String, Value> = serde_json::from_reader(io::BufReader::new((&file).take(length)))?;
    let end = header.values().filter_map(|tensor| tensor["data_offsets"][1].as_u64()).max().unwrap_or(0);
    Ok(file.metadata()?.len() == end.saturating_add(8 + length))
}

fn hash(mut hasher: impl Digest + io::Write, path: &Path) -> Result<String> {
    io::copy(&mut io::BufReader::with_capacity(1 << 20, File::open(path)?), &mut hasher)?;
    Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}
