//! Any answer, written in each API, reads back as what the engine said.

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use lastword_protocol::sse;
use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use super::{
    chat,
    messages::reply::Reply,
    responses::{
        events::Events,
        stored::{Id, Metadata},
    },
    translate::{Change, Translator},
};
use crate::{
    answer::{Answer, Chunk, Content, Failure, Frame, Shape, code},
    base::resume,
};

const TEXT: &str = "[ab \"\n\\\\é🌊]{0,3}x";

/// The reasoning, the text and each call's arguments, in the pieces that they come in.
#[derive(Clone, Debug)]
struct Script(Vec<String>, Vec<String>, Vec<Vec<String>>);

fn scripts() -> impl Strategy<Value = Script> {
    let arguments = (TEXT, 1..9usize).prop_map(|(text, size)| {
        let letters: Vec<char> = json!({"a": text}).to_string().chars().collect();
        letters.chunks(size).map(String::from_iter).collect()
    });
    (vec(TEXT, 0..4), vec(TEXT, 0..4), vec(arguments, 0..3)).prop_map(|(a, b, c)| Script(a, b, c))
}

impl Script {
    /// Another process takes the answer over at that chunk, with nothing but the changes so far.
    fn changes(&self, takeover: Index) -> Vec<Change> {
        let mut deltas: Vec<_> = self.0.iter().map(|text| json!({"reasoning": text})).collect();
        deltas.extend(self.1.iter().map(|text| json!({"content": text})));
        for (index, pieces) in self.2.iter().enumerate() {
            deltas.push(json!({"tool_calls": [{"index": index, "id": index.to_string(), "function": {"name": "f"}}]}));
            deltas.extend(
                pieces.iter().map(|it| json!({"tool_calls": [{"index": index, "function": {"arguments": it}}]})),
            );
        }
        let choices = deltas.into_iter().map(|delta| json!({"delta": delta})).chain([json!({"finish_reason": "stop"})]);
        let (choices, mut translator, mut changes) = (Vec::from_iter(choices), Translator::default(), Vec::new());
        for (at, choice) in choices.iter().enumerate() {
            if at == takeover.index(choices.len()) {
                translator = Translator::default();
                changes.iter().for_each(|change| translator.note(change));
            }
            translator
                .take(Content::deserialize(json!({"model": "m", "choices": [choice]})).unwrap(), &mut changes)
                .unwrap();
        }
        translator.end(&mut changes).map(|()| changes).unwrap()
    }

    fn items(&self) -> Vec<String> {
        [&self.0, &self.1]
            .into_iter()
            .chain(&self.2)
            .filter(|it| !it.is_empty())
            .map(|pieces| pieces.concat())
            .collect()
    }
}

fn read(bytes: &[u8]) -> Vec<sse::Event> {
    let mut reader = sse::Reader::default();
    reader.push(bytes);
    let events = std::iter::from_fn(|| reader.next_event()).collect();
    assert_eq!(reader.buffered(), 0);
    events
}

fn read_json(bytes: &[u8]) -> Vec<Value> {
    read(bytes).iter().map(|event| serde_json::from_slice(&event.get("data").unwrap()).unwrap()).collect()
}

fn first_text(value: &Value, pointers: &[&str]) -> String {
    let found = pointers.iter().find_map(|pointer| value.pointer(pointer)).unwrap();
    found.as_str().map_or_else(|| found.to_string(), String::from)
}

fn response_events(changes: &[Change], first_wanted: u64) -> Vec<Value> {
    let fields = RawValue::from_string(r#"{"object":"response"}"#.into()).unwrap();
    let mut events =
        Events::new(Metadata { id: Id(1), model: "m".into(), fields, style: Default::default() }, first_wanted);
    changes.iter().for_each(|change| events.apply(change.clone()));
    read_json(&events.take())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 300, ..Default::default() })]

    #[test]
    fn each_chunk_of_a_chat_is_one_event_with_its_piece_of_the_resume_string(
        chunks in vec(("[a-z.]{0,4}", proptest::option::of((TEXT, prop_oneof![Just(1usize), 4000..20_000usize]))), 0..6),
        (wants_resume, fails) in any::<(bool, bool)>(),
    ) {
        let chunks: Vec<_> = chunks.into_iter().map(|(resume, it)| (resume, it.map(|(text, n)| Bytes::from(text.repeat(n))))).collect();
        let frames = chunks.clone().into_iter().map(|(resume, json)| Frame::Chunk { resume, chunk: json.map(Chunk::Json) });
        let end = Frame::End(if fails { Err(Failure::new(code::NO_POD, "none").into()) } else { Ok(()) });
        let events = chat::events(Answer::new(Shape::Events, stream::iter(frames.chain([end]))), wants_resume);
        let mut events = read(&actix::System::new().block_on(events.collect::<Vec<_>>()).concat());

        let last = events.pop().unwrap();
        prop_assert_eq!(last.get("data").unwrap() == "[DONE]", !fails);
        prop_assert_eq!(last.get(resume::STATUS_FIELD), (fails && wants_resume).then(|| "503".into()));
        let shown = |resume: String| Some(Bytes::from(resume)).filter(|it| wants_resume && !it.is_empty());
        let wanted = chunks.into_iter().map(|(resume, json)| (shown(resume), json)).filter(|it| *it != (None, None));
        prop_assert!(events.iter().map(|event| (event.get(resume::FIELD), event.get("data"))).eq(wanted));
    }

    #[test]
    fn a_message_has_the_same_blocks_whole_and_streamed(script in scripts(), takeover in any::<Index>()) {
        let (changes, mut reply, mut out) = (script.changes(takeover), Reply::new("m".into(), true), Vec::new());
        changes.iter().for_each(|change| reply.write(change.clone(), None, &mut out));
        let (events, mut blocks, mut is_open) = (read_json(&out), Vec::<String>::new(), false);
        prop_assert_eq!([&events[0]["type"], &events[events.len() - 1]["type"]], ["message_start", "message_stop"]);
        for event in events.iter().filter(|event| event.get("index").is_some()) {
            prop_assert_eq!(is_open, event["type"] != "content_block_start");
            if !is_open {
                blocks.push(String::new());
            } else if event["type"] == "content_block_delta" && event["delta"]["type"] != "signature_delta" {
                *blocks.last_mut().unwrap() += &first_text(&event["delta"], &["/thinking", "/text", "/partial_json"]);
            }
            prop_assert_eq!(&event["index"], blocks.len() - 1);
            is_open = event["type"] != "content_block_stop";
        }
        prop_assert_eq!((blocks, is_open), (script.items(), false));

        let whole = Reply::new("m".into(), true).whole(changes).unwrap();
        let blocks = whole["content"].as_array().unwrap().iter().map(|it| first_text(it, &["/thinking", "/text", "/input"]));
        prop_assert_eq!(Vec::from_iter(blocks), script.items());
        prop_assert_eq!(&whole["stop_reason"], if script.2.is_empty() { "end_turn" } else { "tool_use" });
    }

    #[test]
    fn a_response_has_the_same_events_from_any_number_and_after_any_takeover(
        script in scripts(),
        [takeover, other_takeover, start] in any::<[Index; 3]>(),
    ) {
        let events = response_events(&script.changes(takeover), 0);
        prop_assert!(events.iter().enumerate().all(|(at, event)| event["sequence_number"] == at));
        let start = start.index(events.len());
        prop_assert_eq!(&response_events(&script.changes(other_takeover), start as u64)[..], &events[start..]);

        let mut streamed = vec![String::new(); script.items().len()];
        for event in events.iter().filter(|event| event["delta"].is_string()) {
            streamed[event["output_index"].as_u64().unwrap() as usize] += event["delta"].as_str().unwrap();
        }
        prop_assert_eq!(streamed, script.items());
        let output = events[events.len() - 1]["response"]["output"].as_array().unwrap();
        let items = output.iter().map(|item| first_text(item, &["/content/0/text", "/arguments"]));
        // An answer with nothing in it still has a message.
        let wanted = Some(script.items()).filter(|items| !items.is_empty()).unwrap_or(vec![String::new()]);
        prop_assert_eq!(Vec::from_iter(items), wanted);
    }
}
