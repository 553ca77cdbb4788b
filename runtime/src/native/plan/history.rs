//! Fits a chat to its template. One that the template takes whole is rendered just as transformers renders it.

mod repairs;

use minijinja::ErrorKind;
use serde_json::{Map, Value, json};

use super::messages::{self, Message, REASONING, calls, role, text};
use crate::native::{
    model::{Conversation, Template},
    text::ToolFormat,
};

pub struct History<'a> {
    template: &'a Template,
    messages: Vec<Message>,
    tools: Option<Vec<Value>>,
}

impl<'a> History<'a> {
    /// Puts whatever the template would drop in silence where it will be shown.
    pub fn new(messages: Vec<Message>, tools: Option<Vec<Value>>, may_call: bool, template: &'a Template) -> Self {
        let (mut history, habits) = (Self { template, messages, tools }, &template.habits);
        let unshown = if habits.offers_tools { None } else { history.tools.take().filter(|_| may_call) };
        // A model that knows no format of ours is told of Hermes's, and must then see its earlier calls in that.
        let is_taught = template.tools.is_none() && !habits.offers_tools && (unshown.is_some() || !habits.shows_calls);
        if is_taught || !habits.shows_calls {
            history.spell_out_calls();
        } else if !habits.shows_parallel_calls {
            repairs::one_call_a_turn(&mut history);
        }
        if is_taught || !habits.shows_results {
            history.spell_out_results();
        }
        if let Some(tools) = unshown {
            history.spell_out_tools(&tools);
        }
        if !habits.shows_later_system {
            repairs::system_only_first(&mut history);
        }
        if !habits.shows_first_system {
            repairs::no_system(&mut history);
        }
        history
    }

    /// A chat that the template refuses is repaired step by step, with the slightest changes first.
    pub fn render(
        mut self,
        add_generation_prompt: bool,
        extra: &Map<String, Value>,
        now: jiff::civil::DateTime,
    ) -> Result<String, String> {
        let (mut repairs, mut first_error) = (repairs::ALL.iter(), None);
        loop {
            let with_parts = self.template.habits.wants_thinking_parts.then(|| self.with_thinking_parts());
            let (messages, tools) = (with_parts.as_ref().unwrap_or(&self.messages), self.tools.as_deref());
            let error = match self.template.render(&Conversation {
                messages,
                tools,
                add_generation_prompt,
                extra: Some(extra),
                now,
            }) {
                Ok(text) => return Ok(text),
                Err(error) if error.kind() == ErrorKind::OutOfFuel => {
                    return Err("the chat template's work on these messages is over the limit".into());
                }
                Err(error) => error,
            };
            let first_error = first_error.get_or_insert(error.to_string());
            let before = (self.messages.clone(), self.tools.clone());
            while before.0 == self.messages && before.1 == self.tools {
                let repair = repairs.next().ok_or_else(|| self.refusal(first_error, extra))?;
                repair(&mut self);
            }
        }
    }

    fn refusal(&self, error: &str, extra: &Map<String, Value>) -> String {
        let message = format!("the chat template refused the messages: {error:.500}");
        match self.template.unset_variables(extra).join(", ") {
            unset if unset.is_empty() || !error.contains("undefined") => message,
            unset => format!("{message}. It reads {unset:.300}, which chat_template_kwargs can set"),
        }
    }

    fn format(&self) -> ToolFormat {
        self.template.tools.unwrap_or(ToolFormat::Hermes)
    }

    fn spell_out_calls(&mut self) {
        let format = self.format();
        for message in self.messages.iter_mut().filter(|message| message.contains_key("tool_calls")) {
            let written = calls(message).iter().map(|call| call.get("function").unwrap_or(call));
            let written = written.map(|function| format.write(&function["name"], &function["arguments"]));
            let own = Some(text(message).to_owned()).filter(|text| !text.is_empty());
            message["content"] = own.into_iter().chain(written).collect::<Vec<_>>().join("\n").into();
            message.shift_remove("tool_calls");
        }
    }

    fn spell_out_results(&mut self) {
        for message in self.messages.iter_mut().filter(|message| role(message) == "tool") {
            message["content"] = format!("<tool_response>\n{}\n</tool_response>", text(message)).into();
            message["role"] = "user".into();
        }
    }

    fn spell_out_tools(&mut self, tools: &[Value]) {
        let listed: String = tools.iter().map(|tool| format!("{}\n", tool["function"])).collect();
        let example = self.format().write(&"NAME".into(), "{...}").replace("\"NAME\"", "NAME");
        let offer = format!("You have these tools:\n<tools>\n{listed}</tools>\nTo use one, write:\n{example}");
        match self.messages.first_mut().filter(|first| role(first) == "system") {
            Some(first) => first["content"] = format!("{}\n\n{offer}", text(first)).into(),
            None => self.messages.insert(0, messages::new("system", offer)),
        }
    }

    fn with_thinking_parts(&self) -> Vec<Message> {
        let mut messages = self.messages.clone();
        for message in messages.iter_mut().filter(|message| role(message) == "assistant") {
            if let Some(thought) = message.get(REASONING[0]).filter(|thought| **thought != "").cloned() {
                message["content"] =
                    json!([{"type": "thinking", "thinking": thought}, {"type": "text", "text": text(message)}]);
            }
        }
        messages
    }
}
