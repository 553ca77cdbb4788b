//! What `/v1/models` says of a server: whose it is, and which model it has.

use std::collections::{BTreeMap, BTreeSet};

use lastword_policy::route::Model;
use reqwest::StatusCode;
use serde::Deserialize;
use serde_json::Value;
use sha2::{Digest as _, Sha256};

use super::{Profile, Promise, Response};
use crate::base::resume;

pub const PATH: &str = "/v1/models";

#[derive(Default)]
pub struct Models {
    pub owner: Option<String>,
    /// All that is said of the base models.
    pub names: BTreeSet<String>,
    /// Those of them that a request may give.
    pub served_as: BTreeSet<String>,
    root: Option<String>,
    adapters: BTreeMap<String, String>,
    is_hidden: bool,
}

#[derive(Deserialize)]
struct List {
    data: Vec<Card>,
}

#[derive(Deserialize)]
struct Card {
    id: String,
    owned_by: Option<String>,
    /// The hub id or the folder, from vLLM and SGLang.
    root: Option<String>,
    parent: Option<String>,
    /// These two are llama-server's.
    aliases: Option<Vec<String>>,
    #[serde(default)]
    meta: Value,
}

impl Models {
    /// `None` if the server has no such list.
    pub fn read(page: &Response) -> Option<Self> {
        if [StatusCode::UNAUTHORIZED, StatusCode::FORBIDDEN].contains(&page.status) {
            return Some(Self { is_hidden: true, ..Self::default() });
        }
        let mut models = Self::default();
        for card in page.json::<List>().filter(|_| page.status.is_success())?.data {
            models.owner = models.owner.or(card.owned_by);
            if card.parent.is_some() {
                models.adapters.insert(card.id, card.root.unwrap_or_default());
                continue;
            }
            models.served_as.extend(card.aliases.iter().flatten().chain([&card.id]).cloned());
            models.root = models.root.or_else(|| card.root.clone());
            let sizes = ["n_params", "size"].into_iter().filter_map(|name| Some(card.meta.get(name)?.to_string()));
            models.names.extend(sizes.chain(card.aliases.unwrap_or_default()).chain(card.root).chain([card.id]));
        }
        Some(models)
    }

    pub fn is_hidden(&self) -> bool {
        self.is_hidden
    }

    pub fn profile(self, engine: &str, version: &str) -> Profile {
        self.profile_from([], engine, version)
    }

    /// With more that is known of where the weights came from.
    pub fn profile_from<'a>(self, source: impl IntoIterator<Item = &'a str>, engine: &str, version: &str) -> Profile {
        let source: Vec<_> = source.into_iter().map(String::from).collect();
        let all_names = self.names.iter().chain(&source).cloned().collect();
        let source = source.into_iter().next().or(self.root);
        Profile {
            engine: engine.into(),
            promise: Promise::Replay,
            takes_any_name: true,
            model: digest(version, &all_names),
            listed_model: digest(version, &self.names),
            label: label(source.as_deref(), version),
            source,
            names: self.served_as.into_iter().chain(self.adapters.keys().cloned()).collect(),
            adapters: self.adapters,
            hides_models: self.is_hidden,
            ..Profile::default()
        }
    }
}

/// Only the end of a path or a URL, since anyone may read a pod's readiness.
pub fn label(source: Option<&str>, version: &str) -> String {
    let parts = source.and_then(|it| it.split('?').next()).unwrap_or_default().rsplit('/');
    let mut parts: Vec<_> = parts.filter(|it| !it.is_empty() && !it.contains('@')).take(2).collect();
    parts.reverse();
    format!("{} {version}", parts.join("/")).trim().into()
}

fn digest(version: &str, names: &BTreeSet<String>) -> Model {
    let named = serde_json::to_vec(&(version, names)).expect("they are strings");
    hex::encode(resume::digest(Sha256::new_with_prefix(named))).into()
}
