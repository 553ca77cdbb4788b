//! How another engine is asked for an answer, and for the rest of a begun one.
//!
//! A begun answer takes the highest rung that works. Each falls back on the next, before it has delivered anything:
//!
//! 1. It is given as output, to our plug-in.
//! 2. It is given as the end of the prompt, in one request for each choice. Such a request is a leg.
//! 3. It is replayed with its seed, and compared. That works only on an engine that repeats itself.

mod lookup;
mod opening;
mod relaying;
mod sample;
mod tokenizing;

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use lastword_policy::route::Purpose;
use lookup::Dictionary;
use parking_lot::Mutex;
use relaying::Relaying;
pub use sample::Sample;
use serde_json::{Map, Value, json};
pub use tokenizing::{Tokens, ids_in, text_in};

use super::{
    Call, Checkpoint, Isolation, KnownWeights, Prepared, Profile, Request, Server, Way,
    additions::{Added, Additions, Names, STREAMING},
    call::Edits,
    chunks::{Check, Chunks, Leg, Options, PromptCheck, WarmUp, Whole},
    dialogue::{Dialogue, Line},
    isolation::SALT,
    remainder::Grammar,
};
use crate::{
    answer::{Failure, code},
    base::resume::{
        transcript::{Choice, Field, Transcript},
        weights::Signature,
    },
};

/// With more forced tokens than this, a move would pause an answer that can still finish where it is.
const FORCED_IN_A_PLANNED_MOVE: usize = 64;
/// vLLM's limits.
const MAX_BIASED_TOKENS: usize = 1024;
const MAX_BIAS: f64 = 100.0;
/// A shorter answer is not worth a stream.
const SHORTEST_ASSEMBLED: u64 = 17;

/// What differs between engines in going on with an answer.
#[async_trait]
pub trait Continuer: Sync {
    /// Whether its streams have vLLM's token ids, if asked.
    fn tells_ids(&self, _: &Profile) -> bool {
        false
    }

    /// Whether its finish reason comes in a chunk of its own, after the last text.
    fn finishes_apart(&self) -> bool {
        false
    }

    /// Whether it obeys `include_reasoning`.
    fn can_hide_reasoning(&self) -> bool {
        false
    }

    /// Whether an answer can go on as a prompt wherever it is cut. If not, it gets a seed, for a replay.
    fn covers(&self, _: &Profile, _: &Call) -> bool {
        false
    }

    /// The member of a request that holds the plug-in's fields.
    fn plugin_member(&self) -> Option<&'static str> {
        None
    }

    /// The ids of a text, with no start token.
    async fn tokenize(&self, answer: &Continuation, text: &str) -> Option<Vec<u32>> {
        answer.tokenize(json!({"prompt": text, "add_special_tokens": false})).await
    }

    /// The ids of one of a completion's prompts.
    async fn tokenize_prompt(&self, answer: &Continuation, text: &str) -> Option<Vec<u32>> {
        answer.tokenize(json!({"prompt": text})).await
    }

    /// For an engine that scores no prompt.
    async fn signature(&self, _: &Continuation) -> Option<Signature> {
        None
    }

    /// Runs a leg of this choice, by `Continuation::run`. `None` if there is no way.
    async fn give_as_prompt(&self, _: &mut Continuation, _index: u32) -> Option<()> {
        None
    }

    /// The same, for a trial of `Way::Forcing`.
    async fn give_forced(&self, _: &mut Continuation) -> Option<()> {
        None
    }
}

pub struct Continuation {
    pub line: Line,
    pub engine: &'static dyn Continuer,
    pub server: Profile,
    pub call: Arc<Call>,
    pub transcript: Transcript,
    pub is_warm_up: bool,
    /// The end of the answer then comes back to the caller, and does not end the attempt.
    pub is_trial: bool,
    pub has_run_a_leg: bool,
    pub additions: Arc<Additions>,
    /// Fields that are not to be added to the request.
    pub left_out: Names,
    /// Whether the salt is such a field.
    pub may_drop_salt: bool,
    /// Its response is not to be built from a stream.
    pub is_whole: bool,
    /// A request with other such fields got a stream, which began with an error.
    pub has_streamed: bool,
    pub dictionary: Mutex<Dictionary>,
}

pub fn request(
    upstream: &Server,
    weights: &KnownWeights,
    call: &Arc<Call>,
    from: &Checkpoint,
    purpose: Purpose,
) -> Prepared {
    let server = &upstream.profile;
    let (opened, is_warm_up) = (opening::open(server, weights, call, from), purpose == Purpose::WarmUp);
    let is_worth_a_stream = call.features.max_tokens.is_none_or(|limit| limit >= SHORTEST_ASSEMBLED);
    let is_assembled = is_worth_a_stream && call.features.has_plain_response && server.blank_for(call).is_some();
    let may_drop_salt = upstream.kind.isolation() == Isolation::SaltIfTaken && call.body.standing.is_some();
    let mut is_whole = false;
    let transcript = match opened {
        Ok(Transcript { end: Some(tail), .. }) if call.streamed => return Prepared::AlreadyComplete(tail),
        Ok(transcript) if call.streamed || (is_assembled && transcript.end.is_none()) => transcript,
        Err(failure) if call.streamed => return Prepared::Refuse(failure.into()),
        // The client has nothing yet, so it may start over, even on other weights.
        _ if is_warm_up || !may_drop_salt => return start_over(call, is_warm_up),
        _ => {
            is_whole = true;
            Transcript::default()
        }
    };
    let answer = Continuation {
        line: Line::default(),
        engine: upstream.kind,
        server: server.clone(),
        call: call.clone(),
        transcript,
        is_warm_up,
        is_trial: false,
        has_run_a_leg: false,
        has_streamed: false,
        dictionary: Mutex::default(),
        additions: upstream.additions.clone(),
        left_out: upstream.additions.refused(),
        may_drop_salt,
        is_whole,
    };
    if answer.transcript.is_empty() {
        return answer.start();
    }
    Dialogue::new(|line| Continuation { line, ..answer }.go_on()).into_request()
}

fn start_over(call: &Call, is_warm_up: bool) -> Prepared {
    if is_warm_up {
        stay()
    } else {
        Prepared::Send(Request::json(None, call.body.for_another_engine(Edits::new()), Whole))
    }
}

/// A replay may differ, and a new start wastes work. So such an answer stays where it is for as long as it can.
fn stay() -> Prepared {
    let cause = "this answer cannot go on here without a long pause, so it is not moved by plan";
    Prepared::Refuse(Failure::new(code::NO_PLANNED_MOVE, cause).into())
}

impl Continuation {
    /// No seed is added where none is needed, because one turns off vLLM's fastest sampler for the whole batch.
    pub(super) fn start(mut self) -> Prepared {
        if self.may_drop_salt && self.left_out.contains(SALT) {
            (Arc::make_mut(&mut self.call).body.standing, self.may_drop_salt) = (None, false);
        }
        let salt = self.may_drop_salt.then_some(SALT);
        let cannot_stream = STREAMING.iter().any(|name| self.left_out.contains(name));
        if self.is_whole || (!self.call.streamed && cannot_stream && !self.is_warm_up) {
            let body = self.call.body.for_another_engine(Edits::new());
            return Prepared::Send(Request::json(None, body, Added::new(Whole, salt.into_iter().collect(), self)));
        }
        let is_covered =
            (self.server.may(Way::Output) && self.has_ids()) || self.engine.covers(&self.server, &self.call);
        let seed = if is_covered || !self.call.streamed { Edits::new() } else { self.seed() };
        if self.is_warm_up {
            return Prepared::Send(Request::json(None, self.body(self.call.features.limit_to(1)), WarmUp));
        }
        let added = self.own_edits().iter().chain(&seed).map(|(name, _)| *name).chain(salt).collect();
        let (body, chunks) = (self.body(seed), self.chunks(PromptCheck::None));
        Prepared::Send(Request::json(None, body, Added::new(chunks, added, self)))
    }

    async fn go_on(mut self) -> Prepared {
        self.give_as_output().await;
        while let Some(index) = self.unfinished().next().filter(|_| self.call.features.may_extend_prompt) {
            if self.engine.give_as_prompt(&mut self, index).await.is_none() {
                break;
            }
        }
        match (self.call.streamed, self.is_warm_up) {
            // A dying server would fail the replay too. In a pool that may reach a sound pod, and differ there.
            (true, false) if self.server.capabilities.is_pool && self.line.has_met_a_fault() => Prepared::TryAgain,
            (true, false) => {
                Prepared::Send(Request::json(None, self.body(self.seed()), self.chunks(PromptCheck::None)))
            }
            (_, is_warm_up) => start_over(&self.call, is_warm_up),
        }
    }

    /// The plug-in takes the tokens as output, and replays them through the parsers for the price of a prefill.
    pub async fn give_as_output(&mut self) -> Option<()> {
        let can_be_given = self.server.may(Way::Output) && self.has_ids() && !self.transcript.lacks_ids;
        let member = self.engine.plugin_member().filter(|_| can_be_given)?;
        let ids_of = |index| self.transcript.choices.get(&index).map_or(&[][..], |choice| &choice.ids);
        let mut fields = self.call.body.get(member).as_object().cloned().unwrap_or_default();
        let tokens: Vec<_> = (0..self.call.features.choices).map(ids_of).collect();
        fields.insert("lastword_tokens".into(), json!(tokens).to_string().into());
        if self.is_warm_up {
            fields.insert("lastword_warm_up".into(), 1.into());
            return self.warm_up(None, vec![(member, fields.into())]).await;
        }
        let chunks = self.chunks(PromptCheck::Same);
        self.relay(None, self.body(vec![(member, fields.into())]), chunks, true).await
    }

    /// Sends a leg with these changes to the request, and passes it on. `None` if it failed with nothing delivered.
    pub async fn run(&mut self, path: Option<&'static str>, edits: Edits, mut leg: Leg) -> Option<()> {
        let (features, is_last) = (&self.call.features, self.unfinished().all(|index| index == leg.index));
        if self.is_warm_up {
            let is_quick = features.choices == 1 && !leg.is_held && leg.repeats.ids.len() <= FORCED_IN_A_PLANNED_MOVE;
            return is_quick.then(|| self.warm_up(path, [edits, features.limit_to(1)].concat()))?.await;
        }
        if let Some(limit) = features.max_tokens.filter(|limit| leg.counts.given as u64 >= *limit) {
            (leg.is_spent, leg.counts.given) = (true, limit.saturating_sub(1) as usize);
        }
        if is_last && features.choices > 1 {
            (leg.counts.other_prompts, leg.counts.other_choices) = self.count_others(leg.index).await?;
        }
        let body = self.body([self.one_choice(leg.index, leg.counts.given as u64), edits].concat());
        let chunks = self.completed(Chunks::for_leg(self.transcript.clone(), self.options(), leg));
        self.relay(path, body, chunks, is_last).await?;
        self.has_run_a_leg = true;
        Some(())
    }

    /// Asks for a few tokens that are not for the client.
    pub async fn sample(&self, edits: Edits, tokens: u64) -> Option<Sample> {
        let edits = [vec![("n", Value::from(1))], self.call.features.limit_to(tokens), edits].concat();
        Some(Sample::of(&self.line.listen(None, self.body(edits)).await.into_success()?))
    }

    pub fn choice(&self, index: u32) -> Choice {
        self.transcript.choices.get(&index).cloned().unwrap_or_default()
    }

    /// The prompt that a completion's choice belongs to: a text, or a list of ids.
    pub fn prompt_of(&self, index: u32) -> Value {
        let (features, mut prompt) = (&self.call.features, self.call.body.get("prompt"));
        let is_batch = prompt[0].is_string() || prompt[0].is_array();
        let at = (index / (features.choices / features.prompts).max(1)) as usize;
        if is_batch { prompt.get_mut(at).map(Value::take).unwrap_or_default() } else { prompt }
    }

    /// Engines count only output for these penalties, so what is now prompt gets a bias of the same size.
    pub fn penalties_for(&self, ids: &[u32]) -> Edits {
        let penalty = |name| self.call.body.get(name).as_f64().unwrap_or(0.0);
        let (frequency, presence) = (penalty("frequency_penalty"), penalty("presence_penalty"));
        if (frequency == 0.0 && presence == 0.0) || ids.is_empty() || self.server.trial.refuses_logit_bias {
            return Edits::new();
        }
        let mut sorted = ids.to_vec();
        sorted.sort_unstable();
        let mut runs: Vec<_> = sorted.chunk_by(u32::eq).collect();
        runs.sort_by_key(|run| std::cmp::Reverse(run.len()));
        let mut bias: Map<_, _> = self.call.body.get("logit_bias").as_object().cloned().unwrap_or_default();
        for run in runs.into_iter().take(MAX_BIASED_TOKENS.saturating_sub(bias.len())) {
            let own = bias.entry(run[0].to_string()).or_insert(0.into());
            let lowered = own.as_f64().unwrap_or(0.0) - frequency * run.len() as f64 - presence;
            *own = lowered.clamp(-MAX_BIAS, MAX_BIAS).into();
        }
        vec![("logit_bias", bias.into())]
    }

    /// Moves the client's seed on, if it has given one.
    pub fn seed_plus(&self, step: i64) -> Edits {
        let seed = self.call.body.get("seed").as_i64().filter(|seed| *seed != -1);
        Vec::from_iter(seed.map(|seed| ("seed", seed.wrapping_add(step).into())))
    }

    /// The strings that end the answer.
    pub fn stops(&self) -> Vec<String> {
        match self.call.body.get("stop") {
            Value::String(one) => vec![one],
            list => serde_json::from_value(list).unwrap_or_default(),
        }
    }

    /// Whether the client gets something for each token, and so would notice one that is drawn again.
    pub fn shows_tokens(&self) -> bool {
        self.call.features.wants_ids || self.call.features.wants_logprobs
    }

    fn unfinished(&self) -> impl Iterator<Item = u32> + use<> {
        let is_finished = |index: &u32| self.transcript.choices.get(index).is_some_and(|choice| choice.is_finished);
        (0..self.call.features.choices).filter(|index| !is_finished(index)).collect::<Vec<_>>().into_iter()
    }

    fn one_choice(&self, index: u32, given: u64) -> Edits {
        let (features, mut edits) = (&self.call.features, Edits::new());
        if let Some(least) = features.min_tokens {
            edits.push(("min_tokens", least.saturating_sub(given).into()));
        }
        edits.extend(features.max_tokens.into_iter().flat_map(|limit| features.limit_to(limit.saturating_sub(given))));
        if features.choices > 1 {
            edits.push(("n", 1.into()));
            // As vLLM does. With one seed the choices would all be alike.
            let step = i64::from(index % (features.choices / features.prompts).max(1));
            edits.extend(self.seed_plus(step));
        }
        edits
    }

    /// The tokens of the other prompts, and of the other choices.
    async fn count_others(&self, index: u32) -> Option<(usize, usize)> {
        let (each, mut prompts, mut outputs) = ((self.call.features.choices / self.call.features.prompts).max(1), 0, 0);
        for other in (0..self.call.features.prompts).filter(|other| *other != index / each) {
            prompts += match self.prompt_of(other * each) {
                Value::String(text) => self.engine.tokenize_prompt(self, &text).await?.len(),
                ids => ids.as_array()?.len(),
            };
        }
        for (_, choice) in self.transcript.choices.iter().filter(|(other, _)| **other != index) {
            let lacks_ids = choice.is_cut_off || (self.transcript.lacks_ids && !choice.ended_with_ids);
            outputs += if lacks_ids { self.count_by_text(choice).await? } else { choice.ids.len() };
        }
        Some((prompts, outputs))
    }

    /// As near as a text tells. Each marker around the reasoning is taken for one token.
    async fn count_by_text(&self, choice: &Choice) -> Option<usize> {
        let limit = self.call.features.max_tokens.map(|limit| limit as usize);
        if let Some(limit) = limit.filter(|_| choice.is_cut_off) {
            return Some(limit);
        }
        let (reasoning, content) = (choice.reasoning(), choice.text(&Field::Text));
        let markers = if reasoning.is_empty() { 0 } else { 1 + usize::from(!content.is_empty()) };
        let count = self.engine.tokenize(self, &[reasoning, content].concat()).await?.len() + markers;
        Some(count.min(limit.unwrap_or(count)))
    }

    async fn warm_up(&self, path: Option<&'static str>, edits: Edits) -> Option<()> {
        self.line
            .send(|reply| Request::json(path, self.body(edits), relaying::Warming::new(reply, self.is_trial)))
            .await
    }

    pub(super) async fn relay(
        &mut self,
        path: Option<&'static str>,
        body: Vec<Bytes>,
        chunks: Chunks,
        is_last: bool,
    ) -> Option<()> {
        let ends_attempt = is_last && !self.is_trial;
        self.transcript =
            self.line.send(|reply| Request::json(path, body, Relaying::new(chunks, ends_attempt, reply))).await?;
        Some(())
    }

    fn has_ids(&self) -> bool {
        self.call.features.can_have_ids
            && self.engine.tells_ids(&self.server)
            && !self.left_out.contains("return_token_ids")
    }

    /// The request with these changes, and with what we need of its response.
    pub(super) fn body(&self, edits: Edits) -> Vec<Bytes> {
        self.call.body.for_another_engine([self.own_edits(), edits].concat())
    }

    fn own_edits(&self) -> Edits {
        let mut own = Edits::new();
        if self.has_ids() {
            own.push(("return_token_ids", true.into()));
        }
        if self.options().hides_reasoning {
            own.push(("include_reasoning", true.into()));
        }
        if !self.call.streamed {
            own.extend(STREAMING.into_iter().zip([true.into(), json!({"include_usage": true})]));
        }
        own
    }

    /// A stream that is sampled can be replayed only with a seed.
    fn seed(&self) -> Edits {
        let is_added = self.call.features.needs_seed && !self.left_out.contains("seed");
        if is_added { vec![("seed", self.transcript.origin.seed.into())] } else { Edits::new() }
    }

    fn options(&self) -> Options {
        let features = &self.call.features;
        Options {
            hides_ids: self.has_ids() && !features.wants_ids,
            // vLLM hides the token ids along with the reasoning, so we ask for both and hide them ourselves.
            hides_reasoning: self.has_ids()
                && features.hides_reasoning
                && self.engine.can_hide_reasoning()
                && !self.left_out.contains("include_reasoning"),
            ends_on_text: self.has_ids() && self.shows_tokens() && !self.server.may(Way::Output),
            choices: features.choices,
            is_typed: self.call.translates,
            prompt: PromptCheck::None,
        }
    }

    pub(super) fn chunks(&self, prompt: PromptCheck) -> Chunks {
        let chunks = Chunks::new(self.transcript.clone(), Options { prompt, ..self.options() });
        let keeps_text = self.is_trial || !self.call.streamed;
        self.completed(if keeps_text { chunks.keeping(self.transcript.clone()) } else { chunks })
    }

    fn completed(&self, mut chunks: Chunks) -> Chunks {
        if self.engine.finishes_apart() && !self.stops().is_empty() {
            chunks = chunks.looking_ahead();
        }
        match self.server.blank_for(&self.call).filter(|_| !self.call.streamed) {
            Some(blank) => chunks.assembling(blank),
            None => chunks,
        }
    }
}

/// The last guard of an answer whose grammar we have written: it must fit the client's own.
pub fn content_check(grammar: Grammar) -> Check {
    Box::new(move |choice, is_whole| {
        choice.calls().next().is_some() || grammar.accepts(choice.text(&Field::Text), is_whole)
    })
}
