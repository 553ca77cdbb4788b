//! The ways in which a server can go on with a begun answer, and the promise that they add up to.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

pub type Ways = BTreeSet<Way>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(const_into_str, serialize_all = "snake_case")]
pub enum Way {
    /// It takes the answer so far as output: our engine, or our plug-in.
    Output,
    /// Its chat route takes token ids as the whole prompt.
    PromptIds,
    /// Its chat route takes the answer so far as text at the end of the prompt.
    PromptText,
    /// Its completions route takes token ids, and we write the chat's chunks.
    Completion,
    /// The same for gpt-oss, whose format we then parse.
    Harmony,
    /// A grammar can make it repeat given token ids.
    Forcing,
    /// That holds in a tool call too. Some servers add a grammar of their own as an alternative to ours.
    Calls,
    /// A whole response can be built from its stream.
    Whole,
    /// One that a later release has named.
    #[serde(other)]
    Other,
}

/// What becomes of an answer that is cut in the middle.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(const_into_str, serialize_all = "snake_case")]
pub enum Promise {
    /// Its trial has not ended.
    #[default]
    Untried,
    Replay,
    ContinuePlainText,
    Continue,
    /// Also one that a later release has named.
    #[serde(other)]
    Drain,
}

impl Way {
    pub fn list<'a>(ways: impl IntoIterator<Item = &'a Self>) -> String {
        ways.into_iter().map(|way| way.into_str()).collect::<Vec<_>>().join(",")
    }
}
