use serde::Deserialize;
use serde_json::json;

use super::*;

fn chunk(delta: Value, finish: Option<&str>) -> Value {
    json!({"choices": [{"delta": delta, "finish_reason": finish}]})
}

fn take(translator: &mut Translator, chunk: &Value, out: &mut Vec<Change>) -> Result<(), Failure> {
    translator.take(Content::deserialize(chunk).unwrap(), out)
}

fn call(index: usize, name: Option<&str>, arguments: &str) -> Value {
    json!({"tool_calls": [{"index": index, "id": name, "function": {"name": name, "arguments": arguments}}]})
}

fn open_call(index: usize, name: &str) -> Change {
    Change::Open(Item::Call { index, id: name.into(), name: name.into() })
}

fn delta(text: &str) -> Change {
    Change::Delta(text.into())
}

#[test]
fn items_open_in_turn_and_the_same_changes_come_after_a_takeover_at_any_chunk() {
    let chunks = [
        chunk(json!({"role": "assistant", "content": ""}), None),
        chunk(json!({"reasoning": "So", "reasoning_content": "So"}), None),
        chunk(json!({"reasoning_content": ".", "content": "I look."}), None),
        chunk(call(0, Some("a"), ""), None),
        chunk(call(0, None, "{"), None),
        // An engine that repeats the name, and gives the gap as text.
        chunk(call(0, Some("a"), "}"), None),
        chunk(json!({"content": "\n"}), None),
        chunk(call(1, Some("b"), ""), None),
        chunk(json!({}), Some("tool_calls")),
    ];
    let wanted = [
        Change::Open(Item::Reasoning),
        delta("So"),
        delta("."),
        Change::Open(Item::Text),
        delta("I look."),
        open_call(0, "a"),
        delta("{"),
        delta("}"),
        open_call(1, "b"),
        delta("{}"),
        Change::Finish(Finish::Stop),
        Change::End(None),
    ];
    for cut in 0..=chunks.len() {
        let (mut first, mut second, mut changes) = (Translator::default(), Translator::default(), Vec::new());
        chunks[..cut].iter().for_each(|chunk| take(&mut first, chunk, &mut changes).unwrap());
        changes.iter().for_each(|change| second.note(change));
        chunks[cut..].iter().for_each(|chunk| take(&mut second, chunk, &mut changes).unwrap());
        second.end(&mut changes).unwrap();
        assert_eq!(changes, wanted);
    }
}

#[test]
fn calls_that_share_an_index_stay_apart() {
    let (mut translator, mut changes) = (Translator::default(), Vec::new());
    for (name, arguments) in [("a", "{\"x\": {}"), ("a", "}"), ("b", "{}")] {
        take(&mut translator, &chunk(call(0, Some(name), arguments), None), &mut changes).unwrap();
    }
    assert_eq!(changes, [open_call(0, "a"), delta("{\"x\": {}"), delta("}"), open_call(0, "b"), delta("{}")]);
}

/// A part's index, id, name and arguments. With no index, it is text.
type Part = (Option<usize>, &'static str, &'static str, &'static str);

/// Each item's name and text, after a takeover from the last point that was stored before chunk `cut`.
fn items(parts: &[Part], cut: usize) -> Result<Vec<(String, String)>, Failure> {
    let part = |&(index, id, name, text): &Part| match index {
        Some(_) => json!({"tool_calls": [{"index": index, "id": id, "function": {"name": name, "arguments": text}}]}),
        None => json!({"content": text}),
    };
    let chunks: Vec<_> =
        parts.iter().map(|it| chunk(part(it), Some(""))).chain([chunk(json!({}), Some("stop"))]).collect();
    let (mut first, mut second, mut changes, mut stored) =
        (Translator::default(), Translator::default(), Vec::new(), 0);
    for (at, chunk) in chunks[..cut].iter().enumerate() {
        take(&mut first, chunk, &mut changes)?;
        stored = if first.is_holding() { stored } else { at + 1 };
    }
    changes.iter().for_each(|change| second.note(change));
    chunks[stored..].iter().try_for_each(|chunk| take(&mut second, chunk, &mut changes))?;
    second.end(&mut changes)?;
    let mut items = Vec::<(String, String)>::new();
    for change in changes {
        match change {
            Change::Open(Item::Call { name, .. }) => items.push((name, String::new())),
            Change::Open(_) => items.push(Default::default()),
            Change::Delta(text) => items.last_mut().unwrap().1 += &text,
            _ => {}
        }
    }
    Ok(items)
}

#[test]
fn every_way_of_sending_two_calls_gives_the_same_two() {
    let (first, second, a, b) = (Some(0), Some(1), r#"{"x":"}\""}"#, r#"{"y":[]}"#);
    let (both, twice) = (vec![("a", a), ("b", b)], vec![("a", a), ("a", b)]);
    let shapes: [(&[Part], _); 12] = [
        (&[(first, "1", "a", &a[..7]), (first, "2", "b", b), (first, "1", "", &a[7..])], &both),
        (&[(first, "1", "a", ""), (first, "2", "a", ""), (first, "1", "", a), (first, "2", "", b)], &twice),
        (&[(first, "1", "a", ""), (first, "2", "a", "")], &vec![("a", "{}"); 2]),
        (&[(first, "1", "a", ""), (second, "2", "b", ""), (first, "", "", a), (second, "", "", b)], &both),
        (&[(first, "1", "a", &a[..10]), (second, "2", "b", b), (first, "", "", &a[10..])], &both),
        (&[(first, "1", "a", ""), (first, "2", "b", ""), (first, "1", "", a), (first, "2", "", b)], &both),
        (&[(first, "", "a", a), (first, "", "b", b)], &both),
        (&[(first, "1", "a", a), (second, "1", "b", b), (first, "", "", "\n")], &both),
        (
            &[(first, "1", "a", &a[..7]), (first, "2", "a", &a[7..]), (second, "3", "b", b), (second, "", "b", "")],
            &both,
        ),
        (&[(first, "", "a", a), (first, "", "a", b)], &twice),
        (&[(first, "", "a", a), (first, "", "a", ""), (first, "", "", b)], &twice),
        (&[(first, "1", "a", &a[..7]), (None, "", "", "."), (first, "", "", &a[7..])], &vec![("a", a), ("", ".")]),
    ];
    for (parts, wanted) in shapes {
        for cut in 0..=parts.len() {
            let found = items(parts, cut).ok().unwrap();
            let found: Vec<_> = found.iter().map(|(name, text)| (&**name, &**text)).collect();
            assert_eq!(&found, wanted, "{parts:?} at {cut}");
        }
    }
}

#[test]
fn an_answer_that_cannot_be_told_whole_is_an_error() {
    let (first, second) = (Some(0), Some(1));
    assert!(items(&[(first, "", "", "{")], 0).is_err());
    assert!(items(&[(first, "", "get_", ""), (first, "", "time", "{}")], 0).is_err());
    assert!(items(&[(first, "1", "a", "{}"), (second, "2", "b", "{"), (first, "", "", "}")], 0).is_err());
    assert!(items(&[(first, "1", "a", "{}"); 2], 0).is_err());
    assert!(Translator::default().end(&mut Vec::new()).is_err());
}
