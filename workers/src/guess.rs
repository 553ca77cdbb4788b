//! Guesses a sequence's next token from its earlier text, and keeps score of how often each kind of guess is right.

use lastword_protocol::Token;

/// A longer repeat says no more than one of this length.
const LONGEST_MATCH: usize = 16;
/// How much one result moves a chance.
const LEARNING_RATE: f32 = 1.0 / 8.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Guess {
    pub token: Token,
    ground: Ground,
}

/// Why the token is expected. For a repeat, by how many tokens before it are the same as last time.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Ground {
    One,
    Two,
    Three,
    UpToSeven,
    UpToFifteen,
    More,
    Grammar,
}

/// For each ground, the chance that a guess is right. Guesses that were not worth a row count too, so a sequence that
/// has backed off finds out for free when to start again.
#[derive(Clone, Copy)]
pub struct Record([f32; 7]);

impl Default for Record {
    fn default() -> Self {
        Self([0.15, 0.3, 0.45, 0.6, 0.75, 0.85, 0.75])
    }
}

impl Record {
    pub fn chance(&self, guess: Guess) -> f32 {
        self.0[guess.ground as usize]
    }

    pub fn learn(&mut self, guess: Guess, drawn: Token) {
        let chance = &mut self.0[guess.ground as usize];
        *chance += LEARNING_RATE * (f32::from(guess.token == drawn) - *chance);
    }
}

impl Guess {
    pub fn forced(token: Token) -> Self {
        Self { token, ground: Ground::Grammar }
    }

    /// What followed the longest earlier copy of the text's end, or the latest of several.
    ///
    /// It needs no index: a scan of the tokens takes far less time than attention over them.
    pub fn from_context(tokens: &[Token]) -> Option<Self> {
        let (last, before) = tokens.split_last()?;
        let (mut longest, mut token) = (0, None);
        for (at, _) in before.iter().enumerate().rev().filter(|(_, token)| *token == last) {
            let backwards = tokens[..=at].iter().rev().zip(tokens.iter().rev()).take(LONGEST_MATCH);
            let length = backwards.take_while(|(then, now)| then == now).count();
            if length > longest {
                (longest, token) = (length, Some(tokens[at + 1]));
            }
            if longest == LONGEST_MATCH {
                break;
            }
        }
        let ground = match longest {
            0..=1 => Ground::One,
            2 => Ground::Two,
            3 => Ground::Three,
            4..=7 => Ground::UpToSeven,
            8..LONGEST_MATCH => Ground::UpToFifteen,
            _ => Ground::More,
        };
        Some(Self { token: token?, ground })
    }
}
