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
    /// The last grammar, at its start. Many requests have the same one.
    last: Option<(String, Matcher)>,
    /// The last request's own copy, by its lease. A lexer grows as it is used, so the request's choices share one, and
    /// no other request is touched if it passes its limit.
    shared: Option<(u64, Guide)>,
    has_scouts: bool,
}

/// Where an answer stands in its grammar. It is a function of the answer's tokens.
#[derive(Clone)]
pub struct Guide {
    matcher: Matcher,
    /// The same with a lexer of its own, to follow guesses. A wrong one must not take the answer's lexer past its limit.
    scout: Option<Matcher>,
    /// A bit for each token that may come next, once it has been computed.
    mask: Option<Vec<u32>>,
}

/// Why a grammar cannot be followed. The fault is always the request's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GrammarError(pub String);

impl GrammarError {
    fn new(cause: impl ToString) -> Self {
        Self(format!("{:.400}", cause.to_string().lines().next().unwrap_or_default()))
    }
}

impl Compiler {
    pub fn new(lexicon: Lexicon) -> Self {
        Self { lexicon, factory: None, last: None, shared: None, has_scouts: false }
    }

    /// Whether its guides can `scout`.
    pub fn with_scouts(self, has_scouts: bool) -> Self {
        Self { has_scouts, ..self }
    }

    /// `lark` is in llguidance's dialect. Its default limits bound the work here and for each mask.
    pub fn start(&mut self, lease: u64, lark: &str, generated: &[Token]) -> Result<Guide, GrammarError> {
        let mut guide = match &self.shared {
            Some((owner, guide)) if *owner == lease => guide.clone(),
            _ => {
                let matcher = self.compile(lark)?.deep_clone();
                let guide = Guide { scout: self.has_scouts.then(|| matcher.deep_clone()), matcher, mask: None };
                self.shared = Some((lease, guide.clone()));
                guide
            }
        };
        guide.advance(generated)?;
        Ok(guide)
    }

    fn compile(&mut self, lark: &str) -> Result<&Matcher, GrammarError> {
        let factory = self.factory.take().map_or_else(|| self.lexicon.factory(), Ok).map_err(GrammarError::new)?;
        let factory = self.factory.insert(factory);
        self.last.take_if(|(last, _)| last != lark);
        let compile = || (lark.into(), Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(lark.into()))));
        Ok(&self.last.get_or_insert_with(compile).1)
    }

    /// Lets go of this request's lexer, so that its memory is freed with the last choice.
    pub fn forget(&mut self, lease: u64) {
        self.shared.take_if(|(owner, _)| *owner == lease);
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
    pub fn advance(&mut self, tokens: &[Token]) -> Result<(), GrammarError> {
        self.mask = None;
        self.scout.take_if(|scout| scout.consume_tokens(tokens).is_err());
        self.matcher.consume_tokens(tokens).map_err(GrammarError::new)
    }

    /// Turns a copy into one that may go anywhere, and fail, with no effect on the original.
    pub fn into_scout(self) -> Option<Self> {
        Some(Self { matcher: self.scout?, scout: None, mask: self.mask })
    }

    /// This is where a costly grammar spends its time.
    pub fn compute_mask(&mut self) -> Result<(), GrammarError> {
        self.mask = Some(self.matcher.compute_mask_or_eos().map_err(GrammarError::new)?.as_slice().to_vec());
        Ok(())
    }

    pub fn mask(&self) -> Option<&[u32]> {
        self.mask.as_deref()
    }

    pub fn allows(&self, token: Token) -> bool {
        self.mask().and_then(|mask| mask.get(token as usize / 32)).is_some_and(|bits| bits >> (token % 32) & 1 == 1)
    }

    /// The longest token that may come next, if all the others are beginnings of it. The text is then forced, though the
    /// model may still spell it with shorter tokens.
    pub fn forced_token(&self) -> Option<Token> {
        let tokens = self.matcher.tok_env().ok()?;
        let text = |token| tokens.tok_trie().token(token);
        let words = (0..).zip(self.mask()?).filter(|(_, bits)| **bits != 0);
        let mut allowed = words.flat_map(|(word, _)| word * 32..(word + 1) * 32).filter(|&token| self.allows(token));
        let first = allowed.next()?;
        allowed.try_fold(first, |a, b| {
            let (short, long) = if text(a).len() < text(b).len() { (a, b) } else { (b, a) };
            text(long).starts_with(text(short)).then_some(long)
        })
    }

    pub fn allows_other_than(&self, tokens: &[Token]) -> bool {
        let others = |(word, &bits): (u32, &u32)| {
            tokens.iter().filter(|&token| token / 32 == word).fold(bits, |bits, token| bits & !(1 << (token % 32))) != 0
        };
        (0..).zip(self.mask.iter().flatten()).any(others)
    }
}
