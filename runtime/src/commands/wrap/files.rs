//! Finds the files of a wrapped engine's model, and fingerprints them.

use std::{env, path::Path, sync::Arc};

use super::command::Command;
use crate::{
    base::resume::Digest,
    native::model::{fingerprint, hub},
    relay::upstream::Fingerprinter,
};

/// Those of vLLM, SGLang, TGI and llama-server.
const MODEL_FLAGS: [&str; 4] = ["--model", "--model-path", "--model-id", "-m"];

pub fn fingerprinter(command: Arc<Command>) -> Fingerprinter {
    Box::new(move |source| {
        let from_environment = env::var("LLAMA_ARG_MODEL").ok();
        let flagged = MODEL_FLAGS.into_iter().filter_map(|name| command.flag(name));
        let mut places = source.into_iter().chain(flagged).chain(from_environment.as_deref());
        places.find_map(|place| of(place, &command)).filter(|_| !command.has_random_weights())
    })
}

fn of(place: &str, command: &Command) -> Option<Digest> {
    let path = Path::new(place);
    if path.extension().is_some_and(|it| it == "gguf") {
        return fingerprint::of_file(path).ok();
    }
    let cache = command.flag("--download-dir").map(Path::new);
    let cached = || hub::cached(place, command.revision().unwrap_or("main"), cache);
    fingerprint::of_folder(&if path.is_dir() { path.into() } else { cached() }, true).ok()
}
