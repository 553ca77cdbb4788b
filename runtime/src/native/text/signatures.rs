//! The tools' names and their parameters' types. Only these say whether a bare `42` is a number or text.

use std::collections::BTreeMap;

use serde_json::Value;

/// How many subschemas are looked at for one parameter, since references can loop or fan out.
const MAX_STEPS: usize = 32;
/// Over all tools. Any further one is read as JSON if it can be.
const MAX_PARAMETERS: usize = 16 << 10;
const TYPES: [&str; 6] = ["string", "null", "boolean", "number", "array", "object"];
const STRING: u8 = 1;

/// By tool and parameter, a bit for each of `TYPES` that it may have.
#[derive(Default)]
pub struct Signatures(BTreeMap<String, BTreeMap<String, u8>>);

impl Signatures {
    pub fn of<'a>(tools: impl IntoIterator<Item = (&'a str, &'a Value)>) -> Self {
        let mut room = MAX_PARAMETERS;
        let signature = |(name, root): (&str, &Value)| {
            let properties = branches(root, root).into_iter().filter_map(|it| it["properties"].as_object()).flatten();
            let typed: Vec<_> = properties.take(room).map(|(key, schema)| (key.clone(), types(schema, root))).collect();
            room -= typed.len();
            (name.to_owned(), typed.into_iter().collect())
        };
        Self(tools.into_iter().map(signature).collect())
    }

    /// A bare value as JSON.
    pub fn typed(&self, tool: &str, key: &str, text: &str) -> String {
        let allowed = self.0.get(tool).and_then(|tool| tool.get(key)).copied().unwrap_or(0);
        // The template shows earlier calls' values as Python prints them.
        let json = match text.trim() {
            "True" => "true",
            "False" => "false",
            "None" => "null",
            other => other,
        };
        let fits = |value: &Value| !value.is_string() && (allowed & STRING == 0 || allowed & bit_of(value) != 0);
        if serde_json::from_str(json).is_ok_and(|value| fits(&value)) {
            json.into()
        } else {
            Value::from(text).to_string()
        }
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.contains_key(name)
    }

    /// Whether `text` is the start of a tool's name, or that name and a quote and more.
    pub fn has_name_that_opens(&self, text: &str) -> bool {
        match text.split_once('"') {
            Some((name, _)) => self.has(name),
            None => !text.is_empty() && self.0.keys().any(|name| name.starts_with(text)),
        }
    }

    /// About how much memory they hold.
    pub fn bytes(&self) -> usize {
        let names = self.0.iter().flat_map(|(name, parameters)| parameters.keys().chain([name]));
        names.map(|name| name.len() + 2 * size_of::<String>()).sum()
    }
}

fn types(schema: &Value, root: &Value) -> u8 {
    let own = |schema: &Value| {
        let listed = schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
        let named = listed.iter().take(MAX_STEPS).filter_map(Value::as_str).map(bit);
        let values = schema["enum"].as_array().into_iter().flatten().take(MAX_STEPS).chain(schema.get("const"));
        named.chain(values.map(bit_of)).fold(0, |all, one| all | one)
    };
    branches(schema, root).into_iter().map(own).fold(0, |all, one| all | one)
}

/// The schema, and those that it refers to or chooses among.
fn branches<'a>(schema: &'a Value, root: &'a Value) -> Vec<&'a Value> {
    let mut found = vec![schema];
    for at in 0..MAX_STEPS {
        let Some(&schema) = found.get(at) else { break };
        let referred = schema["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?));
        let listed = ["anyOf", "oneOf", "allOf"].into_iter().filter_map(|key| schema[key].as_array()).flatten();
        let room = MAX_STEPS - found.len();
        found.extend(referred.into_iter().chain(listed).take(room));
    }
    found
}

fn bit(name: &str) -> u8 {
    let name = if name == "integer" { "number" } else { name };
    TYPES.iter().position(|known| *known == name).map_or(0, |at| 1 << at)
}

fn bit_of(value: &Value) -> u8 {
    bit(match value {
        Value::String(_) => "string",
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    })
}
