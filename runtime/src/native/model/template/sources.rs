//! Where transformers finds a model's chat templates.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use serde_json::Value;

pub const TOOL_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";

#[derive(PartialEq)]
pub struct Sources {
    pub plain: Option<String>,
    pub for_tools: Option<String>,
    pub is_stand_in: bool,
}

impl Sources {
    /// Files take the place of all that `tokenizer_config.json` has.
    pub fn read(folder: &Path, settings: &Value) -> Result<Self> {
        let file = |name: &str| {
            let path = Some(folder.join(name)).filter(|path| path.exists());
            path.map(|path| fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display())))
                .transpose()
        };
        let (plain, for_tools) = (file("chat_template.jinja")?, file(TOOL_TEMPLATE)?);
        if plain.is_some() {
            return Ok(Self { plain, for_tools, is_stand_in: false });
        }
        let given = &settings["chat_template"];
        let named = |name: &str| {
            let listed = given.as_array().and_then(|all| all.iter().find(|one| one["name"] == name));
            listed.map_or(&given[name], |one| &one["template"]).as_str().map(String::from)
        };
        let plain = given.as_str().map(String::from).or(named("default"));
        Ok(Self { plain, for_tools: for_tools.or(named("tool_use")), is_stand_in: false })
    }

    pub fn only(source: &str) -> Self {
        Self { plain: Some(source.into()), for_tools: None, is_stand_in: false }
    }

    pub fn stand_in(source: &str) -> Self {
        Self { is_stand_in: true, ..Self::only(source) }
    }
}
