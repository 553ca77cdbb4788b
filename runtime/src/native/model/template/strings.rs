//! The methods of Python's strings that minijinja-contrib lacks, or has without all of their arguments.

use minijinja::{
    Error, State, Value,
    value::{Tuple, ValueKind},
};
use minijinja_contrib::pycompat;

use super::python::{arguments, invalid, is_printable};

/// A request's `chat_template_kwargs` can reach it.
const MAX_WIDTH: usize = 1 << 16;

pub fn call_method(state: &mut State, value: &Value, method: &str, given: &[Value]) -> Result<Value, Error> {
    match (value.as_str(), method) {
        (Some(text), "split" | "rsplit") => split(text, method == "rsplit", given),
        (Some(text), "find" | "rfind" | "index" | "rindex" | "count" | "startswith" | "endswith") => {
            search(text, method, given)
        }
        (Some(text), "partition" | "rpartition" | "removeprefix" | "removesuffix") => cut(text, method, given),
        (Some(text), "center" | "ljust" | "rjust" | "zfill") => pad(text, method, given),
        (Some(text), "casefold") => Ok(text.to_uppercase().to_lowercase().into()),
        (Some(text), "swapcase") => Ok(text.chars().map(swap_case).collect::<String>().into()),
        (Some(text), "title") => Ok(title(text).into()),
        (Some(text), "istitle") => Ok((text.chars().any(has_case) && title(text) == text).into()),
        (Some(text), "islower") => Ok((text.chars().any(has_case) && !text.chars().any(char::is_uppercase)).into()),
        (Some(text), "isupper") => Ok((text.chars().any(has_case) && !text.chars().any(char::is_lowercase)).into()),
        (Some(""), "isspace" | "isdigit" | "isdecimal" | "isnumeric" | "isalpha" | "isalnum") => Ok(false.into()),
        (Some(text), "isprintable") => Ok(is_printable(text).into()),
        (Some(text), "isidentifier") => {
            let opens = text.starts_with(|it: char| it.is_alphabetic() || it == '_');
            Ok((opens && text.chars().all(|it| it.is_alphanumeric() || it == '_')).into())
        }
        (Some(text), "expandtabs") => expand_tabs(text, given),
        (Some(_), "isdecimal") => pycompat::unknown_method_callback(state, value, "isdigit", given),
        (None, "copy") if matches!(value.kind(), ValueKind::Map | ValueKind::Seq) => Ok(value.clone()),
        (None, "index") if value.kind() == ValueKind::Seq => {
            let at = value.try_iter()?.position(|item| Some(&item) == given.first());
            at.map(Value::from).ok_or(invalid("the item is not in the list"))
        }
        _ => pycompat::unknown_method_callback(state, value, method, given),
    }
}

fn split(text: &str, from_right: bool, given: &[Value]) -> Result<Value, Error> {
    let [separator, most] = arguments(given, ["sep", "maxsplit"])?;
    let count = most.and_then(|most| most.as_usize()).map_or(usize::MAX, |most| most.saturating_add(1));
    let mut parts: Vec<&str> = match separator.as_ref().and_then(Value::as_str) {
        Some("") => return Err(invalid("the separator is empty")),
        Some(separator) if from_right => text.rsplitn(count, separator).collect(),
        Some(separator) => text.splitn(count, separator).collect(),
        None => words(text, count, from_right),
    };
    if from_right {
        parts.reverse();
    }
    Ok(parts.into_iter().map(Value::from).collect())
}

/// In the order in which they are met. The last keeps the white space within it and beyond it.
fn words(mut text: &str, count: usize, from_right: bool) -> Vec<&str> {
    let mut words = Vec::new();
    loop {
        text = if from_right { text.trim_end() } else { text.trim_start() };
        let next = match from_right {
            true => text.rsplit_once(char::is_whitespace).map(|(rest, word)| (word, rest)),
            false => text.split_once(char::is_whitespace),
        };
        let Some((word, rest)) = next.filter(|_| words.len() + 1 < count) else { break };
        words.push(word);
        text = rest;
    }
    words.extend(Some(text).filter(|text| !text.is_empty()));
    words
}

/// Places are counted in characters.
fn search(text: &str, method: &str, given: &[Value]) -> Result<Value, Error> {
    let [wanted, start, end] = arguments(given, ["sub", "start", "end"])?;
    let wanted = wanted.ok_or(invalid(format!("{method} needs a string")))?;
    let place = |given: Option<Value>| {
        let at = given?.as_i64()?;
        Some(if at < 0 { text.chars().count().saturating_sub(at.unsigned_abs() as usize) } else { at as usize })
    };
    let byte = |at: usize| text.char_indices().map(|(byte, _)| byte).chain([text.len()]).nth(at);
    let (start, end) = (place(start).unwrap_or(0), place(end).and_then(byte).unwrap_or(text.len()));
    let part = byte(start).and_then(|start| text.get(start..end));
    if let "startswith" | "endswith" = method {
        let options = if wanted.as_str().is_some() { vec![wanted] } else { wanted.try_iter()?.collect() };
        let fits =
            |part: &str, it: &str| if method == "startswith" { part.starts_with(it) } else { part.ends_with(it) };
        return Ok(part.is_some_and(|part| options.iter().filter_map(Value::as_str).any(|it| fits(part, it))).into());
    }
    let wanted = wanted.as_str().ok_or(invalid(format!("{method} needs a string")))?;
    let found = part.and_then(|part| {
        let at = if method.starts_with('r') { part.rfind(wanted) } else { part.find(wanted) };
        Some(start + part[..at?].chars().count())
    });
    match (method, found) {
        ("count", _) => Ok(part.map_or(0, |part| part.matches(wanted).count()).into()),
        (_, Some(at)) => Ok(at.into()),
        ("find" | "rfind", None) => Ok((-1).into()),
        _ => Err(invalid("the substring was not found")),
    }
}

fn cut(text: &str, method: &str, given: &[Value]) -> Result<Value, Error> {
    let at = given.first().and_then(Value::as_str).ok_or(invalid(format!("{method} needs a string")))?;
    let around = |(before, after)| [before, at, after];
    let parts = match method {
        "removeprefix" => return Ok(text.strip_prefix(at).unwrap_or(text).into()),
        "removesuffix" => return Ok(text.strip_suffix(at).unwrap_or(text).into()),
        "partition" => text.split_once(at).map_or([text, "", ""], around),
        _ => text.rsplit_once(at).map_or(["", "", text], around),
    };
    Ok(Tuple::from(Vec::from(parts.map(Value::from))).into())
}

fn pad(text: &str, method: &str, given: &[Value]) -> Result<Value, Error> {
    let [width, fill] = arguments(given, ["width", "fillchar"])?;
    let width = width.and_then(|width| width.as_usize()).unwrap_or(0).min(MAX_WIDTH);
    let (room, fill) = (
        width.saturating_sub(text.chars().count()),
        fill.map_or(" ".into(), |fill| format!("{:.1}", fill.to_string())),
    );
    let left = match method {
        "zfill" => {
            let (sign, digits) = text.split_at(usize::from(text.starts_with(['+', '-'])));
            return Ok(format!("{sign}{}{digits}", "0".repeat(room)).into());
        }
        "ljust" => 0,
        "rjust" => room,
        // Python gives an odd place to the left only in an odd width.
        _ => room / 2 + (room & width & 1),
    };
    Ok(format!("{}{text}{}", fill.repeat(left), fill.repeat(room - left)).into())
}

fn expand_tabs(text: &str, given: &[Value]) -> Result<Value, Error> {
    let [size] = arguments(given, ["tabsize"])?;
    let size = size.map_or(8, |size| size.as_usize().unwrap_or(0).min(64));
    let (mut out, mut column) = (String::new(), 0);
    for character in text.chars() {
        let (shown, count) = if character == '\t' { (' ', size - column % size.max(1)) } else { (character, 1) };
        out.extend(std::iter::repeat_n(shown, count));
        column = if matches!(character, '\n' | '\r') { 0 } else { column + count };
    }
    Ok(out.into())
}

fn title(text: &str) -> String {
    let before = [' '].into_iter().chain(text.chars());
    let cased = |(it, before): (char, char)| {
        if has_case(before) { it.to_lowercase().to_string() } else { it.to_uppercase().to_string() }
    };
    text.chars().zip(before).map(cased).collect()
}

fn swap_case(character: char) -> String {
    if character.is_uppercase() { character.to_lowercase().to_string() } else { character.to_uppercase().to_string() }
}

fn has_case(character: char) -> bool {
    character.is_lowercase() || character.is_uppercase()
}
