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
use tracing::info;

use super::{
    Core,
    error::resource,
    guard::{self, Door},
};
use crate::{
    answer::{Failure, code},
    process::{status::Status, supervisor::Ask},
};

const PAGE_POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; connect-src 'self'; frame-ancestors 'none'";

/// A misspelt `worker` must not drain the whole pod, so unknown names are refused.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct DrainQuery {
    worker: Option<WorkerId>,
    pod: Option<String>,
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
        resource("/v1/status", "GET").get(async |core: Data<Core>| status(&core)),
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
    let DrainQuery { worker, pod } = query(&request)?;
    if let Some(pod) = pod {
        return take_out(&core, &pod, worker, true);
    }
    match ask(&core, Event::Drain(worker)).await {
        // A hook may come twice, or after the signal, and what it asks for is then already so.
        Err(Refusal::ShuttingDown) if worker.is_none() => {}
        other => other.map_err(conflict)?,
    }
    Ok(status(&core))
}

async fn undrain(core: Data<Core>, request: HttpRequest) -> StatusResult {
    let DrainQuery { worker, pod } = query(&request)?;
    if let Some(pod) = pod {
        return take_out(&core, &pod, worker, false);
    }
    ask(&core, Event::Undrain(worker)).await.map_err(conflict)?;
    Ok(status(&core))
}

fn take_out(core: &Core, name: &str, worker: Option<WorkerId>, is_out: bool) -> StatusResult {
    let fleet = core.board.fleet.get().filter(|_| !core.is_pod && worker.is_none());
    let fleet = fleet.ok_or_else(|| Failure::invalid("pod", "only a gateway has pods, and it has no workers"))?;
    let pods: Vec<_> = core.board.upstreams().into_iter().filter(|pod| pod.is_called(name)).collect();
    if pods.is_empty() {
        return Err(Failure::new(code::NO_SUCH_POD, "no pod has that name or address: see `lastword status`"));
    }
    for pod in pods {
        info!(pod = pod.url, name = pod.name, "Pod {} by hand", if is_out { "taken out" } else { "put back" });
        fleet.take_out(&pod.url, is_out);
    }
    Ok(status(core))
}

fn status(core: &Core) -> Json<Status> {
    Json(Status::of(&core.board, &core.metrics))
}

async fn shut_down(core: Data<Core>, request: HttpRequest) -> StatusResult {
    let ShutdownQuery { terminating } = query(&request)?;
    ask(&core, Event::Shutdown(if terminating { Cause::Hook } else { Cause::Admin })).await?;
    if terminating {
        core.board.reached(Phase::CloseAdmission).await;
    }
    Ok(status(&core))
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
