//! Keeps JSON's numbers as they were written.
//!
//! serde_json rounds an integer beyond 64 bits, and can misread a float's last digit. Its features against that would
//! apply to every body, and resume strings hold digests of bodies as they are read without them. So floats are read
//! again here, and a number that no `Value` can hold travels as a marked string until `unmark` writes it out.

use std::{collections::HashMap, sync::LazyLock};

use regex::Regex;
use serde_json::{Value, value::RawValue};

/// Random, so that no client's text has it.
static MARK: LazyLock<String> = LazyLock::new(|| format!("x{:032x}x", rand::random::<u128>()));
/// With the quotes that JSON or Python has put around it, if any.
static MARKED: LazyLock<Regex> = LazyLock::new(|| {
    let marked = format!("{0}([-+.0-9eE]+){0}", *MARK);
    Regex::new(&format!("\"{marked}\"|'{marked}'|{marked}")).expect("it is valid")
});

/// Which numbers are marked, of those that a float would write in another way. The others become the nearest float.
#[derive(Clone, Copy)]
pub enum Keep {
    All,
    /// All in the objects that are members with these names. Elsewhere a marked number could pass for a string.
    Within(&'static [&'static str]),
    /// As Python reads JSON.
    Integers,
    None,
}

pub fn parse(text: &[u8], keep: Keep) -> serde_json::Result<Value> {
    let mut value = serde_json::from_slice(text)?;
    restore(&mut value, str::from_utf8(text).unwrap_or_default(), keep);
    Ok(value)
}

pub fn to_string(value: &Value) -> String {
    unmark(value.to_string())
}

pub fn to_raw(value: &Value) -> Box<RawValue> {
    RawValue::from_string(to_string(value)).expect("it is JSON")
}

/// `value` was parsed from `text`.
pub fn restore(value: &mut Value, text: &str, keep: Keep) {
    match value {
        _ if !has_float(value) => {}
        Value::Array(items) => {
            let written: Vec<&RawValue> = serde_json::from_str(text).unwrap_or_default();
            items.iter_mut().zip(written).for_each(|(item, text)| restore(item, text.get(), keep));
        }
        Value::Object(fields) => {
            for (name, text) in serde_json::from_str::<HashMap<String, &RawValue>>(text).unwrap_or_default() {
                if let Some(field) = fields.get_mut(&name) {
                    let is_entered =
                        matches!(keep, Keep::Within(names) if field.is_object() && names.contains(&&*name));
                    restore(field, text.get(), if is_entered { Keep::All } else { keep });
                }
            }
        }
        _ => {
            let text = text.trim();
            let Ok(nearest) = text.parse::<f64>().map(Value::from) else { return };
            let is_marked = match keep {
                Keep::All => serde_json::to_string(&nearest).is_ok_and(|written| written != text),
                Keep::Integers => !text.contains(['.', 'e', 'E']),
                Keep::Within(_) | Keep::None => false,
            };
            *value = if is_marked { format!("{0}{text}{0}", *MARK).into() } else { nearest };
        }
    }
}

/// Puts the numbers back in a text that was written from a value.
pub fn unmark(text: String) -> String {
    if text.contains(&*MARK) { MARKED.replace_all(&text, "$1$2$3").into_owned() } else { text }
}

/// Makes floats of the marked numbers, for code that computes with them.
pub fn round(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(round),
        Value::Object(fields) => fields.values_mut().for_each(round),
        Value::String(text) if text.starts_with(&*MARK) => *value = text.replace(&*MARK, "").parse::<f64>().ok().into(),
        _ => {}
    }
}

pub fn has_float(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(has_float),
        Value::Object(fields) => fields.values().any(has_float),
        _ => value.is_f64(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn any_number_is_written_as_it_was_read(number in r"-?(0|[1-9][0-9]{0,80})(\.[0-9]{1,40})?([eE][-+]?[0-9]{1,2})?") {
            let text = format!(r#"{{"a":[{number},"{number}"],"b":{{"c":{number}}}}}"#);
            let mut value = parse(text.as_bytes(), Keep::All).unwrap();
            prop_assert_eq!(to_string(&value), text);
            round(&mut value);
            prop_assert_eq!(value["b"]["c"].as_f64(), number.parse().ok());
        }
    }
}
