use regex::Regex;
use serde_json::{Value, json};

use super::{Format, Grammar, Pattern};

/// Whether the format allows the text. A part that is left to the engine is judged by our own walk.
fn allows(format: &Format, text: &str) -> bool {
    let splits = || (0..=text.len()).filter(|at| text.is_char_boundary(*at)).map(|at| text.split_at(at));
    match format {
        Format::ConstString { value } => text == value,
        Format::Regex { pattern } => Regex::new(&format!("^(?:{pattern})$")).unwrap().is_match(text),
        Format::JsonSchema { json_schema } => {
            text.trim() == text
                && serde_json::from_str::<Value>(text).is_ok()
                && Grammar::schema(json_schema).accepts(text, true)
        }
        Format::Or { elements } => elements.iter().any(|it| allows(it, text)),
        Format::Optional { content } => text.is_empty() || allows(content, text),
        Format::Sequence { elements } => {
            let rest = Format::sequence(elements[1..].to_vec());
            splits().any(|(head, tail)| allows(&elements[0], head) && allows(&rest, tail))
        }
        Format::Repeat { min, .. } if text.is_empty() => *min == 0,
        Format::Repeat { min, max, content } => {
            let rest = content.clone().repeat(min.saturating_sub(1), u64::try_from(max - 1).ok());
            splits().skip(1).any(|(head, tail)| allows(content, head) && allows(&rest, tail))
        }
        Format::Token { .. } | Format::AnyTokens => unreachable!("no remainder has them"),
    }
}

/// At every cut the rest of a good text is allowed, and the rest of a bad one is not.
fn check(grammar: &Grammar, good: &[&str], bad: &[&str]) {
    for (texts, expected) in [(good, true), (bad, false)] {
        for text in texts {
            assert_eq!(grammar.accepts(text, true), expected, "{text}");
            for (at, _) in text.char_indices().chain([(text.len(), ' ')]) {
                let rest = grammar.after(&text[..at]);
                assert_eq!(
                    rest.as_ref().is_some_and(|it| allows(it, &text[at..])),
                    expected,
                    "{}|{}",
                    &text[..at],
                    &text[at..]
                );
            }
        }
    }
}

#[test]
fn an_object_keeps_its_required_members_and_their_types() {
    let properties = json!({"a": {"type": "string"}, "ab": {"type": "boolean"}, "c": {"enum": [1, 12, "x"]}});
    check(
        &Grammar::schema(
            &json!({"type": "object", "properties": properties, "required": ["c"], "additionalProperties": false}),
        ),
        &[r#"{"a":"é\u00e9\"","c":12}"#, r#"{ "ab": true, "c": 1 }"#, r#"{"c":"x"}"#],
        &[r#"{"a":"b"}"#, r#"{"c":2}"#, r#"{"a":1,"c":1}"#, r#"{"c":1,"d":1}"#, r#"{"c":1,}"#, "{}", r#"{"c":1}x"#],
    );
}

#[test]
fn lengths_and_bounds_count_what_has_come() {
    let item = json!({"type": "integer", "minimum": -5, "maximum": 120});
    check(
        &Grammar::schema(&json!({"type": "array", "items": item, "minItems": 2, "maxItems": 3})),
        &["[120,-5]", "[0, 7, 99]"],
        &["[1]", "[1,2,3,4]", "[121,1]", "[1,-6]", "[1.5,1]", "[01,1]"],
    );
    check(
        &Grammar::schema(&json!({"type": "number", "minimum": 0, "exclusiveMaximum": 1.5})),
        &["0.85", "1.499", "1"],
        &["1.5", "2", "-1"],
    );
    check(
        &Grammar::schema(&json!({"type": "string", "minLength": 2, "maxLength": 3})),
        &[r#""a\n""#, r#""abc""#],
        &[r#""a""#, r#""abcd""#],
    );
}

#[test]
fn references_and_branches_are_followed() {
    let node = json!({"anyOf": [{"type": "null"}, {"type": "array", "items": {"$ref": "#/$defs/node"}}]});
    let schema = json!({"type": "object", "properties": {"n": {"$ref": "#/$defs/node"}}, "required": ["n"], "$defs": {"node": node}});
    check(&Grammar::schema(&schema), &[r#"{"n":[[],null]}"#], &[r#"{"n":[[1]]}"#]);
    check(&Grammar::schema(&super::any_object()), &[r#"{"a":[1],"b":{}}"#, "{}"], &["[]", r#"{"a"}"#]);
}

#[test]
fn a_pattern_goes_on_where_it_stands() {
    let pattern = Grammar::Pattern(Pattern::parse(r"^(ab|a)+\d{2,3}(\n|é)?$").unwrap());
    check(&pattern, &["aab12", "ab123\n", "a00é"], &["12", "ab1", "a1234", "a٣٣"]);
    let date = Grammar::schema(&json!({"type": "string", "format": "date"}));
    let rest = date.after(r#""2026-1"#).unwrap();
    assert!(allows(&rest, r#"2-31""#) && !allows(&rest, r#"3-01""#));
}

#[test]
fn a_schema_that_cannot_be_followed_or_never_ends_is_given_up() {
    let nested = json!({"anyOf": vec![json!({"$ref": "#"}); 9]});
    for schema in
        [json!({"type": "integer", "multipleOf": 3}), json!({"$ref": "#"}), json!({"$ref": "other.json"}), nested]
    {
        assert_eq!(Grammar::schema(&schema).after("1"), None, "{schema}");
    }
    assert_eq!(Grammar::schema(&json!({})).after(&"[".repeat(100_000)), None);
    // A member may have a keyword's name.
    assert!(Grammar::schema(&json!({"properties": {"not": {}}})).after("{").is_some());
}
