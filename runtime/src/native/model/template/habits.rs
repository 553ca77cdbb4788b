//! What a template does with each part of a chat, found by rendering known ones through it.

use serde_json::{Map, Value, json};

use super::{Conversation, Template};
use crate::native::text::{Signatures, ToolFormat};

const QUESTION: &str = "ProbeQuestion";
const SIGN: &str = "ProbeSign";
const OTHER_SIGN: &str = "ProbeOther";
const TOOL: &str = "probe_tool";

/// A part that is not shown is either left out or refused.
#[derive(Default)]
pub struct Habits {
    pub offers_tools: bool,
    pub shows_calls: bool,
    /// The format in which a call that it wrote was read back.
    pub call_format: Option<ToolFormat>,
    pub shows_parallel_calls: bool,
    pub shows_results: bool,
    pub shows_first_system: bool,
    /// Beside the first, and not in its place.
    pub shows_later_system: bool,
    pub shows_any_role: bool,
    /// Mistral's take earlier reasoning as a part of the content, and not as a field.
    pub wants_thinking_parts: bool,
}

impl Habits {
    pub fn of(template: &Template) -> Self {
        let (tools, question) = ([tool()], say("user", QUESTION));
        let shows = |sign: &str, messages: &[Value], tools| template.probe(messages, tools, true).contains(sign);
        // A template may need variables that only a request has. Then nothing can be learnt of its roles.
        let is_opaque = !shows(QUESTION, std::slice::from_ref(&question), None);
        let one_call = [question.clone(), calling(&[SIGN]), result(0, OTHER_SIGN)];
        let two_calls = [question.clone(), calling(&[SIGN, OTHER_SIGN]), result(0, "1"), result(1, "2")];
        let later_system =
            [say("system", OTHER_SIGN), question.clone(), say("assistant", "1"), say("system", SIGN), say("user", "2")];
        let thought = |fields: Value| template.probe(&[question.clone(), fields], None, false);
        let parts = json!([{"type": "thinking", "thinking": SIGN}, {"type": "text", "text": "1"}]);
        Self {
            offers_tools: template.reads_tools(&question, &tools),
            shows_calls: shows(SIGN, &one_call, Some(&tools)),
            call_format: template.read_call_back(&one_call, &tools),
            shows_parallel_calls: shows(OTHER_SIGN, &two_calls, Some(&tools)),
            shows_results: shows(OTHER_SIGN, &one_call, Some(&tools)),
            shows_first_system: is_opaque || shows(SIGN, &[say("system", SIGN), question.clone()], None),
            shows_later_system: is_opaque || [SIGN, OTHER_SIGN].iter().all(|sign| shows(sign, &later_system, None)),
            shows_any_role: is_opaque || template.shows_role("proberole"),
            wants_thinking_parts: template.thinks.is_some_and(|format| {
                thought(json!({"role": "assistant", "content": parts}))
                    .contains(&format!("{}{SIGN}", format.markers()[0]))
            }),
        }
    }
}

impl Template {
    pub fn shows_role(&self, role: &str) -> bool {
        self.probe(&[say("user", QUESTION), say(role, SIGN)], None, true).contains(SIGN)
    }

    fn read_call_back(&self, chat: &[Value], tools: &[Value]) -> Option<ToolFormat> {
        // Examples of calls stand before the question.
        let after_question = |chat: &[Value]| {
            let text = self.probe(chat, Some(tools), false);
            text.rsplit_once(QUESTION).map(|(_, after)| after.to_owned())
        };
        let (called, answered) = (after_question(chat)?, after_question(&[chat[0].clone(), say("assistant", SIGN)])?);
        let header = answered.split(SIGN).next().unwrap_or_default().trim_end();
        let signatures = Signatures::of([(TOOL, &tools[0]["function"]["parameters"])]);
        let expected = &chat[1]["tool_calls"][0]["function"]["arguments"];
        ToolFormat::ALL.into_iter().find(|format| {
            let start = match format.markers().first() {
                Some(marker) => called.find(marker).map(|at| &called[at..]),
                // With no marker, a call is one only where it opens the answer.
                None => called.strip_prefix(header).map(|it| it.trim_start().trim_start_matches("<|python_tag|>")),
            };
            let calls = start.map(|text| format.parse(text, &signatures).calls).unwrap_or_default();
            let is_expected =
                |arguments: &str| serde_json::from_str::<Value>(arguments).is_ok_and(|it| it == *expected);
            matches!(&calls[..], [call] if call.name == TOOL && is_expected(&call.arguments))
        })
    }

    /// Whether they make any difference to it.
    fn reads_tools(&self, question: &Value, tools: &[Value]) -> bool {
        let render = |tools| self.try_chat(std::slice::from_ref(question), tools, true);
        render(Some(tools)) != render(None)
    }

    /// Empty if the template refuses the chat.
    fn probe(&self, messages: &[Value], tools: Option<&[Value]>, add_generation_prompt: bool) -> String {
        // A template that is only for tools may fail without them.
        let with_tool = || self.try_chat(messages, Some(&[tool()]), add_generation_prompt);
        self.try_chat(messages, tools, add_generation_prompt).or_else(with_tool).unwrap_or_default()
    }

    fn try_chat(&self, messages: &[Value], tools: Option<&[Value]>, add_generation_prompt: bool) -> Option<String> {
        let messages: Vec<Map<_, _>> = messages.iter().filter_map(Value::as_object).cloned().collect();
        let now = jiff::civil::DateTime::default();
        self.render(&Conversation { messages: &messages, tools, add_generation_prompt, extra: None, now }).ok()
    }
}

fn tool() -> Value {
    let field = |kind: &str| json!({"type": kind, "description": "A field."});
    let parameters = json!({"type": "object", "properties": {"text": field("string"), "count": field("integer")}, "required": ["text"]});
    json!({"type": "function", "function": {"name": TOOL, "description": "A tool.", "parameters": parameters}})
}

fn say(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

fn calling(texts: &[&str]) -> Value {
    let call = |(at, text)| {
        let function = json!({"name": TOOL, "arguments": {"text": text, "count": 7}});
        json!({"id": id(at), "type": "function", "function": function})
    };
    json!({"role": "assistant", "content": "", "tool_calls": texts.iter().enumerate().map(call).collect::<Vec<_>>()})
}

fn result(at: usize, content: &str) -> Value {
    json!({"role": "tool", "tool_call_id": id(at), "name": TOOL, "content": content})
}

/// Nine letters and digits, which every template takes.
fn id(at: usize) -> String {
    format!("probeid{at:02}")
}
