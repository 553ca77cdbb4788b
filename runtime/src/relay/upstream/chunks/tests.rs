//! An answer is cut at any event and replayed, by an engine that groups its tokens otherwise or says something else.

use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};

use super::*;
use crate::{answer::Content, base::resume::ChecksumVerifier};

/// The text of each token, for the reasoning, the content and a call's arguments.
type Script = [Vec<String>; 3];

#[derive(Default)]
struct Client {
    resume: String,
    verifier: ChecksumVerifier,
    chunks: Vec<Chunk>,
    reads_each_in_full: bool,
    skimmed: usize,
}

#[derive(Debug, PartialEq)]
enum End {
    Cut,
    Done,
    Diverged,
    Garbled,
}

fn scripts() -> impl Strategy<Value = Script> {
    let tokens = |least| vec("[ab \"\n\\\\é🌊]{1,3}", least..6);
    (tokens(0), tokens(1), tokens(0)).prop_map(Script::from)
}

/// How many tokens go into each chunk, in turn.
fn groupings() -> impl Strategy<Value = Vec<usize>> {
    vec(1..4usize, 1..4)
}

/// The data of each event of a whole stream. Each run has ids of its own for the response and the call.
fn stream(run: &str, script: &Script, grouping: &[usize], has_ids: bool) -> Vec<String> {
    let chunk = |delta: Value, tokens: &[String], finish_reason: Option<&str>| {
        let ids =
            has_ids.then(|| Vec::from_iter(tokens.iter().map(|it| it.chars().fold(0, |id, it| id * 7 + it as u32))));
        let choice = json!({"index": 0, "delta": delta, "token_ids": ids, "finish_reason": finish_reason});
        json!({"id": run, "model": "m", "choices": [choice]}).to_string()
    };
    let (mut events, mut sizes) = (vec![chunk(json!({"role": "assistant"}), &[], None)], grouping.iter().cycle());
    for (part, mut tokens) in script.iter().map(Vec::as_slice).enumerate() {
        if part == 2 && !tokens.is_empty() {
            events.push(chunk(json!({"tool_calls": [{"index": 0, "id": run, "function": {"name": "f"}}]}), &[], None));
        }
        while let Some(group) = tokens.split_off(..tokens.len().min(*sizes.next().unwrap())).filter(|it| !it.is_empty())
        {
            let call = json!([{"index": 0, "function": {"arguments": group.concat()}}]);
            let deltas =
                [json!({"reasoning": group.concat()}), json!({"content": group.concat()}), json!({"tool_calls": call})];
            events.push(chunk(deltas[part].clone(), group, None));
        }
    }
    let usage = json!({"id": run, "choices": [], "usage": {"completion_tokens": script.concat().len()}});
    [events, vec![chunk(json!({}), &[], Some("stop")), usage.to_string(), "[DONE]".into()]].concat()
}

impl Client {
    /// As a relay does: from the resume string alone, and with the tail only at the end.
    fn read(&mut self, events: &[String], options: Options, looks_ahead: bool) -> End {
        let had = if self.resume.is_empty() { Transcript::default() } else { Transcript::read(&self.resume).unwrap() };
        let mut chunks = Chunks::new(had, options);
        chunks = if looks_ahead { chunks.looking_ahead() } else { chunks };
        let (mut reader, mut tail) = (sse::Reader::default(), Vec::new());
        for data in events {
            let (event, mut increments) = (format!("data: {data}\n\n"), Vec::new());
            let skimmed = if self.reads_each_in_full { 0 } else { chunks.skim(event.as_bytes(), &mut increments) };
            self.skimmed += increments.len();
            reader.push(&event.as_bytes()[skimmed..]);
            let decoded = reader.next_event().map_or(Ok(Decoded::Nothing), |it| chunks.decode(it, &mut increments));
            for increment in increments {
                if let Piece::Records(Records { origin, entries, .. }) = &increment.resume {
                    self.resume += &self.verifier.write(origin.as_deref(), entries, Digest::default);
                }
                self.chunks.extend(increment.chunk);
            }
            match decoded {
                Ok(Decoded::Tail(increment)) => tail.extend(increment.chunk),
                Ok(Decoded::Done) => {
                    self.chunks.extend(tail);
                    return End::Done;
                }
                Ok(Decoded::Failed(..)) => return End::Diverged,
                Ok(_) => {}
                Err(_) => return End::Garbled,
            }
        }
        End::Cut
    }

    /// The three texts, then the calls' ids and names, the finish reasons, and the counts of output tokens.
    fn said(self) -> [String; 6] {
        let mut said = <[String; 6]>::default();
        for Content { choices, usage, .. } in self.chunks.into_iter().map(|chunk| chunk.into_content().unwrap()) {
            said[5].extend(usage.and_then(|usage| usage.output).map(|count| count.to_string()));
            for choice in choices.into_iter().flatten() {
                let delta = choice.delta.unwrap();
                said[0].extend(delta.reasoning);
                said[1].extend(delta.content);
                said[4].extend(choice.finish_reason);
                for (id, function) in delta.tool_calls.into_iter().flatten().map(|it| (it.id, it.function.unwrap())) {
                    said[2].extend(function.arguments);
                    said[3].extend([id, function.name].into_iter().flatten());
                }
            }
        }
        said
    }
}

#[test]
fn a_leg_that_says_done_with_only_empty_finish_reasons_is_not_whole() {
    let mut chunks = Chunks::for_leg(Transcript::default(), Options::default(), Leg::default());
    let chunk = json!({"id": "a", "choices": [{"index": 0, "delta": {"content": "a"}, "finish_reason": ""}]});
    let (mut reader, mut tokens) = (sse::Reader::default(), Vec::new());
    reader.push(format!("data: {chunk}\n\ndata: [DONE]\n\n").as_bytes());
    assert!(matches!(chunks.decode(reader.next_event().unwrap(), &mut tokens), Ok(Decoded::Nothing)));
    assert!(chunks.take_transcript(&mut tokens).is_none());
    assert!(chunks.decode(reader.next_event().unwrap(), &mut tokens).is_err());
}

#[test]
fn all_but_the_first_two_chunks_of_each_part_are_skimmed() {
    let (script, mut client) = ([(); 3].map(|()| vec![String::from("é\"\n"); 20]), Client::default());
    assert_eq!(client.read(&stream("a", &script, &[1, 2], true), Options::default(), false), End::Done);
    assert!(client.skimmed >= 3 * 12, "only {} of 3 times 14", client.skimmed);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 1000, ..Default::default() })]

    #[test]
    fn replays_give_each_part_of_the_answer_exactly_once(
        script in scripts(),
        cut_runs in vec((groupings(), any::<Index>(), any::<bool>()), 0..3),
        (grouping, has_ids) in (groupings(), any::<bool>()),
        (is_typed, hides_ids, looks_ahead) in any::<(bool, bool, bool)>(),
    ) {
        let (options, mut client) = (Options { is_typed, hides_ids, ..Options::default() }, Client::default());
        for (grouping, cut, has_ids) in cut_runs {
            let events = stream("a", &script, &grouping, has_ids);
            prop_assert_eq!(client.read(&events[..cut.index(events.len())], options, looks_ahead), End::Cut);
        }
        prop_assert_eq!(client.read(&stream("b", &script, &grouping, has_ids), options, looks_ahead), End::Done);
        if !is_typed {
            let id = |chunk: &Chunk| if let Chunk::Json(json) = chunk { json[..10].to_vec() } else { unreachable!() };
            prop_assert!(client.chunks.iter().all(|chunk| id(chunk) == id(&client.chunks[0])));
        }
        let [reasoning, content, arguments, call, finish, count] = client.said();
        prop_assert_eq!([reasoning, content, arguments], script.clone().map(|tokens| tokens.concat()));
        let calls: &[&str] = if script[2].is_empty() { &[""] } else { &["af", "bf"] };
        prop_assert!(calls.contains(&call.as_str()));
        prop_assert_eq!((finish.as_str(), count), ("stop", script.concat().len().to_string()));
    }

    #[test]
    fn skimming_gives_what_reading_in_full_gives_even_of_a_damaged_stream(
        (script, grouping, has_ids, hides_ids) in (scripts(), groupings(), any::<bool>(), any::<bool>()),
        (cut, damaged, at, other) in (any::<Index>(), any::<Index>(), any::<Index>(), "[\"\\\\,:1 \n\\]}]?"),
    ) {
        let (first, mut second) = (stream("a", &script, &grouping, has_ids), stream("b", &script, &[1], has_ids));
        let event = damaged.get_mut(&mut second);
        event.insert_str(event.floor_char_boundary(at.index(event.len())), &other);
        let [skimming, in_full] = [false, true].map(|reads_each_in_full| {
            let (mut client, options) = (Client { reads_each_in_full, ..Client::default() }, Options { hides_ids, ..Options::default() });
            client.read(&first[..cut.index(first.len())], options, false);
            (client.read(&second, options, false), client.resume, Vec::from_iter(client.chunks.into_iter().map(Chunk::into_json)))
        });
        prop_assert_eq!(skimming, in_full);
    }

    #[test]
    fn a_replay_of_another_answer_is_never_spliced_on(
        (first, mut second) in (scripts(), scripts()),
        (shared, cut) in any::<(Index, Index)>(),
        groupings in [groupings(), groupings()],
        has_ids in any::<bool>(),
    ) {
        // They share a start, or nearly every case would differ at its first token.
        let mut shared = shared.index(first.concat().len() + 1);
        for (own, others) in second.iter_mut().zip(&first) {
            if shared > others.len() {
                own.clone_from(others);
            } else {
                own.splice(..0, others[..shared].iter().cloned());
            }
            shared = shared.saturating_sub(others.len());
        }
        let (events, mut client) = (stream("a", &first, &groupings[0], has_ids), Client::default());
        client.read(&events[..cut.index(events.len())], Options::default(), false);
        let end = client.read(&stream("b", &second, &groupings[1], has_ids), Options::default(), false);
        let said = client.said();
        let is_start_of = |script: &Script| script.iter().zip(&said).all(|(tokens, text)| tokens.concat().starts_with(text));
        if end == End::Done {
            prop_assert_eq!(&said[..3], second.map(|tokens| tokens.concat()));
        } else {
            prop_assert_eq!(end, End::Diverged);
            prop_assert!(said[4].is_empty() && (is_start_of(&first) || is_start_of(&second)));
        }
    }

    #[test]
    fn a_stream_that_says_done_before_its_finish_reason_is_not_whole(
        (script, grouping, cut, looks_ahead) in (scripts(), groupings(), any::<Index>(), any::<bool>()),
    ) {
        let mut events = stream("a", &script, &grouping, true);
        let finish = events.len() - 3;
        events.drain(cut.index(finish + 1)..=finish);
        prop_assert_eq!(Client::default().read(&events, Options::default(), looks_ahead), End::Garbled);
    }
}
