//! One choice that goes on in a request of its own, whose prompt ends in the answer so far. The engine takes that for
//! a new answer, so each chunk is first made into a chunk of the old one.

use serde_json::{Value, json};

use super::ParsedChunk;
use crate::{
    base::resume::{
        Digest,
        transcript::{Choice, Field},
    },
    relay::upstream::{Garbled, json::Object},
};

/// Says whether a finished choice is valid. The flag is false if it was cut off at its limit.
pub type Check = Box<dyn Fn(&Choice, bool) -> bool + Send + Sync>;

#[derive(Default)]
pub struct Leg {
    pub index: u32,
    /// Of the ids that the engine must report as its prompt.
    pub prompt: Option<Digest>,
    /// How many of the choice's ids stay, if the later ones are drawn again.
    pub kept_ids: Option<usize>,
    /// What the stream begins with, and the client has: forced ids, with their texts and log-probabilities.
    pub repeats: Choice,
    /// Text that is in the prompt, and that the client lacks.
    pub lead: Option<(Field, String)>,
    pub counts: Counts,
    /// The answer is at its limit, and lacks only its finish reason. The engine's one token is dropped.
    pub is_spent: bool,
    /// The client named a tool, and the engine has not been told so.
    pub finishes_with_stop: bool,
    pub check: Option<Check>,
    /// Nothing holds the engine to what `check` demands, so the client gets nothing until that has passed.
    pub is_held: bool,
    /// For a chat that goes on as a completion.
    pub parser: Option<Box<dyn Parser>>,
    /// The client has had no chunk of this choice.
    pub lacks_role: bool,
}

/// In tokens.
#[derive(Clone, Copy, Default)]
pub struct Counts {
    /// What the prompt has grown by.
    pub moved: usize,
    /// The part of the answer that the engine will not count, and the reasoning in that.
    pub given: usize,
    pub reasoning: usize,
    /// The rest of the request.
    pub other_prompts: usize,
    pub other_choices: usize,
    /// In characters: where the engine's text begins in the answer's.
    pub text_offset: usize,
}

pub trait Parser: Send + Sync {
    /// The chat's delta for a piece of a completion.
    fn delta(&mut self, text: &str, ids: &[u32]) -> Value;

    /// `None` if the engine has stopped only so that the rest can have another request.
    fn finish_reason(&self, engines: &str) -> Option<String> {
        Some(engines.into())
    }
}

impl Leg {
    /// Returns whether the engine has ended its answer here.
    pub(super) fn adapt(&mut self, chunk: &mut ParsedChunk) -> Result<bool, Garbled> {
        if let Some(usage) = chunk.fields.get("usage")? {
            chunk.fields.set("usage", &self.counts.correct(usage, chunk.choices.is_empty()));
        }
        if self.parser.is_some() {
            chunk.fields.set("object", &"chat.completion.chunk");
        }
        let Some(choice) = chunk.choices.first_mut() else { return Ok(false) };
        let mut finish_reason = choice.get::<String>("finish_reason")?;
        let has_ended = finish_reason.is_some();
        if let Some(parser) = &mut self.parser {
            let (text, ids) = (choice.get::<String>("text")?, choice.get::<Vec<u32>>("token_ids")?);
            choice.remove("text");
            let mut delta = parser.delta(&text.unwrap_or_default(), &ids.unwrap_or_default());
            if std::mem::take(&mut self.lacks_role) {
                delta["role"] = "assistant".into();
            }
            choice.set("delta", &delta);
            finish_reason = finish_reason.and_then(|reason| parser.finish_reason(&reason));
            choice.clear("stop_reason");
        }
        if self.is_spent {
            choice.clear("logprobs");
            choice.clear("token_ids");
            if choice.0.contains_key("delta") {
                choice.set("delta", &json!({}))
            } else {
                choice.set("text", &"")
            }
            finish_reason = finish_reason.map(|_| "length".into());
        } else if self.finishes_with_stop && finish_reason.as_deref() == Some("tool_calls") {
            finish_reason = Some("stop".into());
        }
        if has_ended {
            choice.set("finish_reason", &finish_reason);
        }
        choice.set("index", &self.index);
        self.add_lead(choice)?;
        self.shift_offsets(choice)?;
        Ok(has_ended)
    }

    fn add_lead(&mut self, choice: &mut Object) -> Result<(), Garbled> {
        let Some((field, lead)) = self.lead.take() else { return Ok(()) };
        let put_before = |object: &mut Object, name| {
            object.get::<String>(name).map(|text| object.set(name, &(lead + &text.unwrap_or_default())))
        };
        let Some(mut delta) = choice.get::<Object>("delta")? else { return put_before(choice, "text") };
        let name = match &field {
            Field::Reasoning => "reasoning",
            Field::Other(name) => name,
            _ => "content",
        };
        put_before(&mut delta, name)?;
        choice.set("delta", &delta);
        Ok(())
    }

    fn shift_offsets(&self, choice: &mut Object) -> Result<(), Garbled> {
        if let Some(mut logprobs) = choice.get::<Object>("logprobs")?
            && let Some(offsets) = logprobs.get::<Vec<i64>>("text_offset")?
        {
            // SGLang gives -1.
            let shift = |at: i64| if at < 0 { at } else { at.saturating_add(self.counts.text_offset as i64) };
            logprobs.set("text_offset", &offsets.into_iter().map(shift).collect::<Vec<_>>());
            choice.set("logprobs", &logprobs);
        }
        Ok(())
    }
}

impl Counts {
    /// The usage beside a choice is that choice's own.
    fn correct(self, mut usage: Value, is_of_all: bool) -> Value {
        let (other_prompts, other_choices) = if is_of_all { (self.other_prompts, self.other_choices) } else { (0, 0) };
        let mut change = |pointer, change: &dyn Fn(usize) -> usize| {
            let count = usage.pointer_mut(pointer)?;
            let changed = change(count.as_u64()? as usize);
            *count = changed.into();
            Some(changed)
        };
        let prompt = change("/prompt_tokens", &|count| count.saturating_sub(self.moved) + other_prompts).unwrap_or(0);
        let output =
            change("/completion_tokens", &|count| count.saturating_add(self.given + other_choices)).unwrap_or(0);
        change("/total_tokens", &|_| prompt.saturating_add(output));
        change("/prompt_tokens_details/cached_tokens", &|count| count.min(prompt));
        for pointer in ["/completion_tokens_details/reasoning_tokens", "/reasoning_tokens"] {
            change(pointer, &|count| count.saturating_add(self.reasoning).min(output));
        }
        usage
    }
}
