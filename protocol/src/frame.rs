//! A frame is a big-endian `u32` length, then that many bytes of postcard.

use std::io::{self, Read};

use serde::{Serialize, de::DeserializeOwned};

/// Far above any real message; it keeps a corrupt length from becoming an allocation.
pub const MAX_LEN: usize = 64 << 20;
const HEADER: usize = size_of::<u32>();

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let mut frame = postcard::to_extend(message, vec![0; HEADER]).expect("messages hold only plain data");
    let length = (frame.len() - HEADER) as u32;
    frame[..HEADER].copy_from_slice(&length.to_be_bytes());
    frame
}

/// Decodes a frame's body, without its length.
pub fn decode<T: DeserializeOwned>(body: &[u8]) -> io::Result<T> {
    postcard::from_bytes(body).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

pub fn read<T: DeserializeOwned>(source: &mut impl Read) -> io::Result<T> {
    let mut header = [0; HEADER];
    source.read_exact(&mut header)?;
    let length = u32::from_be_bytes(header) as usize;
    if length > MAX_LEN {
        return Err(io::Error::new(io::ErrorKind::InvalidData, format!("a frame of {length} bytes is too long")));
    }
    let mut body = vec![0; length];
    source.read_exact(&mut body)?;
    decode(&body)
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::{FromWorker, Sampling, SeqId, Sequence, ToWorker};

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_frame_reads_back_whole_and_never_when_cut(tokens in vec(any::<u32>(), 0..50), seed: u64, cut: usize) {
            let sampling = Sampling { seed, ..Sampling::greedy(9) };
            let id = SeqId { lease: seed, choice: 1 };
            let message = ToWorker::Start(Sequence { id, prompt_len: tokens.len(), tokens, sampling, salt: 0, owner: 0, warm_up: false });
            let frame = encode(&message);
            prop_assert_eq!(read::<ToWorker>(&mut &frame[..]).unwrap(), message);
            prop_assert!(read::<ToWorker>(&mut &frame[..cut % frame.len()]).is_err());
        }

        #[test]
        fn noise_is_an_error_or_a_message_that_encodes_again(body in vec(any::<u8>(), 0..64)) {
            if let Ok(message) = decode::<FromWorker>(&body) {
                prop_assert!(read::<FromWorker>(&mut &encode(&message)[..]).is_ok());
            }
        }
    }

    #[test]
    fn a_huge_length_is_refused_before_it_is_allocated() {
        let error = read::<ToWorker>(&mut &[0xFF; 4][..]).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::InvalidData);
    }
}
