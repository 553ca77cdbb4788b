use std::sync::Arc;

use lastword_protocol::{Sampling, Token};
use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

use super::*;

/// What each token lets out, when token `i` spells `pieces[i]` and the last is the length limit.
fn run(pieces: &[&[u8]], stops: &[&str]) -> (Vec<String>, Option<Finish>) {
    run_from(Section::Content, pieces, stops)
}

fn run_from(section: Section, pieces: &[&[u8]], stops: &[&str]) -> (Vec<String>, Option<Finish>) {
    let mut answer = Answer::new(Arc::new(Rules {
        budget: None,
        prompt: Vec::new(),
        sampling: Sampling::greedy(pieces.len()),
        vocabulary: Arc::new(Vocabulary::of(pieces)),
        stops: stops.iter().map(|stop| StopString::new(stop.to_string())).collect(),
        keep_stop: false,
        keep_special: false,
        markers: Vec::new(),
        standalone: false,
        thought: Thought::new(section, ThinkFormat::Tags),
    }));
    let texts = (0..pieces.len() as Token).map_while(|token| answer.finish().is_none().then(|| answer.push(token)));
    (texts.collect(), answer.finish())
}

fn joined(pieces: &[&[u8]], stops: &[&str]) -> (String, &'static str) {
    let (texts, finish) = run(pieces, stops);
    (texts.concat(), finish.unwrap().name())
}

#[test]
fn a_stop_string_across_tokens_is_held_back_and_let_out_only_at_the_limit() {
    assert_eq!(joined(&[b"ST", b"O", b"P!"], &["STOP!"]), ("".into(), "stop"));
    assert_eq!(joined(&[b"ST", b"O"], &["STOP!"]), ("STO".into(), "length"));
    assert_eq!(joined(&[b" in", b" Lon", b"don"], &["Lond"]), (" in ".into(), "stop"));
    assert_eq!(run(&[b"e", b"asy"], &["end"]).0, ["", "easy"]);
}

#[test]
fn a_character_in_four_tokens_comes_out_once_and_half_of_one_is_replaced() {
    let bytes: Vec<&[u8]> = "🌊".as_bytes().chunks(1).collect();
    assert_eq!(run(&bytes, &[]).0, ["", "", "", "🌊"]);
    assert_eq!(run(&bytes[..2], &[]).0, ["", "\u{FFFD}"]);
}

#[test]
fn replacement_characters_and_stray_bytes_never_hold_text_back() {
    let pieces = [["\u{FFFD}".as_bytes(); 5000], [&[0x80][..]; 5000]].concat();
    assert_eq!(run(&pieces, &["never"]).0, ["\u{FFFD}"; 10_000]);
}

#[test]
fn a_stop_string_bounds_the_answer_and_not_the_reasoning_wherever_tokens_end() {
    for (section, text, stop, expected) in [
        (Section::Opening, "\n<think>a\n\nb<</think>\n\nc\n\nd", "\n\n", "\n<think>a\n\nb<</think>\n\nc"),
        (Section::Reasoning, "b</think> a b c", "b", "b</think> a "),
        (Section::Opening, " <thin b", "<", " "),
        (Section::Opening, " <th", "t", " <"),
        (Section::Reasoning, "a</think>", "</think>", "a</think>"),
    ] {
        for size in 1..=text.len() {
            let (texts, finish) = run_from(section, &text.as_bytes().chunks(size).collect::<Vec<_>>(), &[stop]);
            assert_eq!((texts.concat().as_str(), finish), (expected, Some(Finish::StopString(0))));
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..Default::default() })]

    #[test]
    fn the_text_is_the_whole_decode_up_to_the_first_stop_string_to_end(
        pieces in vec(vec(select(&b"ab\xC3\xA9\xF0\x9F\x8C\x8A"[..]), 0..4), 1..12),
        stops in vec("[abé\u{FFFD}]{1,4}", 0..3),
    ) {
        let whole = String::from_utf8_lossy(&pieces.concat()).into_owned();
        let first = stops.iter().filter_map(|stop| whole.find(stop).map(|at| (at + stop.len(), at))).min();
        let expected = first.map_or((whole.clone(), "length"), |(_, at)| (whole[..at].into(), "stop"));
        let (pieces, stops): (Vec<_>, Vec<_>) =
            (pieces.iter().map(Vec::as_slice).collect(), stops.iter().map(String::as_str).collect());
        prop_assert_eq!(joined(&pieces, &stops), expected);
    }
}
