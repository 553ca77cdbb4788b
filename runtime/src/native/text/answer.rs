//! One choice of a response: its tokens so far, the text that they let out, and why it ended.

use std::sync::Arc;

use lastword_protocol::{FinishReason, Sampling, Token};

use super::{
    reasoning::{Reasoning, ThinkingBudget},
    stop::{StopScanner, StopString},
    thought::Thought,
    vocabulary::{Utf8, Vocabulary},
};

/// What the choices for one prompt have in common.
pub struct Rules {
    pub prompt: Vec<Token>,
    pub sampling: Sampling,
    pub vocabulary: Arc<Vocabulary>,
    pub stops: Arc<[StopString]>,
    pub keep_stop: bool,
    pub keep_special: bool,
    /// Special tokens that are kept all the same, because they mark tool calls or reasoning.
    pub markers: Vec<Token>,
    /// The text stands alone, as a chat message does, and does not continue the prompt's.
    pub standalone: bool,
    /// How each choice begins.
    pub thought: Thought,
    pub budget: Option<ThinkingBudget>,
}

pub struct Answer {
    rules: Arc<Rules>,
    tokens: Vec<Token>,
    utf8: Utf8,
    scanner: StopScanner,
    thought: Thought,
    reasoning: Reasoning,
    begun: bool,
    /// Of the text so far, whether or not it has been let out, and of that before the last token.
    characters: usize,
    offset: usize,
    finish: Option<Finish>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Finish {
    EndToken(Token),
    /// By its index in the request.
    StopString(usize),
    Length,
}

impl Answer {
    pub fn new(rules: Arc<Rules>) -> Self {
        Self {
            thought: rules.thought.clone(),
            reasoning: Reasoning::new(rules.thought.clone(), rules.budget.as_ref()),
            rules,
            tokens: Vec::new(),
            utf8: Utf8::default(),
            scanner: StopScanner::default(),
            begun: false,
            characters: 0,
            offset: 0,
            finish: None,
        }
    }

    /// Takes the next token, and returns the text that may now be sent.
    pub fn push(&mut self, token: Token) -> String {
        let rules = &self.rules;
        self.tokens.push(token);
        let ended = rules.sampling.finish(&self.tokens);
        let hidden = (ended == Some(FinishReason::Stop) && !rules.keep_stop)
            || (rules.vocabulary.is_special(token) && !rules.keep_special && !rules.markers.contains(&token));
        let mut bytes = if hidden { &[] } else { rules.vocabulary.bytes(token) };
        if !bytes.is_empty() && !self.begun {
            self.begun = true;
            let strips = rules.standalone && rules.vocabulary.strips_first_space;
            bytes = bytes.strip_prefix(b" ").filter(|_| strips).unwrap_or(bytes);
        }
        self.offset = self.characters + usize::from(self.utf8.is_broken_by(bytes));
        let mut text = self.utf8.push(bytes);
        if ended.is_some() {
            text += &self.utf8.flush();
        }
        self.characters += text.chars().count();
        self.reasoning.push(&text, self.utf8.is_whole(), rules.budget.as_ref());
        if !rules.stops.is_empty() {
            text = self.up_to_stop(text, ended.is_some());
        }
        if let Some(reason) = ended {
            text += &self.scanner.flush();
            self.finish.get_or_insert(match reason {
                FinishReason::Stop => Finish::EndToken(token),
                FinishReason::Length => Finish::Length,
            });
        }
        text
    }

    /// A stop string bounds the answer, and not the reasoning, unless it is the marker that ends that.
    fn up_to_stop(&mut self, mut text: String, is_last: bool) -> String {
        let (rules, had_closed) = (&self.rules, self.thought.has_closed());
        let thought = self.thought.take_from(&mut text, is_last);
        if self.tokens.len() <= rules.sampling.min_tokens {
            return thought + &text;
        }
        let marker = rules.stops.iter().position(|stop| stop.text.trim() == self.thought.closing_marker());
        let (text, stop) = match marker.filter(|_| self.thought.has_closed() && !had_closed) {
            Some(marker) => (String::new(), Some(marker)),
            None => self.scanner.push(&text, &rules.stops, rules.keep_stop),
        };
        self.finish = stop.map(Finish::StopString);
        thought + &text
    }

    /// The token that must come next, whatever the model would draw.
    pub fn forced(&self) -> Option<Token> {
        self.reasoning.forced(self.rules.budget.as_ref()).filter(|_| self.finish.is_none())
    }

    /// Whether the last token was part of the reasoning.
    pub fn is_reasoning(&self) -> bool {
        self.reasoning.has_last
    }

    /// Where the last token begins in the text, in characters.
    pub fn offset(&self) -> usize {
        self.offset
    }

    pub fn prompt(&self) -> &[Token] {
        &self.rules.prompt
    }

    pub fn sampling(&self) -> &Sampling {
        &self.rules.sampling
    }

    pub fn tokens(&self) -> &[Token] {
        &self.tokens
    }

    pub fn finish(&self) -> Option<Finish> {
        self.finish
    }
}

impl Finish {
    pub fn name(self) -> &'static str {
        match self {
            Self::EndToken(_) | Self::StopString(_) => "stop",
            Self::Length => "length",
        }
    }
}
