//! Finds out what a server can do by asking it: a few answers of a few tokens each are cut and continued, in each way
//! that it may have, by the code that continues a client's.

mod whole;

use std::sync::Arc;

use lastword_policy::route::Key;
use reqwest::StatusCode;
use serde_json::{Value, json};

use super::{
    Call, Profile, Promise, Way, Ways,
    call::Tools,
    chunks::PromptCheck,
    continuation::{Continuation, Continuer},
    dialogue::{Dialogue, Line},
};
use crate::base::{
    fitness::{TOKENIZER_SAMPLE, tokenizer_digest},
    resume::{
        transcript::{Choice, Delta, Entry, Field, Part, Transcript},
        weights::Signature,
    },
};

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";
/// No model would go on so, which shows that the words were given and not drawn again.
const UNLIKELY: &str = " zebra quartz";
/// Enough to get past the markers that an answer may begin with.
const START_TOKENS: u64 = 5;
const MOST_START_TOKENS: u64 = 12;
/// Enough for a call's markup, even if that is spelled letter by letter.
const CALL_TOKENS: u64 = 48;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Trial {
    pub passed: Ways,
    /// A way that is in neither set could not be tried on this model. Requests may still take it, since each checks
    /// its own continuation.
    pub failed: Ways,
    /// Those of the failed ways that such a server should have, so that its answers now take a lower rung.
    pub closed: Ways,
    /// A true whole response of each route, which requests that are not streamed fill in.
    pub chat_blank: Option<Arc<Value>>,
    pub completion_blank: Option<Arc<Value>>,
    /// vLLM does under speculative decoding.
    pub refuses_logit_bias: bool,
    /// A pool has held a call to its tool's schema. vllm-router drops `strict`, so its pods do not.
    pub passes_strict_on: bool,
}

pub enum TrialResult {
    Tried(Trial),
    /// The server is failing or full, which says nothing of its ways.
    Later,
    NeedsKey,
}

#[derive(Clone)]
struct Examiner {
    line: Line,
    engine: &'static dyn Continuer,
    server: Profile,
    path: &'static str,
}

impl Trial {
    pub fn promise(&self) -> Promise {
        let has = |way| self.passed.contains(&way);
        // A server with no parser for tools has no calls to try.
        let forces = has(Way::Forcing) && !self.failed.contains(&Way::Calls);
        let takes_prompt = has(Way::PromptIds) || has(Way::PromptText);
        if has(Way::Output) || has(Way::Harmony) || (takes_prompt && forces) {
            Promise::Continue
        } else if takes_prompt || has(Way::Completion) {
            Promise::ContinuePlainText
        } else {
            Promise::Replay
        }
    }
}

pub fn start(engine: &'static dyn Continuer, server: &Profile) -> Dialogue<TrialResult> {
    Dialogue::new(|line| Examiner { line, engine, server: server.clone(), path: CHAT }.examine())
}

/// A digest of how the server splits a fixed text.
pub fn tokenizer(engine: &'static dyn Continuer, server: &Profile) -> Dialogue<Option<Key>> {
    Dialogue::new(|line| Examiner { line, engine, server: server.clone(), path: CHAT }.tokenizer())
}

/// Of a server that scores no prompt, if it has another way.
pub fn signature(engine: &'static dyn Continuer, server: &Profile) -> Dialogue<Option<Signature>> {
    Dialogue::new(|line| Examiner { line, engine, server: server.clone(), path: CHAT }.signature())
}

impl Examiner {
    async fn signature(self) -> Option<Signature> {
        self.engine.signature(&self.answer(&self.body(json!({})), Way::Whole)).await
    }

    async fn tokenizer(self) -> Option<Key> {
        let answer = self.answer(&self.body(json!({})), Way::Whole);
        Some(tokenizer_digest(&self.engine.tokenize(&answer, TOKENIZER_SAMPLE).await?))
    }

    async fn examine(mut self) -> TrialResult {
        let mut status = self.plain_request().await;
        // A base model has no chat template.
        if status.is_client_error() || status == StatusCode::NOT_IMPLEMENTED {
            self.path = COMPLETIONS;
            status = self.plain_request().await;
        }
        match status.as_u16() {
            200..300 => {}
            401 | 403 => return TrialResult::NeedsKey,
            // It generates no text, so there is nothing to continue.
            400..=499 | 501 => return TrialResult::Tried(Trial::default()),
            _ => return TrialResult::Later,
        }
        let mut trial = Trial::default();
        let is_of_chats = |way: &Way| matches!(way, Way::PromptIds | Way::Completion | Way::Harmony | Way::Calls);
        for &way in self.server.claims.iter().filter(|way| self.path == CHAT || !is_of_chats(way)) {
            let mut result = self.try_way(way, &mut trial).await;
            if result == Some(false) {
                result = self.try_way(way, &mut trial).await;
            }
            match result {
                Some(true) => drop(trial.passed.insert(way)),
                Some(false) if self.plain_request().await.is_success() => drop(trial.failed.insert(way)),
                Some(false) => return TrialResult::Later,
                None => {}
            }
        }
        if self.server.capabilities.is_pool && self.path == CHAT && trial.passed.contains(&Way::Forcing) {
            trial.passes_strict_on = self.holds_to_schema().await == Some(true);
        }
        let is_needed = |way: &&Way| match way {
            Way::Output => true,
            Way::PromptText | Way::Forcing | Way::Calls => trial.promise() != Promise::Continue,
            _ => false,
        };
        trial.closed = trial.failed.iter().filter(is_needed).copied().collect();
        TrialResult::Tried(trial)
    }

    async fn plain_request(&self) -> StatusCode {
        self.line.listen(Some(self.path), vec![self.body(json!({"max_tokens": 1})).to_string().into()]).await.status
    }

    /// `None` if this model gives no answer that the way could be tried on.
    async fn try_way(&self, way: Way, trial: &mut Trial) -> Option<bool> {
        if way == Way::Whole {
            return Some(whole::try_out(self, trial).await);
        }
        if way == Way::Output {
            return Some(self.try_plugin().await.is_some());
        }
        if way == Way::Calls {
            return trial.passed.contains(&Way::Forcing).then(|| self.try_call(trial))?.await;
        }
        let Some(mut answer) = self.begun(way, json!({}), true).await else { return Some(false) };
        let is_reasoning = answer.choice(0).part == Part::Reasoning;
        Some(match way {
            Way::Completion if is_reasoning => return None,
            // Nothing can be forced until the reasoning has ended, and this is only the commonest way to end it.
            Way::Forcing if is_reasoning => {
                answer.server.claims.insert(Way::PromptText);
                self.extend(&mut answer, 0, "</think>", None).await?;
                self.extend(&mut answer, 0, UNLIKELY, Some(Field::Text)).await?;
                return self.engine.give_forced(&mut answer).await.map(|()| true);
            }
            Way::Forcing => self.engine.give_forced(&mut answer).await.is_some(),
            _ => self.engine.give_as_prompt(&mut answer, 0).await.is_some() && !repeats_itself(&answer),
        })
    }

    /// Has the server write a call under its own grammar, and then repeat it for a tool that gives no hint of it.
    async fn try_call(&self, trial: &Trial) -> Option<bool> {
        let mut transcript = self.begun(Way::Calls, strict_call(), false).await?.transcript;
        let has_key = |arguments: &str| arguments.matches('"').count() >= 2;
        let choice = transcript.choices.get_mut(&0).filter(|it| it.calls().any(|(_, arguments)| has_key(arguments)))?;
        // The other request has another prompt.
        choice.prompt = None;
        let plain = tools(json!({"name": "a", "parameters": {"type": "object"}}));
        let body = self.body(json!({"stream": true, "tools": plain, "max_tokens": choice.ids_with_text + 1}));
        let mut answer = Continuation { transcript, ..self.answer(&body, Way::Calls) };
        // A server may take a required call, and no tools on offer.
        answer.sample(Vec::new(), 1).await?;
        (answer.server.claims, answer.server.trial) = (trial.passed.clone(), trial.clone());
        Some(self.engine.give_as_prompt(&mut answer, 0).await.is_some())
    }

    /// The prompt is cut short, since a good model would follow a schema that it can see.
    async fn holds_to_schema(&self) -> Option<bool> {
        let mut fields = strict_call();
        (fields["truncate_prompt_tokens"], fields["truncation_side"]) = (START_TOKENS.into(), "left".into());
        let answer = self.begun(Way::Calls, fields, false).await?;
        let (tools, choice) = (Tools::of(&answer.call), answer.choice(0));
        let (name, arguments) = choice.calls().next()?;
        Some(arguments.contains("zq") && tools.arguments_of(name)?.accepts(arguments, false))
    }

    /// Each thing that the plug-in patches: choices, log-probabilities, stops, penalties, a warm-up and a grammar.
    async fn try_plugin(&self) -> Option<()> {
        let logprobs = if self.path == CHAT { json!(true) } else { json!(1) };
        let fields =
            json!({"n": 2, "temperature": 1, "logprobs": logprobs, "stop": ["\u{1}"], "frequency_penalty": 0.5});
        let mut answer = self.begun(Way::Output, fields, true).await?;
        answer.is_warm_up = true;
        answer.give_as_output().await?;
        answer.is_warm_up = false;
        answer.give_as_output().await?;
        let schema = json!({"type": "array", "items": {"type": "boolean"}, "minItems": 8});
        let format = json!({"type": "json_schema", "json_schema": {"name": "trial", "schema": schema}});
        // A server may have no grammars at all.
        match self.begun(Way::Output, json!({"response_format": format, "ignore_eos": false}), false).await {
            Some(mut answer) => answer.give_as_output().await,
            None => Some(()),
        }
    }

    /// The start of a true answer, for a server that has only this way. Unlikely words may be added to each choice.
    async fn begun(&self, way: Way, fields: Value, adds_words: bool) -> Option<Continuation> {
        let mut body = self.body(json!({"stream": true, "ignore_eos": true, "max_tokens": START_TOKENS}));
        body.as_object_mut()?.extend(fields.as_object()?.clone());
        let (mut answer, mut length) = (self.run(&body, way).await?, START_TOKENS);
        // No model writes a word into the middle of a character, so no engine need go on from that.
        while adds_words
            && length < MOST_START_TOKENS
            && answer.transcript.choices.values().any(ends_inside_a_character)
        {
            length += 1;
            body["max_tokens"] = length.into();
            answer = self.run(&body, way).await?;
        }
        let mut longest = 0;
        for index in 0..answer.call.features.choices {
            let choice = answer.transcript.choices.get_mut(&index)?;
            choice.is_finished = false;
            let field = choice.texts.keys().find(|it| it.is_reasoning() && choice.part == Part::Reasoning).cloned();
            let field = Some(field.unwrap_or(Field::Text));
            let added = if adds_words { self.extend(&mut answer, index, UNLIKELY, field).await? } else { 0 };
            longest = longest.max(length + added);
        }
        // Room for a marker and the words again, which a trial of forcing may add.
        body["max_tokens"] = (if way == Way::Forcing { 2 * longest + 2 } else { longest + 2 }).into();
        Some(Continuation { transcript: answer.transcript, ..self.answer(&body, way) })
    }

    async fn run(&self, body: &Value, way: Way) -> Option<Continuation> {
        let mut answer = self.answer(body, way);
        let chunks = answer.chunks(PromptCheck::None);
        answer.relay(None, answer.body(Vec::new()), chunks, true).await?;
        Some(answer)
    }

    /// Adds a text to a choice, as if the model had written it. Returns how many tokens it has.
    async fn extend(&self, answer: &mut Continuation, choice: u32, text: &str, field: Option<Field>) -> Option<u64> {
        let ids = self.engine.tokenize(answer, text).await?;
        let (count, logprobs) = (ids.len() as u64, if answer.call.features.wants_logprobs { ids.len() } else { 0 });
        let texts = Vec::from_iter(field.map(|field| (field, text.into())));
        answer.transcript.apply(Entry::Delta(Delta { choice, ids, texts, logprobs, finishes: false }));
        Some(count)
    }

    fn answer(&self, body: &Value, way: Way) -> Continuation {
        let (claims, trial) = (Ways::from([way]), Trial { passed: [way].into(), ..Trial::default() });
        Continuation {
            line: self.line.to(self.path),
            engine: self.engine,
            server: Profile { claims, trial, ..self.server.clone() },
            call: Arc::new(Call::of(self.path, body)),
            transcript: Transcript::default(),
            is_warm_up: false,
            is_trial: true,
            has_run_a_leg: false,
            has_streamed: false,
            dictionary: Default::default(),
            additions: Default::default(),
            may_drop_salt: false,
            is_whole: false,
            left_out: Default::default(),
        }
    }

    fn body(&self, fields: Value) -> Value {
        let mut body = json!({"temperature": 0});
        if let Some(name) = self.server.base_name() {
            body["model"] = name.into();
        }
        if self.path == CHAT {
            body["messages"] = json!([{"role": "user", "content": "Tell a long story."}]);
            body["chat_template_kwargs"] = json!({"enable_thinking": false, "thinking": false});
        } else {
            body["prompt"] = "Once upon a time".into();
        }
        for (name, value) in fields.as_object().into_iter().flatten() {
            body[name] = value.clone();
        }
        body
    }
}

fn tools(function: Value) -> Value {
    json!([{"type": "function", "function": function}])
}

/// The fields that demand a call whose arguments have no freedom.
fn strict_call() -> Value {
    let parameters = json!({"type": "object", "properties": {"zq": {"const": 7}}, "required": ["zq"]});
    json!({
        "tools": tools(json!({"name": "a", "strict": true, "parameters": parameters})), "tool_choice": "required",
        "parallel_tool_calls": false, "max_tokens": CALL_TOKENS, "ignore_eos": false,
    })
}

/// An engine holds back the first bytes of a character, or gives a replacement for them at the end.
fn ends_inside_a_character(choice: &Choice) -> bool {
    choice.ids_with_text < choice.ids.len() || choice.texts.values().any(|it| it.ends_with(char::REPLACEMENT_CHARACTER))
}

/// Some releases of llama-server begin a reply with the message that it continues.
fn repeats_itself(answer: &Continuation) -> bool {
    answer.choice(0).texts.values().any(|text| text.matches(UNLIKELY).count() > 1)
}
