//! The rest of a string, a number or a constant.

use serde_json::Value;

use super::{Walked, either};
use crate::relay::upstream::remainder::{Format, number::Number, pattern::Pattern};

const LETTER: &str = r#"(?:[^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})"#;
const DATE: &str = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])";
const TIME: &str = r"([01][0-9]|2[0-3]):[0-5][0-9]:([0-5][0-9]|60)(\.[0-9]+)?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])";
const OCTET: &str = "(25[0-5]|2[0-4][0-9]|[01]?[0-9][0-9]?)";
const HOST: &str = r"[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?(\.[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?)*";

pub fn one_of<'a>(values: &[Value], text: &'a str) -> Option<Walked<'a>> {
    let mut values_in_text = serde_json::Deserializer::from_str(text).into_iter::<Value>();
    let (first, end) = (values_in_text.next().and_then(Result::ok), values_in_text.byte_offset());
    match first {
        // A number at the very end may have more digits.
        Some(value) if end < text.len() || !value.is_number() => {
            let is_same = |it: &Value| *it == value || (it.is_number() && it.as_f64() == value.as_f64());
            values.iter().any(is_same).then(|| Walked::Closed(&text[end..]))
        }
        _ => either(values.iter().filter_map(|value| {
            let written = value.to_string();
            let rest = written.strip_prefix(text)?;
            Some(Walked::Open(Format::text(rest)))
        }))
        // serde refuses a constant with a letter right behind it, such as the start of a tool call's closing tag.
        .or_else(|| values.iter().find_map(|value| text.strip_prefix(&value.to_string())).map(Walked::Closed)),
    }
}

pub fn number<'a>(schema: &Value, is_integer: bool, text: &'a str) -> Option<Walked<'a>> {
    let number = Number { schema, is_integer };
    match text.find(|letter: char| !letter.is_ascii_digit() && !"+-.eE".contains(letter)) {
        Some(end) => number.fits(&text[..end]).then(|| Walked::Closed(&text[end..])),
        None => number.after(text).map(Walked::Open),
    }
}

/// The text begins with the opening quote.
pub fn string<'a>(schema: &Value, text: &'a str) -> Option<Walked<'a>> {
    let scanned = Scanned::of(&text[1..]);
    let (least, most) = (schema["minLength"].as_u64().unwrap_or(0), schema["maxLength"].as_u64());
    // An engine that has a pattern or a format follows that alone.
    if let Some(pattern) = pattern_of(schema) {
        return match scanned.behind {
            // Engines differ in how they match one, and this text has passed its own engine.
            Some(behind) => Some(Walked::Closed(behind)),
            None => Some(closing_quote(pattern?.inside_json().after(scanned.inside)?.into_format())),
        };
    }
    let room = match most {
        Some(most) => (most.checked_sub(scanned.letters)?).to_string(),
        None => String::new(),
    };
    if let Some(behind) = scanned.behind {
        return (scanned.letters >= least).then_some(Walked::Closed(behind));
    }
    let escape = match scanned.open_escape {
        "" => Format::nothing(),
        begun => Pattern::parse(LETTER)?.after(begun)?.into_format(),
    };
    let letters = match (least.saturating_sub(scanned.letters), &*room) {
        (_, "0") => Format::nothing(),
        (0, "") => Format::regex(format!("{LETTER}*")),
        (least, room) => Format::regex(format!("{LETTER}{{{least},{room}}}")),
    };
    Some(closing_quote(Format::sequence([escape, letters])))
}

/// A string from after its opening quote.
pub struct Scanned<'a> {
    /// As it is written.
    pub inside: &'a str,
    /// What follows the closing quote, if that has come.
    pub behind: Option<&'a str>,
    /// An escape counts as one, even if it is still open.
    letters: u64,
    open_escape: &'a str,
}

impl<'a> Scanned<'a> {
    pub fn of(text: &'a str) -> Self {
        let (mut letters, mut at) = (0, 0);
        while let Some(letter) = text[at..].chars().next() {
            let length = match (letter, text.as_bytes().get(at + 1)) {
                ('"', _) => {
                    return Self { inside: &text[..at], behind: Some(&text[at + 1..]), letters, open_escape: "" };
                }
                ('\\', Some(b'u')) => 6,
                ('\\', _) => 2,
                _ => letter.len_utf8(),
            };
            letters += 1;
            if !text.is_char_boundary(at + length) {
                return Self { inside: text, behind: None, letters, open_escape: &text[at..] };
            }
            at += length;
        }
        Self { inside: text, behind: None, letters, open_escape: "" }
    }
}

fn closing_quote(rest: Format) -> Walked<'static> {
    Walked::Open(Format::sequence([rest, Format::text("\"")]))
}

/// `Some(None)` if the string has a shape that we cannot follow.
fn pattern_of(schema: &Value) -> Option<Option<Pattern>> {
    let pattern = match (schema["pattern"].as_str(), schema["format"].as_str()) {
        (Some(pattern), _) => pattern.into(),
        (_, Some("date")) => DATE.into(),
        (_, Some("time")) => TIME.into(),
        (_, Some("date-time")) => format!("{DATE}T{TIME}"),
        (_, Some("uuid")) => "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}".into(),
        (_, Some("ipv4")) => format!(r"({OCTET}\.){{3}}{OCTET}"),
        (_, Some("hostname")) => HOST.into(),
        (_, Some("email")) => format!(r"[\w!#$%&'*+/=?^`{{|}}~-]+(\.[\w!#$%&'*+/=?^`{{|}}~-]+)*@{HOST}"),
        (_, Some("uri")) => r"[a-zA-Z][a-zA-Z0-9+.-]*:([\w.~!$&'()*+,;=:@/?#-]|%[0-9A-Fa-f]{2})*".into(),
        (_, Some("duration" | "ipv6" | "uri-reference" | "uri-template" | "json-pointer")) => return Some(None),
        _ => return None,
    };
    Some(Pattern::parse(&pattern))
}
