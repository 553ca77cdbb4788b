//! `lastword gateway`: holds clients' connections in front of pods, and continues an answer when its pod goes.
//!
//! It knows no model. It is a client of the resume protocol, and keeps nothing beyond its live requests.

mod backend;
mod discovery;
mod kubernetes;
mod leg;
mod pool;
mod relay;

use std::{sync::Arc, time::Duration};

use actix_web::{
    HttpRequest, HttpResponse,
    web::{self, Data, Payload, ServiceConfig},
};
use anyhow::Result;
use futures_util::{StreamExt, stream};

use self::{
    pool::Pool,
    relay::{Item, Relay},
};
use crate::{
    actors::supervisor::Loaded,
    api::openai::Route,
    cli,
    http::{
        Core,
        body::Body,
        error::{ApiError, no_such_route, resource},
        sse,
    },
    lifecycle::{self, Role},
    pod::Limits,
    telemetry,
};

/// A stream's status waits this long for a pod's. Then it is 200, so that comments can keep the connection alive.
const COMMIT_AFTER: Duration = Duration::from_secs(5);

#[derive(Clone)]
struct Gateway(Arc<Pool>);

pub fn run(options: cli::Gateway) -> ! {
    let common = options.common.clone();
    let (grace, withdraw_delay) = (common.grace_period, common.withdraw_delay);
    // It has no workers, which is all that the other limits are about.
    let limits = Limits { grace, withdraw_delay, stall_timeout: Duration::ZERO, max_queue: 0, max_seqs: 0 };
    let metrics = lifecycle::metrics(None, &leg::Cause::ALL.map(leg::Cause::name));
    lifecycle::run(&common, limits, metrics, || Gateway(Arc::new(Pool::new(options))))
}

impl Role for Gateway {
    fn routes(&self, config: &mut ServiceConfig) {
        config.app_data(Data::from(self.0.clone()));
        for path in Route::ALL.map(Route::path).into_iter().chain(["/tokenize", "/detokenize"]) {
            config.service(resource(path, "POST").post(forward));
        }
        for path in ["/v1/models", "/v1/models/{name:.+}", "/openapi.json"] {
            config.service(resource(path, "GET").get(forward));
        }
    }

    /// It is ready with no pod, because it then holds requests.
    async fn start(self, core: Data<Core>) -> Result<()> {
        discovery::start(self.0, core.metrics.clone()).await?;
        core.supervisor.do_send(Loaded(Vec::new()));
        Ok(())
    }
}

async fn forward(
    core: Data<Core>,
    pool: Data<Pool>,
    request: HttpRequest,
    payload: Payload,
) -> Result<HttpResponse, ApiError> {
    // reqwest would resolve `..` in a model's name, and so reach any route of a pod.
    let resolved = reqwest::Url::parse(&format!("http://pod{}", request.path()));
    if !resolved.is_ok_and(|url| url.path() == request.path() || url.path().starts_with("/v1/models/")) {
        return no_such_route(request).await;
    }
    let span = telemetry::request_span(&request);
    let body = Body::read(&core, &request, payload).await?;
    core.may_admit()?;
    let mut call = leg::Call::new(&request, &span);
    if request.method() == actix_web::http::Method::POST {
        call = web::block(move || call.with_body(&body)).await.map_err(ApiError::internal)??;
    }
    let (streamed, resumable) = (call.streamed, call.resumable);
    let (ticket, cut) = core.admit(0, Default::default(), span).await?;
    let mut items = Box::pin(Relay::new(call, ticket, pool.into_inner(), core.metrics.clone()).into_stream(cut));
    if !streamed {
        // Comments cannot keep this connection alive: they would settle its status, and an error would then pass for
        // a success.
        while let Some(item) = items.next().await {
            if let Item::Reply(response) = item {
                return Ok(response.into());
            }
        }
        return Err(ApiError::internal("the relay ended with no reply"));
    }
    let first = tokio::time::timeout(COMMIT_AFTER, items.next()).await.ok().flatten();
    if let Some(Item::Reply(response)) = first {
        return Ok(response.into());
    }
    Ok(sse::respond(HttpResponse::Ok(), stream::iter(first).chain(items).map(move |item| item.into_events(resumable))))
}
