//! The tools that a chat offers, and how the model is told of them.

use serde_json::{Map, Value, json};

use super::{
    sampling::at_most,
    wire::{Chat, Function, Tool, ToolChoice, ToolMode},
};
use crate::{http::error::ApiError, model::Model, text::ToolFormat};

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
    pub fn of(chat: &Chat, model: &Model) -> Result<Option<Self>, ApiError> {
        let tools = chat.tools.as_deref().unwrap_or_default();
        at_most("tools", tools.len(), MAX_TOOLS, "entries")?;
        let function = |(at, tool): (usize, &Value)| {
            let read = serde_path_to_error::deserialize(tool).map(|tool: Tool| tool.function);
            read.map_err(|error| {
                ApiError::invalid("tools", format!("tools[{at}] is not a function: {:.300}", error.to_string()))
            })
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
                    ApiError::invalid("tool_choice", format!("tool_choice names {name:.100}, which is not in tools"))
                })
            };
            functions = names.iter().map(named).collect::<Result<_, _>>()?;
        }
        let required = mode == ToolMode::Required;
        if required && functions.is_empty() {
            return Err(ApiError::invalid("tool_choice", "tool_choice requires a call, and there are no tools"));
        }
        let strict = required || names.is_some() || functions.iter().any(|function| function.strict == Some(true));
        let format = model.template.as_ref().and_then(|template| template.tools).unwrap_or(ToolFormat::Hermes);
        Ok((mode != ToolMode::None && !functions.is_empty()).then_some(Self {
            format,
            functions,
            required,
            strict,
            parallel,
        }))
    }
}

/// Writes tools, calls and results into the messages' text, for a template that would drop them in silence.
pub fn spell_out(tools: &[Value], messages: &mut Vec<Map<String, Value>>) {
    for message in messages.iter_mut() {
        let mut text = message["content"].as_str().unwrap_or_default().to_owned();
        for call in message.shift_remove("tool_calls").iter().filter_map(Value::as_array).flatten() {
            let (name, arguments) = (&call["function"]["name"], &call["function"]["arguments"]);
            let gap = if text.is_empty() { "" } else { "\n" };
            text += &format!("{gap}<tool_call>\n{{\"name\": {name}, \"arguments\": {arguments}}}\n</tool_call>");
        }
        if message["role"] == "tool" {
            (message["role"], text) = ("user".into(), format!("<tool_response>\n{text}\n</tool_response>"));
        }
        message["content"] = text.into();
    }
    if tools.is_empty() {
        return;
    }
    let offer = format!(
        "You have these tools:\n<tools>\n{}</tools>\nTo use one, write:\n\
         <tool_call>\n{{\"name\": NAME, \"arguments\": {{...}}}}\n</tool_call>",
        tools.iter().map(|tool| format!("{}\n", tool["function"])).collect::<String>()
    );
    match messages.first_mut().filter(|first| first["role"] == "system") {
        Some(first) => {
            first["content"] = format!("{}\n\n{offer}", first["content"].as_str().unwrap_or_default()).into()
        }
        None => {
            messages.insert(0, Map::from_iter([("role".into(), json!("system")), ("content".into(), json!(offer))]))
        }
    }
}
