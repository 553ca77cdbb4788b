//! One choice of a stream: what it must repeat before anything in it is new.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use super::{Options, PromptCheck, fields};
use crate::{
    resume::{
        self, Digest,
        transcript::{Choice, Delta, Field, Record},
    },
    upstream::{Garbled, json::Object},
};

/// vLLM has used both names.
const REASONING: [&str; 2] = ["reasoning", "reasoning_content"];

#[derive(Default)]
pub struct Progress {
    /// What earlier streams delivered. `None` for a choice that began in this one.
    earlier: Option<Box<Earlier>>,
    prompt: Option<Digest>,
    has_begun: bool,
    is_finished: bool,
    has_reasoned: bool,
    has_added_text: bool,
    /// Tokens that wait for one with text.
    carried: Vec<u32>,
}

/// All but `calls` and `is_finished` shrink to nothing as they are repeated.
#[derive(Default)]
struct Earlier {
    ids: VecDeque<u32>,
    texts: BTreeMap<Field, VecDeque<u8>>,
    logprobs: usize,
    /// Tool calls whose id the client has. Each run draws its own.
    calls: BTreeSet<u32>,
    is_finished: bool,
}

pub enum Verdict {
    NothingNew,
    /// The choice has been cut down to what is new.
    New {
        delta: Delta,
        lacks_ids: bool,
        is_shown: bool,
    },
    Diverged,
}

impl Progress {
    pub fn after(had: Choice, is_replayed: bool) -> Self {
        let mut earlier = Earlier { is_finished: had.is_finished, ..Earlier::default() };
        if is_replayed {
            (earlier.ids, earlier.logprobs) = (had.ids.into(), had.logprobs);
            for (field, text) in had.texts {
                if let Field::CallId(call) = field {
                    earlier.calls.insert(call);
                } else {
                    earlier.texts.insert(field, text.into_bytes().into());
                }
            }
        }
        Self { earlier: Some(Box::new(earlier)), prompt: had.prompt, ..Self::default() }
    }

    /// Returns whether the prompt is the right one. Its ids come with a choice's first chunk.
    pub fn check_prompt(
        &mut self,
        index: u32,
        ids: Option<Vec<u32>>,
        check: PromptCheck,
        out: &mut Vec<Record>,
    ) -> bool {
        if self.has_begun {
            return true;
        }
        let seen = ids.map(|ids| resume::digest_of(&ids));
        match (check, seen) {
            (PromptCheck::WithAnswer { digest, .. }, _) => return seen == Some(digest),
            (PromptCheck::Same, _) if self.prompt.is_some() => return seen == self.prompt,
            (_, Some(digest)) if seen != self.prompt => out.push(Record::Prompt(index, digest)),
            _ => {}
        }
        true
    }

    pub fn take(&mut self, index: u32, choice: &mut Object, options: Options) -> Result<Verdict, Garbled> {
        let (ids, finishes) = (choice.get::<Vec<u32>>("token_ids")?, choice.raw("finish_reason").is_some());
        let (has_ids, is_first) = (ids.is_some(), !self.has_begun);
        let mut delta = Delta { choice: index, ids: ids.unwrap_or_default(), finishes, ..Delta::default() };
        let mut message = choice.get::<Object>("delta")?;
        if options.hides_reasoning {
            self.hide_reasoning(message.as_mut(), choice);
        }
        let Some(repeats) = self.trim(&mut delta, has_ids, message.as_mut(), choice)? else {
            return Ok(Verdict::Diverged);
        };
        (self.has_begun, self.is_finished) = (true, self.is_finished || finishes);

        let adds_content = !delta.ids.is_empty() || !delta.texts.is_empty() || delta.logprobs > 0;
        if let Some(earlier) = &self.earlier {
            // Reasoning here means that the server's parser has misread the tokens that were put in the prompt.
            let is_misread = matches!(options.prompt, PromptCheck::WithAnswer { .. })
                && !self.has_added_text
                && delta.texts.iter().any(|(field, _)| *field != Field::Text);
            if (earlier.is_finished && adds_content) || (finishes && !earlier.is_repeated()) || is_misread {
                return Ok(Verdict::Diverged);
            }
            if earlier.is_finished || ((repeats || is_first) && !adds_content && !finishes) {
                return Ok(Verdict::NothingNew);
            }
            choice.clear("prompt_token_ids");
        }
        self.has_added_text |= !delta.texts.is_empty();
        let must_wait = options.ends_on_text && !delta.ids.is_empty() && delta.texts.is_empty() && !finishes;
        let has_changed_ids = repeats || must_wait || !self.carried.is_empty();
        self.carried.append(&mut delta.ids);
        if !must_wait {
            delta.ids = std::mem::take(&mut self.carried);
        } else if !is_first {
            // A first chunk goes out all the same, since it has the prompt's ids.
            return Ok(Verdict::NothingNew);
        }

        let hides_ids = options.hides_ids || self.has_reasoned;
        if hides_ids {
            choice.clear("token_ids");
            choice.clear("prompt_token_ids");
        } else if has_ids && has_changed_ids {
            choice.set("token_ids", &delta.ids);
        }
        // vLLM sends such a chunk only for the sake of its ids.
        let is_empty = message.as_ref().is_some_and(|it| it.0.is_empty()) && !finishes && delta.logprobs == 0;
        let may_have_changed = self.earlier.is_some() || options.hides_reasoning;
        if let Some(message) = message.filter(|_| may_have_changed) {
            choice.set("delta", &message);
        }
        Ok(Verdict::New { lacks_ids: !has_ids && !delta.texts.is_empty(), is_shown: !(hides_ids && is_empty), delta })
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
                (_, Some(owed)) => cut_common(owed, text.as_bytes()).filter(|&cut| text.is_char_boundary(cut)),
                (_, None) => Some(0),
            };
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
        self.earlier.as_ref().is_some_and(|it| if lacks_ids { !it.is_repeated() } else { !it.ids.is_empty() })
    }

    pub fn is_finished(&self) -> bool {
        self.is_finished
    }
}

impl Earlier {
    fn is_repeated(&self) -> bool {
        self.ids.is_empty() && self.texts.values().all(VecDeque::is_empty)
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
