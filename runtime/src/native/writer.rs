//! Writes pieces out as OpenAI's chunks, or gathers them into one response.

mod logprobs;
mod recall;
pub mod shapes;

use std::sync::Arc;

use lastword_protocol::{Logprobs, Token, mix};
use logprobs::Scored;
use shapes::{Choice, ChoiceBody, Envelope, Generated, Usage, json};

use super::{
    Route,
    actors::generation::Piece,
    model::Model,
    text::{CallPart, Finish, Parts, Rules, Splitter, TextEnd},
};
use crate::{
    answer::{Called, Chunk, Frame, Invocation, Message},
    base::resume::Trail,
};

const BYTES_PER_LOGPROB: usize = 80;

/// What the request asked its response to look like.
pub struct Form {
    pub route: Route,
    pub id: String,
    pub created: i64,
    pub name: String,
    pub model: Arc<Model>,
    pub streamed: bool,
    /// For each prompt, the text to put before its answers. Empty for none.
    pub echoes: Vec<String>,
    /// The request asked for no tokens, so the one that is drawn is not shown.
    pub only_echo: bool,
    /// The request's `prompt_logprobs`.
    pub listed_scores: Option<usize>,
    /// What each choice starts with.
    pub splitter: Splitter,
    pub reasoning: bool,
    pub most_calls: usize,
    pub token_ids: bool,
    pub final_usage: bool,
    pub running_usage: bool,
}

pub struct Writer {
    form: Form,
    drafts: Vec<Draft>,
    pub choices_per_prompt: usize,
    /// Whether each token gets a frame, with its piece of the resume string.
    pub gives_resume: bool,
    pub is_typed: bool,
    usage: Usage,
    trail: Trail,
}

/// What a choice has that has not been written yet.
struct Draft {
    rules: Arc<Rules>,
    /// Whether any of it has been written.
    begun: bool,
    splitter: Splitter,
    parts: Parts,
    tokens: Vec<Token>,
    scored: Vec<Scored>,
    /// The prompt's text, if it is echoed.
    echo: Option<Arc<str>>,
    echo_characters: usize,
    prompt_scores: Vec<Logprobs>,
    finish: Option<Finish>,
    /// Of a resumed stream: the text of its tokens that the client lacks, and how much more the client has than they
    /// give. Both are nothing unless two releases hold text back differently.
    owed: String,
    ahead: usize,
    recalled: bool,
    /// Whether the resume string says that parts of calls have been streamed.
    calls_given: bool,
}

impl Writer {
    pub fn new(mut form: Form, prompts: &[Arc<Rules>], n: usize, trail: Trail) -> Self {
        let echoes: Vec<Arc<str>> = form.echoes.drain(..).map(Arc::from).collect();
        let draft = |(at, rules): (usize, &Arc<Rules>)| Draft {
            rules: rules.clone(),
            begun: false,
            splitter: form.splitter.clone(),
            parts: Parts { content: echoes.get(at).map_or("", |echo| echo).into(), ..Parts::default() },
            tokens: Vec::new(),
            scored: Vec::new(),
            echo: echoes.get(at).cloned(),
            echo_characters: echoes.get(at).map_or(0, |echo| echo.chars().count()),
            prompt_scores: Vec::new(),
            finish: None,
            owed: String::new(),
            ahead: 0,
            recalled: false,
            calls_given: false,
        };
        let drafts = prompts.iter().enumerate().flat_map(|prompt| std::iter::repeat_n(prompt, n)).map(draft).collect();
        let prompt_tokens = prompts.iter().map(|rules| rules.prompt.len()).sum();
        let usage = Usage { prompt_tokens, total_tokens: prompt_tokens, ..Usage::default() };
        Self { form, drafts, choices_per_prompt: n, gives_resume: false, is_typed: false, trail, usage }
    }

    /// Takes in a new token, and returns the frame that it calls for, if any.
    pub fn take_in(&mut self, mut piece: Piece) -> Option<Frame> {
        let (index, draft) = (piece.choice, &mut self.drafts[piece.choice]);
        if self.form.streamed {
            piece.text.insert_str(0, &std::mem::take(&mut draft.owed));
            let repeated = piece.text.drain(..piece.text.ceil_char_boundary(draft.ahead)).as_str().len();
            draft.ahead = draft.ahead.saturating_sub(repeated);
            let (token, delivered) = (piece.token, piece.text.len());
            self.add(piece);
            self.note_calls_given(index);
            self.trail.record(index, token, delivered, None);
        } else {
            self.trail.record(index, piece.token, 0, piece.logprobs.as_deref());
            self.add(piece);
        }
        let resume = if self.gives_resume { self.trail.news().into() } else { String::new() };
        let chunk = (self.form.streamed && self.drafts[index].is_due()).then(|| {
            let choices = vec![self.take(index, ChoiceBody::Delta)];
            self.chunk(true, choices, self.form.running_usage)
        });
        (self.gives_resume || chunk.is_some()).then_some(Frame::Chunk { resume, chunk })
    }

    /// A streamed choice gives them with its first token, so only a whole response needs them in its resume string.
    pub fn take_in_scores(&mut self, choice: usize, scores: Vec<Logprobs>) {
        if !self.form.streamed {
            scores.iter().for_each(|logprobs| self.trail.record_prompt_score(choice, logprobs));
        }
        self.drafts[choice].prompt_scores = scores;
    }

    /// Calls that come only with a choice's end need no record, since every release gives those.
    fn note_calls_given(&mut self, index: usize) {
        let draft = &mut self.drafts[index];
        if !draft.calls_given && !draft.parts.calls.is_empty() && draft.finish.is_none() {
            draft.calls_given = true;
            self.trail.record_calls_given(index);
        }
    }

    fn add(&mut self, Piece { choice, token, logprobs, text, offset, finish, is_reasoning, cached_tokens }: Piece) {
        let draft = &mut self.drafts[choice];
        self.usage.prompt_tokens_details.cached_tokens += cached_tokens;
        if self.form.only_echo {
            draft.finish = Some(Finish::Length);
            return;
        }
        let offset = draft.echo_characters + offset;
        draft.scored.extend(logprobs.map(|logprobs| Scored { token, logprobs: Some(*logprobs), offset }));
        draft.tokens.extend(self.form.token_ids.then_some(token));
        draft.finish = finish;
        draft.splitter.push(&text, &mut draft.parts);
        if is_reasoning {
            self.usage.completion_tokens_details.get_or_insert_default().reasoning_tokens += 1;
        }
        self.usage.completion_tokens += 1;
        self.usage.total_tokens += 1;
    }

    /// The usage of a stream, or else the whole response.
    pub fn last_chunk(&mut self) -> Option<Chunk> {
        if self.form.streamed {
            return self.form.final_usage.then(|| self.chunk(true, Vec::new(), true));
        } else if self.form.route == Route::Generate {
            return Some(json(&Generated { result: std::mem::take(&mut self.drafts[0].parts.content) }));
        }
        let choices = (0..self.drafts.len()).map(|index| self.take(index, ChoiceBody::Message)).collect();
        Some(self.chunk(false, choices, true))
    }

    /// Empties a draft into a choice.
    fn take(&mut self, index: usize, message: fn(Message) -> ChoiceBody) -> Choice {
        let (form, draft) = (&self.form, &mut self.drafts[index]);
        let is_first = !draft.begun;
        draft.begun = true;
        let finish = draft.finish.take();
        if let Some(finish) = finish {
            let ending = if matches!(finish, Finish::EndToken(_)) { TextEnd::Own } else { TextEnd::Cut };
            draft.splitter.finish(ending, &mut draft.parts);
        }
        let (parts, mut scored) = (std::mem::take(&mut draft.parts), std::mem::take(&mut draft.scored));
        let (prompt, scores, vocabulary) =
            (&draft.rules.prompt, std::mem::take(&mut draft.prompt_scores), &form.model.vocabulary);
        if let Some((echo, alternatives)) = draft.echo.take().zip(draft.rules.sampling.logprobs) {
            scored.splice(..0, logprobs::echoed(prompt, &scores, alternatives, &echo, vocabulary));
        }
        let called = draft.splitter.has_called();
        let is_chat = form.route == Route::Chat;
        let shape = if is_chat { logprobs::for_chat } else { logprobs::for_completion };
        Choice {
            index,
            body: match is_chat {
                true => message(form.message(index, parts, is_first)),
                false => ChoiceBody::Text(parts.content),
            },
            logprobs: draft.rules.sampling.logprobs.map(|_| shape(&scored, vocabulary)),
            finish_reason: finish
                .map(|finish| if called && finish != Finish::Length { "tool_calls" } else { finish.name() }),
            stop_reason: match finish {
                Some(Finish::StopString(at)) => Some(draft.rules.stops[at].text.as_str().into()),
                Some(Finish::EndToken(token)) if !form.model.end_tokens.contains(&token) => Some(token.into()),
                _ => None,
            },
            token_ids: form.token_ids.then(|| std::mem::take(&mut draft.tokens)),
            prompt_token_ids: (form.token_ids && is_first).then(|| prompt.clone()),
            prompt_logprobs: form.listed_scores.map(|count| logprobs::for_prompt(prompt, &scores, count, vocabulary)),
        }
    }

    fn chunk(&self, is_chunk: bool, mut choices: Vec<Choice>, with_usage: bool) -> Chunk {
        let Form { route, id, created, name, .. } = &self.form;
        let object = match (route, is_chunk) {
            (Route::Chat, true) => "chat.completion.chunk",
            (Route::Chat, false) => "chat.completion",
            _ => "text_completion",
        };
        // A chat has one prompt, which vLLM gives beside the choices and not in them.
        let (mut prompt_token_ids, mut prompt_logprobs) = (None, None);
        for choice in choices.iter_mut().filter(|_| *route == Route::Chat) {
            prompt_token_ids = choice.prompt_token_ids.take().or(prompt_token_ids);
            prompt_logprobs = choice.prompt_logprobs.take().or(prompt_logprobs);
        }
        let usage = with_usage.then_some(self.usage);
        let envelope =
            Envelope { id, object, created: *created, model: name, choices, usage, prompt_token_ids, prompt_logprobs };
        if self.is_typed { Chunk::Typed(Box::new(envelope.into())) } else { json(&envelope) }
    }

    /// About how much it holds, and so how large a whole response would be.
    pub fn bytes(&self) -> usize {
        let draft = |draft: &Draft| {
            let per_token = draft.rules.sampling.logprobs.map_or(0, |top| BYTES_PER_LOGPROB * (top + 1));
            let prompt = if self.form.token_ids { draft.rules.prompt.len() } else { 0 };
            // Counted before they come, so that a request is refused if there is no room for them.
            let scores = draft.rules.sampling.prompt_logprobs.map_or(0, |top| (top + 1) * draft.rules.prompt.len());
            let is_echoed = draft.echo.is_some() && draft.rules.sampling.logprobs.is_some();
            let shapes = usize::from(is_echoed) + usize::from(self.form.listed_scores.is_some());
            let echo = draft.echo.as_deref().map_or(0, str::len);
            draft.parts.content.len()
                + echo
                + draft.scored.len() * per_token
                + prompt * size_of::<Token>()
                + scores * shapes * 2 * BYTES_PER_LOGPROB
        };
        self.trail.as_str().len() + self.drafts.iter().map(draft).sum::<usize>()
    }

    pub fn resume_string(&self) -> &str {
        self.trail.as_str()
    }

    pub fn id(&self) -> &str {
        &self.form.id
    }

    pub fn prompt_tokens(&self) -> usize {
        self.usage.prompt_tokens
    }
}

impl Form {
    fn message(&self, choice: usize, Parts { reasoning, content, calls }: Parts, is_first: bool) -> Message {
        // The same on any replica. Mistral's templates insist on nine letters and digits.
        let id = |at: usize| {
            let hash = self.id.bytes().fold(mix((choice << 32 | at) as u64), |id, byte| mix(id ^ u64::from(byte)));
            format!("{hash:016x}")[..9].to_owned()
        };
        let call = |CallPart { index, name, arguments }| Called {
            index: self.streamed.then_some(index),
            id: name.is_some().then(|| id(index)),
            r#type: name.is_some().then_some("function"),
            function: Some(Invocation { name, arguments: Some(arguments) }),
        };
        let calls: Vec<_> = calls.into_iter().filter(|part| part.index < self.most_calls).map(call).collect();
        let content = Some(content).filter(|content| !content.is_empty() || (calls.is_empty() && reasoning.is_empty()));
        let reasoning = Some(reasoning).filter(|reasoning| self.reasoning && !reasoning.is_empty());
        let (role, tool_calls) = (is_first.then_some("assistant"), Some(calls).filter(|calls| !calls.is_empty()));
        let refusal = (!self.streamed).then_some(None);
        Message { role, content, refusal, reasoning_content: reasoning.clone(), reasoning, tool_calls }
    }
}

impl Draft {
    /// A token that lets out no text, and that nobody asked to see, gets no chunk.
    fn is_due(&self) -> bool {
        !(self.parts == Parts::default() && self.tokens.is_empty() && self.scored.is_empty() && self.finish.is_none())
    }
}
