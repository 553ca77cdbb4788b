//! The plug-ins for vLLM and SGLang, which this program carries, so that an engine's image need not change.

use std::{env, fs, path::Path, process::Command};

use anyhow::{Context, Result};

macro_rules! modules {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!("../../../../plugin/", $name)))),*]
    };
}

const MODULES: [(&str, &str); 10] = modules!(
    "lastword_files.py",
    "lastword_patches.py",
    "lastword_sglang/__init__.py",
    "lastword_sglang/front_end.py",
    "lastword_sglang/scheduler.py",
    "lastword_vllm/__init__.py",
    "lastword_vllm/core.py",
    "lastword_vllm/fit.py",
    "lastword_vllm/front_end.py",
    "lastword_vllm/given.py"
);
/// What pip would write. An engine finds its plug-ins by these.
const METADATA: [(&str, &str); 2] = [
    (
        "lastword_vllm.dist-info/METADATA",
        concat!("Metadata-Version: 2.1\nName: lastword-vllm\nVersion: ", env!("CARGO_PKG_VERSION"), "\n"),
    ),
    (
        "lastword_vllm.dist-info/entry_points.txt",
        "[vllm.general_plugins]\nlastword = lastword_vllm:register\n[sglang.srt.plugins]\nlastword = lastword_sglang:register\n",
    ),
];

pub fn write(folder: &Path) -> Result<()> {
    for (name, text) in MODULES.into_iter().chain(METADATA) {
        let path = folder.join(name);
        let written =
            fs::create_dir_all(path.parent().expect("it is in a folder")).and_then(|()| fs::write(&path, text));
        written.with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

/// Any command gets them, since a script may start the engine. No other program looks for them.
pub fn give(command: &mut Command) -> Result<tempfile::TempDir> {
    let folder =
        tempfile::Builder::new().prefix("lastword-plugin-").tempdir().context("no temporary folder can be made")?;
    write(folder.path())?;
    let theirs = env::var_os("PYTHONPATH").filter(|paths| !paths.is_empty());
    let paths = [folder.path().to_owned()].into_iter().chain(theirs.iter().flat_map(env::split_paths));
    command.env("PYTHONPATH", env::join_paths(paths)?);
    // With its list set, an engine loads only the plug-ins that it names. SGLang takes an empty list for none given.
    let lists = ["VLLM_PLUGINS", "SGLANG_PLUGINS"].into_iter().filter_map(|name| Some((name, env::var(name).ok()?)));
    for (name, allowed) in lists.filter(|(name, allowed)| *name == "VLLM_PLUGINS" || !allowed.is_empty()) {
        command.env(name, format!("{allowed},lastword"));
    }
    Ok(folder)
}
