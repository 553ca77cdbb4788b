//! A request's tools, and how far the engine holds a call to them.

use serde_json::{Value, json};

use super::Call;
use crate::{
    base::resume::transcript::Choice,
    relay::upstream::remainder::{Grammar, any_object},
};

#[derive(Clone)]
pub struct Tools {
    list: Vec<Value>,
    choice: Value,
    is_parallel: bool,
}

impl Tools {
    pub fn of(call: &Call) -> Self {
        let list = if call.features.has_tools { call.body.get("tools") } else { Value::Null };
        Self {
            list: serde_json::from_value(list).unwrap_or_default(),
            choice: call.body.get("tool_choice"),
            is_parallel: call.body.get("parallel_tool_calls") != false,
        }
    }

    /// Frees each tool whose call already breaks its schema. It is for a router that may have dropped `strict`.
    pub fn free_the_unheld(&mut self, choice: &Choice) {
        for (name, arguments) in choice.calls() {
            let is_unheld = self.arguments_of(name).is_some_and(|it| !it.accepts(arguments, false));
            if let Some(tool) = self.list.iter_mut().find(|tool| is_unheld && name_of(tool) == Some(name)) {
                tool["function"]["strict"] = false.into();
            }
        }
    }

    /// Whether the engine puts a grammar of its own on the answer.
    pub fn are_constrained(&self) -> bool {
        self.must_be_called() || self.list.iter().any(is_strict)
    }

    pub fn must_be_called(&self) -> bool {
        !self.list.is_empty() && (self.choice == "required" || self.named().is_some())
    }

    pub fn named(&self) -> Option<&str> {
        self.choice["function"]["name"].as_str()
    }

    /// The tools that may be called after a first call.
    pub fn for_later_calls(&self) -> impl Iterator<Item = &str> {
        self.list.iter().filter(|_| self.is_parallel && self.named().is_none()).filter_map(name_of)
    }

    /// The grammar of a tool's arguments. `None` if there is no such tool.
    pub fn arguments_of(&self, name: &str) -> Option<Grammar> {
        let function = &self.list.iter().find(|tool| name_of(tool) == Some(name))?["function"];
        let is_free = function["parameters"].is_null() || function["strict"] == false;
        Some(if is_free { Grammar::schema(&any_object()) } else { Grammar::schema(&function["parameters"]) })
    }

    /// The grammar for arguments that have begun so. vLLM holds those of a tool that is not strict to no more than JSON,
    /// so they may have left their schema, and need not even be an object.
    pub fn arguments_after(&self, name: &str, begun: &str) -> Option<Grammar> {
        let own = self.arguments_of(name)?;
        Some(if self.is_strict(name) || own.accepts(begun, false) { own } else { any_json() })
    }

    /// Whether the engine could have given these as a tool's whole arguments.
    pub fn allow(&self, name: &str, arguments: &str) -> bool {
        self.arguments_of(name).is_some_and(|own| match self.is_strict(name) {
            true => own.accepts(arguments, true),
            false => arguments.is_empty() || any_json().accepts(arguments, true),
        })
    }

    fn is_strict(&self, name: &str) -> bool {
        self.list.iter().any(|tool| name_of(tool) == Some(name) && is_strict(tool))
    }

    pub fn without_strict(&self) -> Value {
        let mut list = self.list.clone();
        for function in list.iter_mut().filter_map(|tool| tool.get_mut("function")?.as_object_mut()) {
            function.shift_remove("strict");
        }
        list.into()
    }
}

fn any_json() -> Grammar {
    Grammar::schema(&json!({}))
}

fn name_of(tool: &Value) -> Option<&str> {
    tool["function"]["name"].as_str()
}

fn is_strict(tool: &Value) -> bool {
    tool["function"]["strict"] == true
}
