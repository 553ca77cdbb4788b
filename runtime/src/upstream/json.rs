//! A JSON object whose members stay exactly as they were written, unless they are set.

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};

use super::Garbled;

pub const UNEXPECTED: Garbled = Garbled("an event or a response is not the JSON that was expected");

#[derive(Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Object(pub IndexMap<String, Box<RawValue>>);

/// As text first, because serde does not check the strings that it passes over.
pub fn parse<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, Garbled> {
    serde_json::from_str(text(bytes)?).map_err(|_| UNEXPECTED)
}

pub fn text(bytes: &[u8]) -> Result<&str, Garbled> {
    str::from_utf8(bytes).map_err(|_| Garbled("an event is not UTF-8"))
}

impl Object {
    /// `None` for null too.
    pub fn raw(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|value| value.get()).filter(|text| *text != "null")
    }

    pub fn get<'a, T: Deserialize<'a>>(&'a self, name: &str) -> Result<Option<T>, Garbled> {
        self.raw(name).map(serde_json::from_str).transpose().map_err(|_| UNEXPECTED)
    }

    pub fn set(&mut self, name: &str, value: &impl Serialize) {
        self.0.insert(name.into(), to_raw_value(value).expect("it is plain data"));
    }

    /// Makes it null, if it is there.
    pub fn clear(&mut self, name: &str) {
        if let Some(value) = self.0.get_mut(name) {
            *value = RawValue::NULL.to_owned();
        }
    }

    /// Returns whether it was there.
    pub fn remove(&mut self, name: &str) -> bool {
        self.0.shift_remove(name).is_some()
    }
}
