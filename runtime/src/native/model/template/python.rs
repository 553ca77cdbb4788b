//! Writes values as Python prints them, and reads a call's arguments as Python passes them.

use std::sync::LazyLock;

use minijinja::{
    Error, ErrorKind, Value,
    value::{Kwargs, ValueKind},
};
use regex::Regex;

static UNPRINTABLE: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"[\\[\pC\pZ]--[ ]]").expect("it is valid"));

pub fn str(value: &Value) -> String {
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable | ValueKind::Map | ValueKind::Number => repr(value),
        _ => value.to_string(),
    }
}

fn repr(value: &Value) -> String {
    let items = || value.try_iter().into_iter().flatten();
    let list = |items: Vec<String>| items.join(", ");
    match value.kind() {
        ValueKind::String => quoted(value.as_str().unwrap_or_default()),
        ValueKind::Number if !value.is_integer() => float(f64::try_from(value.clone()).unwrap_or_default()),
        ValueKind::Seq if value.is_tuple() => {
            format!(
                "({}{})",
                list(items().map(|it| repr(&it)).collect()),
                if value.len() == Some(1) { "," } else { "" }
            )
        }
        ValueKind::Seq | ValueKind::Iterable => format!("[{}]", list(items().map(|it| repr(&it)).collect())),
        ValueKind::Map => {
            let entry = |key: Value| format!("{}: {}", repr(&key), repr(&value.get_item(&key).unwrap_or_default()));
            format!("{{{}}}", list(items().map(entry).collect()))
        }
        _ => value.to_string(),
    }
}

/// Rust changes to an exponent where Python does, but writes it as `1e-7`, and not as `1e-07`.
fn float(number: f64) -> String {
    let text = format!("{number:?}").to_lowercase();
    match text.split_once('e').and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?))) {
        Some((digits, power)) => format!("{digits}e{power:+03}"),
        None => text,
    }
}

fn quoted(text: &str) -> String {
    let escaped =
        UNPRINTABLE.replace_all(text, |found: &regex::Captures| match found[0].chars().next().map_or(0, u32::from) {
            0x5C => r"\\".into(),
            0x09 => r"\t".into(),
            0x0A => r"\n".into(),
            0x0D => r"\r".into(),
            code @ ..0x100 => format!(r"\x{code:02x}"),
            code @ ..0x10000 => format!(r"\u{code:04x}"),
            code => format!(r"\U{code:08x}"),
        });
    if text.contains('\'') && !text.contains('"') {
        format!("\"{escaped}\"")
    } else {
        format!("'{}'", escaped.replace('\'', r"\'"))
    }
}

pub fn is_printable(text: &str) -> bool {
    UNPRINTABLE.find_iter(text).all(|found| found.as_str() == "\\")
}

/// Each by its place or by its name. One that is absent or `None` is `None`.
pub fn arguments<const N: usize>(given: &[Value], names: [&str; N]) -> Result<[Option<Value>; N], Error> {
    let (placed, named) = match given.split_last() {
        Some((last, placed)) if last.is_kwargs() => (placed, Some(Kwargs::try_from(last.clone())?)),
        _ => (given, None),
    };
    if placed.len() > N {
        return Err(ErrorKind::TooManyArguments.into());
    }
    let found = std::array::from_fn(|at| {
        let value = placed.get(at).cloned().or_else(|| named.as_ref()?.get::<Value>(names[at]).ok());
        value.filter(|value| !value.is_none() && !value.is_undefined())
    });
    named.as_ref().map(Kwargs::assert_all_used).transpose()?;
    Ok(found)
}

pub fn invalid(message: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.to_string())
}
