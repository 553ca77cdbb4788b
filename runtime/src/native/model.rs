//! What the runtime knows of a model: its tokenizer, chat template, limits and defaults. Weights are the workers'.

mod defaults;
pub mod fingerprint;
pub mod hub;
mod sim;
mod template;
mod tokenizer;
mod weights;

use std::{fs, path::Path, sync::Arc};

use anyhow::{Context, Result, anyhow, ensure};
pub use defaults::Defaults;
use lastword_protocol::{
    Token,
    grammar::Lexicon,
    model::{ModelConfig, apply_overrides},
};
use regex::{Captures, Regex};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
pub use template::{Conversation, Template, Templates};
use tokenizers::Tokenizer;
use tracing::warn;

use super::text::{ThinkFormat, ToolFormat, Vocabulary};
use crate::base::resume::Digest;

/// The fingerprint reads these, in this order.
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

pub struct Model {
    pub tokenizer: Tokenizer,
    pub vocabulary: Arc<Vocabulary>,
    /// How many logits the model has, which can be more than the tokenizer has tokens.
    pub vocab_size: usize,
    /// Or why there can be no chat.
    pub templates: Result<Templates, String>,
    /// For the workers: `config.json`, with the overrides.
    pub config: String,
    pub context: usize,
    longest_context: usize,
    pub end_tokens: Vec<Token>,
    pub defaults: Defaults,
    /// Set by `identified`, since it takes the weights.
    pub fingerprint: Digest,
    /// The overrides that change answers, for the fingerprint.
    departures: Vec<String>,
}

/// What the operator puts in place of the model's own.
#[derive(Default)]
pub struct Overrides {
    pub config: Map<String, Value>,
    pub int8: bool,
    pub template: Option<String>,
    pub template_variables: Map<String, Value>,
    pub tool_format: Option<ToolFormat>,
    pub think_format: Option<ThinkFormat>,
}

/// The model may be sound, but it is not of a kind that our engine runs.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unsupported(pub String);

impl Model {
    /// Reads all but the weights, so that a model can be refused before they are downloaded.
    pub fn load(folder: &Path, overrides: &Overrides) -> Result<Self> {
        let lacks = |name: &str| Unsupported(format!("{} has no {name}", folder.display()));
        ensure!(folder.join("config.json").exists(), lacks("config.json"));
        let mut raw_config = read(folder, "config.json")?;
        apply_overrides(&mut raw_config, &overrides.config);
        let config = ModelConfig::parse(&raw_config)
            .map_err(|error| Unsupported(format!("{}: {error}", folder.join("config.json").display())))?;
        ensure!(folder.join("tokenizer.json").exists(), lacks("tokenizer.json"));

        let generation = read_settings(folder, "generation_config.json")?;
        let mut settings = read_settings(folder, "special_tokens_map.json")?;
        settings.extend(read_settings(folder, "tokenizer_config.json")?);
        let settings = Value::from(settings);
        let (tokenizer, vocabulary) = tokenizer::read(read(folder, "tokenizer.json")?, &settings)
            .with_context(|| folder.join("tokenizer.json").display().to_string())?;

        let named_end = tokenizer::special_token(&settings["eos_token"]).and_then(|name| tokenizer.token_to_id(name));
        let listed_ends = [generation.get("eos_token_id"), raw_config.get("eos_token_id")];
        let mut end_tokens: Vec<Token> =
            listed_ends.into_iter().flatten().flat_map(defaults::ids).chain(named_end).collect();
        end_tokens.sort_unstable();
        end_tokens.dedup();
        let (templates, mut departures) =
            template::find(template::Sources::read(folder, &settings), &settings, overrides)?;
        if !overrides.config.is_empty() {
            departures.push(Value::from(overrides.config.clone()).to_string());
        }
        if overrides.int8 {
            departures.push("quantization int8".into());
        }
        Ok(Self {
            tokenizer,
            vocabulary,
            vocab_size: config.vocab,
            templates,
            config: raw_config.to_string(),
            context: config.context,
            longest_context: config.longest_context(),
            end_tokens,
            defaults: Defaults::read(&generation),
            fingerprint: Digest::default(),
            departures,
        })
    }

    pub fn identified(self, folder: &Path, with_weights: bool) -> Result<Self> {
        let has_weights = [WHOLE, INDEX].iter().any(|name| folder.join(name).exists());
        ensure!(has_weights || !with_weights, no_safetensors(folder.display()));
        let fingerprint = fingerprint::departing(fingerprint::of_folder(folder, with_weights)?, &self.departures);
        Ok(Self { fingerprint, ..self })
    }

    pub fn limit_context(&mut self, limit: Option<usize>) -> Result<()> {
        let (own, limit) = (self.longest_context, limit.unwrap_or(self.context));
        ensure!(limit <= own, "--max-model-len is {limit}, but the model's context is {own}");
        self.context = limit;
        Ok(())
    }

    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<Token>> {
        Ok(self.tokenizer.encode_fast(text, add_special_tokens).map_err(|error| anyhow!(error))?.get_ids().to_vec())
    }

    pub fn lexicon(&self) -> Lexicon {
        Lexicon { tokens: self.vocabulary.marked(self.vocab_size), end_tokens: self.end_tokens.clone() }
    }

    pub fn special_token(&self, name: &str) -> Option<Token> {
        self.tokenizer.token_to_id(name).filter(|&token| self.vocabulary.is_special(token))
    }

    pub fn decode(&self, tokens: &[Token]) -> String {
        self.tokenizer.decode(tokens, false).unwrap_or_default()
    }
}

fn no_safetensors(model: impl std::fmt::Display) -> Unsupported {
    Unsupported(format!("{model} has no {WHOLE}: only safetensors weights are supported"))
}

/// An optional file. One that is damaged is an error, since it may hold the end tokens or the template.
fn read_settings(folder: &Path, name: &str) -> Result<Map<String, Value>> {
    let path = folder.join(name);
    if !path.exists() {
        return Ok(Map::new());
    }
    // Python writes these three where JSON has no number. In quotes, each is only an odd value.
    let bare = Regex::new(r#"("(?:[^"\\]|\\.)*")|-?Infinity|NaN"#)?;
    let quoted = |found: &Captures| found.get(1).map_or(format!("\"{}\"", &found[0]), |text| text.as_str().into());
    let parse =
        || -> Result<Value> { Ok(serde_json::from_str(&bare.replace_all(&fs::read_to_string(&path)?, quoted))?) };
    match parse().with_context(|| format!("cannot read {}", path.display()))? {
        Value::Object(settings) => Ok(settings),
        _ => {
            warn!(file = name, "An optional file of the model holds no object, and is passed over");
            Ok(Map::new())
        }
    }
}

fn read<T: DeserializeOwned>(folder: &Path, name: &str) -> Result<T> {
    let path = folder.join(name);
    let parse = || -> Result<T> { Ok(serde_json::from_slice(&fs::read(&path)?)?) };
    parse().with_context(|| format!("cannot read {}", path.display()))
}

fn read_optional<T: DeserializeOwned>(folder: &Path, name: &str) -> Result<Option<T>> {
    folder.join(name).exists().then(|| read(folder, name)).transpose()
}
