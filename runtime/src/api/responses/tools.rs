//! A response's tools as a chat's functions, and the way back from a function's name to its tool.

use std::collections::{BTreeMap, HashMap};

use indexmap::IndexMap;
use serde_json::{Value, json};

use super::{
    custom,
    stored::{Target, ToolKind},
};
use crate::{
    answer::Failure,
    api::translate::draft::{self, Draft, MAX_REPEATED, invalid, text, unsupported},
    base::numbers,
};

pub const SEARCH: &str = "tool_search";

/// By the name that the model calls. Each is shown from the start, even with `defer_loading`: a list that grew with
/// each search would spoil the prefix cache.
#[derive(Default)]
pub struct Tools(IndexMap<String, (Target, Value)>);

impl Tools {
    /// The items may bring tools of their own.
    pub fn of(listed: &[Value], items: &[Value]) -> Result<Self, Failure> {
        let mut tools = Self::default();
        for (at, tool) in listed.iter().enumerate() {
            tools.add(tool, None, &format!("tools[{at}]"))?;
        }
        for item in items.iter().filter(|item| item["type"] == "additional_tools") {
            tools.add_those_of(item)?;
        }
        for item in items.iter().filter(|item| item["type"] == "tool_search_output") {
            let mut found = Self::default();
            found.add_those_of(item)?;
            found.0.into_iter().for_each(|(name, tool)| _ = tools.0.entry(name).or_insert(tool));
        }
        Ok(tools)
    }

    pub fn targets(&self) -> BTreeMap<String, Target> {
        let is_plain = |target: &Target| target.kind == ToolKind::Function && target.namespace.is_none();
        let own = self.0.iter().map(|(name, (target, _))| (name.as_str(), target)).filter(|(_, it)| !is_plain(it));
        own.chain(self.short_names()).map(|(name, target)| (name.into(), target.clone())).collect()
    }

    pub fn add_to(self, chat: &mut Draft, choice: &Value, is_parallel: Option<bool>) -> Result<(), Failure> {
        let short_names = HashMap::<_, _>::from_iter(self.short_names());
        let named = |tool: &Value| {
            let name = match text(tool, "type", "tool_choice")? {
                "function" | "custom" => flat_name(tool["namespace"].as_str(), name_of(tool, "tool_choice")?),
                SEARCH => SEARCH.into(),
                kind => return Err(unsupported("tool_choice", &format!("it asks for {kind}, which is not run here"))),
            };
            let name = short_names.get(&*name).map_or(name.clone(), |it| flat_name(it.namespace.as_deref(), &it.name));
            Ok(draft::function(&name, None, None, None))
        };
        let choice = match choice {
            // vLLM refuses any choice where there are no tools.
            Value::String(mode) if self.0.is_empty() && ["auto", "none"].contains(&mode.as_str()) => Value::Null,
            Value::Null | Value::String(_) => choice.clone(),
            _ if choice["type"] == "allowed_tools" => {
                let tools =
                    choice["tools"].as_array().into_iter().flatten().map(named).collect::<Result<Vec<_>, _>>()?;
                let mode = text(choice, "mode", "tool_choice")?;
                json!({"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}})
            }
            _ => named(choice)?,
        };
        chat.set("tool_choice", choice);
        if !self.0.is_empty() {
            chat.set("tools", Vec::from_iter(self.0.into_values().map(|(_, function)| function)));
            chat.set("parallel_tool_calls", is_parallel);
        }
        Ok(())
    }

    /// A model or a client may leave a namespace out. That will do where only one tool has the name.
    fn short_names(&self) -> impl Iterator<Item = (&str, &Target)> {
        let mut found = HashMap::new();
        for (target, _) in self.0.values().filter(|(target, _)| !self.0.contains_key(&target.name)) {
            found.entry(target.name.as_str()).and_modify(|only| *only = None).or_insert(Some(target));
        }
        found.into_iter().filter_map(|(name, only)| Some((name, only?)))
    }

    fn add_those_of(&mut self, item: &Value) -> Result<(), Failure> {
        item["tools"].as_array().into_iter().flatten().try_for_each(|tool| self.add(tool, None, "input"))
    }

    /// A later definition of a tool takes the place of the earlier.
    fn add(&mut self, tool: &Value, namespace: Option<&str>, place: &str) -> Result<(), Failure> {
        let (kind, name) = match text(tool, "type", place)? {
            "function" => (ToolKind::Function, name_of(tool, place)?),
            "custom" => (ToolKind::Custom, name_of(tool, place)?),
            SEARCH if tool["execution"] == "client" => (ToolKind::ToolSearch, SEARCH),
            "namespace" if namespace.is_none() => return self.add_namespace(tool, place),
            // It is hosted, and only on offer: the model does without it.
            _ => return Ok(()),
        };
        let (called, description) = (flat_name(namespace, name), tool["description"].as_str());
        let function = match (kind, &tool["parameters"]) {
            (ToolKind::Custom, _) => custom::function(&called, description, &tool["format"]),
            (ToolKind::ToolSearch, Value::Null) => {
                let query =
                    json!({"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]});
                draft::function(&called, description.or(Some("Finds more tools.")), Some(&query), None)
            }
            (_, parameters) => draft::function(&called, description, Some(parameters), tool["strict"].as_bool()),
        };
        let target = Target { kind, namespace: namespace.map(Into::into), name: name.into() };
        match self.0.insert(called.clone(), (target.clone(), function)) {
            Some((other, _)) if other != target => {
                Err(unsupported(place, &format!("the model would know two different tools as {called}")))
            }
            _ => Ok(()),
        }
    }

    fn add_namespace(&mut self, namespace: &Value, place: &str) -> Result<(), Failure> {
        let (name, first) = (text(namespace, "name", place)?, self.0.len());
        if name.len() > MAX_REPEATED {
            return Err(unsupported(place, &format!("its name is over the limit of {MAX_REPEATED} bytes")));
        }
        for tool in namespace["tools"].as_array().ok_or_else(|| invalid(place, "tools must be a list"))? {
            self.add(tool, Some(name), place)?;
        }
        // A chat has no other place for what is said of the group.
        let about = namespace["description"].as_str().filter(|about| !about.is_empty());
        if let Some((about, (_, (_, tool)))) = about.zip(self.0.get_index_mut(first)) {
            let own = tool["function"]["description"].as_str().unwrap_or_default();
            tool["function"]["description"] = format!("{own}\n\nAbout the {name} tools: {about}").trim_start().into();
        }
        Ok(())
    }
}

/// As vLLM spells it, so that a model sees the same names.
pub fn flat_name(namespace: Option<&str>, name: &str) -> String {
    namespace.filter(|it| !it.is_empty()).map_or(name.into(), |namespace| format!("{namespace}__{name}"))
}

/// What the model reads of a `tool_search_output`.
pub fn found_in(item: &Value) -> String {
    let mut found = Tools::default();
    // `Tools::of` has refused any that is not valid.
    _ = found.add_those_of(item);
    let lines = Vec::from_iter(found.0.values().map(|(_, tool)| numbers::to_string(&tool["function"])));
    if lines.is_empty() { "No tool was found.".into() } else { lines.join("\n") }
}

/// A tool of the request as its response repeats it. One that was passed over is left out.
pub fn shown(tool: Value) -> Option<Value> {
    match tool["type"].as_str()? {
        "function" => Some(json!({
            "type": "function", "name": tool["name"], "description": tool["description"].as_str(),
            "parameters": tool["parameters"], "strict": tool["strict"].as_bool(),
        })),
        "custom" | "namespace" => Some(tool),
        SEARCH if tool["execution"] == "client" => Some(tool),
        _ => None,
    }
}

fn name_of<'a>(tool: &'a Value, place: &str) -> Result<&'a str, Failure> {
    if tool["name"].is_null() && tool["function"].is_object() {
        return Err(invalid(place, "this API has name and parameters beside type, and not inside function"));
    }
    text(tool, "name", place)
}
