//! Structured output. The runtime compiles a grammar to check it, and a worker compiles it again to follow it.

use std::sync::Arc;

use llguidance::{
    Matcher, ParserFactory,
    api::TopLevelGrammar,
    toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie},
};
use serde::{Deserialize, Serialize};

use crate::Token;

/// A model's tokens, as llguidance needs them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Lexicon {
    /// One for each logit. A special token's name follows the byte 0xFF.
    pub tokens: Vec<Vec<u8>>,
    pub end_tokens: Vec<Token>,
}

pub struct Compiler {
    lexicon: Lexicon,
    /// Made at the first grammar, so that a server which gets none pays no time or memory for it.
    factory: Option<ParserFactory>,
    /// The last grammar, at its start. Each choice of a request has the same one, and so have many requests.
    last: Option<(String, Matcher)>,
}

/// Where an answer stands in its grammar. It is a function of the answer's tokens.
pub struct Guide {
    matcher: Matcher,
    allowed: Vec<u32>,
}

impl Compiler {
    pub fn new(lexicon: Lexicon) -> Self {
        Self { lexicon, factory: None, last: None }
    }

    /// `lark` is in llguidance's dialect. Its default limits bound the work here and at each token.
    pub fn start(&mut self, lark: &str, generated: &[Token]) -> Result<Guide, String> {
        let factory = self.factory.take().map_or_else(|| self.lexicon.factory(), Ok)?;
        let factory = self.factory.insert(factory);
        self.last.take_if(|(last, _)| last != lark);
        let compile = || (lark.into(), Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(lark.into()))));
        let mut guide = Guide { matcher: self.last.get_or_insert_with(compile).1.deep_clone(), allowed: Vec::new() };
        guide.advance(generated)?;
        Ok(guide)
    }
}

impl Lexicon {
    fn factory(&self) -> Result<ParserFactory, String> {
        let ends: Vec<_> = self.end_tokens.iter().copied().filter(|&end| (end as usize) < self.tokens.len()).collect();
        let info = TokRxInfo::new(self.tokens.len() as u32, *ends.first().ok_or("the model has no end token")?);
        let tokens: TokEnv =
            Arc::new(ApproximateTokEnv::new(TokTrie::from(&info, &self.tokens).with_eos_tokens(&ends)));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(|error| error.to_string())?;
        // Both would otherwise quote the grammar and the answer.
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(factory)
    }
}

impl Guide {
    pub fn advance(&mut self, tokens: &[Token]) -> Result<(), String> {
        let mask = self.matcher.consume_tokens(tokens).and_then(|()| self.matcher.compute_mask_or_eos());
        self.allowed = mask.map_err(|error| error.to_string())?.as_slice().to_vec();
        Ok(())
    }

    /// A bit for each token that may come next.
    pub fn allowed(&self) -> &[u32] {
        &self.allowed
    }

    pub fn allows_other_than(&self, tokens: &[Token]) -> bool {
        let others = |(word, &bits): (u32, &u32)| {
            tokens.iter().filter(|&token| token / 32 == word).fold(bits, |bits, token| bits & !(1 << (token % 32))) != 0
        };
        (0..).zip(&self.allowed).any(others)
    }
}
