//! The ids of a prompt, which come with a stream's first chunk. Only their digest and their number are kept.
//!
//! A coding agent's are as large as its request, so they are read in one pass, and never become a list.

use bytes::Bytes;
use memchr::{memchr, memmem};
use sha2::{Digest as _, Sha256};

use crate::base::resume::{self, Digest};

const MEMBER: &[u8] = br#""prompt_token_ids":["#;
/// For fewer bytes of ids than this, a JSON parser will do.
const FEW: usize = 256;
const EACH_BYTE: u64 = u64::from_le_bytes([1; 8]);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PromptIds {
    pub digest: Digest,
    pub count: u32,
}

impl PromptIds {
    pub fn of(ids: &[u32]) -> Self {
        Self { digest: resume::digest_of(&ids), count: ids.len() as u32 }
    }

    /// The chunk with an empty list in their place. `None` if there are few, or they are not written as vLLM writes them.
    pub fn cut_from(json: &[u8]) -> Option<(Self, Bytes)> {
        let start = memmem::find(json.get(..json.len().checked_sub(FEW)?)?, MEMBER)? + MEMBER.len();
        let end = start + memchr(b']', &json[start..]).filter(|length| *length >= FEW)?;
        Some((Self::read(&json[start..end])?, [&json[..start], &json[end..]].concat().into()))
    }

    /// The digest is that of postcard's form of the list: its length, and then each id in seven bits to a byte.
    fn read(text: &[u8]) -> Option<Self> {
        let count = memchr::memchr_iter(b',', text).count() + 1;
        let mut hasher = Sha256::new_with_prefix(postcard::to_stdvec(&count).ok()?);
        let (mut start, mut out, mut filled) = (0, [0; 4096], 0);
        // The lengths of ids are too mixed for the processor to guess, so nothing here branches on one.
        let blocks = text[..text.len().saturating_sub(8)].as_chunks::<64>().0;
        for (number, block) in blocks.iter().enumerate() {
            let mut ends = ends_in(block);
            while ends != 0 {
                let end = 64 * number + ends.trailing_zeros() as usize;
                let length = Some(end - start).filter(|length| (1..8).contains(length) && text[end] == b',')?;
                let digits = u64::from_le_bytes(*text[start..].first_chunk()?) ^ (EACH_BYTE * u64::from(b'0'));
                let (bytes, size) = varint(number_of(digits << (64 - 8 * length))?);
                *out[filled..].first_chunk_mut()? = bytes;
                (start, filled, ends) = (end + 1, filled + size, ends & (ends - 1));
            }
            if filled > out.len() - 2 * block.len() {
                hasher.update(&out[..std::mem::take(&mut filled)]);
            }
        }
        hasher.update(&out[..filled]);
        for id in str::from_utf8(&text[start..]).ok()?.split(',') {
            hasher.update(postcard::to_stdvec(&id.parse::<u32>().ok()?).ok()?);
        }
        Some(Self { digest: resume::digest(hasher), count: count as u32 })
    }
}

/// A bit for each byte that may be a comma. Every digit has the bit 0x10, and a comma does not.
fn ends_in(block: &[u8; 64]) -> u64 {
    let of_word =
        |word: &[u8; 8]| (!u64::from_le_bytes(*word) >> 4 & EACH_BYTE).wrapping_mul(0x0102_0408_1020_4080) >> 56;
    block.as_chunks().0.iter().rev().fold(0, |ends, word| ends << 8 | of_word(word))
}

/// Of eight decimal digits, the first in the lowest byte. Each step joins neighbours. `None` if a byte is above 9.
fn number_of(digits: u64) -> Option<u32> {
    ((digits.wrapping_add(EACH_BYTE * 0x76) | digits) & (EACH_BYTE * 0x80) == 0).then_some(())?;
    let pairs = (digits * 10 + (digits >> 8)) & 0x00FF_00FF_00FF_00FF;
    let fours = (pairs * 100 + (pairs >> 16)) & 0x0000_FFFF_0000_FFFF;
    Some((fours * 10_000 + (fours >> 32)) as u32)
}

/// For an id below 2^28, with how many of the bytes it takes.
fn varint(id: u32) -> ([u8; 4], usize) {
    let spread = (id & 0x7F) | (id << 1 & 0x7F00) | (id << 2 & 0x7F_0000) | (id << 3 & 0x7F00_0000);
    let last = (spread | 1).ilog2() / 8;
    ((spread | (0x80_8080 >> (24 - 8 * last))).to_le_bytes(), last as usize + 1)
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::Index};
    use serde_json::json;

    use super::*;

    fn ids() -> impl Strategy<Value = Vec<u32>> {
        vec((0..10_000_000u32, 0..24u32).prop_map(|(id, shift)| id >> shift), FEW..5000)
    }

    proptest! {
        #[test]
        fn one_pass_gives_the_digest_that_resume_strings_hold(ids in ids()) {
            let chunk = |ids: &[u32]| json!({"a": "\"prompt_token_ids\":[", "prompt_token_ids": ids, "b": [1]}).to_string();
            prop_assert_eq!(PromptIds::cut_from(chunk(&ids).as_bytes()), Some((PromptIds::of(&ids), chunk(&[]).into())));
        }

        #[test]
        fn anything_else_is_left_to_the_parser(ids in ids(), at: Index, other in "[-. \"/:e]|,,|12345678|é") {
            let mut text = json!(ids).to_string();
            text.insert_str(1 + at.index(text.len() - 100), &other);
            prop_assert_eq!(PromptIds::cut_from(format!("{{\"prompt_token_ids\":{text}}}").as_bytes()), None);
        }
    }
}
