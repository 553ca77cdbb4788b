//! Chooses where to split a choice's ids, for stock vLLM. The first part becomes the prompt. The second is forced by a
//! grammar of token ids, so that the engine's own parsers read it again and are in the right state for the rest.
//!
//! A fresh parser is right in the reasoning and in prose, so there the split is at the end. For a tool call it is just
//! before the call. vLLM starts no grammar until the reasoning has ended, so nothing can be forced in that.

use serde_json::{Value, json};

use super::{
    calls,
    carrier::{Carrier, Prompt},
    harmony,
    spelling::{Spelling, is_whole},
};
use crate::{
    base::resume::{
        self,
        transcript::{Choice, Field, Part},
    },
    relay::upstream::{
        Way,
        call::{Edits, Tools},
        chunks::{Check, Counts, Leg, Parser},
        continuation::{Continuation, content_check},
        remainder::{Format, Grammar},
    },
};

/// For a leg that depends on what the model happens to draw.
const TRIES: usize = 3;
/// For a leg that must draw the client's last tokens again. A miss shows at once, so each costs only a few steps.
const REDRAWS: i64 = 32;
/// The most tokens that the marker at the end of the reasoning may have.
const MARKER_TOKENS: usize = 4;
/// So much of the prompt's end and of the answer's start decide a reasoning parser's state.
const OPENING_TOKENS: usize = 8;
const MOST_KEPT_IDS: usize = 16 << 10;

pub struct Legs<'a> {
    pub answer: &'a mut Continuation,
    pub index: u32,
    pub choice: Choice,
    pub prompt: Prompt,
    pub spelling: Spelling,
    pub tools: Tools,
    pub grammar: Option<Grammar>,
    /// The first leg that was passed over because it needs luck, and whether it is checked.
    last_resort: Option<(Carrier, Plan, bool)>,
}

/// One try at the rest of a choice.
#[derive(Clone, Default)]
pub struct Plan {
    /// The ids before this go in the prompt.
    pub split: usize,
    /// Those from there to this are forced. Any later ones are drawn again, and if the client has seen them, they must
    /// come out the same.
    pub kept: usize,
    /// The text that the client has, and the engine will give again.
    pub repeats: Vec<(Field, String)>,
    pub lead: Option<(Field, String)>,
    /// The grammar after the forced ids. With neither, the request keeps its own.
    pub rest: Option<Format>,
    pub edits: Edits,
    pub is_held: bool,
}

/// A chat's content is a completion's text.
struct PlainText;

impl<'a> Legs<'a> {
    pub async fn new(answer: &'a mut Continuation, index: u32) -> Option<Self> {
        let choice = Some(answer.choice(index)).filter(|_| !answer.transcript.lacks_ids)?;
        let (prompt, spelling) = (Prompt::find(answer, index, &choice).await?, Spelling::of(&choice.ids));
        let (mut tools, grammar) = (Tools::of(&answer.call), Grammar::of(&answer.call.body));
        if answer.server.capabilities.is_pool && !answer.server.trial.passes_strict_on {
            tools.free_the_unheld(&choice);
        }
        Some(Self { answer, index, choice, prompt, spelling, tools, grammar, last_resort: None })
    }

    pub async fn run_any(mut self) -> Option<()> {
        let unchanged = Carrier::Unchanged(self.index);
        if let Some(markers) = harmony::Markers::find(&self).await {
            return harmony::run(self, markers).await;
        }
        if self.choice.part == Part::Start && self.kept() == 0 {
            return self.run(unchanged, Plan::default(), None).await;
        }
        if let Some(carrier) = Carrier::of_ids(self.answer)
            && self.with_parsers(carrier).await
        {
            return Some(());
        }
        for carrier in Carrier::of_text(self.answer).await {
            if self.with_parsers(carrier).await {
                return Some(());
            }
        }
        let features = &self.answer.call.features;
        let needs_no_parser = !(features.has_tools || self.answer.call.body.has_media() || features.wants_logprobs);
        if features.is_chat
            && self.choice.part == Part::Prose
            && needs_no_parser
            && self.answer.server.may(Way::Completion)
        {
            let carrier = Carrier::Completion;
            if self.forced(carrier).await.is_some() || self.unforced(carrier).await.is_some() {
                return Some(());
            }
        }
        let from_the_start = if self.is_about_to_reason().await {
            self.run(unchanged, Plan::default(), None).await
        } else {
            self.all_forced().await
        };
        if from_the_start.is_some() { from_the_start } else { self.redrawn().await }
    }

    /// Whether the ids so far, which gave no text, open the reasoning. Forced, they would come a second time after it.
    async fn is_about_to_reason(&self) -> bool {
        let may_be = self.choice.part == Part::Start && self.answer.call.features.is_chat;
        may_be
            && self.answer.sample(Edits::new(), OPENING_TOKENS as u64).await.is_some_and(|it| !it.reasoning.is_empty())
    }

    /// For a client that has seen tokens which can be neither carried nor forced, such as half a character in the
    /// reasoning. The model drew them once, so it soon does again.
    async fn redrawn(&mut self) -> Option<()> {
        let (carrier, plan, is_checked) = self.last_resort.take().filter(|_| !self.answer.is_warm_up)?;
        let choices = self.answer.call.features.choices;
        for round in 0..REDRAWS {
            // With one seed, each draw would be the same miss.
            let (mut plan, step) = (plan.clone(), round * i64::from(choices) + i64::from(self.index));
            plan.edits.extend(self.answer.seed_plus(step));
            let check = self.check().filter(|_| is_checked);
            if self.run_with(carrier, plan, check, PlainText::on(carrier)).await.is_some() {
                return Some(());
            }
        }
        None
    }

    /// Returns whether a leg has run.
    async fn with_parsers(&mut self, carrier: Carrier) -> bool {
        // Nothing can be forced in the reasoning, and elsewhere a grammar of ours would displace the tools' own.
        let prefers_forcing = match self.choice.part {
            Part::Prose => !self.tools.are_constrained() || self.grammar.is_some(),
            // Ids that gave no text are its end marker, unless their text is being held for a stop string.
            Part::Reasoning => self.kept() > self.choice.ids_with_text && self.answer.stops().is_empty(),
            part => part == Part::Calls,
        };
        (prefers_forcing && self.forced(carrier).await.is_some())
            || self.unforced(carrier).await.is_some()
            || self.past_markers(carrier).await.is_some()
    }

    /// The slowest way that needs no luck: it costs a step for each token so far.
    pub async fn all_forced(&mut self) -> Option<()> {
        let repeats = self.choice.texts.clone().into_iter().collect();
        self.choice.reasoning().is_empty().then_some(())?;
        self.force_from(Carrier::Unchanged(self.index), 0, repeats).await
    }

    async fn forced(&mut self, carrier: Carrier) -> Option<()> {
        let (content, mark) = (self.choice.text(&Field::Text).to_owned(), self.choice.prose_end.clone());
        let calls: Vec<_> = self.choice.texts.clone().into_iter().filter(|(field, _)| field.is_of_a_call()).collect();
        let from = |start: usize| [calls.clone(), vec![(Field::Text, content[start..].into())]].concat();
        if !content[..mark.bytes.end].trim().is_empty() {
            let end = self.spelling.end_of(self.answer, &content, &mark).await?;
            let fits = |text: &str| text.len() <= end && carrier.keeps_all_of(text);
            let (split, text) = self.spelling.back_from(self.answer, mark.ids, fits).await?;
            let start = content.floor_char_boundary(mark.bytes.end.saturating_sub(end - text.len()));
            return self.force_from(carrier, split, from(start)).await;
        }
        if self.choice.reasoning().is_empty() {
            return self.force_from(carrier, 0, from(0)).await;
        }
        self.forced_after_reasoning(carrier).await
    }

    /// The marker is the first thing after the reasoning. If the split is short of its end, the forcing fails.
    pub async fn forced_after_reasoning(&mut self, carrier: Carrier) -> Option<()> {
        let repeats: Vec<_> =
            self.choice.texts.clone().into_iter().filter(|(field, _)| !field.is_reasoning()).collect();
        let mark = self.choice.reasoning_end.clone();
        let end = self.spelling.end_of(self.answer, self.choice.reasoning(), &mark).await?;
        let is_before = |text: &str| text.get(end..).is_none_or(|behind| behind.trim().is_empty());
        let (mut split, _) = self.spelling.back_from(self.answer, mark.ids, is_before).await?;
        while is_before(&self.spelling.up_to(self.answer, split).await?) {
            split += 1;
        }
        for split in split..(split + MARKER_TOKENS).min(self.kept()) {
            if self.force_from(carrier, split, repeats.clone()).await.is_some() {
                return Some(());
            }
        }
        None
    }

    async fn force_from(&mut self, carrier: Carrier, split: usize, repeats: Vec<(Field, String)>) -> Option<()> {
        let mut plan = Plan { split, kept: self.kept(), repeats, ..Plan::default() };
        let is_constrained = self.grammar.is_some() || self.tools.are_constrained();
        if is_constrained {
            // A grammar of characters cannot begin inside one.
            plan.kept = self.spelling.back_from(self.answer, plan.kept, |_| true).await?.0.max(split);
        }
        if self.choice.part == Part::Calls {
            calls::constrain(self, carrier, &mut plan).await?;
        } else if let Some(grammar) = &self.grammar {
            let content = self.choice.text(&Field::Text);
            let end = self.spelling.end_of(self.answer, content, &self.choice.prose_end).await?;
            let held = self.spelling.up_to(self.answer, plan.kept).await?.get(end..)?.to_owned();
            plan.rest = Some(grammar.after(&[content, &held].concat())?);
            plan.edits = Vec::from_iter(self.answer.call.features.has_tools.then(|| ("tool_choice", "none".into())));
        } else if self.tools.are_constrained() {
            return None;
        }
        let needs_grammar = plan.split < plan.kept || plan.rest.is_some();
        (!needs_grammar || self.answer.server.may(Way::Forcing)).then_some(())?;
        for _ in 0..if plan.is_held { TRIES } else { 1 } {
            let check = self.check().filter(|_| is_constrained);
            if self.run(carrier, plan.clone(), check).await.is_some() {
                return Some(());
            }
        }
        None
    }

    /// With nothing forced, the prompt must end where the client's text does, or as near to that as a token allows.
    async fn unforced(&mut self, carrier: Carrier) -> Option<()> {
        let (field, mark) = match self.choice.part {
            Part::Reasoning => (self.choice.texts.keys().find(|it| it.is_reasoning())?, &self.choice.reasoning_end),
            Part::Prose if self.grammar.is_none() => (&Field::Text, &self.choice.prose_end),
            _ => return None,
        };
        let (field, mark, stops) = (field.clone(), mark.clone(), self.answer.stops());
        let text = self.choice.text(&field).to_owned();
        let end = self.spelling.end_of(self.answer, &text, &mark).await?;
        // The engine would not see a stop string that begins in the prompt. If it held nothing back, it seeks none here.
        let seeks_stops = end < self.spelling.up_to(self.answer, mark.ids).await?.len();
        let is_safe = |spelled: &str| !(seeks_stops && ends_in_start_of(spelled, &stops));
        // White space that is trimmed off the prompt would come again, in ids that the client has.
        let shows_tokens = self.answer.shows_tokens();
        let fits = |text: &str| text.len() <= end && is_safe(text) && (!shows_tokens || carrier.keeps_all_of(text));
        let (below, spelled) = self.spelling.back_from(self.answer, mark.ids, fits).await?;
        let (mut plan, mut spelled) = (Plan { split: below, ..Plan::default() }, spelled);
        // A client that sees each token needs them all in the prompt.
        let first = if shows_tokens { self.kept().max(below + 1) } else { below + 1 };
        let last = if shows_tokens || spelled.len() < end { mark.ids } else { below };
        for split in first..=last {
            let longer = self.spelling.up_to(self.answer, split).await?;
            // The parser has to see the whole of a marker.
            let Some(lead) = longer.get(end..).filter(|lead| !lead.contains(['<', '['])) else { continue };
            if is_whole(&longer) && is_safe(&longer) {
                (plan.split, plan.lead) = (split, Some((field.clone(), lead.into())));
                spelled = longer;
                break;
            }
        }
        // What the client has beyond the prompt, the model must draw again. White space is forgiven if it does not.
        let in_prompt = if carrier.trims() { spelled.trim_end().len() } else { spelled.len() };
        let overlap = &text[text.floor_char_boundary(text.len().saturating_sub(end.saturating_sub(in_prompt)))..];
        if let Some((_, lead)) = &mut plan.lead {
            lead.truncate(in_prompt.saturating_sub(end));
        }
        (plan.kept, plan.repeats) = (plan.split, vec![(field, overlap.into())]);
        if self.choice.part == Part::Reasoning {
            self.is_read_as_reasoning(carrier, plan.split).await.then_some(())?;
        }
        for _ in 0..if overlap.trim().is_empty() { 1 } else { TRIES } {
            if self.run(carrier, plan.clone(), None).await.is_some() {
                return Some(());
            }
        }
        None
    }

    /// For a client that has seen the id of a marker around the reasoning, which therefore cannot be drawn again.
    async fn past_markers(&mut self, carrier: Carrier) -> Option<()> {
        let (kept, may_hold_text) =
            (self.kept(), self.answer.call.features.has_tools || !self.answer.stops().is_empty());
        let is_at_marker =
            matches!(self.choice.part, Part::Start | Part::Reasoning) && kept > self.choice.ids_with_text;
        (is_at_marker && !may_hold_text && is_whole(&self.spelling.up_to(self.answer, kept).await?)).then_some(())?;
        if self.choice.part == Part::Start {
            self.is_read_as_reasoning(carrier, kept).await.then_some(())?;
        }
        self.run(carrier, Plan { split: kept, kept, ..Plan::default() }, None).await
    }

    /// Some parsers look for the opening marker only in the output, and would give the rest of the reasoning as content.
    async fn is_read_as_reasoning(&self, carrier: Carrier, split: usize) -> bool {
        let is_whole_needed = matches!(carrier, Carrier::Appended { .. });
        let start = if is_whole_needed { 0 } else { self.prompt.ids.len().saturating_sub(OPENING_TOKENS) };
        let prompt = Prompt { ids: self.prompt.ids[start..].into(), context: None };
        let probe = async {
            let carried = carrier.carry(self.answer, &prompt, &self.choice.ids[..split.min(OPENING_TOKENS)]).await?;
            self.answer.sample(carried.edits, 1).await
        };
        probe.await.is_some_and(|sample| sample.content.trim().is_empty())
    }

    async fn run(&mut self, carrier: Carrier, plan: Plan, check: Option<Check>) -> Option<()> {
        if plan.kept < self.choice.ids.len() && self.answer.shows_tokens() {
            self.last_resort.get_or_insert((carrier, plan, check.is_some()));
            return None;
        }
        self.run_with(carrier, plan, check, PlainText::on(carrier)).await
    }

    pub async fn run_with(
        &mut self,
        carrier: Carrier,
        plan: Plan,
        check: Option<Check>,
        parser: Option<Box<dyn Parser>>,
    ) -> Option<()> {
        (!self.prompt.ids.is_empty()).then_some(())?;
        let Plan { split, kept, repeats, lead, rest, edits, is_held } = plan;
        let (given, forced, count) = (&self.choice.ids[..split], &self.choice.ids[split..kept], self.choice.ids.len());
        let stays = if self.answer.shows_tokens() { count } else { kept };
        let carried = carrier.carry(self.answer, &self.prompt, given).await?;
        let mut edits = [carried.edits, edits].concat();
        if !forced.is_empty() || rest.is_some() {
            let tokens = forced.iter().map(|&token| Format::Token { token });
            let tag = Format::sequence(tokens.chain([rest.unwrap_or(Format::AnyTokens)])).into_tag().to_string();
            edits.extend([("structured_outputs", json!({"structural_tag": tag})), ("response_format", Value::Null)]);
        }
        edits.extend(self.answer.penalties_for(given));
        let repeated = repeats.iter().filter(|(field, _)| *field == Field::Text).map(|(_, text)| text.chars().count());
        let counts = Counts {
            moved: carried.prompt.len().saturating_sub(self.prompt.ids.len()),
            given: split,
            reasoning: self.choice.reasoning_end.ids.min(split),
            text_offset: self.choice.text(&Field::Text).chars().count().saturating_sub(repeated.sum()),
            ..Counts::default()
        };
        let leg = Leg {
            index: self.index,
            prompt: Some(resume::digest_of(&carried.prompt)),
            kept_ids: (stays < count).then_some(stays),
            repeats: Choice {
                ids: self.choice.ids[split..stays].into(),
                texts: repeats.into_iter().collect(),
                logprobs: stays - split,
                ..Choice::default()
            },
            finishes_with_stop: self.tools.named().is_some(),
            lead,
            counts,
            check,
            is_held,
            parser,
            ..Leg::default()
        };
        drop(carried.prompt);
        // The leg may stand long in a queue, and a large prompt's ids are needed again only if it fails.
        let is_large = self.prompt.ids.len() > MOST_KEPT_IDS;
        if is_large {
            self.prompt.ids = Vec::new();
        }
        let ran = self.answer.run(carrier.path(), edits, leg).await;
        if is_large && ran.is_none() {
            // Without them, no later leg is tried.
            self.prompt.ids = Prompt::find(self.answer, self.index, &self.choice).await?.ids;
        }
        ran
    }

    /// Ids that gave no text cost the same to draw again as to force.
    pub fn kept(&self) -> usize {
        if self.answer.shows_tokens() { self.choice.ids.len() } else { self.choice.ids_with_text }
    }

    pub fn check(&self) -> Option<Check> {
        let (content, tools) = (self.grammar.clone().map(content_check), self.tools.clone());
        Some(Box::new(move |choice, is_whole| {
            content.as_ref().is_none_or(|check| check(choice, is_whole)) && calls::are_valid(&tools, choice, is_whole)
        }))
    }
}

impl PlainText {
    fn on(carrier: Carrier) -> Option<Box<dyn Parser>> {
        (carrier == Carrier::Completion).then(|| Box::new(Self) as Box<dyn Parser>)
    }
}

impl Parser for PlainText {
    fn delta(&mut self, text: &str, _: &[u32]) -> Value {
        if text.is_empty() { json!({}) } else { json!({"content": text}) }
    }
}

fn ends_in_start_of(text: &str, stops: &[String]) -> bool {
    stops.iter().any(|stop| stop.char_indices().skip(1).any(|(at, _)| text.ends_with(&stop[..at])))
}
