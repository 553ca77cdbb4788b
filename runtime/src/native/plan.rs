//! A request that has been checked and tokenised. Only this is handed on, never the wire types.

mod grammar;
mod history;
mod messages;
pub mod prompts;
pub mod resuming;
pub mod sampling;
mod schema;
mod tools;
pub mod wire;

use std::sync::Arc;

use grammar::Grammar;
use lastword_protocol::Sampling;
use prompts::Opening;
use serde_json::Value;
use tools::Toolbox;
use wire::{Chat, Completion, Options, Whole, whole};

use super::{
    FrontEnd, Route,
    text::{Answer, Rules, Splitter, StopString, Thought},
    writer::{Form, Writer},
};
use crate::{
    answer::Failure,
    base::resume::{Digest, Trail},
    http::body::fields,
};

/// `n` times the number of prompts.
pub const MAX_CHOICES: usize = 128;

/// What a response that is not streamed may gather. Each takes some 80 bytes.
pub const MAX_KEPT_LOGPROBS: usize = 1 << 20;

/// The same for prompts. A resume string has room for this many.
pub const MAX_PROMPT_LOGPROBS: usize = 1 << 19;
/// A stream gives them in one event, which a gateway must be able to hold.
pub const MAX_STREAMED_PROMPT_LOGPROBS: usize = 1 << 17;

pub struct Plan {
    pub answers: Vec<Answer>,
    pub writer: Writer,
    pub streamed: bool,
    /// It has yet to be checked.
    pub grammar: Option<Grammar>,
    pub cache_salt: Option<String>,
    /// About how much memory it holds.
    pub bytes: usize,
}

impl Plan {
    pub fn new(
        route: Route,
        json: &Value,
        identity: Digest,
        front: &FrontEnd,
        allows_new_weights: bool,
    ) -> Result<Self, Failure> {
        let model = front.model()?;
        let mut options: Options = fields(json)?;
        // First, so that another model is a 409 whatever it is called.
        let (head, resumed) = resuming::open(options.resume.as_deref(), identity, model, allows_new_weights)?;
        front.check_name(options.model.as_deref())?;
        sampling::refuse_unsupported(json)?;
        let mut sampling = sampling::sampling(&options, model, head.seed)?;
        let stops: Arc<[_]> = sampling::stops(&options)?.into_iter().map(StopString::new).collect();
        let n = whole("n", options.n, 1, MAX_CHOICES)?.unwrap_or(1);
        let streamed = options.stream == Some(true);

        let (mut tools, mut opening, mut reasoning) = (None, Opening::default(), true);
        let mut budget = None;
        let (name, prompts, echoes) = if route == Route::Chat {
            let chat: Chat = fields(json)?;
            if json["echo"] == true {
                return Err(Failure::invalid("echo", "echo is not supported in a chat"));
            }
            (tools, reasoning) = (Toolbox::of(&chat, model)?, chat.include_reasoning != Some(false));
            let thinking_tokens = chat.thinking_token_budget;
            // The template writes its own BOS.
            let special = options.add_special_tokens.unwrap_or(false);
            let prompt = prompts::chat(chat, model, special, resuming::local_time(&head)?)?;
            opening = prompt.opening;
            budget = sampling::thinking_budget(thinking_tokens, opening.thinks, model)?;
            ("messages", vec![prompt.tokens], Vec::new())
        } else {
            let Completion { prompt, echo } = fields(json)?;
            sampling::at_most("prompt", prompt.count() * n, MAX_CHOICES, "choices, counting n")?;
            let tokens = prompt.tokens(model, options.add_special_tokens.unwrap_or(true))?;
            ("prompt", tokens, if echo == Some(true) { prompt.texts(model) } else { Vec::new() })
        };
        let listed_scores = sampling::prompt_alternatives(&options)?;
        sampling.prompt_logprobs = listed_scores.max(sampling.logprobs.filter(|_| !echoes.is_empty()));
        let prompt_tokens: usize = prompts.iter().map(Vec::len).sum();
        let scores = sampling.prompt_logprobs.map_or(0, |top| (top + 1) * n * prompt_tokens);
        let field = if listed_scores.is_some() { "prompt_logprobs" } else { "logprobs" };
        let most = if streamed { MAX_STREAMED_PROMPT_LOGPROBS } else { MAX_PROMPT_LOGPROBS };
        sampling::at_most(field, scores, most, "entries for the prompts, counting n")?;
        // One token is drawn all the same, since that is what ends a sequence.
        let limit = options.max_completion_tokens.or(options.max_tokens);
        let only_echo = !echoes.is_empty() && limit.is_some_and(|limit| limit.0 == 0);
        if only_echo {
            options.max_completion_tokens = Some(Whole(1));
        }
        if route == Route::Generate && listed_scores.is_some() {
            return Err(Failure::invalid("prompt_logprobs", "/generate gives only text: use /v1/completions"));
        }
        if route == Route::Generate && (streamed || prompts.len() * n > 1) {
            return Err(Failure::invalid(
                "",
                "/generate gives one whole result: use /v1/completions to stream or batch",
            ));
        }

        let grammar = grammar::of(&options, tools.as_ref(), opening, model)?;
        let calling = tools.as_ref().map(|tools| Arc::new(tools.calling(grammar.is_some())));
        let markers = calling.iter().flat_map(|calling| calling.format.markers()).copied().chain(opening.markers());
        let markers: Vec<_> = markers.filter_map(|marker| model.special_token(marker)).collect();

        let default_length = match route {
            Route::Chat => None,
            Route::Completions => Some(16),
            Route::Generate => Some(256),
        };
        let kept = sampling.logprobs.filter(|_| !streamed).map_or(0, |top| (top + 1) * n * prompts.len());
        let mut rules = Vec::new();
        for prompt in prompts {
            prompts::check_length(name, &prompt, model)?;
            let mut max_tokens = sampling::max_tokens(&options, model, prompt.len(), default_length)?;
            if options.max_tokens.or(options.max_completion_tokens).is_some() {
                sampling::at_most(
                    "logprobs",
                    max_tokens * kept,
                    MAX_KEPT_LOGPROBS,
                    "entries in a response that is not streamed",
                )?;
            } else if let Some(most) = MAX_KEPT_LOGPROBS.checked_div(kept) {
                max_tokens = max_tokens.min(most);
            }
            rules.push(Arc::new(Rules {
                prompt,
                sampling: Sampling { max_tokens, ..sampling.clone() },
                vocabulary: model.vocabulary.clone(),
                stops: stops.clone(),
                keep_stop: options.include_stop_str_in_output == Some(true),
                keep_special: options.skip_special_tokens == Some(false),
                markers: markers.clone(),
                standalone: opening.starts_message,
                thought: Thought::new(opening.section, opening.thinks),
                budget: budget.clone(),
            }));
        }
        let usage = options.stream_options.unwrap_or_default();
        let form = Form {
            route,
            id: format!("{}-{:032x}", if route == Route::Chat { "chatcmpl" } else { "cmpl" }, head.id),
            created: head.created,
            name: front.name().into(),
            model: model.clone(),
            streamed,
            echoes,
            only_echo,
            listed_scores,
            splitter: Splitter::new(opening.section, opening.thinks, calling.clone())
                .within_message(!opening.starts_message)
                .streaming_calls(streamed),
            reasoning,
            most_calls: if tools.is_some_and(|tools| tools.parallel) { usize::MAX } else { 1 },
            token_ids: options.return_token_ids == Some(true),
            final_usage: usage.include_usage == Some(true),
            running_usage: usage.include_usage == Some(true) && usage.continuous_usage_stats == Some(true),
        };
        let mut answers: Vec<_> = rules.iter().flat_map(|rules| (0..n).map(|_| Answer::new(rules.clone()))).collect();
        let mut writer = Writer::new(form, &rules, n, Trail::new(&head));
        if let Some(reader) = resumed {
            resuming::replay(reader, &mut answers, &mut writer, model)?;
        }
        let bytes = writer.bytes()
            + rules.iter().map(|rules| size_of_val(&rules.prompt[..])).sum::<usize>()
            + stops.iter().map(StopString::bytes).sum::<usize>()
            + calling.map_or(0, |calling| calling.signatures.bytes())
            + grammar.as_ref().map_or(0, Grammar::bytes);
        let cache_salt = options.cache_salt.filter(|salt| !salt.is_empty());
        Ok(Self { answers, writer, streamed, grammar, cache_salt, bytes })
    }
}
