//! Turns messages or prompts into tokens.

use lastword_protocol::Token;
use serde_json::Value;

use super::{
    history::History,
    messages,
    wire::{Chat, Prompt, ToolChoice, ToolMode},
};
use crate::{
    answer::{Failure, code},
    native::{
        model::Model,
        text::{Section, ThinkFormat},
    },
};

/// Real text has about four bytes to a token. Far past this, a prompt is refused without the work of tokenising it.
pub const MAX_BYTES_PER_TOKEN: usize = 32;

/// Put at the end of a message that is to be continued, to find that place in the prompt. A template that trims the
/// message takes its last space. No user's text can stand for it, as the last one is looked for.
const END_OF_MESSAGE: &str = "\u{FDD1}end ";

pub struct ChatPrompt {
    pub tokens: Vec<Token>,
    pub opening: Opening,
}

/// How a prompt leaves its answer to begin.
#[derive(Clone, Copy, Default)]
pub struct Opening {
    pub section: Section,
    pub thinks: ThinkFormat,
    /// If not, the answer continues the prompt's text.
    pub starts_message: bool,
}

pub fn chat(chat: Chat, model: &Model, special: bool, now: jiff::civil::DateTime) -> Result<ChatPrompt, Failure> {
    let refuse = |message: String| Failure::invalid("messages", message);
    let templates = model.templates.as_ref().map_err(|cause| refuse(format!("{cause}: use /v1/completions")))?;
    let offered = chat.tools.filter(|tools| !tools.is_empty());
    let template = templates.choose(offered.is_some());
    let mut messages = messages::normalise(chat.messages, template).map_err(refuse)?;
    let continues = chat.continue_final_message == Some(true);
    if continues && chat.add_generation_prompt == Some(true) {
        let message = "continue_final_message and add_generation_prompt cannot both be true";
        return Err(Failure::invalid("continue_final_message", message));
    }
    let begun = messages.last_mut().filter(|_| continues).map(|last| {
        let begun = messages::text(last).to_owned();
        last["content"] = format!("{begun}{END_OF_MESSAGE}").into();
        begun
    });
    let mut extra = chat.chat_template_kwargs.unwrap_or_default();
    if let Some(effort) = chat.reasoning_effort {
        extra.entry("enable_thinking").or_insert((effort != "none").into());
        extra.entry("reasoning_effort").or_insert(Value::from(effort));
    }
    let may_call = !matches!(chat.tool_choice, Some(ToolChoice::Mode(ToolMode::None)));
    let history = History::new(messages, offered, may_call, template);
    let mut text = history.render(chat.add_generation_prompt.unwrap_or(!continues), &extra, now).map_err(refuse)?;
    if continues {
        text = up_to_end_of_message(&text)?.into();
    }
    let opening = Opening::after(&text, begun.as_deref(), template.thinks);
    Ok(ChatPrompt { tokens: encode("messages", &text, model, special)?, opening })
}

fn up_to_end_of_message(prompt: &str) -> Result<&str, Failure> {
    let lost = || Failure::invalid("continue_final_message", "the chat template leaves the last message's text out");
    let at = prompt.rfind(END_OF_MESSAGE.trim_end()).ok_or_else(lost)?;
    Ok(if prompt[at..].starts_with(END_OF_MESSAGE) { &prompt[..at] } else { prompt[..at].trim_end() })
}

impl Opening {
    /// `begun` is the text of a message that is continued.
    fn after(prompt: &str, begun: Option<&str>, thinks: Option<ThinkFormat>) -> Self {
        let [open, close] = thinks.unwrap_or_default().markers();
        let section = match (prompt.trim_end(), begun.map(str::trim).filter(|begun| !begun.is_empty())) {
            _ if thinks.is_none() => Section::Content,
            (_, Some(begun)) if begun.starts_with(open) && !begun.contains(close) => Section::Reasoning,
            (_, Some(_)) => Section::Content,
            (prompt, None) if prompt.ends_with(close) => Section::Content,
            (prompt, None) if prompt.ends_with(open) => Section::Reasoning,
            _ => Section::Opening,
        };
        Self { section, thinks: thinks.unwrap_or_default(), starts_message: begun.is_none_or(str::is_empty) }
    }

    /// Those that the answer may have.
    pub fn markers(self) -> impl Iterator<Item = &'static str> {
        self.thinks.markers().into_iter().filter(move |_| self.section != Section::Content)
    }
}

impl Prompt {
    pub fn count(&self) -> usize {
        match self {
            Self::Text(_) | Self::Tokens(_) => 1,
            Self::Texts(texts) => texts.len(),
            Self::TokenLists(lists) => lists.len(),
        }
    }

    pub fn tokens(&self, model: &Model, special: bool) -> Result<Vec<Vec<Token>>, Failure> {
        // Each is checked as it is made, so that a batch is refused at its first fault and not after all the work.
        let encoded = |text: &String| {
            let tokens = encode("prompt", text, model, special)?;
            check_length("prompt", &tokens, model).map(|()| tokens)
        };
        let given = |tokens: &Vec<Token>| check_ids("prompt", tokens, model).map(|()| tokens.clone());
        match self {
            Self::Text(text) => Ok(vec![encoded(text)?]),
            Self::Tokens(tokens) => Ok(vec![given(tokens)?]),
            Self::Texts(texts) => texts.iter().map(encoded).collect(),
            Self::TokenLists(lists) => lists.iter().map(given).collect(),
        }
    }

    /// For `echo`. Text comes back as it came, since decoding would add, drop or normalise some of it.
    pub fn texts(self, model: &Model) -> Vec<String> {
        match self {
            Self::Text(text) => vec![text],
            Self::Tokens(tokens) => vec![model.decode(&tokens)],
            Self::Texts(texts) => texts,
            Self::TokenLists(lists) => lists.iter().map(|tokens| model.decode(tokens)).collect(),
        }
    }
}

pub fn check_ids(name: &str, tokens: &[Token], model: &Model) -> Result<(), Failure> {
    match tokens.iter().find(|&&token| token as usize >= model.vocab_size) {
        Some(token) => {
            Err(Failure::invalid(name, format!("token id {token} is outside the model's {}", model.vocab_size)))
        }
        None => Ok(()),
    }
}

pub fn encode(name: &str, text: &str, model: &Model, special: bool) -> Result<Vec<Token>, Failure> {
    if text.len() > model.context.saturating_mul(MAX_BYTES_PER_TOKEN) {
        return Err(too_long(name, format!("{} bytes", text.len()), model));
    }
    let tokens = model.encode(text, special);
    let tokens = tokens.map_err(|error| Failure::invalid(name, format!("it cannot be tokenised: {error}")))?;
    // A tokenizer can have tokens that the weights have no row for.
    check_ids(name, &tokens, model).map(|()| tokens)
}

pub fn check_length(name: &str, prompt: &[Token], model: &Model) -> Result<(), Failure> {
    match prompt.len() {
        0 => Err(Failure::invalid(name, "the prompt is empty")),
        length if length >= model.context => Err(too_long(name, format!("{length} tokens"), model)),
        _ => Ok(()),
    }
}

fn too_long(name: &str, size: String, model: &Model) -> Failure {
    let message = format!("this model's maximum context length is {} tokens, and the prompt has {size}", model.context);
    Failure::new(code::CONTEXT_LENGTH_EXCEEDED, message).about(name)
}
