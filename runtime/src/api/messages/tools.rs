//! Adds the `tools` and the `tool_choice` of a Messages request to a chat.

use std::collections::HashSet;

use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    answer::Failure,
    api::translate::draft::{self, Draft, invalid, text, unsupported},
    http::body::fields,
};

/// How the types of the tools begin that Anthropic runs itself. The others of its own have no schema to show a model.
const HOSTED: [&str; 6] = ["web_search", "web_fetch", "code_execution", "tool_search_tool", "advisor", "mcp_toolset"];

#[derive(Deserialize)]
struct Fields {
    tools: Option<Vec<Tool>>,
    tool_choice: Option<ToolChoice>,
}

#[derive(Deserialize)]
struct Tool {
    r#type: Option<String>,
    name: Option<String>,
    description: Option<String>,
    input_schema: Option<Value>,
    strict: Option<bool>,
}

#[derive(Deserialize)]
struct ToolChoice {
    #[serde(flatten)]
    mode: ToolMode,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ToolMode {
    Auto,
    Any,
    None,
    Tool { name: String },
}

pub fn add(json: &Value, chat: &mut Draft) -> Result<(), Failure> {
    let Fields { tools, tool_choice } = fields(json)?;
    let tools = tools.unwrap_or_default();
    // A request that offers nothing else is there to have it run, as Claude Code's searches are.
    let are_all_hosted = tools.iter().all(Tool::is_hosted);
    let is_needed = |tool: &Tool| match &tool_choice {
        Some(ToolChoice { mode: ToolMode::Tool { name }, .. }) if Some(name) == tool.name.as_ref() => true,
        _ => are_all_hosted,
    };
    let mut functions = IndexMap::new();
    for (at, tool) in tools.iter().enumerate().filter(|(_, tool)| !tool.is_hosted() || is_needed(tool)) {
        let (name, function) = tool.function(&format!("tools[{at}]"))?;
        functions.insert(name, function);
    }
    let functions = after_changes(json, functions)?;
    // vLLM refuses any choice where there are no tools.
    let matters =
        |choice: &ToolChoice| !functions.is_empty() || matches!(choice.mode, ToolMode::Any | ToolMode::Tool { .. });
    if let Some(ToolChoice { mode, disable_parallel_tool_use }) = tool_choice.filter(matters) {
        chat.set("parallel_tool_calls", disable_parallel_tool_use.map(|is_disabled| !is_disabled));
        let mode = match mode {
            ToolMode::Auto => json!("auto"),
            ToolMode::Any => json!("required"),
            ToolMode::None => json!("none"),
            ToolMode::Tool { name } => draft::function(&name, None, None, None),
        };
        chat.set("tool_choice", mode);
    }
    chat.set("tools", Some(functions).filter(|functions| !functions.is_empty()));
    Ok(())
}

/// A template takes one list of tools, so it gets those that are in force at the end of the conversation.
fn after_changes(json: &Value, mut functions: IndexMap<String, Value>) -> Result<Vec<Value>, Failure> {
    let blocks = json["messages"].as_array().into_iter().flatten().filter_map(|it| it["content"].as_array()).flatten();
    let mut removed = HashSet::new();
    for block in blocks.filter(|block| block["type"] == "tool_addition" || block["type"] == "tool_removal") {
        let name = if block["tool"]["type"] == "tool_definition" {
            let tool = Tool::deserialize(&block["tool"]["definition"]);
            let (name, function) =
                tool.map_err(|error| invalid("messages", &error.to_string()))?.function("messages")?;
            functions.insert(name.clone(), function);
            name
        } else {
            text(&block["tool"], "name", "messages")?.into()
        };
        _ = if block["type"] == "tool_removal" { removed.insert(name) } else { removed.remove(&name) };
    }
    Ok(functions.into_iter().filter(|(name, _)| !removed.contains(name)).map(|(_, function)| function).collect())
}

impl Tool {
    fn is_hosted(&self) -> bool {
        self.r#type.as_ref().is_some_and(|kind| HOSTED.iter().any(|start| kind.starts_with(start)))
    }

    fn function(&self, place: &str) -> Result<(String, Value), Failure> {
        let Self { r#type, name, description, input_schema, strict } = self;
        match (r#type.as_deref(), name) {
            (None | Some("custom"), Some(name)) => {
                Ok((name.clone(), draft::function(name, description.as_deref(), input_schema.as_ref(), *strict)))
            }
            (None | Some("custom"), None) => Err(invalid(place, "name must be a string")),
            (Some(kind), _) => Err(unsupported(place, &format!("{kind} is one of Anthropic's own tools"))),
        }
    }
}
