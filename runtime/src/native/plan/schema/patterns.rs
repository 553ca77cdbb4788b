//! Takes look-ahead out of a `pattern`, where the same can be said without it.

use regex_syntax::ast::{Ast, parse::Parser};
use serde_json::{Value, json};

use super::Schema;

/// Zod's look-aheads that add nothing to the format which it writes beside them.
const IMPLIED: [(&str, &[&str]); 2] =
    [("email", &[r"(?!\.)", r"(?!.*\.\.)"]), ("duration", &["(?!.*W)", r"(?=\d|T\d)", r"(?=\d)"])];
/// How Pydantic's pattern for a `Decimal` asks for a digit, and the same in positive words.
const HAS_DIGIT: [&str; 2] = ["^(?!^[-+.]*$)", "^(?=.*[^-+.])"];
/// Each try parses the pattern again.
const MAX_TRIES: usize = 64;

pub fn reword(schema: &mut Schema) -> Result<(), String> {
    let Some(given) = schema["pattern"].as_str() else { return Ok(()) };
    let Err(fault) = check(given) else { return Ok(()) };
    let implied = IMPLIED.iter().filter(|(format, _)| schema.get("format").is_some_and(|it| it == format));
    // Python's name for the end of the text.
    let mut pattern = given.strip_suffix(r"\Z").map_or(given.into(), |rest| format!("{rest}$"));
    pattern = pattern.replace(HAS_DIGIT[0], HAS_DIGIT[1]);
    for group in implied.flat_map(|(_, groups)| *groups) {
        pattern = pattern.replace(group, "");
    }
    // `^(?=A)B` matches what both `^A` and `^B` match.
    let mut also = Vec::new();
    while let Some(rest) = pattern.strip_prefix("^(?=").filter(|_| also.len() < MAX_TRIES) {
        let mut ends = rest.match_indices(')').take(MAX_TRIES).map(|(at, _)| at);
        let end = ends.find(|&end| parse(&rest[..end]).is_ok()).ok_or(&fault)?;
        also.push(json!({"pattern": format!("^(?:{})", &rest[..end])}));
        pattern = format!("^{}", &rest[end + 1..]);
    }
    if matches!(parse(&pattern)?, Ast::Alternation(_)) && !also.is_empty() {
        return Err(fault);
    }
    check(&pattern)?;
    schema["pattern"] = pattern.into();
    if let Some(all) = schema.entry("allOf").or_insert(json!([true])).as_array_mut() {
        all.extend(also);
    }
    Ok(())
}

/// Pydantic takes a `Decimal` as a number or as text. Where the text's pattern cannot be followed, a number will do.
pub fn keep_number_of_decimal(choices: &mut Vec<Value>) {
    if choices.iter().any(|choice| choice["type"] == "number") {
        choices.retain(|choice| !choice["pattern"].as_str().is_some_and(|pattern| pattern.starts_with(HAS_DIGIT[0])));
    }
}

pub fn check(pattern: &str) -> Result<(), String> {
    parse(pattern)?;
    let escapes = pattern.replace(r"\\", "");
    if escapes.contains(r"\B") || escapes.contains(r"\b") {
        return Err("word boundaries are not supported".into());
    }
    Ok(())
}

fn parse(pattern: &str) -> Result<Ast, String> {
    Parser::new().parse(&llguidance::regex_to_lark(pattern, "dw")).map_err(|error| error.kind().to_string())
}
