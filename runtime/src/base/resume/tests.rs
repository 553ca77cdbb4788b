use proptest::{collection::vec, option, prelude::*, sample::Index, test_runner::RngSeed};

use super::*;

const HEAD: Head = Head { model: [1; 12], request: [2; 12], seed: u64::MAX, id: 3, created: 4, utc_offset: -3600 };

fn write(entries: &[TokenRecord]) -> Trail {
    let mut trail = Trail::new(&HEAD);
    entries.iter().for_each(|entry| trail.push(entry));
    trail
}

fn read(text: &str) -> Result<(Head, Vec<TokenRecord>), Unreadable> {
    let (head, mut reader) = Reader::open(text)?;
    Ok((head, std::iter::from_fn(|| reader.entry().transpose()).collect::<Result<_, _>>()?))
}

fn entries() -> impl Strategy<Value = Vec<TokenRecord>> {
    let logprobs = option::of((-30f32..0.0, vec((any::<Token>(), -30f32..0.0), 0..3)));
    let entry = (0..128usize, any::<Token>(), 0..2000usize, logprobs);
    vec(entry.prop_map(|(choice, token, delivered, logprobs)| TokenRecord { choice, token, delivered, logprobs }), 0..8)
}

#[test]
fn a_field_that_a_later_release_appends_is_passed_over() {
    let entry = TokenRecord { choice: 0, token: 5, delivered: 2, logprobs: None };
    let mut trail = Trail::new(&HEAD);
    trail.push(&(&entry, "more"));
    assert_eq!(read(trail.as_str()), Ok((HEAD, vec![entry])));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 1000, ..Default::default() })]

    #[test]
    fn a_string_that_is_read_and_added_to_equals_one_written_at_once(first in entries(), rest in entries()) {
        let begun = write(&first);
        let (_, mut reader) = Reader::open(begun.as_str()).unwrap();
        while reader.entry().unwrap().is_some() {}
        let mut trail = reader.into_trail();
        rest.iter().for_each(|entry| trail.push(entry));
        let joined = begun.as_str().to_owned() + trail.news();
        prop_assert_eq!(read(&joined), Ok((HEAD, [first, rest].concat())));
    }

    #[test]
    fn a_changed_or_missing_character_is_noticed(entries in entries(), at: Index, other in "[-_.A-Za-z0-9é ]?") {
        let whole = write(&entries).text;
        let mut damaged = whole.clone();
        damaged.replace_range(at.index(whole.len())..=at.index(whole.len()), &other);
        prop_assert_eq!(read(&damaged).is_ok(), damaged == whole);
    }

    #[test]
    fn any_bytes_under_a_right_check_are_read_or_refused(bytes: [u8; 32]) {
        let mut trail = Trail::new(&HEAD);
        trail.push(&bytes);
        prop_assert!(matches!(read(trail.as_str()), Ok(_) | Err(Unreadable::Damaged)));
    }
}
