//! The tools that a chat offers, and which of them its answer may call.

use serde_json::Value;

use super::{
    sampling::at_most,
    wire::{Chat, Function, Tool, ToolChoice, ToolMode},
};
use crate::{
    answer::Failure,
    base::numbers,
    native::{
        model::Model,
        text::{Calling, Signatures, ToolFormat},
    },
};

pub const MAX_TOOLS: usize = 512;

pub struct Toolbox {
    pub format: ToolFormat,
    /// Those that the answer may call.
    pub functions: Vec<Function>,
    pub required: bool,
    /// Whether a grammar must hold each call to `functions` and their schemas.
    pub strict: bool,
    pub parallel: bool,
}

impl Toolbox {
    /// `None` when the answer is to call nothing.
    pub fn of(chat: &Chat, model: &Model) -> Result<Option<Self>, Failure> {
        let tools = chat.tools.as_deref().unwrap_or_default();
        at_most("tools", tools.len(), MAX_TOOLS, "entries")?;
        let function = |(at, tool): (usize, &Value)| {
            let refuse =
                |cause: String| Failure::invalid("tools", format!("tools[{at}] is not a function: {cause:.300}"));
            let Tool { mut function } =
                serde_path_to_error::deserialize(tool).map_err(|error| refuse(error.to_string()))?;
            if !function.parameters.is_object() && !function.parameters.is_null() {
                return Err(refuse("function.parameters must be a JSON schema, as an object".into()));
            }
            numbers::round(&mut function.parameters);
            Ok(function)
        };
        let mut functions = tools.iter().enumerate().map(function).collect::<Result<Vec<_>, _>>()?;
        let mut parallel = chat.parallel_tool_calls != Some(false);
        let (mode, names) = match &chat.tool_choice {
            None => (ToolMode::Auto, None),
            Some(ToolChoice::Mode(mode)) => (*mode, None),
            Some(ToolChoice::Named(tool)) => {
                parallel = false;
                (ToolMode::Required, Some(std::slice::from_ref(tool)))
            }
            Some(ToolChoice::Allowed { allowed_tools }) => (allowed_tools.mode, Some(&allowed_tools.tools[..])),
        };
        if let Some(names) = names {
            at_most("tool_choice", names.len(), MAX_TOOLS, "entries")?;
            let named = |tool: &Tool| {
                let name = &tool.function.name;
                let found = functions.iter().find(|function| function.name == *name).cloned();
                found.ok_or_else(|| {
                    Failure::invalid("tool_choice", format!("tool_choice names {name:.100}, which is not in tools"))
                })
            };
            functions = names.iter().map(named).collect::<Result<_, _>>()?;
        }
        let required = mode == ToolMode::Required;
        if required && functions.is_empty() {
            return Err(Failure::invalid("tool_choice", "tool_choice requires a call, and there are no tools"));
        }
        let strict = required || names.is_some() || functions.iter().any(|function| function.strict == Some(true));
        let format = model.templates.as_ref().ok().and_then(|all| all.choose(true).tools).unwrap_or(ToolFormat::Hermes);
        Ok((mode != ToolMode::None && !functions.is_empty()).then_some(Self {
            format,
            functions,
            required,
            strict,
            parallel,
        }))
    }

    /// The format under a grammar. Bare text cannot be held to a schema, so Qwen3-Coder then writes JSON in its tags.
    pub fn bound_format(&self) -> ToolFormat {
        if self.format == ToolFormat::Qwen3Coder { ToolFormat::Hermes } else { self.format }
    }

    pub fn calling(&self, has_grammar: bool) -> Calling {
        let format = if has_grammar { self.bound_format() } else { self.format };
        let typed = |parameters| if format == ToolFormat::Qwen3Coder { parameters } else { &Value::Null };
        let signatures = Signatures::of(self.functions.iter().map(|it| (it.name.as_str(), typed(&it.parameters))));
        Calling { format, signatures, required: self.required }
    }
}
