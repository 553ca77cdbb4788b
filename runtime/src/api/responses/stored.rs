//! The stored formats of a response, `lwr1` and `lwr2`. `tests/stored` holds a sample of each.
//!
//! The first record is the version and the head, in JSON. Each other is its index and a `Progress`, in postcard, and
//! the last may have its time behind that. Events are not stored: they are written from the changes, so how many each
//! change gives is part of the format too. A response is `lwr2` only if its `Style` gives other events than `lwr1` has.

use std::{collections::BTreeMap, fmt};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{Events, Responses, not_found};
use crate::{
    answer::{Failure, code},
    api::translate::{Change, Progress},
    base::{
        budget::{self, Claim},
        offload,
    },
    store::{Key, Page},
};

const PLAIN: &[u8] = b"lwr1";
const STYLED: &[u8] = b"lwr2";
/// The most records in one read of a whole log.
const PAGE: usize = 1024;

/// 128 random bits. The id of each output item holds its response's, so that an `item_reference` can be followed.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Id(pub u128);

/// What is known of a response at its start.
#[derive(Serialize, Deserialize)]
pub struct Metadata {
    pub id: Id,
    /// As the request has it.
    pub model: String,
    /// An object of the other fields. It can be large, so it is never parsed again.
    pub fields: Box<RawValue>,
    #[serde(default)]
    pub style: Style,
}

/// What the request has asked for, beyond its chat.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Style {
    /// Reasoning comes as a summary too.
    pub has_summary: bool,
    pub has_encrypted_content: bool,
    pub has_logprobs: bool,
    pub may_truncate: bool,
    /// By the name that the model calls, each tool that is not a plain function of that name.
    pub targets: BTreeMap<String, Target>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Target {
    pub kind: ToolKind,
    pub namespace: Option<String>,
    pub name: String,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToolKind {
    Function,
    Custom,
    ToolSearch,
}

pub struct Log {
    pub head: Metadata,
    pub changes: Vec<Change>,
    pub resume: String,
    /// In records, and in bytes.
    pub length: usize,
    pub size: usize,
    pub is_held: bool,
    pub claim: Claim,
}

impl Id {
    pub fn parse(text: &str) -> Option<Self> {
        let id = Self(u128::from_str_radix(text.trim().strip_prefix("resp_")?, 16).ok()?);
        (id.to_string() == text.trim()).then_some(id)
    }

    pub fn of_item(text: &str) -> Option<Self> {
        u128::from_str_radix(text.split_once('_')?.1.get(..32)?, 16).ok().map(Self)
    }

    pub fn item(self, prefix: &str, index: usize) -> String {
        format!("{prefix}_{:032x}{index:02x}", self.0)
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "resp_{:032x}", self.0)
    }
}

impl Metadata {
    pub fn encode(&self) -> Bytes {
        let Style { has_summary, has_logprobs, targets, .. } = &self.style;
        let mut bytes = if *has_summary || *has_logprobs || !targets.is_empty() { STYLED } else { PLAIN }.to_vec();
        serde_json::to_writer(&mut bytes, self).expect("it is JSON");
        bytes.into()
    }

    fn decode(record: &[u8]) -> Result<Self, Failure> {
        let json = record.strip_prefix(PLAIN).or(record.strip_prefix(STYLED));
        serde_json::from_slice(json.ok_or_else(|| unreadable(()))?).map_err(unreadable)
    }
}

impl Log {
    pub async fn read(api: &Responses, key: Key) -> Result<Self, Failure> {
        let store = &api.store;
        let mut page = store.read(key, 0, PAGE).await?.ok_or_else(not_found)?;
        let first = page.records.remove(0);
        let (size, mut claim) = (first.len(), budget::RESPONSES.claim());
        api.resize(&mut claim, size)?;
        let head = offload::run_if_large(size, move || Metadata::decode(&first)).await??;
        let mut log = Self { head, changes: Vec::new(), resume: String::new(), length: 1, size, is_held: false, claim };
        loop {
            for Progress { resume, changes } in decode(&page, log.length)? {
                log.resume += &resume;
                log.changes.extend(changes);
            }
            log.size += page.records.iter().map(Bytes::len).sum::<usize>();
            api.resize(&mut log.claim, log.size)?;
            (log.length, log.is_held) = (log.length + page.records.len(), page.is_held);
            if log.length >= page.length {
                return Ok(log);
            }
            tokio::task::yield_now().await;
            page = store.read(key, log.length, PAGE).await?.ok_or_else(not_found)?;
        }
    }

    pub fn has_ended(&self) -> bool {
        self.changes.last().is_some_and(Change::is_last)
    }

    pub fn into_events(self) -> Events {
        Events::after(self.head, self.changes).counted_by(self.claim)
    }
}

/// Adds the time to the last changes of an answer that has ended well.
pub fn stamp(changes: &mut Vec<Change>) {
    if matches!(changes.last(), Some(Change::End(_))) {
        changes.insert(changes.len() - 1, Change::EndsAt(jiff::Timestamp::now().as_second()));
    }
}

pub fn encode(index: usize, Progress { resume, changes }: &Progress) -> Vec<u8> {
    let record = Vec::with_capacity(64);
    match &changes[..] {
        [before @ .., Change::EndsAt(time), end] => {
            postcard::to_extend(&(index, resume, Vec::from_iter(before.iter().chain([end])), time), record)
        }
        _ => postcard::to_extend(&(index, resume, changes), record),
    }
    .expect("it is plain data")
}

/// `from` is the index that the first record must have. A store that has lost writes can leave a gap.
pub fn decode(page: &Page, from: usize) -> Result<Vec<Progress>, Failure> {
    let lost = || Failure::new(code::RESPONSE_DAMAGED, "the store has lost a part of this response");
    let read = |(record, wanted): (&Bytes, usize)| {
        let ((index, mut progress), rest): ((usize, Progress), _) =
            postcard::take_from_bytes(record).map_err(unreadable)?;
        if !rest.is_empty() && progress.is_last() {
            let time = Change::EndsAt(postcard::from_bytes(rest).map_err(unreadable)?);
            progress.changes.insert(progress.changes.len() - 1, time);
        }
        if index == wanted { Ok(progress) } else { Err(lost()) }
    };
    if page.length < from { Err(lost()) } else { page.records.iter().zip(from..).map(read).collect() }
}

pub fn unreadable<E>(_: E) -> Failure {
    Failure::new(code::RESPONSE_UNREADABLE, "this response was stored by a later release, or is damaged")
}
