//! Writes pieces out as OpenAI's chunks, or gathers them into one response.

use std::sync::Arc;

use lastword_protocol::Token;
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    Route,
    logprobs::{self, Scored},
};
use crate::{
    actors::request::Piece,
    http::sse,
    model::Model,
    text::{Finish, Rules},
};

/// What the request asked its response to look like.
pub struct Form {
    pub route: Route,
    pub id: String,
    pub created: i64,
    pub name: String,
    pub model: Arc<Model>,
    pub echo: bool,
    pub token_ids: bool,
    pub final_usage: bool,
    pub running_usage: bool,
}

pub struct Reply {
    form: Form,
    drafts: Vec<Draft>,
    usage: Usage,
}

/// What a choice has that has not been written yet.
struct Draft {
    rules: Arc<Rules>,
    /// Whether any of it has been written.
    begun: bool,
    text: String,
    tokens: Vec<Token>,
    scored: Vec<Scored>,
    characters: usize,
    finish: Option<Finish>,
}

#[derive(Clone, Copy, Serialize)]
struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
}

#[derive(Serialize)]
struct Envelope<'a> {
    id: &'a str,
    object: &'static str,
    created: i64,
    model: &'a str,
    choices: Vec<Choice>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Usage>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Vec<Token>>,
}

#[derive(Serialize)]
struct Choice {
    index: usize,
    #[serde(flatten)]
    said: Said,
    logprobs: Option<Value>,
    finish_reason: Option<&'static str>,
    /// vLLM's: the stop string or stop token that was met.
    #[serde(skip_serializing_if = "Option::is_none")]
    stop_reason: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<Token>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Vec<Token>>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Said {
    Text(String),
    Message(Message),
    Delta(Message),
}

#[derive(Serialize)]
struct Message {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: Option<String>,
}

impl Reply {
    pub fn new(form: Form, prompts: &[Arc<Rules>], n: usize) -> Self {
        let draft = |rules: &Arc<Rules>| Draft {
            rules: rules.clone(),
            begun: false,
            text: if form.echo { form.model.decode(&rules.prompt, !rules.keep_special) } else { String::new() },
            tokens: Vec::new(),
            scored: Vec::new(),
            characters: 0,
            finish: None,
        };
        let drafts = prompts.iter().flat_map(|rules| std::iter::repeat_n(rules, n)).map(draft).collect();
        let prompt_tokens = prompts.iter().map(|rules| rules.prompt.len()).sum();
        Self { form, drafts, usage: Usage { prompt_tokens, completion_tokens: 0, total_tokens: prompt_tokens } }
    }

    pub fn add(&mut self, Piece { choice, token, logprobs, text, finish }: Piece) {
        let draft = &mut self.drafts[choice];
        draft.scored.extend(logprobs.map(|logprobs| Scored { token, logprobs: *logprobs, offset: draft.characters }));
        draft.tokens.extend(self.form.token_ids.then_some(token));
        draft.characters += text.chars().count();
        draft.text += &text;
        draft.finish = finish;
        self.usage.completion_tokens += 1;
        self.usage.total_tokens += 1;
    }

    /// A token that lets out no text, and that nobody asked to see, gets no chunk.
    pub fn stream(&mut self, piece: Piece, out: &mut Vec<u8>) {
        let index = piece.choice;
        self.add(piece);
        let draft = &self.drafts[index];
        if !(draft.text.is_empty() && draft.tokens.is_empty() && draft.scored.is_empty() && draft.finish.is_none()) {
            let choices = vec![self.take(index, Said::Delta)];
            sse::event(out, &self.envelope(true, choices, self.form.running_usage));
        }
    }

    pub fn end_stream(&self, out: &mut Vec<u8>) {
        if self.form.final_usage {
            sse::event(out, &self.envelope(true, Vec::new(), true));
        }
        out.extend(sse::DONE);
    }

    pub fn whole(mut self) -> Value {
        if self.form.route == Route::Generate {
            return json!({"result": self.drafts[0].text});
        }
        let choices = (0..self.drafts.len()).map(|index| self.take(index, Said::Message)).collect();
        json!(self.envelope(false, choices, true))
    }

    /// Empties a draft into a choice.
    fn take(&mut self, index: usize, message: fn(Message) -> Said) -> Choice {
        let (form, draft) = (&self.form, &mut self.drafts[index]);
        let is_first = !std::mem::replace(&mut draft.begun, true);
        let (text, scored) = (std::mem::take(&mut draft.text), std::mem::take(&mut draft.scored));
        let is_chat = form.route == Route::Chat;
        let shape = if is_chat { logprobs::for_chat } else { logprobs::for_completion };
        Choice {
            index,
            said: match is_chat {
                true => message(Message { role: is_first.then_some("assistant"), content: Some(text) }),
                false => Said::Text(text),
            },
            logprobs: draft.rules.sampling.logprobs.map(|_| shape(&scored, &form.model.vocabulary)),
            finish_reason: draft.finish.map(Finish::name),
            stop_reason: match draft.finish {
                Some(Finish::StopString(at)) => Some(draft.rules.stops[at].as_str().into()),
                Some(Finish::EndToken(token)) if !form.model.end_tokens.contains(&token) => Some(token.into()),
                _ => None,
            },
            token_ids: form.token_ids.then(|| std::mem::take(&mut draft.tokens)),
            prompt_token_ids: (form.token_ids && is_first).then(|| draft.rules.prompt.clone()),
        }
    }

    fn envelope(&self, is_chunk: bool, mut choices: Vec<Choice>, with_usage: bool) -> Envelope<'_> {
        let Form { route, id, created, name, .. } = &self.form;
        let object = match (route, is_chunk) {
            (Route::Chat, true) => "chat.completion.chunk",
            (Route::Chat, false) => "chat.completion",
            _ => "text_completion",
        };
        // A chat has one prompt, which vLLM gives beside the choices and not in them.
        let of_chat = choices.iter_mut().filter(|_| *route == Route::Chat);
        let prompt_token_ids = of_chat.fold(None, |found, choice| choice.prompt_token_ids.take().or(found));
        let usage = with_usage.then_some(self.usage);
        Envelope { id, object, created: *created, model: name, choices, usage, prompt_token_ids }
    }

    pub fn id(&self) -> &str {
        &self.form.id
    }

    pub fn prompt_tokens(&self) -> usize {
        self.usage.prompt_tokens
    }
}
