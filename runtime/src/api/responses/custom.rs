//! A custom tool takes free text. A chat has only functions, so the model is shown one with a single string.

use std::sync::LazyLock;

use regex::Regex;
use serde_json::{Map, Value, json};

use crate::api::translate::draft;

static OPENING: LazyLock<Regex> = LazyLock::new(|| Regex::new(r#"\A\s*\{\s*"input"\s*:\s*""#).expect("it is valid"));
/// Whole characters of a JSON string: plain ones, escapes and surrogate pairs. Models write line ends bare too.
static CHARACTERS: LazyLock<Regex> = LazyLock::new(|| {
    let escape =
        r#"\\["\\/bfnrt]|\\u(?i:[0-9a-ce-f][0-9a-f]{3}|d[0-7][0-9a-f]{2}|d[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2})"#;
    Regex::new(&format!(r#"\A(?:[^"\\\x00-\x1f]|[\n\r\t]|{escape})*"#)).expect("it is valid")
});

/// The text in a call's arguments, as far as they have come.
#[derive(Default)]
pub struct Input {
    pub text: String,
    /// How much of the arguments that is. `None` before the string has opened.
    read: Option<usize>,
}

pub fn function(name: &str, description: Option<&str>, format: &Value) -> Value {
    let grammar = format["definition"].as_str().map(|definition| {
        format!("`input` must follow this {} grammar:\n{definition}", format["syntax"].as_str().unwrap_or("formal"))
    });
    let description = Vec::from_iter(description.into_iter().chain(grammar.as_deref())).join("\n\n");
    let input = json!({"type": "string", "description": "All that the tool is to be given, as plain text."});
    let parameters = json!({"type": "object", "properties": {"input": input}, "required": ["input"]});
    draft::function(name, Some(&description), Some(&parameters), None)
}

pub fn arguments(input: &str) -> String {
    json!({"input": input}).to_string()
}

impl Input {
    /// Returns what the text grows by.
    pub fn follow(&mut self, arguments: &str) -> String {
        let Some(from) = self.read.or_else(|| Some(OPENING.find(arguments)?.end())) else { return String::new() };
        let piece = CHARACTERS.find(&arguments[from..]).map_or("", |found| found.as_str());
        self.read = Some(from + piece.len());
        let quoted = format!("\"{}\"", piece.replace('\n', r"\n").replace('\r', r"\r").replace('\t', r"\t"));
        let more: String = serde_json::from_str(&quoted).unwrap_or_default();
        self.text += &more;
        more
    }

    /// The same, at the end. A model may give the string another name, or write the bare text in place of arguments.
    pub fn finish(&mut self, arguments: &str, is_whole: bool) -> String {
        let members: Option<Map<String, Value>> = serde_json::from_str(arguments).ok();
        let only = members.as_ref().and_then(|it| it.get("input").or(it.values().next().filter(|_| it.len() == 1)));
        let whole = match (only.and_then(Value::as_str), self.read) {
            (Some(text), _) => text,
            (None, Some(read)) if !is_whole || arguments[read..].split_whitespace().collect::<String>() == "\"}" => {
                return String::new();
            }
            (None, _) => arguments,
        };
        let rest = whole.strip_prefix(&self.text).unwrap_or_default().into();
        self.text = whole.into();
        rest
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn streamed(arguments: &str, size: usize) -> (String, String) {
        let (mut input, mut so_far, mut shown) = (Input::default(), String::new(), String::new());
        for piece in Vec::from_iter(arguments.chars()).chunks(size) {
            so_far.extend(piece);
            shown += &input.follow(&so_far);
        }
        (shown + &input.finish(arguments, true), input.text)
    }

    #[test]
    fn the_text_is_found_however_the_model_writes_it() {
        for (arguments, text) in [
            (r#"{ "input" : "a\u00e9\ud83c\udf0a\/b" }"#, "aé🌊/b"),
            ("{\"input\": \"two\nlines\"}", "two\nlines"),
            (r#"{"patch": "a"}"#, "a"),
            (r#"{"why": 1, "input": "a"}"#, "a"),
            ("*** Begin Patch", "*** Begin Patch"),
        ] {
            assert_eq!(streamed(arguments, 1), (text.into(), text.into()));
        }
    }

    proptest! {
        #[test]
        fn any_text_comes_back_whole_wherever_its_pieces_end(text in any::<String>(), size in 1..9usize) {
            prop_assert_eq!(streamed(&arguments(&text), size), (text.clone(), text));
        }
    }
}
