//! Turns a hub id into a folder in the cache that Python's Hugging Face clients use too.

use std::{
    collections::BTreeSet,
    env,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use hf_hub::{
    Cache, Repo, RepoType,
    api::{
        RepoInfo,
        tokio::{Api, ApiBuilder, ApiError, ApiRepo},
    },
};
use tracing::{info, warn};

const TEXT_FILES: [&str; 6] = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
];
const WHOLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const LISTING_TIMEOUT: Duration = Duration::from_secs(15);
const ATTEMPTS: u32 = 5;

pub async fn resolve(model: &str, revision: &str, with_weights: bool) -> Result<PathBuf> {
    if Path::new(model).is_dir() {
        return Ok(model.into());
    }
    let id = model.trim_start_matches("https://huggingface.co/").trim_end_matches('/');
    let is_name = |part: &str| !part.is_empty() && !part.starts_with(['.', '~']) && !part.contains(char::is_whitespace);
    ensure!(
        id.split('/').all(is_name) && id.split('/').count() <= 2 && !Path::new(model).exists(),
        "--model {model:?} is neither a folder nor a hub id such as HuggingFaceTB/SmolLM2-360M-Instruct"
    );
    let cache = env::var_os("HF_HUB_CACHE").map_or_else(Cache::from_env, |path| Cache::new(path.into()));
    let repo = |revision: &str| Repo::with_revision(id.into(), RepoType::Model, revision.into());
    let stored = cache.repo(repo(revision));
    let config = stored.get(TEXT_FILES[0]).unwrap_or_else(|| stored.pointer_path(revision).join(TEXT_FILES[0]));
    let cached = config.parent().filter(|_| config.exists()).map(PathBuf::from);

    if env::var("HF_HUB_OFFLINE").is_ok_and(|value| ["1", "true", "yes", "on"].contains(&&*value.to_lowercase())) {
        return cached.with_context(|| format!("HF_HUB_OFFLINE is set, and {id} is not in {}", cache.path().display()));
    }
    let token = env::var("HF_TOKEN").ok().map(|token| token.trim().to_owned()).filter(|token| !token.is_empty());
    let api = ApiBuilder::from_env().with_cache_dir(cache.path().clone());
    let api = api.with_token(token.or(Cache::from_env().token())).with_max_files(4).build()?;
    let listing = match (list(&api, repo(revision)).await, cached) {
        (Ok(listing), _) => listing,
        (Err(error), Some(cached)) => {
            warn!(error = format!("{error:#}"), "The hub did not answer, so the cached model is used");
            return Ok(cached);
        }
        (Err(error), None) => bail!("{model} is not a folder, and the hub did not list it: {error:#}"),
    };

    // By commit, so that a push in the middle cannot mix two revisions.
    let snapshot = Snapshot { repo: api.repo(repo(&listing.sha)), folder: stored.pointer_path(&listing.sha) };
    let has = |name: &str| listing.siblings.iter().any(|sibling| sibling.rfilename == name);
    for name in TEXT_FILES.into_iter().filter(|name| has(name)) {
        snapshot.fetch(name).await?;
    }
    // Before the weights, so that an unsupported model costs no gigabytes.
    super::read_config(&snapshot.folder)?;
    if with_weights && has(INDEX) {
        snapshot.fetch(INDEX).await?;
        let index: serde_json::Value = super::read(&snapshot.folder, INDEX)?;
        let shards = index["weight_map"].as_object().into_iter().flatten().filter_map(|(_, shard)| shard.as_str());
        for shard in shards.collect::<BTreeSet<_>>() {
            ensure!(has(shard), "{INDEX} names {shard:?}, which {id} does not have");
            snapshot.fetch(shard).await?;
        }
    } else if with_weights {
        ensure!(has(WHOLE), "{id} has no {WHOLE}: only safetensors weights are supported");
        snapshot.fetch(WHOLE).await?;
    }
    if stored.get(TEXT_FILES[0]) != Some(snapshot.folder.join(TEXT_FILES[0])) {
        stored.create_ref(&listing.sha)?;
    }
    Ok(snapshot.folder)
}

async fn list(api: &Api, repo: Repo) -> Result<RepoInfo> {
    let response = api.repo(repo).info_request().timeout(LISTING_TIMEOUT).send().await?;
    let status = response.status();
    ensure!(status.is_success(), "{status}. Check the name and revision; a private model needs HF_TOKEN");
    Ok(response.json().await?)
}

struct Snapshot {
    repo: ApiRepo,
    folder: PathBuf,
}

impl Snapshot {
    async fn fetch(&self, name: &str) -> Result<()> {
        let mut attempts = 0;
        while !self.folder.join(name).exists() {
            info!(file = name, "Downloading");
            match self.repo.download_with_progress(name, indicatif::ProgressBar::new(0)).await {
                Ok(_) => break,
                // Another replica that shares the cache is fetching it.
                Err(ApiError::LockAcquisition(_)) => {}
                Err(ApiError::RequestError(error)) if error.status().is_some_and(|status| status.is_client_error()) => {
                    bail!("cannot download {name}: {error}. A gated model needs HF_TOKEN and its licence accepted")
                }
                Err(error) => {
                    attempts += 1;
                    ensure!(attempts < ATTEMPTS, "cannot download {name}: {error}");
                    warn!(file = name, %error, "The download failed, and will go on from where it stopped");
                    tokio::time::sleep(Duration::from_secs(attempts.into())).await;
                }
            }
        }
        Ok(())
    }
}
