//! Health and metrics, open on both ports.

use actix_web::{
    HttpRequest, HttpResponse,
    http::header,
    web::{self, Data, ServiceConfig},
};
use lastword_policy::pod::Refusal;
use prometheus::{TEXT_FORMAT, TextEncoder};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Core, error::resource};
use crate::{
    answer::{Failure, code},
    base::{
        fitness::Report,
        resume::ways::{Promise, Ways},
        telemetry::engines,
    },
};

/// What a ready server tells a gateway.
#[derive(Serialize, Deserialize, utoipa::ToSchema)]
pub struct Readiness {
    pub status: String,
    /// The model's fingerprint.
    pub model: String,
    /// The model's version in words.
    #[serde(default)]
    pub label: String,
    /// What its trial generations have shown.
    #[schema(value_type = Option<Object>)]
    pub trial: Option<Report>,
    /// What requests may call it, and its adapters.
    pub names: Vec<String>,
    /// Sequences that have places or wait for them.
    pub load: usize,
    /// The places of the workers that take requests now.
    pub capacity: usize,
    /// How many steps the workers have run. It tells a server that is busy from one that is stuck.
    pub steps: u64,
    /// From `lastword wrap`: the kind of its engine, and what becomes of an answer that is cut there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub engine: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    pub promise: Option<Promise>,
    /// From `lastword wrap`: the ways of continuing an answer that its engine has passed a trial of.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Vec<String>>)]
    pub passed: Option<Ways>,
    /// From `lastword wrap`: its operator has paused the engine.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub paused: bool,
}

pub fn routes(config: &mut ServiceConfig) {
    let probe = |path| resource(path, "GET, HEAD");
    config
        .service(probe("/health").get(ready).head(ready))
        .service(probe("/health/ready").get(ready).head(ready))
        .service(probe("/health/live").get(live).head(live))
        .service(resource("/version", "GET").get(async || web::Json(json!({"version": lastword_protocol::RELEASE}))))
        .service(resource("/metrics", "GET").get(metrics));
}

pub async fn ready(core: Data<Core>) -> Result<HttpResponse, Failure> {
    let places = core.board.read(|pod| pod.unready.map_or(Ok((pod.load, pod.capacity)), Err));
    let (load, capacity) = places.map_err(|refusal| match (refusal, core.board.failed_trial()) {
        (Refusal::Loading | Refusal::NoWorker, Some(cause)) => Failure::new(code::TRIAL_FAILED, cause),
        _ => refusal.into(),
    })?;
    let (promise, passed) = core.engine.get().map(|_| core.board.engine_promise()).unzip();
    Ok(HttpResponse::Ok().json(Readiness {
        status: "ready".into(),
        model: core.fingerprint.get().cloned().unwrap_or_default(),
        label: core.board.label.get().unwrap_or_default(),
        trial: core.board.report(),
        names: core.board.model_names.get(),
        load,
        capacity,
        steps: core.board.steps(),
        engine: core.engine.get().cloned(),
        promise,
        passed,
        paused: core.engine.get().is_some() && core.board.is_paused(),
    }))
}

pub async fn live(core: Data<Core>) -> Result<HttpResponse, Failure> {
    if core.board.read(|pod| pod.needs_restart) {
        return Err(Failure::new(code::NO_WORKER, "every worker keeps failing to start"));
    }
    Ok(HttpResponse::Ok().json(json!({"status": "alive"})))
}

async fn metrics(core: Data<Core>, request: HttpRequest) -> Result<HttpResponse, Failure> {
    // Read first, so that the page shows at least this many.
    let losses = core.metrics.losses();
    let mut page = TextEncoder.encode_to_string(&core.board.gather(&core.metrics)).map_err(Failure::internal)?;
    let pages: Vec<_> = core.board.processes().into_iter().map(|it| it.metrics).collect();
    engines::append(&mut page, &pages, core.board.held.get().unwrap_or(0));
    core.board.scraped.notify_waiters();
    let scraper = (request.peer_addr().map(|peer| peer.ip()), request.headers().get(header::USER_AGENT));
    core.scrapes.record(scraper, losses);
    Ok(HttpResponse::Ok().content_type(TEXT_FORMAT).body(page))
}
