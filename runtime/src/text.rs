//! Tokens to text. Everything here is a function of the tokens alone, so a replay gives the same result.

mod answer;
mod stop;
mod vocabulary;

pub use answer::{Answer, Finish, Rules};
pub use vocabulary::Vocabulary;

#[cfg(test)]
mod tests;
