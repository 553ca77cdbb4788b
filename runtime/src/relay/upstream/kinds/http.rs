//! Any HTTP server, such as Triton or TensorFlow Serving. Its calls are passed on and drained.

use lastword_policy::{pod::ASSUMED_PLACES, route::Probe};
use serde::Deserialize;

use crate::relay::upstream::{
    Finding, Hints, Kind, Pages, Profile, Promise, Response, Unread, continuation::Continuer, models::Models,
};

pub struct Http;

#[derive(Deserialize)]
struct TensorFlowStatus {
    model_version_status: Vec<Version>,
}

#[derive(Deserialize)]
struct Version {
    state: String,
}

impl Kind for Http {
    fn examine(&self, pages: &Pages, hints: &Hints) -> Result<Option<Finding>, Unread> {
        let (engine, is_ready) = if pages.get("/v2/health/live")?.status.is_success() {
            ("triton", is_ready(pages, hints, "/v2/health/ready")?)
        } else if let Some(first) = hints.ready_paths.first() {
            let is_tensorflow = pages.get(first)?.json::<TensorFlowStatus>().is_some();
            (if is_tensorflow { "tensorflow-serving" } else { "http" }, is_ready(pages, hints, first)?)
        } else {
            return Ok(None);
        };
        let profile = Profile { promise: Promise::Drain, ..Models::default().profile(engine, &hints.model_version) };
        Ok(Some(if is_ready {
            Finding::ready(profile, 0, ASSUMED_PLACES, 0)
        } else {
            Finding::unready(Probe::Loading)
        }))
    }

    fn canaries(&self, _: &Profile, _: Option<&str>) -> Vec<(&'static str, String)> {
        Vec::new()
    }
}

/// A server with no list of models may have OpenAI's other routes all the same.
impl Continuer for Http {}

/// By the operator's paths if there are any, and otherwise by the kind's own.
pub fn is_ready(pages: &Pages, hints: &Hints, own_path: &str) -> Result<bool, Unread> {
    let mut all_are = !hints.ready_paths.is_empty() || says_ready(pages.get(own_path)?);
    for path in &hints.ready_paths {
        all_are &= says_ready(pages.get(path)?);
    }
    Ok(all_are)
}

/// TensorFlow Serving answers 200 whatever the state of a model.
fn says_ready(page: &Response) -> bool {
    let is_available = |status: TensorFlowStatus| status.model_version_status.iter().any(|it| it.state == "AVAILABLE");
    page.status.is_success() && page.json().is_none_or(is_available)
}
