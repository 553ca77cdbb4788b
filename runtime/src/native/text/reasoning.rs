//! Counts an answer's reasoning tokens, and ends the reasoning at its budget.

use lastword_protocol::Token;

use super::thought::Thought;

/// A request's `thinking_token_budget`.
#[derive(Clone)]
pub struct ThinkingBudget {
    pub tokens: usize,
    /// The marker that ends reasoning.
    pub closing: Vec<Token>,
}

pub struct Reasoning {
    thought: Thought,
    tokens: usize,
    /// How many tokens of the closing marker have been put in, once the budget has run out.
    closed: Option<usize>,
    /// Whether the last token was one of them, or of their markers.
    pub has_last: bool,
}

impl Reasoning {
    pub fn new(thought: Thought, budget: Option<&ThinkingBudget>) -> Self {
        let is_spent = thought.is_open() && budget.is_some_and(|it| it.tokens == 0);
        Self { thought, tokens: 0, closed: is_spent.then_some(0), has_last: false }
    }

    /// Takes a token's text. A marker must not be put in the middle of a character.
    pub fn push(&mut self, text: &str, ends_whole: bool, budget: Option<&ThinkingBudget>) {
        let was_open = self.thought.is_open();
        if !self.thought.is_over() {
            self.thought.take_from(&mut text.into(), false);
        }
        self.has_last = was_open || self.thought.is_open();
        self.tokens += usize::from(was_open);
        let is_spent = ends_whole && self.thought.is_open() && budget.is_some_and(|it| self.tokens >= it.tokens);
        self.closed = self.closed.map(|count| count + 1).or(is_spent.then_some(0));
    }

    pub fn forced(&self, budget: Option<&ThinkingBudget>) -> Option<Token> {
        budget?.closing.get(self.closed?).copied()
    }
}
