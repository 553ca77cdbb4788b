//! Renders a model's chat template as transformers does.

mod habits;
mod jinja;
mod json;
mod python;
mod sources;
mod strings;

use anyhow::{Context, Result};
use habits::Habits;
use minijinja::{Environment, Error, value::Serde};
use serde_json::{Map, Value};
pub use sources::{Sources, TOOL_TEMPLATE};
use tracing::warn;

use super::{Overrides, tokenizer::special_token};
use crate::{
    base::numbers,
    native::text::{ThinkFormat, ToolFormat},
};

const NAME: &str = "chat";

pub struct Templates {
    plain: Template,
    /// Some models have another for chats that offer tools.
    for_tools: Option<Template>,
}

pub struct Template {
    environment: Environment<'static>,
    /// `None` if there is no sign of any format that can be read.
    pub tools: Option<ToolFormat>,
    /// If the model writes its reasoning before its answer.
    pub thinks: Option<ThinkFormat>,
    pub habits: Habits,
    /// Whether it has anything to say of tools, in a way that can be read or not.
    mentions_tools: bool,
}

pub struct Conversation<'a> {
    pub messages: &'a [Map<String, Value>],
    pub tools: Option<&'a [Value]>,
    pub add_generation_prompt: bool,
    pub extra: Option<&'a Map<String, Value>>,
    pub now: jiff::civil::DateTime,
}

/// The templates or why there are none, and those of the overrides that differ from what the model would do anyway.
///
/// Only the operator's own template is fatal when it is not valid.
pub fn find(
    own: Result<Sources>,
    settings: &Value,
    overrides: &Overrides,
) -> Result<(Result<Templates, String>, Vec<String>)> {
    let mut departures = Vec::new();
    let is_own = |given: &&String| own.as_ref().is_ok_and(|own| *own == Sources::only(given));
    let templates = if let Some(given) = overrides.template.as_ref().filter(|given| !is_own(given)) {
        departures.push(given.clone());
        let templates = Templates::new(Sources::only(given), settings, overrides, &mut departures);
        templates.context("--chat-template is not valid")?.context("--chat-template is empty").map(Ok)?
    } else {
        match own.and_then(|own| Templates::new(own, settings, overrides, &mut departures)) {
            Ok(templates) => templates.ok_or("this model has no chat template".into()),
            Err(error) => {
                let error = format!("{error:#}");
                warn!(error, "The chat template is not valid, so only completions are served. See --chat-template");
                Err(format!("this model's chat template is not valid ({error})"))
            }
        }
    };
    if !overrides.template_variables.is_empty() {
        departures.push(Value::from(overrides.template_variables.clone()).to_string());
    }
    Ok((templates, departures))
}

impl Templates {
    /// `None` for a base model.
    fn new(
        sources: Sources,
        settings: &Value,
        overrides: &Overrides,
        departures: &mut Vec<String>,
    ) -> Result<Option<Self>> {
        let Sources { plain, for_tools, is_stand_in } = sources;
        let (plain, for_tools) = if plain.is_some() { (plain, for_tools) } else { (for_tools, None) };
        let Some(plain) = plain else { return Ok(None) };
        let mut templates = Self { plain: Template::new(&plain, settings, overrides)?, for_tools: None };
        match for_tools.map(|source| Template::new(&source, settings, overrides)).transpose() {
            Ok(template) => templates.for_tools = template,
            Err(error) => warn!(error = format!("{error:#}"), "The tool_use template is not valid, and is passed over"),
        }
        let with_tools = templates.for_tools.as_mut().unwrap_or(&mut templates.plain);
        if is_stand_in {
            // Stored resume strings depend on its prompts, in which calls are left out.
            with_tools.habits.shows_calls = true;
        } else if overrides.tool_format.is_none() {
            with_tools.warn_of_unread_calls();
        }
        // vLLM has one name for both of Mistral's formats.
        let tool_format = overrides.tool_format.map(|format| match with_tools.tools {
            Some(found @ ToolFormat::MistralArgs) if format == ToolFormat::Mistral => found,
            _ => format,
        });
        if tool_format.is_some() && tool_format != with_tools.tools {
            with_tools.tools = tool_format;
            departures.push(format!("{tool_format:?}"));
        }
        for template in templates.for_tools.iter_mut().chain([&mut templates.plain]) {
            if overrides.think_format.is_some() && overrides.think_format != template.thinks {
                template.thinks = overrides.think_format;
                departures.push(format!("{:?}", template.thinks));
            }
        }
        Ok(Some(templates))
    }

    pub fn choose(&self, offers_tools: bool) -> &Template {
        self.for_tools.as_ref().filter(|_| offers_tools).unwrap_or(&self.plain)
    }
}

impl Template {
    fn new(source: &str, settings: &Value, overrides: &Overrides) -> Result<Self> {
        let mut environment = jinja::environment(NAME, source)?;
        for (name, value) in settings.as_object().into_iter().flatten().filter(|(name, _)| name.ends_with("_token")) {
            if let Some(token) = special_token(value) {
                environment.add_global(name.clone(), token.to_owned());
            }
        }
        environment.add_global("documents", ());
        for (name, value) in &overrides.template_variables {
            environment.add_global(name.clone(), Serde(value));
        }
        let thinks = ThinkFormat::of_template(source);
        let mentions_tools = source.contains("tool_calls");
        let mut template = Self { environment, tools: None, thinks, habits: Habits::default(), mentions_tools };
        template.habits = Habits::of(&template);
        template.tools = template.habits.call_format.or(ToolFormat::guess(source));
        Ok(template)
    }

    pub fn render(&self, conversation: &Conversation<'_>) -> Result<String, Error> {
        let mut context = conversation.extra.cloned().unwrap_or_default();
        context.insert("messages".into(), conversation.messages.iter().cloned().collect());
        context.insert("tools".into(), conversation.tools.into());
        context.insert("add_generation_prompt".into(), conversation.add_generation_prompt.into());
        context.insert(jinja::NOW.into(), conversation.now.to_string().into());
        self.environment.get_template(NAME)?.render(Serde(&context)).map(numbers::unmark)
    }

    /// Those that it reads and that nothing sets, in order.
    pub fn unset_variables(&self, extra: &Map<String, Value>) -> Vec<String> {
        let read = self.environment.get_template(NAME).map(|template| template.undeclared_variables(false));
        let is_set = |name: &str| {
            ["messages", "tools", "add_generation_prompt"].contains(&name)
                || extra.contains_key(name)
                || self.environment.globals().any(|(global, _)| global == name)
        };
        let mut unset: Vec<_> = read.unwrap_or_default().into_iter().filter(|name| !is_set(name)).collect();
        unset.sort();
        unset
    }

    fn warn_of_unread_calls(&self) {
        let knows_tools = self.tools.is_some() || self.habits.offers_tools || self.mentions_tools;
        if knows_tools && self.habits.call_format.is_none() {
            let assumed = self.tools.unwrap_or(ToolFormat::Hermes).name();
            warn!(assumed, "The chat template writes tool calls in no known format. See --tool-call-parser");
        }
    }
}
