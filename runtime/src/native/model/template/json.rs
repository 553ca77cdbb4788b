//! transformers' `tojson`, which is Python's `json.dumps`: it escapes no HTML, and puts a space after each separator.

use std::fmt::Write;

use minijinja::{
    Error, Value,
    value::{Rest, ValueKind, ValueOrKwargs},
};

use super::python::{self, arguments, invalid};

/// A request's `chat_template_kwargs` can reach it.
const MAX_INDENT: usize = 64;

struct Style {
    only_ascii: bool,
    indent: Option<String>,
    between_items: String,
    after_key: String,
    sorts_keys: bool,
}

pub fn dumps(value: &Value, options: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let options: Vec<_> = options.0.into_iter().map(ValueOrKwargs::into_value).collect();
    let [ascii, indent, separators, sort] = arguments(&options, ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let spaces = |count: &Value| " ".repeat(count.as_usize().unwrap_or(0).min(MAX_INDENT));
    let indent = indent.map(|indent| indent.as_str().map_or_else(|| spaces(&indent), String::from));
    let (between_items, after_key) = match separators {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let is_on = |option: Option<Value>| option.is_some_and(|option| option.is_true());
    let style = Style { only_ascii: is_on(ascii), indent, between_items, after_key, sorts_keys: is_on(sort) };
    let mut out = String::new();
    style.write(value, 0, &mut out)?;
    Ok(out)
}

impl Style {
    fn write(&self, value: &Value, depth: usize, out: &mut String) -> Result<(), Error> {
        match value.kind() {
            ValueKind::String => self.write_text(value.as_str().unwrap_or_default(), out),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => self.write_items(value, depth, out)?,
            _ => *out += &scalar(value)?,
        }
        Ok(())
    }

    fn write_items(&self, value: &Value, depth: usize, out: &mut String) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<Value> = value.try_iter()?.collect();
        if is_map && self.sorts_keys {
            items.sort();
        }
        let new_line = |depth: usize, out: &mut String| {
            if let Some(indent) = self.indent.as_ref().filter(|_| !items.is_empty()) {
                *out += &format!("\n{}", indent.repeat(depth));
            }
        };
        out.push(if is_map { '{' } else { '[' });
        for (at, item) in items.iter().enumerate() {
            *out += if at > 0 { &self.between_items } else { "" };
            new_line(depth + 1, out);
            if is_map {
                self.write_text(&item.as_str().map_or_else(|| scalar(item), |key| Ok(key.into()))?, out);
                *out += &self.after_key;
                self.write(&value.get_item(item)?, depth + 1, out)?;
            } else {
                self.write(item, depth + 1, out)?;
            }
        }
        new_line(depth, out);
        out.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn write_text(&self, text: &str, out: &mut String) {
        for character in serde_json::Value::from(text).to_string().chars() {
            if self.only_ascii && character > '~' {
                for unit in character.encode_utf16(&mut [0; 2]) {
                    let _ = write!(out, "\\u{unit:04x}");
                }
            } else {
                out.push(character);
            }
        }
    }
}

fn scalar(value: &Value) -> Result<String, Error> {
    match value.kind() {
        // Python fails on what is undefined, as on a tool with no description. That is no reason to refuse a chat.
        ValueKind::None | ValueKind::Undefined => Ok("null".into()),
        ValueKind::Bool => Ok(value.is_true().to_string()),
        ValueKind::Number => Ok(python::str(value).replace("inf", "Infinity").replace("nan", "NaN")),
        kind => Err(invalid(format!("a {kind} cannot be written as JSON"))),
    }
}
