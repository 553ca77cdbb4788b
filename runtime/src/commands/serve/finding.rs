//! Finds the model that the flags name, and fits it to them.

use std::{fs, num::NonZeroUsize, path::PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Map, Value};

use crate::{
    base::flags::{LoadFormat, Quantization, ReasoningParser, Serve, ToolCallParser},
    native::{
        model::{Model, Overrides, Unsupported, hub},
        text::{ThinkFormat, ToolFormat},
    },
};

/// Blocks its thread, for as long as a download takes.
pub fn model(options: &Serve) -> Result<(PathBuf, Model)> {
    let (overrides, with_weights) = (overrides(options)?, options.load_format != LoadFormat::Dummy);
    let wanted = hub::Wanted {
        model: &options.model,
        revision: &options.revision,
        cache: options.download_dir.as_deref(),
        with_weights,
    };
    let find = || -> Result<_> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (folder, model) =
            runtime.block_on(hub::resolve(&wanted, |it| fit(Model::load(it, &overrides)?, options)))?;
        let model = model.identified(&folder, with_weights)?;
        Ok((folder, model))
    };
    find().map_err(|error| match error.is::<Unsupported>() {
        true => anyhow!("{error:#}. To serve it with vLLM, and lose no request all the same: {}", options.wrap_line),
        false => error,
    })
}

pub fn sim(options: &Serve) -> Result<Model> {
    fit(Model::sim(&options.model, &overrides(options)?)?, options)
}

fn fit(mut model: Model, options: &Serve) -> Result<Model> {
    model.limit_context(options.max_model_len.map(NonZeroUsize::get))?;
    let context = model.context;
    ensure!(
        options.kv_cache_tokens.is_none_or(|tokens| tokens.get() >= context),
        "--kv-cache-tokens must hold one sequence of {context} tokens: raise it, or lower --max-model-len"
    );
    Ok(model)
}

fn overrides(options: &Serve) -> Result<Overrides> {
    let merged = |objects: &[Map<String, Value>]| {
        let mut whole = Map::new();
        objects.iter().for_each(|more| merge(&mut whole, more));
        whole
    };
    Ok(Overrides {
        config: merged(&options.hf_overrides),
        int8: options.quantization == Quantization::Int8,
        template: options.chat_template.as_deref().map(template).transpose()?,
        template_variables: merged(&options.default_chat_template_kwargs),
        tool_format: options.tool_call_parser.map(|parser| match parser {
            ToolCallParser::Hermes => ToolFormat::Hermes,
            ToolCallParser::Llama3Json => ToolFormat::Llama,
            ToolCallParser::Mistral => ToolFormat::Mistral,
            ToolCallParser::Qwen3Coder => ToolFormat::Qwen3Coder,
            ToolCallParser::Functionary => ToolFormat::Functionary,
        }),
        think_format: options.reasoning_parser.map(|parser| match parser {
            ReasoningParser::Qwen3 | ReasoningParser::DeepseekR1 => ThinkFormat::Tags,
            ReasoningParser::Mistral => ThinkFormat::Mistral,
        }),
    })
}

/// No path has Jinja's delimiters, and no template lacks them.
fn template(given: &str) -> Result<String> {
    if given.contains("{{") || given.contains("{%") {
        return Ok(given.into());
    }
    fs::read_to_string(given.trim()).with_context(|| format!("cannot read --chat-template {given}"))
}

/// Dotted flags each give one field of an object.
fn merge(into: &mut Map<String, Value>, more: &Map<String, Value>) {
    for (name, value) in more {
        match (into.get_mut(name), value) {
            (Some(Value::Object(inner)), Value::Object(more)) => merge(inner, more),
            _ => drop(into.insert(name.clone(), value.clone())),
        }
    }
}
