//! Walks a JSON schema beside the start of a JSON text. It gives the rest of the open value, and then the rest of each
//! open container, from the inside out. A value that has not begun is left to the engine, as a schema of its own.

mod containers;
mod scalars;

use std::{cell::Cell, sync::Arc};

use serde_json::{Map, Value, json};

use super::Format;

/// xgrammar does not hold an answer to these, and vLLM gives a schema that has one to another library.
const UNFOLLOWED: [&str; 12] = [
    "multipleOf",
    "uniqueItems",
    "contains",
    "patternProperties",
    "propertyNames",
    "minProperties",
    "maxProperties",
    "dependentRequired",
    "dependentSchemas",
    "allOf",
    "not",
    "if",
];
/// The schema is a client's. These bound the stack, and the work with the size of what is written.
const MAX_DEPTH: u32 = 200;
const MAX_STEPS: usize = 4 << 20;
const SPACE: [char; 4] = [' ', '\n', '\r', '\t'];

#[derive(Clone)]
pub struct Schema {
    /// The client's schema is `$defs.root` here, so that its references mean the same in every part that is cut out.
    document: Arc<Value>,
    document_bytes: usize,
}

/// How far a text takes a value.
enum Walked<'a> {
    /// It is whole, and this follows it.
    Closed(&'a str),
    /// The text ends in it, and this is its rest.
    Open(Format),
}

struct Walker<'s> {
    schema: &'s Schema,
    steps: Cell<usize>,
}

impl Schema {
    /// `None` if it has a keyword that a continuation could not be held to.
    pub fn new(mut root: Value) -> Option<Self> {
        prepare(&mut root)?;
        let document = json!({"$defs": {"root": root}});
        Some(Self { document_bytes: document.to_string().len(), document: Arc::new(document) })
    }

    /// What may follow the text, and whether it may also end there.
    pub fn after(&self, text: &str) -> Option<(Format, bool)> {
        let (rest, behind) = self.read(text)?;
        // The space ends a number.
        let may_end = matches!(self.walk(&format!("{text} ")), Some(Walked::Closed(_)));
        behind.trim_matches(SPACE).is_empty().then_some((rest, may_end))
    }

    /// What is left of the value that the text begins with, and the text behind that value.
    pub fn read<'a>(&self, text: &'a str) -> Option<(Format, &'a str)> {
        Some(match self.walk(text)? {
            Walked::Closed(behind) => (Format::nothing(), behind),
            Walked::Open(rest) => (rest, ""),
        })
    }

    fn walk<'a>(&self, text: &'a str) -> Option<Walked<'a>> {
        let walker = Walker { schema: self, steps: Cell::new(MAX_STEPS) };
        walker.value(&self.document["$defs"]["root"], text, 0).filter(|_| walker.steps.get() > 0)
    }
}

impl Walker<'_> {
    /// `None` if the text does not fit.
    fn value<'a>(&self, schema: &Value, text: &'a str, depth: u32) -> Option<Walked<'a>> {
        self.spend(1).filter(|()| depth < MAX_DEPTH && *schema != false)?;
        let text = text.trim_start_matches(SPACE);
        let Some(first) = text.chars().next() else { return Some(Walked::Open(self.whole(schema)?)) };
        if let Some(pointer) = schema["$ref"].as_str() {
            return self.value(self.schema.document.pointer(pointer.strip_prefix('#')?)?, text, depth + 1);
        }
        if let Some(values) =
            schema.get("const").map(std::slice::from_ref).or(schema["enum"].as_array().map(|it| &**it))
        {
            self.spend(values.len())?;
            return scalars::one_of(values, text);
        }
        if let Some(branches) = schema["anyOf"].as_array().or(schema["oneOf"].as_array()) {
            return either(branches.iter().filter_map(|branch| self.value(branch, text, depth + 1)));
        }
        let may_be = |name: &str| match &schema["type"] {
            Value::Array(names) => names.iter().any(|it| it == name),
            one => one.is_null() || one == name,
        };
        let walked = match first {
            '{' if may_be("object") => return self.object(schema, &text[1..], depth + 1),
            '[' if may_be("array") => return self.array(schema, &text[1..], depth + 1),
            '"' if may_be("string") => scalars::string(schema, text),
            't' | 'f' if may_be("boolean") => scalars::one_of(&[true.into(), false.into()], text),
            'n' if may_be("null") => scalars::one_of(&[Value::Null], text),
            '-' | '0'..='9' if may_be("number") || may_be("integer") => {
                scalars::number(schema, !may_be("number"), text)
            }
            _ => None,
        }?;
        let left = if let Walked::Closed(behind) = walked { behind.len() } else { 0 };
        self.spend((text.len() - left) / 16).map(|()| walked)
    }

    /// A value that has not begun.
    fn whole(&self, schema: &Value) -> Option<Format> {
        let (mut part, text) = (if schema.is_null() { json!(true) } else { schema.clone() }, schema.to_string());
        self.spend(text.len())?;
        if text.contains(r#""$ref":"#) {
            self.spend(self.schema.document_bytes)?;
            part.as_object_mut()?.insert("$defs".into(), self.schema.document["$defs"].clone());
        }
        Some(Format::JsonSchema { json_schema: part })
    }

    fn spend(&self, steps: usize) -> Option<()> {
        self.steps.set(self.steps.get().saturating_sub(steps));
        (self.steps.get() > 0).then_some(())
    }
}

/// Where a value ends does not depend on its schema, so any branch that closes it will do.
fn either<'a>(branches: impl Iterator<Item = Walked<'a>>) -> Option<Walked<'a>> {
    let mut open = Vec::new();
    for branch in branches {
        match branch {
            Walked::Closed(_) => return Some(branch),
            Walked::Open(rest) => open.push(rest),
        }
    }
    Format::any_of(open).map(Walked::Open)
}

/// Points each reference at the schema's place in the document, and looks for keywords that cannot be followed.
fn prepare(schema: &mut Value) -> Option<()> {
    let Some(keywords) = schema.as_object_mut() else { return Some(()) };
    unwrap_single_all_of(keywords);
    for (keyword, value) in keywords {
        match (keyword.as_str(), value) {
            ("uniqueItems", Value::Bool(false)) => {}
            (keyword, _) if UNFOLLOWED.contains(&keyword) => return None,
            ("$ref", Value::String(pointer)) => *pointer = format!("#/$defs/root{}", pointer.strip_prefix('#')?),
            ("properties" | "$defs" | "definitions", Value::Object(named)) => {
                named.values_mut().try_for_each(prepare)?
            }
            ("anyOf" | "oneOf" | "prefixItems", Value::Array(list)) => list.iter_mut().try_for_each(prepare)?,
            ("items", Value::Array(_)) => return None,
            ("items" | "additionalProperties", inner) => prepare(inner)?,
            _ => {}
        }
    }
    Some(())
}

/// Pydantic writes a reference with a description so.
fn unwrap_single_all_of(keywords: &mut Map<String, Value>) {
    if let Some([Value::Object(only)]) = keywords.get("allOf").and_then(Value::as_array).map(|it| &it[..]) {
        let only = only.clone();
        keywords.shift_remove("allOf");
        keywords.extend(only);
    }
}
