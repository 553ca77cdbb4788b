//! Brings one file into the cache. Pods may share the cache on a volume whose locks do nothing, so each writes a file of
//! its own, and gives it the blob's name only once it is checked.

use std::{
    fs::{self, File, Permissions},
    io::{self, Seek, SeekFrom, Write},
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use reqwest::{StatusCode, header};
use tempfile::NamedTempFile;
use tracing::info;

use super::{
    checks::{Damaged, is_whole, verify},
    repo::{Blob, Repo},
    retry::{Patience, Tries, checked},
};

const PARTIAL: &str = ".incomplete";
/// A partial file that has not grown for this long is removed. If its writer is only stalled, that begins again.
const ABANDONED: Duration = Duration::from_secs(10);

struct Download<'a> {
    repo: &'a Repo,
    commit: &'a str,
    name: &'a str,
    patience: Patience,
    /// Kept from one try to the next.
    partial: Option<NamedTempFile>,
}

pub async fn fetch(repo: &Repo, commit: &str, name: &str, patience: Patience) -> Result<()> {
    if is_whole(&repo.snapshot(commit).join(name), name) {
        return Ok(());
    }
    info!(file = name, "Downloading");
    let (mut download, mut tries) = (Download { repo, commit, name, patience, partial: None }, Tries::new(patience));
    while let Err(error) = download.attempt().await {
        let reached = download.partial.as_ref().map_or(0, |file| size_of(file.path()));
        let waited = tries.wait_after(error, reached).await;
        if let Err(error) = waited {
            // For the next start to go on from.
            if let Some(partial) = download.partial.filter(|_| reached > 0) {
                let _ = partial.keep();
            }
            return Err(error).with_context(|| format!("cannot download {name} into {}", repo.cache.display()));
        }
    }
    Ok(())
}

/// With the mode that any other new file gets, so that other users of the cache can read it.
pub fn temporary(folder: &Path, prefix: &str) -> io::Result<NamedTempFile> {
    tempfile::Builder::new()
        .prefix(prefix)
        .suffix(PARTIAL)
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(folder)
}

impl Download<'_> {
    async fn attempt(&mut self) -> Result<()> {
        let blob = self.repo.describe(self.commit, self.name, self.patience).await?;
        let (blobs, link) = (self.repo.path("blobs"), self.repo.snapshot(self.commit).join(self.name));
        let beside_link = link.parent().expect("it is in a snapshot");
        [&blobs, &self.repo.locks(), beside_link].into_iter().try_for_each(fs::create_dir_all)?;
        // Python's client takes the same lock. It only saves a second download, so a volume may lack it.
        let lock = File::create(self.repo.locks().join(format!("{}.lock", blob.etag)));
        let _ = lock.as_ref().map(File::lock);

        let target = blobs.join(&blob.etag);
        if verify(&target, self.name, &blob).is_err() {
            self.bring(&blob, &blobs).await?;
        }
        remove_abandoned(&blobs, &blob);
        let up = "../".repeat(2 + self.name.matches('/').count());
        let new_link =
            tempfile::Builder::new().make_in(beside_link, |at| symlink(format!("{up}blobs/{}", blob.etag), at))?;
        Ok(new_link.persist(link)?)
    }

    async fn bring(&mut self, blob: &Blob, blobs: &Path) -> Result<()> {
        let partial = match self.partial.take().filter(|file| file.path().exists()) {
            Some(file) => file,
            None => continuing_another(blobs, blob)?,
        };
        self.partial = Some(partial);
        self.append_rest(blob).await?;
        let partial = self.partial.take().expect("it was just set");
        let written = partial.path().to_owned();
        let keep = || -> Result<()> {
            verify(&written, self.name, blob)?;
            // Or a power cut could leave the name on a file with no content.
            partial.as_file().sync_all()?;
            Ok(fs::rename(&written, blobs.join(&blob.etag))?)
        };
        let Err(error) = keep() else { return Ok(()) };
        // The next try begins afresh, and not from a copy of what may be the same bad bytes.
        self.partial = Some(temporary(blobs, &format!("{}.", blob.etag))?);
        ensure!(written.exists(), Damaged("it stalled, and another process removed it".into()));
        Err(error)
    }

    async fn append_rest(&self, blob: &Blob) -> Result<()> {
        let mut file = self.partial.as_ref().expect("there is one").as_file();
        let had = Some(file.metadata()?.len()).filter(|had| blob.size.is_none_or(|size| *had <= size));
        // The last byte is asked for again, so that the range is never empty.
        let kept = had.unwrap_or(0).saturating_sub(1);
        let mut request = self.repo.get(self.commit, self.name, self.patience)?;
        if kept > 0 {
            request = request.header(header::RANGE, format!("bytes={kept}-"));
        }
        let mut response = checked(request.send().await?)?;
        let mut size = if response.status() == StatusCode::PARTIAL_CONTENT { kept } else { 0 };
        let promised = response.content_length().map(|length| size + length);
        // Before anything is overwritten: a proxy's page must not cost the gigabytes so far.
        if let Some((promised, expected)) = promised.zip(blob.size).filter(|_| size == 0) {
            ensure!(promised == expected, Damaged(format!("the hub offers {promised} bytes, and not {expected}")));
        }
        file.set_len(size)?;
        file.seek(SeekFrom::End(0))?;
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
        let bar = ProgressBar::new(blob.size.or(promised).unwrap_or(0)).with_position(size);
        let bar = bar.with_style(style).with_message(self.name.to_owned());
        while let Some(chunk) = response.chunk().await? {
            file.write_all(&chunk)?;
            size += chunk.len() as u64;
            ensure!(
                blob.size.is_none_or(|expected| size <= expected),
                Damaged("it is longer than the hub said".into())
            );
            bar.set_position(size);
        }
        bar.finish_and_clear();
        ensure!(blob.size.is_none_or(|expected| size == expected), Damaged(format!("it ended after {size} bytes")));
        Ok(())
    }
}

/// Begins with a copy of the longest partial file, so that a pod which was restarted goes on where it was.
fn continuing_another(blobs: &Path, blob: &Blob) -> Result<NamedTempFile> {
    let longest = partials(blobs, blob).max_by_key(|path| size_of(path)).and_then(|path| File::open(path).ok());
    let mut own = temporary(blobs, &format!("{}.", blob.etag))?;
    if let Some(mut longest) = longest {
        io::copy(&mut longest, own.as_file_mut())?;
    }
    remove_abandoned(blobs, blob);
    Ok(own)
}

fn remove_abandoned(blobs: &Path, blob: &Blob) {
    let idle_time = |path: &Path| fs::metadata(path).ok()?.modified().ok()?.elapsed().ok();
    for path in partials(blobs, blob).filter(|path| idle_time(path).is_some_and(|time| time > ABANDONED)) {
        let _ = fs::remove_file(path);
    }
}

fn partials(blobs: &Path, blob: &Blob) -> impl Iterator<Item = PathBuf> {
    let is_partial = |name: &str| name.starts_with(&format!("{}.", blob.etag)) && name.ends_with(PARTIAL);
    let entries = fs::read_dir(blobs).into_iter().flatten().flatten();
    entries.filter(move |entry| entry.file_name().to_str().is_some_and(is_partial)).map(|entry| entry.path())
}

fn size_of(path: &Path) -> u64 {
    fs::metadata(path).map_or(0, |metadata| metadata.len())
}
