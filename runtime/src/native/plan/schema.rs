//! Puts a JSON schema, as Zod or Pydantic writes it, into the terms that llguidance has.
//!
//! A keyword that constrains nothing is dropped, and one that can be said in other words is. What is left cannot be
//! enforced.

mod names;
mod patterns;

use std::collections::HashSet;

use serde_json::{Map, Value};

const FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];
/// llguidance writes a range as a pattern, with 64-bit integers.
const LARGEST: f64 = 9.2e18;
const SMALLEST: f64 = 1e-15;

type Schema = Map<String, Value>;

#[derive(Clone, Copy, PartialEq)]
pub enum Rigour {
    /// What cannot be enforced is an error.
    Strict,
    /// It is passed over.
    Loose,
}

struct Walk<'a> {
    original: &'a Value,
    rigour: Rigour,
    /// The targets of the references met so far. Only those are read, as in llguidance.
    referred: Vec<String>,
    /// How many more bytes may be copied. Copies within copies would otherwise grow without bound.
    room: usize,
}

/// The path is built from the inside out, and only when there is a fault.
struct SchemaError {
    path: String,
    reason: String,
}

/// An error has the keyword's path and the reason.
pub fn prepare(root: &mut Value, rigour: Rigour) -> Result<(), String> {
    let original = root.clone();
    let room = (16 << 10) + 4 * original.to_string().len();
    let mut walk = Walk { original: &original, rigour, referred: vec![String::new()], room };
    let mut seen = HashSet::new();
    while let Some(at) = walk.referred.pop() {
        if seen.insert(at.clone())
            && let Some(schema) = root.pointer_mut(&at)
        {
            walk.visit(schema).map_err(|SchemaError { path, reason }| {
                let path = format!("#{at}{path}");
                format!("{path:.300} cannot be enforced: {reason:.300}. With `strict: false` it is passed over")
            })?;
        }
    }
    Ok(())
}

impl Walk<'_> {
    fn visit(&mut self, node: &mut Value) -> Result<(), SchemaError> {
        let Some(schema) = node.as_object_mut() else { return Ok(()) };
        if schema.get("not").is_some_and(allows_all) {
            // Zod's `never`.
            *schema = Schema::from_iter([("allOf".into(), vec![false].into())]);
        }
        for keyword in schema.keys().cloned().collect::<Vec<_>>() {
            match self.reword(&keyword, schema) {
                Ok(()) => {}
                Err(_) if self.rigour == Rigour::Loose => drop(schema.shift_remove(&keyword)),
                Err(reason) => return Err(SchemaError { path: String::new(), reason }.within(&keyword)),
            }
        }
        for (keyword, value) in schema {
            self.descend(keyword, value).map_err(|fault| fault.within(keyword))?;
        }
        Ok(())
    }

    fn descend(&mut self, keyword: &str, value: &mut Value) -> Result<(), SchemaError> {
        match (keyword, value) {
            ("$ref", Value::String(path)) => self.referred.extend(pointer_of(path)),
            ("properties" | "patternProperties", Value::Object(named)) => {
                for (name, schema) in named {
                    self.visit(schema).map_err(|fault| fault.within(name))?;
                }
            }
            ("anyOf" | "oneOf" | "allOf" | "prefixItems" | "items", Value::Array(listed)) => {
                if keyword == "anyOf" {
                    patterns::keep_number_of_decimal(listed);
                }
                for (at, schema) in listed.iter_mut().enumerate() {
                    self.visit(schema).map_err(|fault| fault.within(&at.to_string()))?;
                }
            }
            ("items" | "additionalItems" | "additionalProperties", schema) => self.visit(schema)?,
            _ => {}
        }
        Ok(())
    }

    /// An error is the reason why the keyword cannot be enforced.
    fn reword(&mut self, keyword: &str, schema: &mut Schema) -> Result<(), String> {
        let Some(value) = schema.get(keyword) else { return Ok(()) };
        let is_empty = |value: &Value| allows_all(value) || value.as_array().is_some_and(Vec::is_empty);
        let is_idle = |other: &str| schema.get(other).is_none_or(allows_all);
        let at_most_one = schema.get("maxItems").and_then(Value::as_u64).is_some_and(|most| most <= 1);
        let remembers = "a grammar cannot compare one part of the answer with another";
        let conditions = "a grammar has no conditions: write it with anyOf";
        let (constrains, reason) = match keyword {
            "format" if FORMATS.iter().any(|known| value == known) => return Ok(()),
            "pattern" => return patterns::reword(schema),
            "propertyNames" if may_be(schema, "object") => return names::reword(schema, self.original, &mut self.room),
            "minimum" | "exclusiveMinimum" | "maximum" | "exclusiveMaximum" => {
                let outwards = if keyword.ends_with("inimum") { -1.0 } else { 1.0 };
                if let Some(bound) = value.as_f64().and_then(|bound| narrowed(bound * outwards)) {
                    schema[keyword] = (bound * outwards + 0.0).into();
                }
                return Ok(());
            }
            "minProperties" | "maxProperties" => {
                let count = |name: &str| schema.get(name).map_or(0, size_of_list);
                let (limit, declared, required) = (value.as_u64().unwrap_or(0), count("properties"), count("required"));
                let is_closed = schema.get("additionalProperties").is_some_and(|it| *it == false)
                    && count("patternProperties") == 0;
                let constrains =
                    if keyword == "minProperties" { limit > required } else { !is_closed || limit < declared };
                // llguidance can count further properties, and choose one among optional ones.
                if constrains && (declared <= required || (is_closed && limit <= required + 1)) {
                    return Ok(());
                }
                (constrains, "optional properties cannot be counted")
            }
            "const" | "enum" if would_be_rounded(value) => (true, "a number has too many digits: make it a string"),
            "uniqueItems" => (*value == true && may_be(schema, "array") && !at_most_one, remembers),
            "contains" => (may_be(schema, "array"), "a grammar cannot count the items that match"),
            "dependencies" | "dependentRequired" | "dependentSchemas" => {
                (value.as_object().is_some_and(|all| !all.values().all(is_empty)), remembers)
            }
            "if" => (!is_idle("then") || !is_idle("else"), conditions),
            "not" => (*value != false, "a grammar cannot rule a schema out: say what is allowed"),
            "unevaluatedProperties" => (!allows_all(value), "write it with additionalProperties"),
            "unevaluatedItems" => (!allows_all(value), "write it with items"),
            "$dynamicRef" | "$recursiveRef" => (true, "write it with $ref"),
            "then" | "else" => (schema.contains_key("if") && !allows_all(value), conditions),
            // These only describe, or matter only beside a keyword that is refused.
            "format" | "contentSchema" | "deprecated" | "$dynamicAnchor" | "$vocabulary" => (false, ""),
            "minContains" | "maxContains" | "propertyNames" => (false, ""),
            _ => return Ok(()),
        };
        if constrains {
            return Err(reason.into());
        }
        schema.shift_remove(keyword);
        Ok(())
    }
}

impl SchemaError {
    fn within(self, part: &str) -> Self {
        Self { path: format!("/{}{}", part.replace('~', "~0").replace('/', "~1"), self.path), ..self }
    }
}

/// An upper bound that has too many digits, moved down to one that has not.
fn narrowed(bound: f64) -> Option<f64> {
    match bound {
        _ if bound > LARGEST => Some(LARGEST),
        _ if bound == 0.0 || bound.abs() >= SMALLEST => None,
        _ => Some(if bound > 0.0 { 0.0 } else { -SMALLEST }),
    }
}

/// llguidance reads each number as a float, with serde_json, which can miss the last digit.
fn would_be_rounded(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(would_be_rounded),
        Value::Object(fields) => fields.values().any(would_be_rounded),
        Value::Number(number) => {
            let read: f64 = serde_json::from_str(&number.to_string()).unwrap_or(f64::INFINITY);
            read.abs() > LARGEST || number.as_i64().map_or(number.as_f64() != Some(read), |whole| whole != read as i64)
        }
        _ => false,
    }
}

fn pointer_of(reference: &str) -> Option<String> {
    Some(percent_encoding::percent_decode_str(reference.strip_prefix('#')?).decode_utf8_lossy().into_owned())
}

fn size_of_list(value: &Value) -> u64 {
    value.as_array().map(Vec::len).or(value.as_object().map(Schema::len)).unwrap_or(0) as u64
}

fn allows_all(schema: &Value) -> bool {
    *schema == true || schema.as_object().is_some_and(Schema::is_empty)
}

pub fn may_be(schema: &Schema, kind: &str) -> bool {
    schema.get("type").is_none_or(|given| {
        given.is_null() || given == kind || given.as_array().is_some_and(|all| all.contains(&kind.into()))
    })
}
