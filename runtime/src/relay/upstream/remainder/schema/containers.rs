//! The rest of an object or an array. Each text begins after the opening bracket.

use serde_json::{Map, Value, json};

use super::{SPACE, Walked, Walker, scalars::Scanned};
use crate::relay::upstream::remainder::Format;

/// An object's schema, and the keys that have come so far.
#[derive(Clone)]
struct Members<'s> {
    schema: &'s Value,
    /// Those that have not come, in the schema's order.
    unseen: Vec<(&'s String, &'s Value)>,
}

impl Walker<'_> {
    pub(super) fn object<'a>(&self, schema: &Value, mut text: &'a str, depth: u32) -> Option<Walked<'a>> {
        let mut members = Members { schema, unseen: properties(schema).into_iter().flatten().collect() };
        let open = |parts: Vec<Format>| Some(Walked::Open(Format::sequence(parts)));
        text = text.trim_start_matches(SPACE);
        if text.is_empty() {
            let some = self.rest_from_key(&members, "").map(|key| Format::sequence([Format::text("\""), key]));
            return open(vec![
                space(),
                Format::any_of(some.into_iter().chain(members.may_end().then(|| Format::text("}"))))?,
            ]);
        }
        if let Some(behind) = text.strip_prefix('}') {
            return members.may_end().then_some(Walked::Closed(behind));
        }
        loop {
            self.spend(members.unseen.len() + 1)?;
            if text.is_empty() {
                return open(vec![space(), Format::text("\""), self.rest_from_key(&members, "")?]);
            }
            let key = Scanned::of(text.strip_prefix('"')?);
            let Some(behind) = key.behind else { return open(vec![self.rest_from_key(&members, key.inside)?]) };
            let value = members.take(&serde_json::from_str::<String>(&text[..key.inside.len() + 2]).ok()?);
            text = behind.trim_start_matches(SPACE);
            if text.is_empty() {
                return open(vec![mark(":"), space(), self.whole(value)?, self.later_members(&members)?]);
            }
            text = text.strip_prefix(':')?;
            let before = if text.trim_start_matches(SPACE).is_empty() { space() } else { Format::nothing() };
            text = match self.value(value, text, depth)? {
                Walked::Open(rest) => return open(vec![before, rest, self.later_members(&members)?]),
                Walked::Closed(behind) => behind.trim_start_matches(SPACE),
            };
            match text.split_at_checked(1) {
                Some((",", more)) => text = more.trim_start_matches(SPACE),
                Some(("}", behind)) => return members.may_end().then_some(Walked::Closed(behind)),
                _ if text.is_empty() => return open(vec![self.later_members(&members)?]),
                _ => return None,
            }
        }
    }

    /// From inside a key to the end of the object. Like the engines, it passes over no required member.
    fn rest_from_key(&self, members: &Members, begun: &str) -> Option<Format> {
        let in_order = members.unseen.iter().position(|(key, _)| members.is_required(key)).map(|at| at + 1);
        let mut alternatives = Vec::new();
        for (at, (key, value)) in members.unseen.iter().enumerate() {
            if let Some(rest) = json!(key).to_string()[1..].strip_prefix(begun)
                && (alternatives.is_empty() || in_order.is_none_or(|end| at < end))
            {
                let mut later = members.clone();
                later.take(key);
                let parts = [Format::text(rest), mark(":"), space(), self.whole(value)?, self.later_members(&later)?];
                alternatives.push(Format::sequence(parts));
            }
        }
        if let Some(value) = members.extra().filter(|_| alternatives.is_empty()) {
            let Walked::Open(key) = super::scalars::string(&Value::Null, &format!("\"{begun}"))? else { return None };
            return Some(Format::sequence([key, mark(":"), space(), self.whole(value)?, self.later_members(members)?]));
        }
        Format::any_of(alternatives)
    }

    /// From after a member's value to the end of the object.
    fn later_members(&self, members: &Members) -> Option<Format> {
        let member =
            |key, value| Some(Format::sequence([mark(","), space(), key, mark(":"), space(), self.whole(value)?]));
        let mut parts = Vec::new();
        for (key, value) in &members.unseen {
            let one = member(Format::text(json!(key).to_string()), value)?;
            parts.push(if members.is_required(key) { one } else { one.optional() });
        }
        if let Some(value) = members.extra() {
            parts.push(member(self.whole(&json!({"type": "string"}))?, value)?.repeat(0, None));
        }
        Some(Format::sequence(parts.into_iter().chain([mark("}")])))
    }

    pub(super) fn array<'a>(&self, schema: &Value, mut text: &'a str, depth: u32) -> Option<Walked<'a>> {
        let (least, most) = bounds(schema);
        let open = |parts: Vec<Format>| Some(Walked::Open(Format::sequence(parts)));
        text = text.trim_start_matches(SPACE);
        if text.is_empty() {
            let some = || Some(Format::sequence([self.whole(item(schema, 0))?, self.later_items(schema, 1)?]));
            let some = some().filter(|_| most != Some(0));
            return open(vec![
                space(),
                Format::any_of(some.into_iter().chain((least == 0).then(|| Format::text("]"))))?,
            ]);
        }
        if let Some(behind) = text.strip_prefix(']') {
            return (least == 0).then_some(Walked::Closed(behind));
        }
        for count in 1..=most.unwrap_or(u64::MAX) {
            let before = if text.is_empty() { space() } else { Format::nothing() };
            text = match self.value(item(schema, count - 1), text, depth)? {
                Walked::Open(rest) => return open(vec![before, rest, self.later_items(schema, count)?]),
                Walked::Closed(behind) => behind.trim_start_matches(SPACE),
            };
            match text.split_at_checked(1) {
                Some((",", more)) => text = more.trim_start_matches(SPACE),
                Some(("]", behind)) => return (count >= least).then_some(Walked::Closed(behind)),
                _ if text.is_empty() => return open(vec![self.later_items(schema, count)?]),
                _ => return None,
            }
        }
        None
    }

    /// From after so many items to the end of the array.
    fn later_items(&self, schema: &Value, count: u64) -> Option<Format> {
        let (least, most) = bounds(schema);
        let one = |at| Some(Format::sequence([mark(","), space(), self.whole(item(schema, at))?]));
        let listed = count.max(schema["prefixItems"].as_array().map_or(0, Vec::len) as u64);
        let mut parts = (count..listed).map(one).collect::<Option<Vec<_>>>()?;
        let is_tuple = schema.get("prefixItems").is_some() && schema.get("items").is_none();
        if !is_tuple && schema["items"] != false {
            parts.push(one(listed)?.repeat(least.saturating_sub(listed), most.map(|most| most.saturating_sub(listed))));
        }
        Some(Format::sequence(parts.into_iter().chain([mark("]")])))
    }
}

impl<'s> Members<'s> {
    /// The schema of this key's value. Optional members that the key has passed over will not come.
    fn take(&mut self, key: &str) -> &'s Value {
        if let Some(at) = self.unseen.iter().position(|(name, _)| *name == key) {
            let (passed, later) = (&self.unseen[..at], &self.unseen[at + 1..]);
            self.unseen = passed.iter().filter(|(name, _)| self.is_required(name)).chain(later).copied().collect();
        }
        properties(self.schema).and_then(|all| all.get(key)).unwrap_or(&self.schema["additionalProperties"])
    }

    fn is_required(&self, key: &str) -> bool {
        self.schema["required"].as_array().is_some_and(|keys| keys.iter().any(|it| it == key))
    }

    fn may_end(&self) -> bool {
        !self.unseen.iter().any(|(key, _)| self.is_required(key))
    }

    /// The schema of members that are not listed. Engines allow them only if the schema says so, or lists none.
    fn extra(&self) -> Option<&'s Value> {
        let extra = &self.schema["additionalProperties"];
        let is_allowed =
            if extra.is_null() { properties(self.schema).is_none_or(Map::is_empty) } else { *extra != false };
        is_allowed.then_some(extra)
    }
}

fn properties(schema: &Value) -> Option<&Map<String, Value>> {
    schema["properties"].as_object()
}

fn item(schema: &Value, at: u64) -> &Value {
    schema["prefixItems"].get(at as usize).unwrap_or(&schema["items"])
}

fn bounds(schema: &Value) -> (u64, Option<u64>) {
    (schema["minItems"].as_u64().unwrap_or(0), schema["maxItems"].as_u64())
}

fn space() -> Format {
    Format::regex(r"[ \n\t]*")
}

/// A sign, with any white space before it.
fn mark(sign: &str) -> Format {
    Format::regex(format!(r"[ \n\t]*{}", regex_syntax::escape(sign)))
}
