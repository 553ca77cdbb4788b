//! An answer as a list of changes: items that open one after another, and grow. Both APIs write their events from these.
//!
//! They are also what the store keeps, so variants may only be added at the end, and fields never change.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Change {
    /// Adds to the open item.
    Delta(String),
    /// Closes the item before it.
    Open(Item),
    /// The engine's name for it.
    Model(String),
    Finish(Finish),
    /// This, `Failed` or `Cancelled` is the last.
    End(Option<Usage>),
    Failed(String),
    Cancelled,
    /// At this Unix time a process took the answer over, and could not go on with it.
    Stalled(i64),
    /// A JSON list of the log-probabilities of the text that comes next.
    Logprobs(String),
    /// The Unix time of the `End` that comes next. It is stored in a way of its own, which earlier releases pass over.
    EndsAt(i64),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Item {
    Reasoning,
    Text,
    Call { index: usize, id: String, name: String },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Finish {
    Stop,
    StopString(String),
    Length,
    Filtered,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub input: u64,
    pub output: u64,
    /// These two are 0 unless the engine reports them.
    pub cached: u64,
    pub reasoning: u64,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// The piece of the resume string that continues the answer after these changes.
    pub resume: String,
    pub changes: Vec<Change>,
}

impl Change {
    /// About how many bytes it takes to write out.
    pub fn size(&self) -> usize {
        if let Self::Delta(text) | Self::Logprobs(text) = self { text.len() } else { 0 }
    }

    pub fn is_last(&self) -> bool {
        matches!(self, Self::End(_) | Self::Failed(_) | Self::Cancelled)
    }
}

impl Progress {
    pub fn is_last(&self) -> bool {
        self.changes.last().is_some_and(Change::is_last)
    }
}

impl From<Change> for Progress {
    fn from(change: Change) -> Self {
        Self { resume: String::new(), changes: vec![change] }
    }
}
