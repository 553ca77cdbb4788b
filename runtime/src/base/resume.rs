//! The resume string: all that another replica needs to continue an answer.
//!
//! It is `lw1`, then a head, then an entry for each token. Each record is a dot and base64, so the string grows only by
//! appending, and a caller can keep it up to date without reading it. Users store these strings and a rollout mixes
//! releases: a field may be added at the end of a record, where older readers pass over it, and nothing else may
//! change.
//!
//! An answer of another engine has a string of version `lw2`, in the same framing: see `transcript`.

pub mod transcript;
pub mod ways;
pub mod weights;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use lastword_protocol::{Logprobs, Token, mix};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

/// Asks for the string piece by piece, in the `FIELD` of each event.
pub const HEADER: &str = "lastword-resume";
pub const FIELD: &str = "resume";
/// Beside an error event, the status that it would have had as a response.
pub const STATUS_FIELD: &str = "status";
/// On each answer, the fingerprint of the model that gives it.
pub const MODEL_HEADER: &str = "lastword-model";
/// Beside a response of our own engine: how many tokens its prompts have.
pub const PROMPT_TOKENS_HEADER: &str = "lastword-prompt-tokens";
/// On every call from a gateway.
pub const GATEWAY_HEADER: &str = "lastword-gateway";
/// From a gateway: digests of secrets that show it to be one.
pub const PROOF_HEADER: &str = "lastword-proof";
/// From a gateway that has checked a key, for a pod that has none: the key's salt and its owner, in hex.
pub const SALT_HEADER: &str = "lastword-salt";
pub const OWNER_HEADER: &str = "lastword-owner";
/// From a gateway: its operator lets this answer go on with other weights than began it.
pub const NEW_WEIGHTS_HEADER: &str = "lastword-new-weights";
/// From a gateway that can reach only an API route: answer as `/health/ready` does. That answer has it too.
pub const READINESS_HEADER: &str = "lastword-readiness";
/// smg passes on few headers, but all whose names begin so. In front of a router, a gateway sends its own under both names.
pub const MIRROR: &str = "x-request-id-";
pub const MIRRORED: &str = "x-request-id-lastword-";
/// From a gateway: `BEGUN` or `WARM_UP`.
pub const MOVE_HEADER: &str = "lastword-move";
/// Another pod had taken the request, so it goes before new ones even if it has no token yet.
pub const BEGUN: &str = "begun";
/// The answer is about to move here. Compute its context, and send nothing but `[DONE]`.
pub const WARM_UP: &str = "warm-up";
pub const MAX_BYTES: usize = 12 << 20;
/// Fields that may differ between a request and its continuation. Stored strings depend on this list.
pub const INCIDENTAL: [&str; 7] = ["resume", "model", "user", "metadata", "store", "stream", "stream_options"];
pub const OTHER_REQUEST: &str =
    "resume is from another request: send the same body to the same route, with resume added";
/// A record whose `choice` is this much above a real one has no token. It says that from here on the client has been
/// given that choice's tool calls as far as its text goes. A release that gives calls only whole would send them again,
/// so it must not pass over this: it refuses the record, as one for a choice that does not exist.
pub const CALLS_GIVEN: usize = 1 << 20;
/// A record whose `choice` is this much above a real one scores the next token of that choice's prompt, and has the
/// token's rank as `delivered`. They stand just before the choice's first token, unless it is streamed.
pub const PROMPT_SCORE: usize = CALLS_GIVEN + (1 << 19);
const VERSION: &str = "lw1";

/// The start of a SHA-256.
pub type Digest = [u8; 12];

/// What is drawn or read off a clock when a request is first admitted, and what it was admitted for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Head {
    pub model: Digest,
    pub request: Digest,
    pub seed: u64,
    pub id: u128,
    pub created: i64,
    /// With `created`, the local time that the chat template saw.
    pub utc_offset: i32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TokenRecord {
    pub choice: usize,
    pub token: Token,
    /// How many more bytes of this choice's text the client has been given.
    pub delivered: usize,
    /// Only where they have yet to be delivered.
    pub logprobs: Option<(f32, Vec<(Token, f32)>)>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Unreadable {
    #[error("resume is over the limit of {} MiB", MAX_BYTES >> 20)]
    TooLarge,
    #[error("resume is not a resume string, or is of a later version than {}", transcript::VERSION)]
    Foreign,
    #[error("resume is damaged: send it exactly as it came")]
    Damaged,
    #[error("resume is from another kind of engine")]
    OtherEngine,
}

/// A string as it grows.
pub struct Trail {
    text: String,
    /// How much of it the caller has.
    told: usize,
    check: Check,
}

/// Reads a string's entries one by one, so that a long one is refused at its first fault.
pub struct Reader<'a> {
    text: &'a str,
    records: std::str::Split<'a, char>,
    check: Check,
}

/// Runs over every record so far, so that one changed, lost or repeated shows. It is no signature: a string grants
/// nothing that a prompt could not ask for.
#[derive(Clone, Copy, Default)]
struct Check(u64);

/// Follows a string piece by piece, and notices a piece that is lost, repeated or changed. It reads no record's
/// content.
#[derive(Clone, Copy, Default)]
pub enum ChecksumVerifier {
    #[default]
    Empty,
    Checking(u64),
    /// The string is of a later version.
    Unable,
}

impl ChecksumVerifier {
    pub fn follow(&mut self, piece: &str) -> Result<(), Unreadable> {
        let mut records = piece.split('.');
        let mut check = match (&*self, records.next()) {
            (Self::Empty, _) if piece.is_empty() => return Ok(()),
            (Self::Empty, Some(VERSION)) => Check::default(),
            (Self::Empty, Some(transcript::VERSION)) => transcript::FIRST_CHECK,
            (Self::Checking(state), Some("")) => Check(*state),
            (Self::Empty, Some(version)) if version.strip_prefix("lw").is_some_and(|it| it.parse::<u8>().is_ok()) => {
                *self = Self::Unable;
                return Ok(());
            }
            (Self::Unable, _) => return Ok(()),
            _ => return Err(Unreadable::Damaged),
        };
        for record in records {
            check.verify(record).ok_or(Unreadable::Damaged)?;
        }
        *self = Self::Checking(check.0);
        Ok(())
    }
}

impl Trail {
    pub fn new(head: &Head) -> Self {
        let mut trail = Self { text: VERSION.into(), told: 0, check: Check::default() };
        trail.push(head);
        trail
    }

    pub fn record(&mut self, choice: usize, token: Token, delivered: usize, logprobs: Option<&Logprobs>) {
        self.push(&TokenRecord { choice, token, delivered, logprobs: logprobs.map(|it| (it.chosen, it.top.clone())) });
    }

    pub fn record_calls_given(&mut self, choice: usize) {
        self.record(CALLS_GIVEN + choice, 0, 0, None);
    }

    pub fn record_prompt_score(&mut self, choice: usize, logprobs: &Logprobs) {
        self.record(PROMPT_SCORE + choice, 0, logprobs.rank as usize, Some(logprobs));
    }

    fn push(&mut self, record: &impl Serialize) {
        self.check.append(record, &mut self.text);
    }

    /// What has been added since the last call.
    pub fn news(&mut self) -> &str {
        let from = self.told;
        self.told = self.text.len();
        &self.text[from..]
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }
}

impl<'a> Reader<'a> {
    pub fn open(text: &'a str) -> Result<(Head, Self), Unreadable> {
        Self::open_version(text, VERSION, Check::default())
    }

    fn open_version<H: DeserializeOwned>(text: &'a str, version: &str, check: Check) -> Result<(H, Self), Unreadable> {
        if text.len() > MAX_BYTES {
            return Err(Unreadable::TooLarge);
        }
        let mut records = text.split('.');
        if records.next() != Some(version) {
            let mut follower = ChecksumVerifier::default();
            let is_ours = follower.follow(text).is_ok() && matches!(follower, ChecksumVerifier::Checking(_));
            return Err(if is_ours { Unreadable::OtherEngine } else { Unreadable::Foreign });
        }
        let mut reader = Self { text, records, check };
        Ok((reader.record()?.ok_or(Unreadable::Damaged)?, reader))
    }

    pub fn entry(&mut self) -> Result<Option<TokenRecord>, Unreadable> {
        self.record()
    }

    fn record<T: DeserializeOwned>(&mut self) -> Result<Option<T>, Unreadable> {
        let read = |record| postcard::from_bytes(&self.check.verify(record)?).ok();
        self.records.next().map(read).map(|record| record.ok_or(Unreadable::Damaged)).transpose()
    }

    /// Call it once every entry has been read.
    pub fn into_trail(self) -> Trail {
        Trail { text: self.text.into(), told: self.text.len(), check: self.check }
    }
}

impl Check {
    fn append(&mut self, record: &impl Serialize, text: &mut String) {
        self.append_bytes(&postcard::to_stdvec(record).expect("records hold only plain data"), text);
    }

    fn append_bytes(&mut self, record: &[u8], text: &mut String) {
        text.push('.');
        BASE64.encode_string([record, &self.after(record)].concat(), text);
    }

    /// What a record of so many bytes adds to a string.
    fn text_len(record: usize) -> usize {
        1 + (4 * (record + 2)).div_ceil(3)
    }

    /// The record's content, if it is the next of this string.
    fn verify(&mut self, record: &str) -> Option<Vec<u8>> {
        let mut bytes = BASE64.decode(record).ok()?;
        let check = bytes.split_off(bytes.len().checked_sub(2)?);
        (self.after(&bytes) == check[..]).then_some(bytes)
    }

    fn after(&mut self, bytes: &[u8]) -> [u8; 2] {
        self.0 = bytes.iter().fold(self.0, |state, &byte| mix(state ^ u64::from(byte)));
        (self.0 as u16).to_le_bytes()
    }
}

pub fn digest(hasher: sha2::Sha256) -> Digest {
    *sha2::Digest::finalize(hasher).first_chunk().expect("it has 32 bytes")
}

pub fn digest_of(value: &impl Serialize) -> Digest {
    digest(sha2::Digest::new_with_prefix(postcard::to_stdvec(value).expect("it is plain data")))
}

#[cfg(test)]
mod tests;
