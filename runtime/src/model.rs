//! What the runtime knows of a model: its tokenizer, chat template, limits and defaults. Weights are the workers'.

mod fingerprint;
pub mod hub;
mod sim;
mod template;

use std::{fs, path::Path, sync::Arc};

use anyhow::{Context, Result, anyhow, ensure};
use lastword_protocol::{Token, grammar::Lexicon, model::ModelConfig};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
pub use template::{Conversation, Template};
use tokenizers::Tokenizer;

use crate::{resume::Digest, text::Vocabulary};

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
    pub template: Option<Template>,
    pub context: usize,
    pub end_tokens: Vec<Token>,
    pub defaults: Defaults,
    pub fingerprint: Digest,
}

/// From `generation_config.json`. As in vLLM, `do_sample` is not read.
#[derive(Clone, Default, Deserialize)]
pub struct Defaults {
    pub temperature: Option<f32>,
    pub top_p: Option<f32>,
    pub top_k: Option<u32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
    pub max_new_tokens: Option<usize>,
    #[serde(default)]
    eos_token_id: Value,
}

impl Model {
    pub fn load(folder: &Path, with_weights: bool) -> Result<Self> {
        let (raw_config, config) = read_config(folder)?;
        let defaults: Defaults = read_optional(folder, "generation_config.json")?.unwrap_or_default();
        let mut settings: Value = read_optional(folder, "special_tokens_map.json")?.unwrap_or_default();
        let overrides: Option<serde_json::Map<_, _>> = read_optional(folder, "tokenizer_config.json")?;
        for (key, value) in overrides.unwrap_or_default() {
            settings[key] = value;
        }
        let (tokenizer, vocabulary) = read_tokenizer(&read(folder, "tokenizer.json")?)
            .with_context(|| folder.join("tokenizer.json").display().to_string())?;

        let named_end = template::special_token(&settings["eos_token"]).and_then(|name| tokenizer.token_to_id(name));
        let listed_ends = [&defaults.eos_token_id, &raw_config["eos_token_id"]].into_iter().flat_map(|ids| {
            let ids = ids.as_array().map_or(std::slice::from_ref(ids), Vec::as_slice);
            ids.iter().filter_map(|id| id.as_u64()?.try_into().ok())
        });
        let mut end_tokens: Vec<Token> = listed_ends.chain(named_end).collect();
        end_tokens.sort_unstable();
        end_tokens.dedup();
        let template = Template::find(folder, &settings)?;
        Ok(Self {
            tokenizer,
            vocabulary,
            vocab_size: config.vocab,
            template,
            context: config.context,
            end_tokens,
            defaults,
            fingerprint: fingerprint::of_folder(folder, with_weights)?,
        })
    }

    pub fn limit_context(&mut self, limit: Option<usize>) -> Result<()> {
        let (own, limit) = (self.context, limit.unwrap_or(self.context));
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

    pub fn decode(&self, tokens: &[Token], skip_special_tokens: bool) -> String {
        self.tokenizer.decode(tokens, skip_special_tokens).unwrap_or_default()
    }
}

fn read_tokenizer(json: &Value) -> Result<(Tokenizer, Arc<Vocabulary>)> {
    let mut tokenizer: Tokenizer = json.to_string().parse().map_err(|error| anyhow!("{error}"))?;
    // Files saved after training can carry these, and would cut or pad a prompt in silence.
    tokenizer.with_padding(None).with_truncation(None).map_err(|error| anyhow!(error))?;
    Ok((tokenizer, Arc::new(Vocabulary::from_tokenizer(json)?)))
}

fn read_config(folder: &Path) -> Result<(Value, ModelConfig)> {
    let raw = read(folder, "config.json")?;
    let config =
        ModelConfig::parse(&raw).map_err(|error| anyhow!("{}: {error}", folder.join("config.json").display()))?;
    Ok((raw, config))
}

fn read<T: DeserializeOwned>(folder: &Path, name: &str) -> Result<T> {
    let path = folder.join(name);
    let parse = || -> Result<T> { Ok(serde_json::from_slice(&fs::read(&path)?)?) };
    parse().with_context(|| format!("cannot read {}", path.display()))
}

fn read_optional<T: DeserializeOwned>(folder: &Path, name: &str) -> Result<Option<T>> {
    folder.join(name).exists().then(|| read(folder, name)).transpose()
}
