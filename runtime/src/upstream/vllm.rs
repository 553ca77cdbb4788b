//! vLLM, with or without our plug-in. `Answer` has the three ways to continue on it, each of which falls back on the
//! next.

use std::sync::Arc;

use lastword_protocol::sse;
use serde_json::{Value, json};

use super::{
    Asked, Call, Checkpoint, Decoder, Finding, Garbled, Hints, Item, Kind, Pages, Profile, Promise, Request, Response,
    Token, Unread,
    call::Edits,
    chunks::{self, Chunks, Options, PromptCheck, WarmUp},
    http,
    models::{self, Models},
    openai::{self, OpenAi},
    pages::label,
};
use crate::{
    pod::ASSUMED_PLACES,
    resume::{
        self,
        transcript::{Choice, Field, Transcript},
    },
    route::{Probe, Purpose},
};

const RUNNING: &str = "vllm:num_requests_running";
/// The plug-in's way of taking tokens. One that speaks another is passed over.
const PLUGIN_PROTOCOL: &str = "1";

/// Enough to hold a whole character.
const CHARACTER_TOKENS: usize = 8;

pub struct Vllm;

#[derive(Clone)]
struct Answer {
    call: Arc<Call>,
    transcript: Transcript,
    purpose: Purpose,
}

/// Goes another way if the stream proves not to be the answer's, before any of it is delivered.
struct OrElse {
    chunks: Chunks,
    fallback: Option<Box<dyn FnOnce() -> Item + Send>>,
}

/// Learns the prompt's ids from a request for one token, which also leaves the prompt in the prefix cache.
struct FindPrompt(Answer);

/// Learns whether the tokens end on a whole character. If not, vLLM would give wrong text after them.
struct CheckEnd(Answer);

impl Kind for Vllm {
    fn examine(&self, pages: &Pages, hints: &Hints) -> Result<Option<Finding>, Unread> {
        let Some(mut models) = Models::read(pages.get(models::PATH)?) else { return Ok(None) };
        if !models.is_hidden() && models.owner.as_deref() != Some("vllm") {
            return Ok(None);
        }
        // It needs no key.
        let metrics = pages.get("/metrics")?;
        let plugin = metrics.samples("lastword_plugin_info").next().map(|(labels, _)| labels);
        if models.is_hidden() {
            models.names.extend(metrics.samples(RUNNING).filter_map(|(labels, _)| label(labels, "model_name")));
            if models.names.is_empty() && plugin.is_none() {
                return Ok(None);
            }
        }
        if !http::is_ready(pages, hints, "/health")? {
            // vLLM listens only once it has loaded, and its engine core does not come back.
            let probe = if hints.ready_paths.is_empty() { Probe::NoWorker } else { Probe::Loading };
            return Ok(Some(Finding::unready(probe)));
        }
        let of_plugin = |name| plugin.and_then(|labels| label(labels, name)).unwrap_or_default();
        let promise =
            if of_plugin("protocol") == PLUGIN_PROTOCOL { Promise::Continue } else { Promise::ContinuePlainText };
        let version = if hints.model_version.is_empty() { &of_plugin("model_version") } else { &hints.model_version };
        let total = |names: [&str; 2]| names.iter().flat_map(|name| metrics.samples(name)).map(|it| it.1).sum::<f64>();
        let load = total([RUNNING, "vllm:num_requests_waiting"]);
        // With `--disable-log-stats` there are no counts.
        let has_counts = metrics.samples(RUNNING).next().is_some();
        let steps = total(["vllm:prompt_tokens_total", "vllm:generation_tokens_total"]) as u64 + u64::from(has_counts);
        Ok(Some(Finding::ready(models.profile("vllm", promise, version), load as usize, ASSUMED_PLACES, steps)))
    }

    fn request(&self, server: &Profile, call: &Arc<Call>, from: &Checkpoint, purpose: Purpose) -> Asked {
        if !call.streamed || !call.traits.can_have_ids {
            return OpenAi.request(server, call, from, purpose);
        }
        let answer = Answer { call: call.clone(), transcript: openai::open(server, call, from)?, purpose };
        if server.promise == Promise::Continue { answer.by_plugin() } else { answer.by_ids() }
    }

    fn canaries(&self, _: Option<&str>) -> Vec<(&'static str, String)> {
        // A server has one route or the other, by its model.
        [OpenAi.canaries(None), vec![("/pooling", r#"{"input":"a"}"#.into())]].concat()
    }
}

impl Answer {
    /// The plug-in takes the tokens as output, and replays them for the price of a prefill.
    fn by_plugin(self) -> Asked {
        let (call, mut edits) = (self.call.clone(), self.edits());
        if self.transcript.lacks_ids {
            return self.by_replay();
        }
        if self.transcript.is_empty() {
            return self.afresh(edits);
        }
        let ids_of = |index| self.transcript.choices.get(&index).map_or(&[][..], |choice| &choice.ids);
        let tokens: Vec<_> = (0..call.traits.choices).map(ids_of).collect();
        let mut extra = call.body.get("vllm_xargs").filter(Value::is_object).unwrap_or(json!({}));
        extra["lastword_tokens"] = json!(tokens).to_string().into();
        if self.purpose == Purpose::WarmUp {
            extra["lastword_warm_up"] = 1.into();
        }
        edits.push(("vllm_xargs", extra));
        if self.purpose == Purpose::WarmUp {
            return Ok(openai::request(&call, edits, WarmUp));
        }
        let chunks = Chunks::new(self.transcript.clone(), Options { prompt: PromptCheck::Same, ..self.options() });
        Ok(openai::request(&call, edits, OrElse::new(chunks, || self.by_ids())))
    }

    /// Stock vLLM takes the tokens as part of the prompt. That is the same answer only for plain text.
    fn by_ids(self) -> Asked {
        let Some(choice) = self.plain_text() else { return self.by_replay() };
        if !choice.may_hold_text_back {
            return self.find_prompt();
        }
        let body = json!({"tokens": choice.ids[choice.ids.len().saturating_sub(CHARACTER_TOKENS)..]}).to_string();
        let request = openai::request(&self.call.clone(), Edits::new(), CheckEnd(self));
        Ok(Request { path: Some("/detokenize"), body: vec![body.into()], ..request })
    }

    fn find_prompt(self) -> Asked {
        let (call, mut edits) = (self.call.clone(), self.edits());
        edits.extend(call.traits.limit_to(1));
        Ok(openai::request(&call, edits, FindPrompt(self)))
    }

    fn after_prompt(self, mut ids: Vec<u32>) -> Asked {
        let Some(choice) = self.plain_text().filter(|it| it.prompt == Some(resume::digest_of(&ids))) else {
            return self.by_replay();
        };
        let (call, mut edits, given) = (self.call.clone(), self.seeded_edits(), choice.ids.len());
        ids.extend(&choice.ids);
        let prompt = PromptCheck::WithAnswer { digest: resume::digest_of(&ids), given };
        // The chat route takes ids in a field that is meant for a split of prefill and decoding.
        edits.push(if call.traits.is_chat {
            ("kv_transfer_params", json!({"prompt_token_ids": ids}))
        } else {
            ("prompt", json!(ids))
        });
        if let Some(least) = call.traits.min_tokens {
            let least = if self.purpose == Purpose::WarmUp { 0 } else { least.saturating_sub(given as u64) };
            edits.push(("min_tokens", least.into()));
        }
        if self.purpose == Purpose::WarmUp {
            edits.extend(call.traits.limit_to(1));
            return Ok(openai::request(&call, edits, WarmUp));
        }
        if let Some(limit) = call.traits.max_tokens {
            edits.extend(call.traits.limit_to(limit.saturating_sub(given as u64)));
        }
        let chunks = Chunks::new(self.transcript.clone(), Options { prompt, ..self.stock_options() });
        Ok(openai::request(&call, edits, OrElse::new(chunks, || self.by_replay())))
    }

    fn by_replay(self) -> Asked {
        let edits = self.seeded_edits();
        if self.purpose == Purpose::WarmUp {
            return openai::warm_up_for_replay(&self.call, &self.transcript, edits);
        }
        let options = self.stock_options();
        Ok(openai::request(&self.call, edits, Chunks::new(self.transcript, options)))
    }

    /// No seed is added where none is needed, because one turns off vLLM's fastest sampler for the whole batch.
    fn afresh(self, edits: Edits) -> Asked {
        if self.purpose == Purpose::WarmUp {
            return openai::warm_up_for_replay(&self.call, &self.transcript, edits);
        }
        let options = self.options();
        Ok(openai::request(&self.call, edits, Chunks::new(self.transcript, options)))
    }

    /// The one choice, if its tokens so far are all that stock vLLM needs to go on.
    fn plain_text(&self) -> Option<&Choice> {
        let choice = self.transcript.choices.get(&0).filter(|_| self.transcript.choices.len() == 1)?;
        let is_whole_text = !choice.holds_text_back && choice.texts.keys().eq([&Field::Text]);
        (self.call.traits.is_plain && !self.transcript.lacks_ids && is_whole_text && !choice.is_finished)
            .then_some(choice)
    }

    /// vLLM hides the token ids along with the reasoning, so we ask for both and hide them ourselves.
    fn edits(&self) -> Edits {
        let mut edits = vec![("return_token_ids", true.into())];
        if self.call.traits.hides_reasoning {
            edits.push(("include_reasoning", true.into()));
        }
        edits
    }

    /// A chat that looks plain may yet need a replay, if the model reasons.
    fn seeded_edits(&self) -> Edits {
        let may_be_replayed = self.call.traits.is_chat || !self.call.traits.is_plain;
        let seed = if may_be_replayed { openai::seeded(&self.call, &self.transcript) } else { Vec::new() };
        [self.edits(), seed].concat()
    }

    fn options(&self) -> Options {
        let traits = &self.call.traits;
        Options { hides_ids: !traits.wants_ids, hides_reasoning: traits.hides_reasoning, ..Options::default() }
    }

    fn stock_options(&self) -> Options {
        Options { ends_on_text: self.call.traits.is_plain, ..self.options() }
    }
}

fn instead(asked: Asked) -> Item {
    asked.map_or_else(|refusal| Item::Response(*refusal), Item::Instead)
}

impl OrElse {
    fn new(chunks: Chunks, fallback: impl FnOnce() -> Asked + Send + 'static) -> Self {
        Self { chunks, fallback: Some(Box::new(|| instead(fallback()))) }
    }

    fn or_fall_back(&mut self, item: Item) -> Item {
        let refuses_tokens = matches!(&item, Item::Response(response) if response.status == 400);
        match self.fallback.take_if(|_| refuses_tokens || matches!(item, Item::Diverged)) {
            Some(fallback) => fallback(),
            None => item,
        }
    }
}

impl Decoder for OrElse {
    fn decode(&mut self, event: sse::Event, tokens: &mut Vec<Token>) -> Result<Item, Garbled> {
        let item = self.chunks.decode(event, tokens)?;
        if !tokens.is_empty() {
            self.fallback = None;
        }
        Ok(self.or_fall_back(item))
    }

    fn read_whole(&mut self, response: Response) -> Result<Item, Garbled> {
        let item = chunks::read_in_place_of_stream(response)?;
        Ok(self.or_fall_back(item))
    }

    fn has_caught_up(&self) -> bool {
        self.chunks.has_caught_up()
    }

    fn held_bytes(&self) -> usize {
        self.chunks.held_bytes()
    }
}

impl Decoder for FindPrompt {
    fn decode(&mut self, event: sse::Event, _: &mut Vec<Token>) -> Result<Item, Garbled> {
        let chunk = match chunks::read_event(event)? {
            Ok(chunk) => chunk,
            Err(Item::Done) => return Err(Garbled("the stream ended before its answer did")),
            Err(item) => return Ok(item),
        };
        let ids = chunk.choices.first().map(|choice| chunk.prompt_ids(choice)).transpose()?.flatten();
        Ok(instead(self.0.clone().after_prompt(ids.unwrap_or_default())))
    }

    fn read_whole(&mut self, response: Response) -> Result<Item, Garbled> {
        chunks::read_in_place_of_stream(response)
    }

    fn has_caught_up(&self) -> bool {
        false
    }
}

impl Decoder for CheckEnd {
    fn decode(&mut self, _: sse::Event, _: &mut Vec<Token>) -> Result<Item, Garbled> {
        Err(Garbled("a stream came in place of a whole response"))
    }

    fn read_whole(&mut self, response: Response) -> Result<Item, Garbled> {
        if response.status.is_server_error() {
            return Ok(Item::Interrupted(response));
        }
        let body: Value = serde_json::from_slice(&response.body).unwrap_or_default();
        let is_whole = body["prompt"].as_str().is_some_and(|text| !text.ends_with(char::REPLACEMENT_CHARACTER));
        Ok(instead(if is_whole { self.0.clone().find_prompt() } else { self.0.clone().by_replay() }))
    }

    fn has_caught_up(&self) -> bool {
        false
    }
}
