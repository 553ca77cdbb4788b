//! Goes on from the answer's text, on engines whose streams have no token ids. A chat gets that text as a last
//! assistant message, which the engine leaves open, and a completion gets it at the end of its prompt.

use serde_json::{Map, Value, json};

use super::{
    call::{Edits, Tools},
    chunks::{Counts, Leg},
    continuation::{Continuation, content_check},
    remainder::Grammar,
};
use crate::base::resume::transcript::{Choice, Field, Part};

/// A choice that can go on from its text.
pub struct Prefill {
    pub index: u32,
    pub choice: Choice,
    /// The grammar that the content has begun to follow.
    pub grammar: Option<Grammar>,
}

impl Prefill {
    /// `None` in a tool call, whose markup the client was never given.
    pub fn of(answer: &Continuation, index: u32) -> Option<Self> {
        let choice = Some(answer.choice(index)).filter(|choice| choice.part != Part::Calls)?;
        let has_content = !choice.text(&Field::Text).trim().is_empty();
        let grammar = Grammar::of(&answer.call.body).filter(|_| has_content);
        // A grammar for tools would start again, at a call.
        let is_free = !(has_content && Tools::of(&answer.call).must_be_called());
        (is_free && !answer.call.features.wants_ids).then_some(Self { index, choice, grammar })
    }

    pub fn content(&self) -> &str {
        self.choice.text(&Field::Text)
    }

    /// The changes to a completion, and how many tokens its prompt grows by.
    pub async fn after_prompt(&self, answer: &Continuation) -> Option<(Edits, usize)> {
        let (prompt, moved) = match answer.prompt_of(self.index) {
            // As one text, since some tokenizers put a space before each.
            Value::String(prompt) => {
                let longer = [&prompt, self.content()].concat();
                let before = answer.engine.tokenize_prompt(answer, &prompt).await?.len();
                let after = answer.engine.tokenize_prompt(answer, &longer).await?.len();
                (longer.into(), after.saturating_sub(before))
            }
            ids => {
                let more = answer.engine.tokenize(answer, self.content()).await?;
                (json!([serde_json::from_value(ids).ok()?, more.clone()].concat::<u32>()), more.len())
            }
        };
        Some((vec![("prompt", prompt)], moved))
    }

    pub fn leg(&self, moved: usize, reasoning: usize) -> Leg {
        let text_offset = self.content().chars().count();
        Leg {
            index: self.index,
            counts: Counts { moved, given: moved, reasoning: reasoning.min(moved), text_offset, ..Counts::default() },
            check: self.grammar.clone().map(content_check),
            ..Leg::default()
        }
    }
}

/// The request's messages with this one behind them. If the client has left one of its own open, it goes on that.
pub fn with_last_message(answer: &Continuation, is_open: bool, mut fields: Map<String, Value>) -> Option<Value> {
    let mut messages = answer.call.body.messages();
    let list = messages.as_array_mut()?;
    if let Some(own) = list.pop_if(|last| is_open && last["role"] == "assistant") {
        let content = [own["content"].as_str()?, fields.get("content")?.as_str()?].concat();
        fields.insert("content".into(), content.into());
    }
    fields.insert("role".into(), "assistant".into());
    list.push(fields.into());
    Some(messages)
}
