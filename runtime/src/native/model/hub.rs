//! Turns a hub id into a folder in the cache that Python's Hugging Face clients use too.
//!
//! The hf-hub crate is not used: 0.5 reads a file's metadata from a ranged GET, which mirrors answer without it, and
//! 1.0 adds a hundred packages. This asks with HEAD, as Python's client does.

mod checks;
mod download;
mod repo;
mod retry;

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use checks::is_whole;
use repo::{Listing, Repo, is_name};
use retry::Patience;
use tracing::warn;

use super::{INDEX, TEXT_FILES, WHOLE, no_safetensors, template::TOOL_TEMPLATE, weights::shards};

pub struct Wanted<'a> {
    pub model: &'a str,
    pub revision: &'a str,
    pub cache: Option<&'a Path>,
    pub with_weights: bool,
}

/// `load` gets the folder before any weights are downloaded, and may refuse the model. Blocks its thread on files and
/// their locks.
pub async fn resolve<T>(wanted: &Wanted<'_>, load: impl Fn(&Path) -> Result<T>) -> Result<(PathBuf, T)> {
    let Wanted { model, revision, .. } = *wanted;
    let from = |folder: PathBuf| load(&folder).map(|loaded| (folder, loaded));
    if Path::new(model).is_dir() {
        return from(model.into());
    }
    let id = model.trim_start_matches("https://huggingface.co/").trim_end_matches('/');
    ensure!(
        id.split('/').all(is_name) && id.split('/').count() <= 2 && !Path::new(model).exists(),
        "--model {model:?} is neither a folder nor a hub id such as HuggingFaceTB/SmolLM2-360M-Instruct"
    );
    let repo = Repo::from_env(id, wanted.cache);
    let cached = Some(cached(id, revision, wanted.cache)).filter(|folder| has_all(folder, wanted.with_weights));
    if repo::is_on("HF_HUB_OFFLINE") {
        let cache = repo.cache.display();
        return from(cached.with_context(|| format!("HF_HUB_OFFLINE is set, and {id} is not whole in {cache}"))?);
    }
    let patience = if cached.is_some() { Patience::Brief } else { Patience::Full };
    match (update(&repo, wanted, patience, &load).await, cached) {
        (Err(error), Some(cached)) => {
            // First, so that a model which is refused wherever it comes from gets no word about the hub.
            let found = from(cached)?;
            warn!(error = format!("{error:#}"), "The hub did not give the model, so the cached one is used");
            Ok(found)
        }
        (updated, _) => updated,
    }
}

/// Where the cache has a revision, if it has it.
pub fn cached(id: &str, revision: &str, cache: Option<&Path>) -> PathBuf {
    let repo = Repo::from_env(id, cache);
    repo.snapshot(fs::read_to_string(repo.path("refs").join(revision)).unwrap_or(revision.into()).trim())
}

async fn update<T>(
    repo: &Repo,
    wanted: &Wanted<'_>,
    patience: Patience,
    load: impl Fn(&Path) -> Result<T>,
) -> Result<(PathBuf, T)> {
    let listed = repo.list(wanted.revision, patience).await;
    let Listing { sha, siblings } =
        listed.with_context(|| format!("{} is not a folder, and the hub did not list it", wanted.model))?;
    // By commit, so that a push in the middle cannot mix two revisions.
    let folder = repo.snapshot(&sha);
    let has = |name: &str| siblings.iter().any(|sibling| sibling.rfilename == name);
    for name in TEXT_FILES.into_iter().chain([TOOL_TEMPLATE]).filter(|name| has(name)) {
        download::fetch(repo, &sha, name, patience).await?;
    }
    let loaded = load(&folder)?;
    if wanted.with_weights {
        ensure!(has(INDEX) || has(WHOLE), no_safetensors(&repo.id));
        if has(INDEX) {
            download::fetch(repo, &sha, INDEX, patience).await?;
        }
        let shards = shards(&folder)?;
        if let Some(shard) = shards.iter().find(|shard| !is_name(shard) || !has(shard)) {
            anyhow::bail!("{INDEX} names {shard:?}, which {} does not have", repo.id);
        }
        for shard in shards {
            download::fetch(repo, &sha, &shard, patience).await?;
        }
    }
    let reference = repo.path("refs").join(wanted.revision);
    let known = fs::read_to_string(&reference);
    // Only a whole copy takes the place of another, since the reference is what a start falls back on.
    if sha != wanted.revision && known.map_or(true, |known| wanted.with_weights && known.trim() != sha) {
        let parent = reference.parent().unwrap_or(&repo.cache);
        fs::create_dir_all(parent)?;
        let mut file = download::temporary(parent, ".")?;
        file.write_all(sha.as_bytes())?;
        file.persist(reference)?;
    }
    Ok((folder, loaded))
}

fn has_all(folder: &Path, with_weights: bool) -> bool {
    let has_weights =
        || shards(folder).is_ok_and(|shards| shards.iter().all(|name| is_whole(&folder.join(name), name)));
    folder.join("config.json").exists() && folder.join("tokenizer.json").exists() && (!with_weights || has_weights())
}
