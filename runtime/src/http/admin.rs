//! Status, drain and shutdown by hand, and the page that shows them.

use actix_web::{
    HttpRequest, HttpResponse,
    http::header,
    middleware::from_fn,
    web::{Data, Json, Query, ServiceConfig},
};
use lastword_policy::pod::{Cause, Event, Phase, Refusal, WorkerId};
use serde::{Deserialize, de::DeserializeOwned};
use tokio::sync::oneshot;

use super::{
    Core,
    error::resource,
    guard::{self, Door},
};
use crate::{
    answer::{Failure, code},
    process::{board::Status, supervisor::Ask},
};

const PAGE_POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; frame-ancestors 'none'";

/// A misspelt `worker` must not drain the whole pod, so unknown names are refused.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DrainQuery {
    worker: Option<WorkerId>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ShutdownQuery {
    #[serde(default)]
    terminating: bool,
}

type StatusResult = Result<Json<Status>, Failure>;

pub fn routes(config: &mut ServiceConfig, door: Door) {
    let resources = [
        resource("/v1/status", "GET").get(async |core: Data<Core>| Json(core.board.status())),
        resource("/v1/drain", "POST, DELETE").post(drain).delete(undrain),
        resource("/shutdown", "GET, POST").get(shut_down).post(shut_down),
        resource("/v1/shutdown", "POST").post(shut_down),
    ];
    for resource in resources {
        config.service(resource.wrap(from_fn(move |core, request, next| guard::admin(door, core, request, next))));
    }
}

pub fn page(config: &mut ServiceConfig) {
    let page = async || {
        HttpResponse::Ok()
            .content_type("text/html; charset=utf-8")
            .insert_header((header::CONTENT_SECURITY_POLICY, PAGE_POLICY))
            .body(include_str!("admin.html"))
    };
    let guard = from_fn(|core, request, next| guard::admin(Door::Admin, core, request, next));
    config.service(resource("/", "GET").get(page).wrap(guard));
}

async fn drain(core: Data<Core>, request: HttpRequest) -> StatusResult {
    let DrainQuery { worker } = query(&request)?;
    match ask(&core, Event::Drain(worker)).await {
        // A hook may come twice, or after the signal, and what it asks for is then already so.
        Err(Refusal::ShuttingDown) if worker.is_none() => {}
        other => other.map_err(conflict)?,
    }
    Ok(Json(core.board.status()))
}

async fn undrain(core: Data<Core>, request: HttpRequest) -> StatusResult {
    let DrainQuery { worker } = query(&request)?;
    ask(&core, Event::Undrain(worker)).await.map_err(conflict)?;
    Ok(Json(core.board.status()))
}

async fn shut_down(core: Data<Core>, request: HttpRequest) -> StatusResult {
    let ShutdownQuery { terminating } = query(&request)?;
    ask(&core, Event::Shutdown(if terminating { Cause::Hook } else { Cause::Admin })).await?;
    if terminating {
        core.board.reached(Phase::CloseAdmission).await;
    }
    Ok(Json(core.board.status()))
}

async fn ask(core: &Core, event: Event) -> Result<(), Refusal> {
    let (reply, answer) = oneshot::channel();
    core.supervisor.do_send(Ask(event, reply));
    answer.await.unwrap_or(Err(Refusal::ShuttingDown))
}

fn conflict(refusal: Refusal) -> Failure {
    match refusal {
        Refusal::ShuttingDown => {
            Failure { status: 409, ..Failure::new(code::SHUTTING_DOWN, "a shutdown has begun, and is final") }
        }
        other => other.into(),
    }
}

fn query<T: DeserializeOwned>(request: &HttpRequest) -> Result<T, Failure> {
    Query::from_query(request.query_string()).map(Query::into_inner).map_err(|error| Failure::invalid("", error))
}
