//! Turns a hub id into a folder in the cache that Python's Hugging Face clients use too.
//!
//! The hf-hub crate is not used: 0.5 reads a file's metadata from a ranged GET, which mirrors answer without it, and
//! 1.0 adds a hundred packages. This asks with HEAD, as Python's client does.

use std::{
    collections::BTreeSet,
    env,
    fs::{self, File},
    io::Write,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use reqwest::{Client, RequestBuilder, StatusCode, header, redirect::Policy};
use serde::Deserialize;
use tracing::{info, warn};

use super::{INDEX, TEXT_FILES, WHOLE};

const LISTING_TIMEOUT: Duration = Duration::from_secs(15);
const SILENCE: Duration = Duration::from_secs(300);
const ATTEMPTS: u64 = 5;

struct Repo {
    id: String,
    endpoint: String,
    token: Option<String>,
    cache: PathBuf,
    /// Its folder's name in the cache.
    name: String,
}

#[derive(Deserialize)]
struct Listing {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

/// Blocks its thread on files and their locks.
pub async fn resolve(model: &str, revision: &str, with_weights: bool) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        return Ok(model.into());
    }
    let id = model.trim_start_matches("https://huggingface.co/").trim_end_matches('/');
    ensure!(
        id.split('/').all(is_name) && id.split('/').count() <= 2 && !Path::new(model).exists(),
        "--model {model:?} is neither a folder nor a hub id such as HuggingFaceTB/SmolLM2-360M-Instruct"
    );
    let repo = Repo::from_env(id);
    let reference = repo.path("refs").join(revision);
    let known = fs::read_to_string(&reference).unwrap_or(revision.into());
    let cached = Some(repo.path("snapshots").join(known.trim())).filter(|folder| folder.is_dir());
    if setting("HF_HUB_OFFLINE").is_some_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase())) {
        return cached.with_context(|| format!("HF_HUB_OFFLINE is set, and {id} is not in {}", repo.cache.display()));
    }
    let Listing { sha, siblings } = match (repo.list(revision).await, cached) {
        (Ok(listing), _) => listing,
        (Err(error), Some(cached)) => {
            warn!(error = format!("{error:#}"), "The hub did not list the model, so the cached one is used");
            return Ok(cached);
        }
        (Err(error), None) => bail!("{model} is not a folder, and the hub did not list it: {error:#}"),
    };

    // By commit, so that a push in the middle cannot mix two revisions.
    let folder = repo.path("snapshots").join(&sha);
    let has = |name: &str| is_name(name) && siblings.iter().any(|sibling| sibling.rfilename == name);
    for name in TEXT_FILES.into_iter().filter(|name| has(name)) {
        repo.fetch(&sha, name).await?;
    }
    // Before the weights, so that an unsupported model costs no gigabytes.
    super::read_config(&folder)?;
    if with_weights && has(INDEX) {
        repo.fetch(&sha, INDEX).await?;
        let index: serde_json::Value = super::read(&folder, INDEX)?;
        let shards = index["weight_map"].as_object().into_iter().flatten().filter_map(|(_, shard)| shard.as_str());
        for shard in shards.collect::<BTreeSet<_>>() {
            ensure!(has(shard), "{INDEX} names {shard:?}, which {id} does not have");
            repo.fetch(&sha, shard).await?;
        }
    } else if with_weights {
        ensure!(has(WHOLE), "{id} has no {WHOLE}: only safetensors weights are supported");
        repo.fetch(&sha, WHOLE).await?;
    }
    if known.trim() != sha {
        fs::create_dir_all(reference.parent().unwrap_or(&repo.cache))?;
        fs::write(reference, sha)?;
    }
    Ok(folder)
}

impl Repo {
    fn from_env(id: &str) -> Self {
        let path = |name| setting(name).map(PathBuf::from);
        let caches = path("XDG_CACHE_HOME").unwrap_or(env::home_dir().unwrap_or_default().join(".cache"));
        let home = path("HF_HOME").unwrap_or(caches.join("huggingface"));
        Self {
            id: id.into(),
            endpoint: setting("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()).trim_end_matches('/').into(),
            token: setting("HF_TOKEN").or(fs::read_to_string(home.join("token")).ok()),
            cache: path("HF_HUB_CACHE").unwrap_or(home.join("hub")),
            name: format!("models--{}", id.replace('/', "--")),
        }
    }

    fn path(&self, part: &str) -> PathBuf {
        self.cache.join(&self.name).join(part)
    }

    fn authorised(&self, request: RequestBuilder) -> RequestBuilder {
        match &self.token {
            Some(token) => request.bearer_auth(token.trim()),
            None => request,
        }
    }

    async fn list(&self, revision: &str) -> Result<Listing> {
        let url = format!("{}/api/models/{}/revision/{}", self.endpoint, self.id, revision.replace('/', "%2F"));
        let response = self.authorised(Client::builder().timeout(LISTING_TIMEOUT).build()?.get(url)).send().await?;
        let status = response.status();
        ensure!(status.is_success(), "{status}. Check the name and revision; a private model needs HF_TOKEN");
        let listing: Listing = response.json().await?;
        ensure!(is_name(&listing.sha), "{:?} is no commit", listing.sha);
        Ok(listing)
    }

    async fn fetch(&self, commit: &str, name: &str) -> Result<()> {
        let link = self.path("snapshots").join(commit).join(name);
        let mut attempts = 0;
        while !link.exists() {
            info!(file = name, "Downloading");
            let Err(error) = self.download(commit, name, &link).await else { break };
            attempts += 1;
            match error.downcast_ref::<reqwest::Error>().map(|error| error.status().map(|status| status.as_u16())) {
                Some(Some(401 | 403)) => bail!("{error}. A gated model needs HF_TOKEN, and its licence accepted"),
                Some(_) if attempts < ATTEMPTS => warn!(file = name, %error, "The download failed, and is tried again"),
                _ => return Err(error.context(format!("cannot download {name} into {}", self.cache.display()))),
            }
            tokio::time::sleep(Duration::from_secs(attempts)).await;
        }
        Ok(())
    }

    async fn download(&self, commit: &str, name: &str, link: &Path) -> Result<()> {
        let url = format!("{}/{}/resolve/{commit}/{name}", self.endpoint, self.id);
        let etag = self.etag(&url).await?;
        let (blobs, locks) = (self.path("blobs"), self.cache.join(".locks").join(&self.name));
        [&blobs, &locks, &self.path("snapshots").join(commit)].into_iter().try_for_each(fs::create_dir_all)?;
        // Replicas may share the cache. Python's client takes the same lock.
        let lock = File::create(locks.join(format!("{etag}.lock")))?;
        lock.lock()?;
        if !blobs.join(&etag).exists() {
            let partial = blobs.join(format!("{etag}.incomplete"));
            self.append_rest(&url, name, File::options().create(true).append(true).open(&partial)?).await?;
            fs::rename(partial, blobs.join(&etag))?;
        }
        if !link.exists() {
            let _ = fs::remove_file(link);
            symlink(Path::new("../../blobs").join(etag), link)?;
        }
        Ok(())
    }

    /// A blob's name. The hub gives it as it redirects to its storage, whose own ETag is another.
    async fn etag(&self, url: &str) -> Result<String> {
        let within_hub = Policy::custom(|hop| {
            let follows = hop.previous().len() < 10 && hop.previous()[0].host() == hop.url().host();
            if follows { hop.follow() } else { hop.stop() }
        });
        let client = Client::builder().redirect(within_hub).timeout(SILENCE).build()?;
        let response = self.authorised(client.head(url)).send().await?.error_for_status()?;
        let etag = response.headers().get("x-linked-etag").or(response.headers().get(header::ETAG));
        let etag = etag.and_then(|etag| etag.to_str().ok()).map(|etag| etag.trim_start_matches("W/").trim_matches('"'));
        etag.filter(|etag| is_name(etag)).map(String::from).context("the hub gave no ETag")
    }

    async fn append_rest(&self, url: &str, name: &str, mut file: File) -> Result<()> {
        // The last byte is asked for again, so that the range is never empty.
        let kept = file.metadata()?.len().saturating_sub(1);
        let mut request = self.authorised(Client::builder().read_timeout(SILENCE).build()?.get(url));
        if kept > 0 {
            request = request.header(header::RANGE, format!("bytes={kept}-"));
        }
        let mut response = request.send().await?.error_for_status()?;
        let kept = if response.status() == StatusCode::PARTIAL_CONTENT { kept } else { 0 };
        file.set_len(kept)?;
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
        let bar = ProgressBar::new(kept + response.content_length().unwrap_or(0)).with_position(kept);
        let bar = bar.with_style(style).with_message(name.to_owned());
        while let Some(chunk) = response.chunk().await? {
            file.write_all(&chunk)?;
            bar.inc(chunk.len() as u64);
        }
        bar.finish_and_clear();
        Ok(())
    }
}

/// Safe as one part of a path or a URL.
fn is_name(part: &str) -> bool {
    !part.is_empty()
        && !part.starts_with('.')
        && part.chars().all(|it| it.is_ascii_alphanumeric() || "-_.".contains(it))
}

fn setting(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}
