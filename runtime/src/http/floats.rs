//! Reads floats to their last digit, for a prompt that shows them.
//!
//! serde_json's own `float_roundtrip` would apply to every body, and resume strings hold digests of bodies as they are
//! read without it.

use std::collections::HashMap;

use serde_json::{Value, value::RawValue};

/// `value` was parsed from `text`.
pub fn restore(value: &mut Value, text: &str) {
    match value {
        _ if !has_float(value) => {}
        Value::Array(items) => {
            let written: Vec<&RawValue> = serde_json::from_str(text).unwrap_or_default();
            items.iter_mut().zip(written).for_each(|(item, text)| restore(item, text.get()));
        }
        Value::Object(fields) => {
            for (name, text) in serde_json::from_str::<HashMap<String, &RawValue>>(text).unwrap_or_default() {
                if let Some(field) = fields.get_mut(&name) {
                    restore(field, text.get());
                }
            }
        }
        _ => *value = text.trim().parse::<f64>().map_or(value.take(), Value::from),
    }
}

pub fn has_float(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(has_float),
        Value::Object(fields) => fields.values().any(has_float),
        _ => value.is_f64(),
    }
}
