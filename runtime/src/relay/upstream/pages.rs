//! The pages that one probe has read.

use std::collections::HashMap;

use nom_openmetrics::{Sample, parser};
use serde::de::DeserializeOwned;

use super::Response;

#[derive(Default)]
pub struct Pages(pub HashMap<String, Response>);

/// The path of a page that is needed next.
pub struct Unread(pub String);

impl Pages {
    pub(super) fn get(&self, path: &str) -> Result<&Response, Unread> {
        self.0.get(path).ok_or_else(|| Unread(path.into()))
    }
}

impl Response {
    pub(super) fn json<T: DeserializeOwned>(&self) -> Option<T> {
        serde_json::from_slice(&self.body).ok()
    }

    pub(super) fn success<T: DeserializeOwned>(&self) -> Option<T> {
        self.json().filter(|_| self.status.is_success())
    }

    /// The samples of a Prometheus metric. Only their own lines are parsed, since a page has thousands.
    pub(super) fn samples(&self, metric: &str) -> Vec<Sample<'_>> {
        let lines = str::from_utf8(&self.body).unwrap_or_default().split_inclusive('\n');
        let families = lines.filter(|line| line.starts_with(metric)).filter_map(|line| parser::family(line).ok());
        families.flat_map(|(_, family)| family.samples).filter(|sample| sample.name() == metric).collect()
    }
}

pub(super) fn label(sample: &Sample, name: &str) -> Option<String> {
    sample.labels().iter().find(|label| label.name == name).map(|label| label.value.clone())
}
