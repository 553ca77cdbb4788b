//! Finds the libtorch that `lastword-worker` needs, so that a missing one is named before any download.

use std::{
    env,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use tokio::process::Command;

const VERSION: &str = "2.11.0";
const ASK_PYTHON: &str = "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])";

/// The worker's `LD_LIBRARY_PATH`, where it needs one: from `LIBTORCH`, or as it was built, or from Python's torch.
pub async fn library_path(worker: &Path) -> Result<Option<OsString>> {
    let advice = format!("run `pip install torch=={VERSION}`, or set LIBTORCH to that wheel's site-packages/torch");
    if let Some(torch) = env::var_os("LIBTORCH").filter(|path| !path.is_empty()).map(PathBuf::from) {
        let path = within(worker, &torch).await;
        return path.map(Some).with_context(|| format!("LIBTORCH is not torch {VERSION} with CUDA 13: {advice}"));
    }
    if links(Command::new(worker)).await {
        return Ok(None);
    }
    let answer = Command::new("python3").args(["-E", "-P", "-c", ASK_PYTHON]).output().await;
    let torch = answer.map(|answer| String::from_utf8_lossy(&answer.stdout).trim().to_owned()).unwrap_or_default();
    match within(worker, Path::new(&torch)).await.filter(|_| !torch.is_empty()) {
        Some(path) => Ok(Some(path)),
        None => bail!("libtorch was not found: {advice}"),
    }
}

async fn within(worker: &Path, torch: &Path) -> Option<OsString> {
    // Another release would link, and then fail on a symbol.
    let header = fs::read_to_string(torch.join("include/torch/headeronly/version.h")).ok()?;
    let inherited = env::var_os("LD_LIBRARY_PATH");
    let ours = [torch.join("lib"), torch.join("../nvidia/cu13/lib")];
    let path = env::join_paths(ours.into_iter().chain(inherited.iter().flat_map(env::split_paths))).ok()?;
    let mut command = Command::new(worker);
    command.env("LD_LIBRARY_PATH", &path);
    (header.contains(VERSION) && links(command).await).then_some(path)
}

/// Asks the loader as `ldd` does, which takes milliseconds where a real start takes a second.
async fn links(mut worker: Command) -> bool {
    let listing = worker.env("LD_TRACE_LOADED_OBJECTS", "1").output().await;
    listing.is_ok_and(|listing| !String::from_utf8_lossy(&listing.stdout).contains("not found"))
}
