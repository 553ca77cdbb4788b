//! Sets minijinja up to behave as transformers' Jinja does.

use std::sync::LazyLock;

use minijinja::{Environment, Error, State, Value, syntax::SyntaxConfig, value::ValueKind};
use regex::Regex;

use super::{
    json,
    python::{self, invalid},
    strings,
};

/// Template instructions for one render. A long conversation with many tools takes about a hundredth of it.
const FUEL: u64 = 5_000_000;
/// Where `strftime_now` finds the time, which is passed in so that a render can be repeated.
pub const NOW: &str = "__lastword_now";
/// Stands on both sides of text that `safe` has marked. Unicode keeps it for a program's own use.
const MARK: char = '\u{FDD0}';

static GENERATION: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(\{%[-+]?\s*(?:end)?)generation\b").expect("it is valid"));
static SAFE_IN_A_SUM: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\|\s*safe(\s*\+)").expect("it is valid"));

pub fn environment(name: &'static str, source: &str) -> Result<Environment<'static>, Error> {
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    minijinja_contrib::add_to_environment(&mut environment);
    environment.set_unknown_method_callback(strings::call_method);
    environment.add_filter("tojson", json::dumps);
    environment.add_filter("string", |value: &Value| python::str(value));
    environment.add_filter("marked_safe", |value: &Value| format!("{MARK}{}{MARK}", python::str(value)));
    environment.add_function("strftime_now", strftime_now);
    environment.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
    environment.add_test("iterable", has_items);
    environment.add_test("sequence", has_items);
    environment.add_test("number", |value: &Value| matches!(value.kind(), ValueKind::Number | ValueKind::Bool));

    // Jinja reads every line ending as a newline.
    let source = source.replace("\r\n", "\n");
    // `generation` only marks text for training. Like `with`, it is a scope of its own.
    let source = GENERATION.replace_all(&source, "${1}with");
    let adds_to_safe = SAFE_IN_A_SUM.is_match(&source);
    environment.set_formatter(move |out, _, value| {
        let text = python::str(value);
        Ok(out.write_str(&if adds_to_safe && text.contains(MARK) { escape_unmarked(&text) } else { text })?)
    });
    environment.add_template_owned(name, SAFE_IN_A_SUM.replace_all(&source, "|marked_safe$1").into_owned())?;
    Ok(environment)
}

/// Jinja escapes for HTML whatever is added to a safe string, even with escaping off, and functionary's prompts have it.
fn escape_unmarked(text: &str) -> String {
    let escape = |part: &str| {
        part.replace('&', "&amp;")
            .replace('<', "&lt;")
            .replace('>', "&gt;")
            .replace('"', "&#34;")
            .replace('\'', "&#39;")
    };
    text.split(MARK).enumerate().map(|(at, part)| if at % 2 == 0 { escape(part) } else { part.into() }).collect()
}

fn has_items(value: &Value) -> bool {
    use ValueKind::{Iterable, Map, Seq, String, Undefined};
    matches!(value.kind(), String | Seq | Map | Iterable | Undefined)
}

fn strftime_now(state: &State, format: &str) -> Result<String, Error> {
    let now: jiff::civil::DateTime = state.lookup(NOW).unwrap_or_default().to_string().parse().map_err(invalid)?;
    jiff::fmt::strtime::format(format, now).map_err(invalid)
}
