//! Fits a chat to an engine that has refused it. An agent sends the same history and settings with every turn, so a
//! refusal of something that the answer can do without would end its conversation for good.

use std::sync::LazyLock;

use lastword_policy::outcome::Fault;
use memchr::memmem;
use regex::Regex;
use serde_json::Value;

use super::draft::{is_set, note};
use crate::answer::{Failure, code};

/// A resume string is tied to its chat. So that of a fitted one begins with this, the steps' letters and a dot.
const VERSION: &str = "lwf1";
const MAX_STEPS: usize = 32;
static PREFIX: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(&format!(r"\A{VERSION}([sbneoitm]{{1,{MAX_STEPS}}})\.")).expect("it is valid"));

/// In the order in which they are tried. Users store their letters, so what each does may never change.
#[derive(Clone, Copy, PartialEq, strum::FromRepr, strum::VariantArray)]
#[repr(u8)]
enum Step {
    /// With Mistral's tokenizers, vLLM refuses every argument for the template.
    NoThinkingSwitch = b's',
    /// vLLM refuses one if it has no reasoning parser.
    NoBudget = b'b',
    /// gpt-oss knows only low, medium and high.
    NearestEffort = b'n',
    NoEffort = b'e',
    /// An engine may limit their number, or fail on one of them.
    NoOlderImages = b'o',
    NoImages = b'i',
    /// For `truncation: "auto"`.
    NoOldestTurns = b't',
    /// Agents send a large one. The answer then ends with the context.
    NoMaxTokens = b'm',
}

#[derive(Clone, Default)]
pub struct Fitting {
    steps: Vec<Step>,
    may_truncate: bool,
}

impl Fitting {
    pub fn new(may_truncate: bool) -> Self {
        Self { steps: Vec::new(), may_truncate }
    }

    /// A quick look at a chat that we wrote.
    pub fn may_be_named_in(chat: &[u8]) -> bool {
        memmem::find(chat, format!("\"resume\":\"{VERSION}").as_bytes()).is_some()
    }

    /// Fits the chat as its resume string says, and leaves it the engine's part of that string.
    pub fn named_in(chat: &mut Value) -> Self {
        let Some(resume) = chat["resume"].as_str() else { return Self::default() };
        let Some(prefix) = PREFIX.captures(resume) else { return Self::default() };
        let fitting = Self { steps: prefix[1].bytes().filter_map(Step::from_repr).collect(), may_truncate: false };
        chat["resume"] = resume[prefix[0].len()..].into();
        fitting.apply(chat);
        fitting
    }

    pub fn prefix(&self) -> String {
        let letters: String = self.steps.iter().map(|step| char::from(*step as u8)).collect();
        if letters.is_empty() { letters } else { format!("{VERSION}{letters}.") }
    }

    pub fn may_help(failure: &Failure) -> bool {
        failure.fault == Fault::Client && matches!(failure.status, 400 | 422 | 500) && !failure.is(code::INVALID_RESUME)
    }

    /// Takes the chat as it was first sent, and returns it with one more step. `None` if no step would help.
    pub fn after(mut self, failure: &Failure, mut chat: Value) -> Option<(Self, Value)> {
        (!is_set(&chat["resume"]) && self.steps.len() < MAX_STEPS).then_some(())?;
        let is_too_long = failure.is(code::CONTEXT_LENGTH_EXCEEDED);
        // The step for another refusal can make room in the context, and the client's limit must then hold again.
        self.steps.pop_if(|last| *last == Step::NoMaxTokens && !is_too_long);
        let mut refused = chat.clone();
        self.apply(&mut refused);
        let said = format!("{} {}", failure.param.as_deref().unwrap_or_default(), failure.message).to_lowercase();
        let suits = |step: &Step| match step {
            Step::NoThinkingSwitch => said.contains("chat_template") || said.contains("enable_thinking"),
            Step::NoBudget => said.contains("thinking_token_budget"),
            Step::NearestEffort | Step::NoEffort => said.contains("effort"),
            // Engines and templates have no one wording for it.
            Step::NoOlderImages | Step::NoImages => !is_too_long,
            Step::NoOldestTurns => is_too_long && self.may_truncate,
            Step::NoMaxTokens => is_too_long,
        };
        let mut steps = <Step as strum::VariantArray>::VARIANTS.iter().copied().filter(suits);
        let step = steps.find(|step| step.apply(&mut refused).is_some())?;
        drop(refused);
        // If the limit has no room beside the last turn alone, the older turns were not what did not fit.
        self.steps.retain(|earlier| step != Step::NoMaxTokens || *earlier != Step::NoOldestTurns);
        self.steps.push(step);
        self.apply(&mut chat);
        Some((self, chat))
    }

    fn apply(&self, chat: &mut Value) {
        self.steps.iter().for_each(|step| _ = step.apply(chat));
    }
}

impl Step {
    /// `None` if it changes nothing.
    fn apply(self, chat: &mut Value) -> Option<()> {
        let chat = chat.as_object_mut()?;
        match self {
            Self::NoThinkingSwitch => {
                let given = chat.get("chat_template_kwargs")?.as_object()?;
                given.keys().eq(["enable_thinking"]).then(|| _ = chat.shift_remove("chat_template_kwargs"))
            }
            Self::NoBudget => chat.shift_remove("thinking_token_budget").map(drop),
            Self::NearestEffort => {
                let effort = chat.get_mut("reasoning_effort")?;
                *effort = match effort.as_str()? {
                    "none" | "minimal" => "low".into(),
                    "xhigh" | "max" => "high".into(),
                    _ => return None,
                };
                Some(())
            }
            Self::NoEffort => {
                // A misspelt one is the client's to hear of.
                let is_known = ["low", "medium", "high"].contains(&chat.get("reasoning_effort")?.as_str()?);
                is_known.then(|| _ = chat.shift_remove("reasoning_effort"))
            }
            Self::NoOlderImages => leave_out_images(chat.get_mut("messages")?.as_array_mut()?, 1),
            Self::NoImages => leave_out_images(chat.get_mut("messages")?.as_array_mut()?, 0),
            Self::NoOldestTurns => drop_oldest_turns(chat.get_mut("messages")?.as_array_mut()?),
            Self::NoMaxTokens => chat.shift_remove("max_tokens").map(drop),
        }
    }
}

/// Keeps the latest `kept`, and those of a question that the user has just asked.
fn leave_out_images(messages: &mut Vec<Value>, kept: usize) -> Option<()> {
    let is_image = |part: &Value| part["type"] == "image_url";
    let answered = messages.iter().rposition(|it| it["role"] == "assistant" || it["role"] == "tool")?;
    let question = if messages[answered]["role"] == "tool" { messages.len() } else { answered + 1 };
    let count = |messages: &[Value]| {
        messages.iter().filter_map(|it| it["content"].as_array()).flatten().filter(|part| is_image(part)).count()
    };
    let mut surplus = count(messages).saturating_sub(kept).min(count(&messages[..question]));
    (surplus > 0).then_some(())?;
    for mut message in std::mem::take(messages) {
        let Some(parts) = message["content"].as_array_mut().filter(|_| surplus > 0) else {
            messages.push(message);
            continue;
        };
        let has_only_images = parts.iter().all(is_image);
        for part in parts.iter_mut().filter(|part| is_image(part)).take(surplus) {
            (*part, surplus) = (serde_json::json!({"type": "text", "text": note("image")}), surplus - 1);
        }
        if let Some(texts) = parts.iter().map(|part| part["text"].as_str()).collect::<Option<Vec<_>>>() {
            let text = texts.join("\n");
            // The turn only carried a result's images, and not every template takes a user's turn after a result.
            let result = messages.last_mut().filter(|last| has_only_images && last["role"] == "tool");
            if let Some(Value::String(result)) = result.map(|it| &mut it["content"]) {
                result.extend(["\n", &text]);
                continue;
            }
            message["content"] = text.into();
        }
        messages.push(message);
    }
    Some(())
}

/// A third of the user's turns, each with what followed it. The instructions and the last turn stay.
fn drop_oldest_turns(messages: &mut Vec<Value>) -> Option<()> {
    let starts: Vec<_> = (0..messages.len()).filter(|at| messages[*at]["role"] == "user").collect();
    let first = messages.iter().position(|it| it["role"] != "system")?;
    messages.drain(first..*starts.get(starts.len().div_ceil(3))?);
    Some(())
}
