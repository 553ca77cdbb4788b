//! A JSON object whose members stay exactly as they were written, unless they are set.

use std::fmt;

use compact_str::CompactString;
use indexmap::IndexMap;
use serde::{
    Deserialize, Deserializer, Serialize,
    de::{MapAccess, Visitor, value::MapDeserializer},
};
use serde_json::value::{RawValue, to_raw_value};

use super::Garbled;

pub const UNEXPECTED: Garbled = Garbled("an event or a response is not the JSON that was expected");

/// Several are read for each token, so short names are not allocated, and the hash is a fast one.
#[derive(Default, Serialize)]
#[serde(transparent)]
pub struct Object(pub IndexMap<CompactString, Box<RawValue>, ahash::RandomState>);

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

    pub fn read<'a, T: Deserialize<'a>>(&'a self) -> Option<T> {
        T::deserialize(MapDeserializer::new(self.0.iter().map(|(name, value)| (name.as_str(), &**value)))).ok()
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

/// As the derived one, but with room for a chunk's members from the start.
impl<'de> Deserialize<'de> for Object {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self(IndexMap::with_capacity_and_hasher(7, ahash::RandomState::new())))
    }
}

impl<'de> Visitor<'de> for Object {
    type Value = Self;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut members: A) -> Result<Self, A::Error> {
        while let Some((name, value)) = members.next_entry()? {
            self.0.insert(name, value);
        }
        Ok(self)
    }
}
