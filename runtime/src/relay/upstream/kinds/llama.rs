//! llama-server. It continues a last assistant message by itself, with its parsers and its grammar in the right state.

use async_trait::async_trait;
use lastword_policy::{pod::ASSUMED_PLACES, route::Probe};
use serde_json::{Map, Value, json};

use super::openai;
use crate::{
    base::resume::{
        transcript::Part,
        weights::{Signature, first_sentence},
    },
    relay::upstream::{
        Finding, Hints, Isolation, Kind, Pages, Unread, Way,
        call::Edits,
        continuation::{Continuation, Continuer, ids_in, text_in},
        models::{self, Models},
        prefill::{Prefill, with_last_message},
        remainder::Grammar,
    },
};

/// In nats. Its models are mostly quantised, and other kernels have moved the scores of one by 0.1.
const NOISE: f32 = 0.16;

pub struct Llama;

impl Kind for Llama {
    fn isolation(&self) -> Isolation {
        Isolation::Switch("cache_prompt")
    }

    fn examine(&self, pages: &Pages, hints: &Hints) -> Result<Option<Finding>, Unread> {
        let models = Models::read(pages.get(models::PATH)?).filter(|it| it.owner.as_deref() == Some("llamacpp"));
        let Some(models) = models else { return Ok(None) };
        if !openai::is_ready(pages, hints, &["/health"])? {
            return Ok(Some(Finding::unready(Probe::Loading)));
        }
        let mut profile = models.profile("llama-server", &hints.model_version);
        profile.claim([Way::PromptText, Way::Whole]);
        Ok(Some(Finding::ready(profile, 0, ASSUMED_PLACES, 0)))
    }
}

/// A seed costs it nothing, so every sampled stream gets one, for the cuts that need a replay.
#[async_trait]
impl Continuer for Llama {
    fn finishes_apart(&self) -> bool {
        true
    }

    async fn tokenize(&self, answer: &Continuation, text: &str) -> Option<Vec<u32>> {
        ids_in(answer.ask("/tokenize", json!({"content": text})).await)
    }

    async fn tokenize_prompt(&self, answer: &Continuation, text: &str) -> Option<Vec<u32>> {
        ids_in(answer.ask("/tokenize", json!({"content": text, "add_special": true})).await)
    }

    /// A grammar has it write the text, and it reports each token's score from before the grammar.
    async fn signature(&self, answer: &Continuation) -> Option<Signature> {
        let ids = self.tokenize_prompt(answer, first_sentence()).await?;
        let (first, rest) = ids.split_first()?;
        let grammar = rest.iter().fold("root ::=".to_owned(), |grammar, id| format!("{grammar} <[{id}]>"));
        let body = json!({
            "prompt": [first], "grammar": grammar, "n_predict": rest.len(), "temperature": 0, "cache_prompt": false,
            "n_probs": 1, "post_sampling_probs": false,
        });
        let response: Value = serde_json::from_slice(&answer.ask("/completion", body).await?).ok()?;
        let tokens = response["completion_probabilities"].as_array()?.iter().zip(rest);
        // It leaves out a token that holds a part of a character.
        let scores = tokens.map(|(token, id)| Some(token["logprob"].as_f64().filter(|_| token["id"] == *id)? as f32));
        Some(Signature::of(&[scores.collect::<Option<_>>()?])?.with_noise(NOISE))
    }

    async fn give_as_prompt(&self, answer: &mut Continuation, index: u32) -> Option<()> {
        let prefill = Prefill::of(answer, index).filter(|_| answer.server.may(Way::PromptText))?;
        // Only a chat's schema is known to go on, and only that can be checked at the end.
        let may_go_on = |grammar: &Grammar| answer.call.features.is_chat && matches!(grammar, Grammar::Schema(_));
        prefill.grammar.iter().all(may_go_on).then_some(())?;
        // The model may have spelled out the name of a special token.
        let text = [prefill.choice.reasoning(), prefill.content()].concat();
        let plain = ids_in(answer.ask("/tokenize", json!({"content": text, "parse_special": false})).await)?;
        (plain == self.tokenize(answer, &text).await?).then_some(())?;
        let (edits, moved) = match prefill.choice.part {
            _ if !answer.call.features.is_chat => prefill.after_prompt(answer).await?,
            Part::Start => (Edits::new(), 0),
            _ => as_last_message(answer, &prefill).await?,
        };
        answer.run(None, edits, prefill.leg(moved, 0)).await
    }
}

async fn as_last_message(answer: &Continuation, prefill: &Prefill) -> Option<(Edits, usize)> {
    let (reasoning, content) = (prefill.choice.reasoning(), prefill.content());
    let edits = |reasoning: &str, content: &str| {
        let fields = [("reasoning_content", reasoning), ("content", content)];
        let fields = fields.into_iter().filter(|(name, text)| *name == "content" || !text.is_empty());
        let fields: Map<_, _> = fields.map(|(name, text)| (name.into(), Value::from(text))).collect();
        Some(vec![("messages", with_last_message(answer, true, fields)?)])
    };
    let render = async |edits| {
        let prompt = text_in(answer.ask_with_request("/apply-template", edits).await, "/prompt")?;
        Some((Llama.tokenize(answer, &prompt).await?.len(), prompt))
    };
    let ((before, _), (after, prompt)) = (render(Edits::new()).await?, render(edits(reasoning, content)?).await?);
    // A template may close the message, or drop its reasoning.
    let last = if prefill.choice.part == Part::Reasoning { reasoning } else { content };
    (prompt.trim_end().ends_with(last.trim()) && prompt.contains(reasoning.trim())).then_some(())?;
    // Some releases begin a reply with the message, and some give the rest of open reasoning as content.
    let (reasoning_probe, content_probe) =
        if prefill.choice.part == Part::Reasoning { ("So zq", "") } else { ("", "So zq") };
    let short = json!([{"role": "user", "content": "x"}, {"role": "assistant", "reasoning_content": reasoning_probe, "content": content_probe}]);
    let unconstrained = ["response_format", "json_schema", "tool_choice"].map(|name| (name, Value::Null));
    let sample = answer.sample([vec![("messages", short)], unconstrained.into()].concat(), 1).await?;
    let is_right = !sample.content.contains("zq") && (reasoning_probe.is_empty() || sample.content.trim().is_empty());
    is_right.then_some((edits(reasoning, content)?, after.saturating_sub(before)))
}
