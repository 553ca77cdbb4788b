//! One choice of a stream: what it must repeat before anything in it is new.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::{Options, PromptCheck, fields};
use crate::{
    base::resume::{
        Digest,
        transcript::{Choice, Delta, Entry, Field, Part},
    },
    relay::upstream::{Garbled, json::Object},
};

/// vLLM has used both names.
const REASONING: [&str; 2] = ["reasoning", "reasoning_content"];

#[derive(Default)]
pub struct ChoiceState {
    /// What earlier streams delivered. `None` for a choice that began in this one.
    earlier: Option<Box<Earlier>>,
    prompt: Option<Digest>,
    has_begun: bool,
    is_finished: bool,
    has_reasoned: bool,
    has_added_text: bool,
}

/// `ids`, `texts` and `logprobs` shrink to nothing as they are repeated.
#[derive(Default)]
struct Earlier {
    ids: VecDeque<u32>,
    texts: BTreeMap<Field, VecDeque<u8>>,
    logprobs: usize,
    /// Tool calls whose id the client has. Each run draws its own.
    calls: BTreeSet<u32>,
    is_finished: bool,
    /// Where the answer stood, if the stream is a leg. Its parser has then not seen the answer's start.
    leg: Option<Part>,
}

pub enum Comparison {
    NothingNew,
    /// The choice has been cut down to what is new.
    New {
        delta: Delta,
        lacks_ids: bool,
        is_shown: bool,
    },
    Diverged,
}

impl ChoiceState {
    pub fn after(had: Choice) -> Self {
        let (ids, logprobs, is_finished) = (had.ids.into(), had.logprobs, had.is_finished);
        let mut earlier = Earlier { ids, logprobs, is_finished, ..Earlier::default() };
        for (field, text) in had.texts {
            if let Field::CallId(call) = field {
                earlier.calls.insert(call);
            } else {
                earlier.texts.insert(field, text.into_bytes().into());
            }
        }
        Self { earlier: Some(Box::new(earlier)), prompt: had.prompt, ..Self::default() }
    }

    pub fn in_leg(repeats: Choice, part: Part) -> Self {
        let mut progress = Self::after(repeats);
        progress.earlier.get_or_insert_default().leg = Some(part);
        progress
    }

    /// Returns whether the prompt is the right one. Its ids come with a choice's first chunk.
    pub fn check_prompt(&mut self, index: u32, seen: Option<Digest>, check: PromptCheck, out: &mut Vec<Entry>) -> bool {
        if self.has_begun {
            return true;
        }
        match (check, seen) {
            (PromptCheck::Extended(digest), _) => return digest.is_none() || seen == digest,
            (PromptCheck::Same, _) if self.prompt.is_some() => return seen == self.prompt,
            (_, Some(digest)) if seen != self.prompt => out.push(Entry::Prompt(index, digest)),
            _ => {}
        }
        true
    }

    pub fn take(&mut self, index: u32, choice: &mut Object, options: Options) -> Result<Comparison, Garbled> {
        let (ids, finishes) = (choice.get::<Vec<u32>>("token_ids")?, choice.raw("finish_reason").is_some());
        let (has_ids, is_first) = (ids.is_some(), !self.has_begun);
        let mut delta = Delta { choice: index, ids: ids.unwrap_or_default(), finishes, ..Delta::default() };
        let mut message = choice.get::<Object>("delta")?;
        let Some(repeats) = self.trim(&mut delta, has_ids, message.as_mut(), choice)? else {
            return Ok(Comparison::Diverged);
        };
        if options.hides_reasoning {
            self.hide_reasoning(message.as_mut(), choice);
        }
        (self.has_begun, self.is_finished) = (true, self.is_finished || finishes);

        let adds_content = !delta.ids.is_empty() || !delta.texts.is_empty() || delta.logprobs > 0;
        if let Some(earlier) = &self.earlier {
            let is_misread = !self.has_added_text && earlier.is_misread(&delta);
            if (earlier.is_finished && adds_content) || (finishes && !earlier.is_repeated()) || is_misread {
                return Ok(Comparison::Diverged);
            }
            if earlier.is_finished || ((repeats || is_first) && !adds_content && !finishes) {
                return Ok(Comparison::NothingNew);
            }
            choice.clear("prompt_token_ids");
        }
        self.has_added_text |= delta.texts.iter().any(|(_, text)| !text.trim_ascii().is_empty());

        let hides_ids = options.hides_ids || self.has_reasoned;
        if hides_ids {
            choice.clear("token_ids");
            choice.clear("prompt_token_ids");
        } else if has_ids && repeats {
            choice.set("token_ids", &delta.ids);
        }
        // vLLM sends such a chunk only for the sake of its ids.
        let is_empty =
            message.as_ref().is_some_and(|it| it.0.is_empty()) && !finishes && choice.raw("logprobs").is_none();
        let may_have_changed = self.earlier.is_some() || options.hides_reasoning;
        if let Some(message) = message.filter(|_| may_have_changed) {
            choice.set("delta", &message);
        }
        Ok(Comparison::New {
            lacks_ids: !has_ids && !delta.texts.is_empty(),
            is_shown: !(hides_ids && is_empty),
            delta,
        })
    }

    /// Cuts out what the client has, and notes the rest in `delta`. Returns whether it cut any, or `None` at a difference.
    fn trim(
        &mut self,
        delta: &mut Delta,
        has_ids: bool,
        message: Option<&mut Object>,
        choice: &mut Object,
    ) -> Result<Option<bool>, Garbled> {
        let (mut nothing, is_continued) = (Earlier::default(), self.earlier.is_some());
        let earlier = self.earlier.as_deref_mut().unwrap_or(&mut nothing);
        let repeated_ids = cut_common(&mut earlier.ids, &delta.ids);
        let (mut differs, mut repeats, mut has_text) = (repeated_ids.is_none(), repeated_ids > Some(0), false);
        delta.ids.drain(..repeated_ids.unwrap_or(0));

        let mut trim = |field: Field, text: &str| {
            let cut = match (&field, earlier.texts.get_mut(&field)) {
                (Field::CallId(call), _) if earlier.calls.contains(call) => Some(text.len()),
                (_, Some(owed)) if earlier.leg.is_some() && !field.is_of_a_call() => cut_words(owed, text.as_bytes()),
                (_, Some(owed)) => cut_common(owed, text.as_bytes()),
                (_, None) => Some(0),
            };
            let cut = cut.filter(|&cut| text.is_char_boundary(cut));
            (differs, repeats, has_text) = (differs || cut.is_none(), repeats || cut > Some(0), true);
            let cut = cut.unwrap_or(0);
            if cut < text.len() {
                delta.texts.push((field, text[cut..].into()));
            }
            cut
        };
        match message {
            Some(message) => {
                fields::trim_delta(message, &mut trim)?;
                if is_continued && message.raw("role").is_some() {
                    message.remove("role");
                }
            }
            None => drop(fields::trim_string(choice, "text", Field::Text, &mut trim)?),
        }
        if has_text && !has_ids {
            // This server gives no ids, so the text alone has to match.
            earlier.ids.clear();
        }
        let (cut, left) = fields::trim_logprobs(choice, earlier.logprobs)?;
        (earlier.logprobs, delta.logprobs) = (earlier.logprobs - cut, left);
        Ok((!differs).then_some(repeats || cut > 0))
    }

    /// vLLM then also hides the ids and the log-probabilities, which would give the reasoning away.
    fn hide_reasoning(&mut self, message: Option<&mut Object>, choice: &mut Object) {
        if let Some(message) = message {
            for name in REASONING {
                self.has_reasoned |= message.raw(name).is_some();
                message.remove(name);
            }
        }
        if self.has_reasoned {
            choice.clear("logprobs");
        }
    }

    /// With every id repeated, text that is still owed is only being held back by a parser, and is checked as it comes.
    pub fn is_behind(&self, lacks_ids: bool) -> bool {
        self.earlier.as_ref().is_some_and(|it| match it.leg {
            // Only a new text shows that the parser reads the rest rightly.
            Some(_) => !it.is_repeated() || !self.has_added_text,
            None if lacks_ids => !it.is_repeated(),
            None => !it.ids.is_empty(),
        })
    }

    /// Whether all that it gets from now on is new, and is taken as it comes.
    pub fn is_steady(&self) -> bool {
        let owes_nothing =
            |it: &Earlier| it.ids.is_empty() && it.logprobs == 0 && it.texts.values().all(VecDeque::is_empty);
        self.earlier.as_deref().is_none_or(|it| owes_nothing(it) && self.has_added_text)
    }

    pub fn is_finished(&self) -> bool {
        self.is_finished
    }
}

impl Earlier {
    fn is_repeated(&self) -> bool {
        let is_forgiven = |byte: &u8| self.leg.is_some() && byte.is_ascii_whitespace();
        self.ids.is_empty() && self.texts.values().flatten().all(is_forgiven)
    }

    /// Whether a leg's first new text shows that the engine's parser has started in the wrong state.
    fn is_misread(&self, delta: &Delta) -> bool {
        let mut fields = delta.texts.iter().filter(|(_, text)| !text.trim_ascii().is_empty()).map(|(field, _)| field);
        let is_past_reasoning = matches!(self.leg, Some(Part::Prose | Part::Calls));
        self.leg.is_some() && fields.any(|field| !self.is_repeated() || (is_past_reasoning && field.is_reasoning()))
    }
}

/// Takes the start of `new` off what is owed, and returns its length. `None` if the two differ.
fn cut_common<T: PartialEq>(owed: &mut VecDeque<T>, new: &[T]) -> Option<usize> {
    let length = owed.len().min(new.len());
    if !owed.iter().take(length).eq(&new[..length]) {
        return None;
    }
    owed.drain(..length);
    if owed.is_empty() {
        owed.shrink_to_fit();
    }
    Some(length)
}

/// The same, whatever white space either has. A parser drops some at the start of what it takes for a new answer.
fn cut_words(owed: &mut VecDeque<u8>, new: &[u8]) -> Option<usize> {
    let (repeated, cut) = common_words(owed.make_contiguous(), new)?;
    owed.drain(..repeated);
    Some(cut)
}

/// The length in each of their common start, whatever white space they have. `None` unless it is all of one of them.
pub fn common_words(old: &[u8], new: &[u8]) -> Option<(usize, usize)> {
    let (mut in_old, mut in_new) = (0, 0);
    while let Some((old, new)) = old.get(in_old).zip(new.get(in_new)) {
        if old != new && !old.is_ascii_whitespace() && !new.is_ascii_whitespace() {
            return None;
        }
        in_old += usize::from(old == new || old.is_ascii_whitespace());
        in_new += usize::from(old == new || !old.is_ascii_whitespace());
    }
    Some((in_old, in_new))
}
