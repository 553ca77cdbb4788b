//! Checks a request's sampling fields, and fills in the model's defaults.

use std::ops::Bound::{Excluded, Included};

use lastword_protocol::{Sampling, Token};
use serde::Deserialize;
use serde_json::Value;

use super::wire::{LogprobsField, Options, Stop, Whole, real, whole, within};
use crate::{
    answer::{Failure, code},
    native::{
        model::Model,
        text::{ThinkFormat, ThinkingBudget},
    },
};

pub const MAX_STOPS: usize = 64;
pub const MAX_STOP_BYTES: usize = 1024;
pub const MAX_BIASES: usize = 1024;
pub const MAX_LOGPROBS: usize = 20;
/// Below this a temperature is greedy in all but its overflow.
const COLDEST: f32 = 1e-5;

/// Ways of leaving a field out.
const NOTHING: [&str; 5] = ["null", "false", "[]", "{}", "\"\""];

/// Known fields that would change the answer and are not honoured, each with the values that ask for nothing.
const UNSUPPORTED: &[(&str, &[&str])] = &[
    ("allowed_token_ids", &[]),
    ("audio", &[]),
    ("bad_words", &[]),
    ("best_of", &["1"]),
    ("chat_template", &[]),
    ("documents", &[]),
    ("function_call", &["\"none\""]),
    ("functions", &[]),
    ("guided_grammar", &[]),
    ("guided_whitespace_pattern", &[]),
    ("kv_transfer_params", &[]),
    ("length_penalty", &["1", "1.0"]),
    ("logits_processors", &[]),
    ("logprob_token_ids", &[]),
    ("modalities", &["[\"text\"]"]),
    ("prompt_embeds", &[]),
    ("repetition_detection", &[]),
    ("return_tokens_as_token_ids", &[]),
    ("structural_tag", &[]),
    ("suffix", &[]),
    ("truncate_prompt_tokens", &[]),
    ("use_beam_search", &[]),
    ("verbosity", &["\"medium\""]),
    ("vllm_xargs", &[]),
    ("watermarking", &[]),
    ("web_search_options", &[]),
];

pub fn refuse_unsupported(json: &Value) -> Result<(), Failure> {
    for &(name, harmless) in UNSUPPORTED {
        let Some(given) = json.get(name).map(Value::to_string) else { continue };
        if !NOTHING.iter().chain(harmless).any(|value| *value == given) {
            let message = format!("{name} is not supported, and ignoring it would change the answer");
            return Err(Failure::new(code::UNSUPPORTED_PARAMETER, message).about(name));
        }
    }
    Ok(())
}

/// `max_tokens` and `prompt_logprobs` are left out, since they depend on the prompt, and `grammar`, which has yet to be checked.
pub fn sampling(options: &Options, model: &Model, drawn_seed: u64) -> Result<Sampling, Failure> {
    let (defaults, any) = (&model.defaults, u32::MAX as usize);
    let penalty = |name, given| real(name, given, -2.0..=2.0, "from -2 to 2").map(Option::unwrap_or_default);
    let temperature =
        real("temperature", options.temperature, 0.0.., "0 or more")?.or(defaults.temperature).unwrap_or(1.0);
    let positive = (Excluded(0.0), Included(100.0));
    let repetition = real("repetition_penalty", options.repetition_penalty, positive, "above 0, up to 100")?;
    let seeds = i128::from(i64::MIN)..=u64::MAX.into();
    // As in vLLM, -1 is no seed.
    let seed = within("seed", options.seed.map(|it| it.0), seeds, "a 64-bit integer")?.filter(|seed| *seed != -1);

    let token = |name, id| whole(name, Some(id), 0, model.vocab_size - 1).map(|id| id.unwrap_or_default() as Token);
    let stop_tokens = options.stop_token_ids.as_deref().unwrap_or_default();
    at_most("stop_token_ids", stop_tokens.len(), MAX_STOPS, "entries")?;
    let mut end_tokens = stop_tokens.iter().map(|&id| token("stop_token_ids", id)).collect::<Result<Vec<_>, _>>()?;
    end_tokens.extend(model.end_tokens.iter().filter(|_| options.ignore_eos != Some(true)));

    at_most("logit_bias", options.logit_bias.as_ref().map_or(0, |all| all.len()), MAX_BIASES, "entries")?;
    let mut logit_bias = Vec::new();
    for (id, &bias) in options.logit_bias.iter().flatten() {
        let id =
            id.trim().parse().map_err(|_| Failure::invalid("logit_bias", "logit_bias takes token ids as its keys"))?;
        // vLLM clamps too, where OpenAI refuses.
        logit_bias.push((token("logit_bias", Whole(id))?, bias.0.clamp(-100.0, 100.0)));
    }
    Ok(Sampling {
        seed: seed.map_or(drawn_seed, |seed| seed as u64),
        temperature: if temperature < COLDEST { 0.0 } else { temperature },
        top_p: real("top_p", options.top_p, 0.0..=1.0, "from 0 to 1")?.or(defaults.top_p).unwrap_or(1.0),
        top_k: whole("top_k", options.top_k, -1, any)?.map(|k| k as u32).or(defaults.top_k).unwrap_or(0),
        min_p: real("min_p", options.min_p, 0.0..=1.0, "from 0 to 1")?.or(defaults.min_p).unwrap_or(0.0),
        presence_penalty: penalty("presence_penalty", options.presence_penalty)?,
        frequency_penalty: penalty("frequency_penalty", options.frequency_penalty)?,
        repetition_penalty: repetition.or(defaults.repetition_penalty).unwrap_or(1.0),
        logit_bias,
        min_tokens: whole("min_tokens", options.min_tokens, 0, any)?.unwrap_or(0),
        max_tokens: 0,
        end_tokens,
        logprobs: alternatives(options)?,
        prompt_logprobs: None,
        grammar: None,
    })
}

fn alternatives(options: &Options) -> Result<Option<usize>, Failure> {
    let top = whole("top_logprobs", options.top_logprobs, 0, MAX_LOGPROBS)?;
    match options.logprobs {
        Some(LogprobsField::Switch(true)) => Ok(top.or(Some(0))),
        Some(LogprobsField::Count(count)) => Ok(top.or(whole("logprobs", Some(count), 0, MAX_LOGPROBS)?)),
        _ if top.is_some_and(|top| top > 0) => {
            Err(Failure::invalid("top_logprobs", "top_logprobs needs logprobs: true"))
        }
        _ => Ok(None),
    }
}

pub fn prompt_alternatives(options: &Options) -> Result<Option<usize>, Failure> {
    const NAME: &str = "prompt_logprobs";
    let given = options.prompt_logprobs.as_ref().filter(|given| !NOTHING.contains(&given.to_string().as_str()));
    let count = given.map(Whole::deserialize).transpose();
    let count = count.map_err(|error| Failure::invalid(NAME, format!("{NAME}: {error}")))?;
    if count.is_some() && options.stream == Some(true) {
        return Err(Failure::invalid(
            NAME,
            "prompt_logprobs cannot be streamed: a completion's echo with logprobs can",
        ));
    }
    whole(NAME, count, 0, MAX_LOGPROBS)
}

/// The answer's limit after a prompt of this length. `default` gives way to the context, and a stated limit does not.
pub fn max_tokens(
    options: &Options,
    model: &Model,
    prompt_len: usize,
    default: Option<usize>,
) -> Result<usize, Failure> {
    let (name, given) = match options.max_completion_tokens {
        Some(given) => ("max_completion_tokens", Some(given)),
        None => ("max_tokens", options.max_tokens),
    };
    let (context, room) = (model.context, model.context - prompt_len);
    let limit = match whole(name, given, 1, u32::MAX as usize)? {
        Some(limit) if limit > room => {
            let message = format!(
                "this model's maximum context length is {context} tokens, and the prompt has {prompt_len}: \
                 {name} can be at most {room}, not {limit}"
            );
            return Err(Failure::new(code::CONTEXT_LENGTH_EXCEEDED, message).about(name));
        }
        Some(limit) => limit,
        None => default.or(model.defaults.max_new_tokens).unwrap_or(room).clamp(1, room),
    };
    whole("min_tokens", options.min_tokens, 0, limit)?;
    Ok(limit)
}

/// As in vLLM, -1 is no budget.
pub fn thinking_budget(
    given: Option<Whole>,
    format: ThinkFormat,
    model: &Model,
) -> Result<Option<ThinkingBudget>, Failure> {
    let given = given.filter(|tokens| tokens.0 != -1);
    let Some(tokens) = whole("thinking_token_budget", given, 0, u32::MAX as usize)? else { return Ok(None) };
    Ok(Some(ThinkingBudget { tokens, closing: model.encode(format.markers()[1], false).map_err(Failure::internal)? }))
}

pub fn stops(options: &Options) -> Result<Vec<String>, Failure> {
    let stops = match &options.stop {
        None => &[][..],
        Some(Stop::One(stop)) => std::slice::from_ref(stop),
        Some(Stop::Many(stops)) => stops,
    };
    at_most("stop", stops.len(), MAX_STOPS, "strings")?;
    at_most("stop", stops.iter().map(String::len).max().unwrap_or(0), MAX_STOP_BYTES, "bytes in a string")?;
    // A form's empty field is no wish to stop at once.
    Ok(stops.iter().filter(|stop| !stop.is_empty()).cloned().collect())
}

pub fn at_most(name: &str, count: usize, limit: usize, unit: &str) -> Result<(), Failure> {
    if count > limit {
        return Err(Failure::invalid(name, format!("{name} has {count} {unit}, over the limit of {limit}")));
    }
    Ok(())
}
