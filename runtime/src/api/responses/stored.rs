//! The stored format of a response, `lwr1`. `tests/stored` holds a sample.
//!
//! The first record is `lwr1` and the head, in JSON. Each other is its index and a `Progress`, in postcard. Events are
//! not stored: they are written from the changes, so how many each change gives is part of the format too.

use std::fmt;

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{Events, Responses, not_found};
use crate::{
    answer::{Failure, code},
    api::translate::{Change, Item, Progress},
    base::{
        budget::{self, Claim},
        offload,
    },
    store::{Key, Page},
};

const VERSION: &[u8] = b"lwr1";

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

    pub fn item(self, item: &Item, index: usize) -> String {
        let prefix = match item {
            Item::Reasoning => "rs",
            Item::Text => "msg",
            Item::Call { .. } => "fc",
        };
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
        let mut bytes = VERSION.to_vec();
        serde_json::to_writer(&mut bytes, self).expect("it is JSON");
        bytes.into()
    }

    fn decode(record: &[u8]) -> Result<Self, Failure> {
        serde_json::from_slice(record.strip_prefix(VERSION).ok_or_else(|| unreadable(()))?).map_err(unreadable)
    }
}

impl Log {
    pub async fn read(api: &Responses, key: Key) -> Result<Self, Failure> {
        let store = &api.store;
        let mut page = store.read(key, 0).await?.ok_or_else(not_found)?;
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
            page = store.read(key, log.length).await?.ok_or_else(not_found)?;
        }
    }

    pub fn has_ended(&self) -> bool {
        self.changes.last().is_some_and(Change::is_last)
    }

    pub fn into_events(self) -> Events {
        Events::after(self.head, self.changes).counted_by(self.claim)
    }
}

pub fn encode(index: usize, progress: &Progress) -> Vec<u8> {
    postcard::to_extend(&(index, progress), Vec::with_capacity(64)).expect("it is plain data")
}

/// `from` is the index that the first record must have. A store that has lost writes can leave a gap.
pub fn decode(page: &Page, from: usize) -> Result<Vec<Progress>, Failure> {
    let lost = || Failure::new(code::RESPONSE_DAMAGED, "the store has lost a part of this response");
    let read = |(record, wanted): (&Bytes, usize)| {
        let (index, progress): (usize, _) = postcard::from_bytes(record).map_err(unreadable)?;
        if index == wanted { Ok(progress) } else { Err(lost()) }
    };
    if page.length < from { Err(lost()) } else { page.records.iter().zip(from..).map(read).collect() }
}

pub fn unreadable<E>(_: E) -> Failure {
    Failure::new(code::RESPONSE_UNREADABLE, "this response was stored by a later release, or is damaged")
}
