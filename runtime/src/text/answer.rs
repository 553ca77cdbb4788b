//! One choice of a response: its tokens so far, the text that they let out, and why it ended.

use std::sync::Arc;

use lastword_protocol::{FinishReason, Sampling, Token};

use super::{
    stop::{StopScanner, StopString},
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
}

pub struct Answer {
    rules: Arc<Rules>,
    tokens: Vec<Token>,
    utf8: Utf8,
    scanner: StopScanner,
    begun: bool,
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
            rules,
            tokens: Vec::new(),
            utf8: Utf8::default(),
            scanner: StopScanner::default(),
            begun: false,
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
        let mut text = self.utf8.push(bytes);
        if ended.is_some() {
            text += &self.utf8.flush();
        }
        if !rules.stops.is_empty() && self.tokens.len() > rules.sampling.min_tokens {
            let stop;
            (text, stop) = self.scanner.push(&text, &rules.stops, rules.keep_stop);
            self.finish = stop.map(Finish::StopString);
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
