//! Tokens to text. Everything here is a function of the tokens alone, so a replay gives the same result.

mod answer;
mod calls;
mod dialect;
mod reasoning;
mod signatures;
mod splitter;
mod stop;
mod thought;
mod vocabulary;
mod xml;

pub use answer::{Answer, Finish, Rules};
pub use calls::{CallPart, Calling, TextEnd};
pub use dialect::{ThinkFormat, ToolFormat};
pub use reasoning::ThinkingBudget;
pub use signatures::Signatures;
pub use splitter::{Parts, Section, Splitter};
pub use stop::StopString;
pub use thought::Thought;
pub use vocabulary::Vocabulary;

#[cfg(test)]
mod tests;
