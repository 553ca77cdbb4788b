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
    for (name, arguments) in [("a", "{\"x\": {}"), ("a again", "}"), ("b", "{}")] {
        take(&mut translator, &chunk(call(0, Some(name), arguments), None), &mut changes).unwrap();
    }
    assert_eq!(changes, [open_call(0, "a"), delta("{\"x\": {}"), delta("}"), open_call(0, "b"), delta("{}")]);
}

#[test]
fn an_answer_that_cannot_be_told_whole_is_an_error() {
    let (mut translator, mut changes) = (Translator::default(), Vec::new());
    assert!(take(&mut translator, &chunk(call(0, None, "{"), None), &mut changes).is_err());
    take(&mut translator, &chunk(call(0, Some("a"), "{"), None), &mut changes).unwrap();
    take(&mut translator, &chunk(call(1, Some("b"), "{"), None), &mut changes).unwrap();
    assert!(take(&mut translator, &chunk(call(0, None, "}"), None), &mut changes).is_err());
    assert!(translator.end(&mut changes).is_err());
}
