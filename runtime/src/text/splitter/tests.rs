use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};
use serde_json::json;

use super::{ToolFormat::*, *};

fn split(section: Section, tools: Option<ToolFormat>, pieces: &[&str]) -> Parts {
    let (mut splitter, mut parts) = (Splitter::new(section, tools), Parts::default());
    pieces.iter().for_each(|piece| splitter.push(piece, &mut parts));
    splitter.finish(&mut parts);
    parts
}

fn parts(reasoning: &str, content: &str, calls: &[(&str, &str)]) -> Parts {
    let calls = calls.iter().map(|&(name, arguments)| ToolCall { name: name.into(), arguments: arguments.into() });
    Parts { reasoning: reasoning.into(), content: content.into(), calls: calls.collect() }
}

#[test]
fn each_family_is_read_in_its_own_format() {
    let two = [("a", r#"{"x": 1}"#), ("b", "{}")];
    let qwen = "<think>\nSo.\n</think>\n\nI will look.\n<tool_call>\n{\"name\": \"a\", \"arguments\": {\"x\": 1}}\n\
        </tool_call>\n<tool_call>\n{\"name\": \"b\"}\n</tool_call>";
    assert_eq!(split(Section::Opening, Some(Hermes), &[qwen]), parts("So.", "I will look.", &two));
    let llama = r#" {"name": "a", "parameters": {"x": 1}}; {"type": "function", "name": "b", "parameters": "{}"}"#;
    assert_eq!(split(Section::Content, Some(Llama), &[llama]), parts("", "", &two));
    let mistral = r#"[TOOL_CALLS] [{"name": "a", "arguments": {"x": 1}}, {"name": "b", "arguments": {}}]"#;
    assert_eq!(split(Section::Content, Some(Mistral), &[mistral]), parts("", "", &two));
}

#[test]
fn what_is_not_a_whole_call_stays_text() {
    for (format, text) in [
        (Hermes, "See <tool_call> in the docs. \n"),
        (Hermes, "<tool_call>\n{\"name\": \"a\", \"argum"),
        (Hermes, " a <tool_"),
        (Llama, r#"{"name": "Ada", "age": 36}"#),
        (Llama, r#"Like {"name": "a", "parameters": {}}"#),
        (Mistral, "[TOOL_CALLS] []"),
    ] {
        assert_eq!(split(Section::Opening, Some(format), &[text]), parts("", text, &[]));
    }
}

#[test]
fn reasoning_opens_an_answer_or_is_opened_by_the_prompt() {
    assert_eq!(split(Section::Reasoning, None, &["a < b\n</think>\n\nYes \n"]), parts("a < b", "Yes \n", &[]));
    assert_eq!(split(Section::Opening, None, &["<think>\ncut </th"]), parts("cut </th", "", &[]));
    assert_eq!(split(Section::Opening, None, &["A <think>b</think>"]), parts("", "A <think>b</think>", &[]));
}

const PIECES: &[&str] = &[
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    "<",
    "</",
    "[",
    "]",
    "{",
    "tool_call>",
    " ",
    "\n",
    "é",
    ";",
    r#"{"name": "a", "arguments": {}}"#,
];

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 3000, ..Default::default() })]

    #[test]
    fn pieces_give_what_the_whole_gives_and_text_with_no_marker_is_unchanged(
        pieces in vec(select(PIECES), 0..10),
        section in select(&[Section::Opening, Section::Reasoning, Section::Content][..]),
        tools in select(&[None, Some(Hermes), Some(Llama), Some(Mistral)][..]),
    ) {
        let text = pieces.concat();
        let whole = split(section, tools, &[&text]);
        prop_assert_eq!(&split(section, tools, &pieces), &whole);
        if whole.calls.is_empty() && section != Section::Reasoning && !text.contains("<think>") {
            prop_assert_eq!(whole.content, text);
        }
    }

    #[test]
    fn arguments_come_back_whatever_they_hold(pieces in vec(select(PIECES), 0..5), other in "\\PC*") {
        let arguments = json!({"text": pieces.concat() + &other}).to_string();
        let call = format!(r#"{{"name": "a", "arguments": {arguments}}}"#);
        for (format, text) in [
            (Hermes, format!("<tool_call>\n{call}\n</tool_call>")),
            (Llama, call.clone()),
            (Mistral, format!("[TOOL_CALLS][{call}]")),
        ] {
            prop_assert_eq!(split(Section::Opening, Some(format), &[&text]), parts("", "", &[("a", &arguments)]));
        }
    }
}
