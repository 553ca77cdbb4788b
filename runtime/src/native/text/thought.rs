//! Tells the reasoning that opens an answer from what follows it, so that stop strings bound only the latter.

use super::{dialect::ThinkFormat, splitter::Section};

#[derive(Clone, Default)]
pub struct Thought {
    format: ThinkFormat,
    stage: Stage,
    /// The white space that the answer opens with.
    space: String,
    /// What may be the start of the next marker.
    held: String,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    Opening,
    Reasoning,
    /// The white space after the closing marker, which is no part of the answer.
    Gap,
    #[default]
    Over,
}

impl Thought {
    pub fn new(section: Section, format: ThinkFormat) -> Self {
        let stage = match section {
            Section::Opening => Stage::Opening,
            Section::Reasoning => Stage::Reasoning,
            Section::Content | Section::Calls => Stage::Over,
        };
        Self { format, stage, ..Self::default() }
    }

    pub fn closing_marker(&self) -> &'static str {
        self.format.markers()[1]
    }

    /// Takes the reasoning off the start of `text`, and returns it. What may yet open it is kept back, unless `is_last`.
    pub fn take_from(&mut self, text: &mut String, is_last: bool) -> String {
        if self.stage == Stage::Over {
            return String::new();
        }
        let ([open, close], mut thought) = (self.format.markers(), String::new());
        for character in std::mem::take(text).chars() {
            match self.stage {
                Stage::Opening if self.held.is_empty() && character.is_whitespace() => self.space.push(character),
                Stage::Opening => {
                    self.held.push(character);
                    if self.held == open {
                        (thought, self.stage) = (self.release(), Stage::Reasoning);
                    } else if !open.starts_with(&self.held) {
                        (*text, self.stage) = (self.release(), Stage::Over);
                    }
                }
                Stage::Reasoning => {
                    thought.push(character);
                    self.held.push(character);
                    if self.held == close {
                        self.stage = Stage::Gap;
                    } else if !close.starts_with(&self.held) {
                        self.held = Some(character).filter(|it| close.starts_with(*it)).into_iter().collect();
                    }
                }
                Stage::Gap if character.is_whitespace() => thought.push(character),
                Stage::Gap | Stage::Over => {
                    self.stage = Stage::Over;
                    text.push(character);
                }
            }
        }
        if is_last && self.stage == Stage::Opening {
            *text = self.release();
        }
        thought
    }

    fn release(&mut self) -> String {
        std::mem::take(&mut self.space) + &std::mem::take(&mut self.held)
    }

    pub fn is_open(&self) -> bool {
        self.stage == Stage::Reasoning
    }

    pub fn is_over(&self) -> bool {
        self.stage == Stage::Over
    }

    pub fn has_closed(&self) -> bool {
        self.held == self.closing_marker()
    }
}
