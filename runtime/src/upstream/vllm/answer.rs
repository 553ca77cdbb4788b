//! The three ways to continue an answer on vLLM: by the plug-in, by token ids in the prompt, and by a replay. Each
//! falls back on the next.

use std::sync::Arc;

use lastword_protocol::sse;
use serde_json::{Value, json};

use crate::{
    resume::{
        self,
        transcript::{Choice, Field, Transcript},
    },
    route::Purpose,
    upstream::{
        Asked, Call, Decoder, Garbled, Item, Request, Response, Token,
        call::Edits,
        chunks::{self, Chunks, Options, PromptCheck, WarmUp},
        openai,
    },
};

/// Enough to hold a whole character.
const CHARACTER_TOKENS: usize = 8;

#[derive(Clone)]
pub struct Answer {
    pub call: Arc<Call>,
    pub transcript: Transcript,
    pub purpose: Purpose,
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

impl Answer {
    /// The plug-in takes the tokens as output, and replays them for the price of a prefill.
    pub fn by_plugin(self) -> Asked {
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
    pub fn by_ids(self) -> Asked {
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

impl OrElse {
    fn new(chunks: Chunks, fallback: impl FnOnce() -> Asked + Send + 'static) -> Self {
        Self { chunks, fallback: Some(Box::new(|| Item::Instead(fallback()))) }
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
        Ok(Item::Instead(self.0.clone().after_prompt(ids.unwrap_or_default())))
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
        Ok(Item::Instead(if is_whole { self.0.clone().find_prompt() } else { self.0.clone().by_replay() }))
    }

    fn has_caught_up(&self) -> bool {
        false
    }
}
