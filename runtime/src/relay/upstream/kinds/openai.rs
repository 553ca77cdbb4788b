//! Any other OpenAI-compatible server. An answer is replayed with its seed, and compared.

use lastword_policy::{pod::ASSUMED_PLACES, route::Probe};

use super::http;
use crate::relay::upstream::{
    Finding, Hints, Isolation, Kind, Pages, Unread,
    continuation::Continuer,
    models::{self, Models},
};

const HEALTH_PATHS: [&str; 2] = ["/ready", "/health"];

pub struct OpenAi;

impl Kind for OpenAi {
    fn isolation(&self) -> Isolation {
        Isolation::SaltIfTaken
    }

    fn examine(&self, pages: &Pages, hints: &Hints) -> Result<Option<Finding>, Unread> {
        let Some(models) = Models::read(pages.get(models::PATH)?) else { return Ok(None) };
        Ok(Some(if is_ready(pages, hints, &HEALTH_PATHS)? {
            Finding::ready(models.profile("openai", &hints.model_version), 0, ASSUMED_PLACES, 0)
        } else {
            Finding::unready(Probe::Loading)
        }))
    }

    fn examine_pool(&self, pages: &Pages, hints: &Hints) -> Result<Option<Finding>, Unread> {
        let ready =
            |models: Models| Finding::ready(models.profile("openai", &hints.model_version), 0, ASSUMED_PLACES, 0);
        Ok(Models::read(pages.get(models::PATH)?).map(ready))
    }

    /// llama-cpp-python ends its stream when this route waits for the model. It has no health route, and may be
    /// streaming for another gateway. The 404 of such a route shows just as well that a server is there.
    fn reuses(&self, last: &Pages, is_busy: bool) -> Option<&'static str> {
        (is_busy || HEALTH_PATHS.iter().all(|path| last.lacks(path))).then_some(models::PATH)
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
