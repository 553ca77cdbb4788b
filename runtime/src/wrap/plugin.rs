//! The vLLM plug-in, which this program carries, so that an engine's image need not change.

use std::{env, fs, path::Path, process::Command};

use anyhow::{Context, Result};

macro_rules! modules {
    ($($name:literal),*) => {
        [$((concat!("lastword_vllm/", $name), include_str!(concat!("../../../plugin/lastword_vllm/", $name)))),*]
    };
}

const MODULES: [(&str, &str); 6] =
    modules!("__init__.py", "core.py", "fit.py", "front_end.py", "given.py", "patches.py");
/// What pip would write. vLLM finds its plug-ins by these.
const METADATA: [(&str, &str); 2] = [
    (
        "lastword_vllm.dist-info/METADATA",
        concat!("Metadata-Version: 2.1\nName: lastword-vllm\nVersion: ", env!("CARGO_PKG_VERSION"), "\n"),
    ),
    ("lastword_vllm.dist-info/entry_points.txt", "[vllm.general_plugins]\nlastword = lastword_vllm:register\n"),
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

/// Any command gets it, since a script may start vLLM. No other program looks for it.
pub fn give(command: &mut Command) -> Result<tempfile::TempDir> {
    let folder =
        tempfile::Builder::new().prefix("lastword-plugin-").tempdir().context("no temporary folder can be made")?;
    write(folder.path())?;
    let theirs = env::var_os("PYTHONPATH").filter(|paths| !paths.is_empty());
    let paths = [folder.path().to_owned()].into_iter().chain(theirs.iter().flat_map(env::split_paths));
    command.env("PYTHONPATH", env::join_paths(paths)?);
    // With this set, vLLM loads only the plug-ins that it names.
    if let Ok(allowed) = env::var("VLLM_PLUGINS") {
        command.env("VLLM_PLUGINS", format!("{allowed},lastword"));
    }
    Ok(folder)
}
