//! Any other OpenAI-compatible server. An answer is replayed with its seed, and compared.

use lastword_policy::{pod::ASSUMED_PLACES, route::Probe};

use super::http;
use crate::relay::upstream::{
    Finding, Hints, Kind, Pages, Unread,
    continuation::Continuer,
    models::{self, Models},
};

pub struct OpenAi;

impl Kind for OpenAi {
    fn examine(&self, pages: &Pages, hints: &Hints) -> Result<Option<Finding>, Unread> {
        let Some(models) = Models::read(pages.get(models::PATH)?) else { return Ok(None) };
        Ok(Some(if is_ready(pages, hints, &["/ready", "/health"])? {
            Finding::ready(models.profile("openai", &hints.model_version), 0, ASSUMED_PLACES, 0)
        } else {
            Finding::unready(Probe::Loading)
        }))
    }
}

impl Continuer for OpenAi {}

/// By the first of these paths that the server has, or else by its list of models.
pub fn is_ready(pages: &Pages, hints: &Hints, paths: &[&str]) -> Result<bool, Unread> {
    for path in paths {
        if !pages.get(path)?.status.is_client_error() {
            return http::is_ready(pages, hints, path);
        }
    }
    http::is_ready(pages, hints, models::PATH)
}
