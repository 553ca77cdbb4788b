use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};
use serde_json::json;

use super::{ToolFormat::*, *};
use crate::native::text::Signatures;

fn splitter(section: Section, tools: Option<ToolFormat>) -> Splitter {
    let kinds = json!({"properties": {"x": {"type": "integer"}, "text": {"type": "string"}, "some": {"$ref": "#/$defs/s"}},
        "$defs": {"s": {"anyOf": [{"enum": ["1"]}, {"type": ["null", "boolean", "array"]}]}}});
    let calling =
        |format| Calling { format, signatures: Signatures::of([("a", &kinds), ("b", &kinds)]), required: false };
    Splitter::new(section, ThinkFormat::Tags, tools.map(calling).map(Arc::new))
}

fn split(section: Section, tools: Option<ToolFormat>, pieces: &[&str]) -> Parts {
    read(splitter(section, tools), pieces, TextEnd::Own)
}

fn stream(format: ToolFormat, pieces: &[&str]) -> Parts {
    read(splitter(Section::Opening, Some(format)).streaming_calls(true), pieces, TextEnd::Own)
}

/// Joins the parts of each call, as a client does.
fn read(mut splitter: Splitter, pieces: &[&str], ending: TextEnd) -> Parts {
    let (mut parts, mut calls) = (Parts::default(), Vec::<CallPart>::new());
    for piece in pieces.iter().map(Some).chain([None]) {
        match piece {
            Some(piece) => splitter.push(piece, &mut parts),
            None => splitter.finish(ending, &mut parts),
        }
        for part in parts.calls.drain(..) {
            match part.name {
                Some(_) => calls.push(part),
                None => calls[part.index].arguments += &part.arguments,
            }
        }
    }
    Parts { calls, ..parts }
}

fn parts(reasoning: &str, content: &str, calls: &[(&str, &str)]) -> Parts {
    let call = |(index, &(name, arguments)): (usize, &(&str, &str))| CallPart {
        index,
        name: Some(name.into()),
        arguments: arguments.into(),
    };
    Parts { reasoning: reasoning.into(), content: content.into(), calls: calls.iter().enumerate().map(call).collect() }
}

#[test]
fn arguments_are_given_as_they_come_and_a_call_that_is_cut_stays_a_call() {
    for (format, start) in [(Hermes, "<tool_call>\n"), (Llama, ""), (Mistral, "[TOOL_CALLS] [")] {
        let text = format!(r#"{start}{{"name": "a", "arguments" : {{"x": "}}\""#);
        let (mut splitter, mut out) =
            (splitter(Section::Content, Some(format)).streaming_calls(true), Parts::default());
        splitter.push(&text, &mut out);
        let so_far = parts("", "", &[("a", r#"{"x": "}\""#)]);
        assert_eq!(out, so_far);
        assert_eq!(stream(format, &[&text]), so_far);
    }
}

#[test]
fn what_follows_a_broken_call_is_not_lost() {
    let text = "<tool_call>{\"name\": \"a\", \"arguments\": {x}}\n</tool_call>\nAnd so.";
    assert_eq!(stream(Hermes, &[text]), parts("", "And so.", &[("a", "{x}")]));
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

const TWO_CALLS: [(ToolFormat, &str); 8] = [
    (
        Hermes,
        "<tool_call>\n{\"name\": \"a\", \"arguments\": {\"x\": 1}}\n</tool_call>\n<tool_call>\n{\"name\": \"b\", \"arguments\": {}}\n</tool_call>",
    ),
    (Llama, r#"{"name": "a", "parameters": {"x": 1}}; {"name": "b", "parameters": {}}"#),
    (Mistral, r#"[TOOL_CALLS][{"name": "a", "arguments": {"x": 1}}, {"name": "b", "arguments": {}}]"#),
    (MistralArgs, r#"[TOOL_CALLS]a[ARGS]{"x": 1}[TOOL_CALLS]b[CALL_ID]abcdefghi[ARGS]{}"#),
    (Functionary, r#"<function=a>{"x": 1}</function><function=b>{}</function>"#),
    (
        Qwen3Coder,
        "<tool_call>\n<function=a>\n<parameter=x>\n1\n</parameter>\n</function>\n</tool_call>\n<tool_call>\n<function=b>\n</function>\n</tool_call>",
    ),
    (Qwen3Coder, "<function=a>\n<parameter=x>\n1\n</parameter>\n</function>\n</tool_call>\n<function=b>\n</function>"),
    (
        Qwen3Coder,
        "<tool_call>{\"name\": \"a\", \"arguments\": {\"x\": 1}}</tool_call><tool_call><function=b></function></tool_call>",
    ),
];

#[test]
fn a_call_that_is_cut_anywhere_is_the_same_whole_and_streamed_and_leaves_no_markup() {
    let whole = parts("", "", &[("a", r#"{"x": 1}"#), ("b", "{}")]);
    for (format, text) in TWO_CALLS {
        assert_eq!(split(Section::Content, Some(format), &[text]), whole, "{text}");
        assert_eq!(stream(format, &[text]), whole, "{text}");
        // Before that, it could still be any text.
        let opened = if format == Llama { r#"{"name": "a"#.len() } else { text.find(['>', ']', '=']).unwrap() + 1 };
        for text in (opened..=text.len()).map(|end| &text[..end]) {
            let cut = |streams| {
                read(splitter(Section::Content, Some(format)).streaming_calls(streams), &[text], TextEnd::Cut)
            };
            assert_eq!((cut(false).content.as_str(), cut(false)), ("", cut(true)), "{text}");
            for (call, whole) in cut(false).calls.iter().zip(&whole.calls) {
                assert!(
                    call.name == whole.name && (format == Qwen3Coder || whole.arguments.starts_with(&call.arguments))
                );
            }
        }
    }
}

#[test]
fn text_that_only_looks_like_a_call_stays_when_it_is_cut() {
    for (format, text) in [
        (Hermes, "See <tool_call> in the"),
        (Llama, r#"{"name": "Ada", "ag"#),
        (Functionary, "a <function= is"),
        (Hermes, "Use <tool_call> [a tag] to"),
        (Qwen3Coder, "Write <function=name> and"),
    ] {
        assert_eq!(read(splitter(Section::Content, Some(format)), &[text], TextEnd::Cut), parts("", text, &[]));
    }
}

#[test]
fn prose_between_calls_hides_neither() {
    for format in [Hermes, Mistral, MistralArgs, Functionary] {
        let [first, second] = ["a", "b"].map(|name| format.write(&name.into(), r#"{"x": 1}"#));
        let text = format!("{first}\nAnd also:\n{second}");
        let expected = |arguments| parts("", "And also:", &[("a", r#"{"x": 1}"#), ("b", arguments)]);
        assert_eq!(split(Section::Content, Some(format), &[&text]), expected(r#"{"x": 1}"#));
        assert_eq!(stream(format, &[&text]), expected(r#"{"x": 1}"#));
        let cut = &text[..text.rfind('1').unwrap()];
        assert_eq!(read(splitter(Section::Content, Some(format)), &[cut], TextEnd::Cut), expected(r#"{"x": "#));
    }
}

#[test]
fn a_value_whose_closing_tag_is_missing_ends_at_the_next_tag() {
    let text = "<tool_call>\n<function=a>\n<parameter=text>\nhi\n<parameter=x>\n2\n</function>\n</tool_call>\n\
        <tool_call>\n<function=b>\n<parameter=x>\n3\n</parameter>\n</function>\n</tool_call>";
    let expected = parts("", "", &[("a", r#"{"text": "hi", "x": 2}"#), ("b", r#"{"x": 3}"#)]);
    assert_eq!(split(Section::Content, Some(Qwen3Coder), &[text]), expected);
    assert_eq!(stream(Qwen3Coder, &[text]), expected);
}

#[test]
fn a_bare_value_gets_the_type_that_its_schema_gives() {
    for (key, value, json) in [
        ("text", "42", r#""42""#),
        ("text", " <b>{\"arguments\": {}}</b>\n", r#"" <b>{\"arguments\": {}}</b>\n""#),
        ("x", "42", "42"),
        ("x", "many", r#""many""#),
        ("some", "1", r#""1""#),
        ("some", "True", "true"),
        ("some", "None", "null"),
        ("some", "[1, 2]", "[1, 2]"),
        ("unknown", "{\"k\": 1}", r#"{"k": 1}"#),
    ] {
        let expected = parts("", "So.", &[("a", &format!("{{\"{key}\": {json}}}"))]);
        for closing in
            ["</parameter>\n</function>\n</tool_call>", "</function>\n</tool_call>", "</parameter>\n</tool_call>"]
        {
            let text = format!("So.\n<tool_call>\n<function=a>\n<parameter={key}>\n{value}\n{closing}");
            assert_eq!(split(Section::Content, Some(Qwen3Coder), &[&text]), expected, "{text}");
            assert_eq!(stream(Qwen3Coder, &[&text]), expected, "{text}");
        }
    }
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
    "<function=a>",
    "</function>",
    "<parameter=x>",
    "</parameter>",
    "a[ARGS]",
    "{}",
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
        tools in proptest::option::of(select(&ToolFormat::ALL[..])),
    ) {
        let text = pieces.concat();
        let whole = split(section, tools, &[&text]);
        prop_assert_eq!(&split(section, tools, &pieces), &whole);
        for ending in [TextEnd::Own, TextEnd::Cut] {
            let streamed = |pieces| read(splitter(section, tools).streaming_calls(true), pieces, ending);
            prop_assert_eq!(streamed(&pieces[..]), read(splitter(section, tools).streaming_calls(true), &[&text], ending));
        }
        if whole.calls.is_empty() && section != Section::Reasoning && !text.contains("<think>") {
            prop_assert_eq!(whole.content, text);
        }
    }

    #[test]
    fn whole_calls_are_the_same_when_streamed(
        calls in vec(select(&[
            r#"{"name": "a", "arguments": {"x": {"arguments": {}}}}"#,
            r#"{"type": "function", "name": "b", "parameters": {}}"#,
            r#"{"arguments": {"parameters": {}}, "name": "c"}"#,
            r#"{"name": "d", "arguments": "{}"}"#,
        ][..]), 1..4),
        size in 1..9_usize,
    ) {
        for (format, text) in [
            (Hermes, format!("So.<tool_call>{}</tool_call> Done.", calls.join("</tool_call>\n<tool_call>"))),
            (Llama, calls.join("; ")),
            (Mistral, format!("[TOOL_CALLS][{}]", calls.join(", "))),
        ] {
            let pieces: Vec<_> = text.as_bytes().chunks(size).map(|it| str::from_utf8(it).unwrap()).collect();
            let whole = split(Section::Opening, Some(format), &[&text]);
            prop_assert_eq!(whole.calls.len(), calls.len());
            prop_assert_eq!(stream(format, &pieces), whole);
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
            prop_assert_eq!(stream(format, &[&text]), parts("", "", &[("a", &arguments)]));
        }
    }
}
