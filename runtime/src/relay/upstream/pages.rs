//! The pages that one probe has read.

use std::collections::HashMap;

use memchr::memmem;
use nom_openmetrics::{Sample, parser};
use serde::de::DeserializeOwned;

use super::{Kind, Response, models};

/// No path is so.
const GREETING: &str = "greeting";

#[derive(Clone, Default)]
pub struct Pages(pub HashMap<String, Response>);

/// The page that is needed next.
pub struct Unread {
    pub path: String,
    /// The probe does not wait long for it, and does not fail with it.
    pub is_optional: bool,
}

impl Pages {
    pub(super) fn get(&self, path: &str) -> Result<&Response, Unread> {
        self.0.get(path).ok_or_else(|| Unread { path: path.into(), is_optional: false })
    }

    pub(super) fn optional(&self, path: &str) -> Result<&Response, Unread> {
        self.get(path).map_err(|unread| Unread { is_optional: true, ..unread })
    }

    /// The response to a pool's greeting.
    pub fn greeting(&self) -> Option<&Response> {
        self.0.get(GREETING)
    }

    pub fn add_greeting(&mut self, response: Response) {
        self.0.insert(GREETING.into(), response);
    }

    pub fn without_models(mut self) -> Self {
        self.0.remove(models::PATH);
        self
    }

    /// Whether it was read, and the server has no such route.
    pub(super) fn lacks(&self, path: &str) -> bool {
        self.0.get(path).is_some_and(|page| page.status.is_client_error())
    }

    /// What the next probe of the same server starts with.
    pub fn reused_by(&self, kind: &dyn Kind, is_busy: bool) -> Self {
        let reused = kind.reuses(self, is_busy).and_then(|path| self.0.get_key_value(path));
        Self(reused.map(|(path, page)| (path.clone(), page.clone())).into_iter().collect())
    }
}

impl Response {
    pub fn json<T: DeserializeOwned>(&self) -> Option<T> {
        serde_json::from_slice(&self.body).ok()
    }

    pub(super) fn success<T: DeserializeOwned>(&self) -> Option<T> {
        self.json().filter(|_| self.status.is_success())
    }

    /// The samples of a Prometheus metric. Only their own lines are parsed, since a page has thousands.
    pub(super) fn samples(&self, metric: &str) -> Vec<Sample<'_>> {
        let starts = memmem::find_iter(&self.body, metric).filter(|&at| at == 0 || self.body[at - 1] == b'\n');
        let lines = starts.filter_map(|at| self.body[at..].split_inclusive(|byte| *byte == b'\n').next());
        let families = lines.filter_map(|line| parser::family(str::from_utf8(line).ok()?).ok());
        families.flat_map(|(_, family)| family.samples).filter(|sample| sample.name() == metric).collect()
    }
}

pub(super) fn label(sample: &Sample, name: &str) -> Option<String> {
    sample.labels().iter().find(|label| label.name == name).map(|label| label.value.clone())
}
