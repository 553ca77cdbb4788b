//! The pages that one probe has read.

use std::collections::HashMap;

use bytes::Bytes;
use reqwest::StatusCode;
use serde::de::DeserializeOwned;

#[derive(Default)]
pub struct Pages(pub HashMap<String, Page>);

pub struct Page {
    pub status: StatusCode,
    pub body: Bytes,
}

/// The path of a page that is needed next.
pub struct Unread(pub String);

impl Pages {
    pub(super) fn get(&self, path: &str) -> Result<&Page, Unread> {
        self.0.get(path).ok_or_else(|| Unread(path.into()))
    }
}

impl Page {
    pub(super) fn json<T: DeserializeOwned>(&self) -> Option<T> {
        serde_json::from_slice(&self.body).ok()
    }

    pub(super) fn success<T: DeserializeOwned>(&self) -> Option<T> {
        self.json().filter(|_| self.status.is_success())
    }

    /// The labels and value of each sample of a Prometheus metric.
    pub(super) fn samples<'a>(&'a self, metric: &'a str) -> impl Iterator<Item = (&'a str, f64)> {
        str::from_utf8(&self.body).unwrap_or_default().lines().filter_map(move |line| {
            let (labels, value) = line.strip_prefix(metric)?.strip_prefix('{')?.rsplit_once("} ")?;
            Some((labels, value.parse().ok()?))
        })
    }
}

/// The value of a label. Prometheus's escapes are a subset of JSON's.
pub(super) fn label(labels: &str, name: &str) -> Option<String> {
    let (_, rest) = labels.split_once(&format!("{name}="))?;
    serde_json::Deserializer::from_str(rest).into_iter().next()?.ok()
}
