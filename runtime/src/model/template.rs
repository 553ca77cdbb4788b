//! Renders a model's chat template as transformers does.

use std::{fs, io, path::Path};

use anyhow::{Context, Result};
use minijinja::{
    Environment, Error, ErrorKind, State,
    syntax::SyntaxConfig,
    value::{Kwargs, Serde},
};
use serde::Serialize;
use serde_json::{Map, Value, ser::PrettyFormatter};

use crate::text::{THINK, ToolFormat};

/// Template instructions for one render. A long conversation with many tools takes about a hundredth of it.
pub const FUEL: u64 = 5_000_000;
const NAME: &str = "chat";
/// Where `strftime_now` finds the time, which is passed in so that a render can be repeated.
const NOW: &str = "__lastword_now";

pub struct Template {
    environment: Environment<'static>,
    pub tools: Option<ToolFormat>,
    /// Whether the model writes its reasoning before its answer.
    pub thinks: bool,
}

pub struct Conversation<'a> {
    pub messages: &'a [Value],
    pub tools: Option<&'a [Value]>,
    pub add_generation_prompt: bool,
    pub extra: Option<&'a Map<String, Value>>,
    pub now: jiff::civil::DateTime,
}

impl Template {
    /// A base model has none.
    pub fn find(folder: &Path, settings: &Value) -> Result<Option<Self>> {
        let file = folder.join("chat_template.jinja");
        let (source, origin) = if file.exists() {
            (Some(fs::read_to_string(&file).with_context(|| format!("cannot read {}", file.display()))?), file)
        } else {
            let given = &settings["chat_template"];
            let named = given.as_array().and_then(|all| all.iter().find(|one| one["name"] == "default"));
            let source = named.map_or(given, |one| &one["template"]).as_str().map(String::from);
            (source, folder.join("tokenizer_config.json"))
        };
        let template = source.map(|source| Self::new(source, settings)).transpose();
        template.with_context(|| format!("the chat template in {} is not valid", origin.display()))
    }

    pub fn new(source: String, settings: &Value) -> Result<Self> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_filter("tojson", to_json);
        environment.add_function("strftime_now", strftime_now);
        environment.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
        for (name, value) in settings.as_object().into_iter().flatten().filter(|(name, _)| name.ends_with("_token")) {
            if let Some(token) = special_token(value) {
                environment.add_global(name.clone(), token.to_owned());
            }
        }
        // Jinja reads every line ending as a newline.
        let source = source.replace("\r\n", "\n");
        let (tools, thinks) = (ToolFormat::of_template(&source), THINK.iter().all(|marker| source.contains(marker)));
        environment.add_template_owned(NAME, source)?;
        Ok(Self { environment, tools, thinks })
    }

    pub fn render(&self, conversation: &Conversation<'_>) -> Result<String, Error> {
        let mut context = conversation.extra.cloned().unwrap_or_default();
        context.insert("messages".into(), conversation.messages.into());
        context.insert("tools".into(), conversation.tools.into());
        context.insert("add_generation_prompt".into(), conversation.add_generation_prompt.into());
        context.insert(NOW.into(), conversation.now.to_string().into());
        self.environment.get_template(NAME)?.render(Serde(&context))
    }
}

/// Older files give a token as an object.
pub fn special_token(value: &Value) -> Option<&str> {
    value.as_str().or(value["content"].as_str())
}

fn strftime_now(state: &State, format: &str) -> Result<String, Error> {
    let now: jiff::civil::DateTime = state.lookup(NOW).unwrap_or_default().to_string().parse().map_err(invalid)?;
    jiff::fmt::strtime::format(format, now).map_err(invalid)
}

/// Python's `json.dumps`, which escapes no HTML and puts a space after each separator.
fn to_json(value: minijinja::Value, options: Kwargs) -> Result<String, Error> {
    fn write(value: &minijinja::Value, formatter: impl serde_json::ser::Formatter) -> Result<String, Error> {
        let mut serializer = serde_json::Serializer::with_formatter(Vec::new(), formatter);
        value.serialize(&mut serializer).map_err(invalid)?;
        String::from_utf8(serializer.into_inner()).map_err(invalid)
    }
    match options.get::<Option<u8>>("indent")? {
        Some(indent) => write(&value, PrettyFormatter::with_indent(&vec![b' '; indent.into()])),
        None => write(&value, Spaced),
    }
}

struct Spaced;

impl serde_json::ser::Formatter for Spaced {
    fn begin_array_value<W: ?Sized + io::Write>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        out.write_all(if first { b"" } else { b", " })
    }

    fn begin_object_key<W: ?Sized + io::Write>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(out, first)
    }

    fn begin_object_value<W: ?Sized + io::Write>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(b": ")
    }
}

fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}
