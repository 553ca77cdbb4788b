//! Tells a file that came whole from one that did not.

use std::{
    fs::{self, File},
    io,
    path::Path,
};

use anyhow::{Result, ensure};
use serde::de::IgnoredAny;
use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::repo::Blob;
use crate::native::model::weights::Shard;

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
        Some((_, "safetensors")) => Shard::open(path).is_ok_and(|shard| shard.is_whole()),
        _ => path.exists(),
    }
}

fn hash(mut hasher: impl Digest + io::Write, path: &Path) -> Result<String> {
    io::copy(&mut io::BufReader::with_capacity(1 << 20, File::open(path)?), &mut hasher)?;
    Ok(hex::encode(hasher.finalize()))
}
