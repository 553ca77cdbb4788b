//! OpenAI's routes. A request is parsed (`wire`), checked and tokenised (`plan`), run, and written out (`writer`).

mod deliver;
mod document;
mod grammar;
mod logprobs;
mod plan;
mod prompts;
mod resuming;
mod sampling;
mod shapes;
mod tokens;
mod tools;
mod wire;
mod writer;

use std::{
    sync::{Arc, OnceLock},
    time::Instant,
};

use actix::ArbiterHandle;
use actix_web::{
    HttpRequest, HttpResponse,
    http::StatusCode,
    web::{self, Data, Json, Payload, ServiceConfig},
};
use serde_json::Value;

use self::{
    plan::Plan,
    shapes::{Card, Cards},
};
use crate::{
    actors::{
        request::{Job, Request},
        ticket::Prefixes,
    },
    http::{
        Core,
        body::Body,
        error::{ApiError, resource},
        probes::MODEL_HEADER,
        sse,
    },
    model::Model,
    pod::Refusal,
    telemetry,
};

pub struct Api {
    name: String,
    model: OnceLock<Arc<Model>>,
    started: i64,
    pub arbiter: ArbiterHandle,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Route {
    Chat,
    Completions,
    Generate,
}

impl Route {
    pub const ALL: [Self; 3] = [Self::Chat, Self::Completions, Self::Generate];

    pub fn path(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Completions => "/v1/completions",
            Self::Generate => "/generate",
        }
    }
}

impl Api {
    pub fn new(name: String, arbiter: ArbiterHandle) -> Self {
        Self { name, model: OnceLock::new(), started: jiff::Timestamp::now().as_second(), arbiter }
    }

    pub fn provide(&self, model: Arc<Model>) {
        let _ = self.model.set(model);
    }

    fn model(&self) -> Result<&Arc<Model>, ApiError> {
        self.model.get().ok_or(Refusal::Loading.into())
    }

    /// There is one model, so a request need not name it.
    fn check_name(&self, asked: Option<&str>) -> Result<(), ApiError> {
        match asked.filter(|asked| !asked.is_empty() && *asked != self.name) {
            None => Ok(()),
            Some(asked) => {
                let message = format!("the model `{asked:.200}` does not exist: this server has `{}`", self.name);
                Err(ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message).about("model"))
            }
        }
    }

    fn card(&self) -> Result<Card, ApiError> {
        let (id, max_model_len) = (self.name.clone(), self.model()?.context);
        Ok(Card { id, object: "model", created: self.started, owned_by: "lastword", max_model_len })
    }
}

pub fn routes(config: &mut ServiceConfig) {
    for route in Route::ALL {
        let handler = move |core, api, request, payload| generate(route, core, api, request, payload);
        config.service(resource(route.path(), "POST").post(handler));
    }
    config
        .service(
            resource("/tokenize", "POST")
                .post(|core, api, request, body| convert(tokens::tokenize, core, api, request, body)),
        )
        .service(
            resource("/detokenize", "POST")
                .post(|core, api, request, body| convert(tokens::detokenize, core, api, request, body)),
        )
        .service(resource("/openapi.json", "GET").get(async || Json(document::document())));
    let list = async |api: Data<Api>| api.card().map(|card| Json(Cards { object: "list", data: vec![card] }));
    let one = async |api: Data<Api>, name: web::Path<String>| api.check_name(Some(&name)).and(api.card()).map(Json);
    config.service(resource("/v1/models", "GET").get(list)).service(resource("/v1/models/{name:.+}", "GET").get(one));
}

async fn convert<T: Send + 'static>(
    work: fn(&Value, &Api) -> Result<T, ApiError>,
    core: Data<Core>,
    api: Data<Api>,
    request: HttpRequest,
    payload: Payload,
) -> Result<Json<T>, ApiError> {
    let body = Body::read(&core, &request, payload).await?;
    web::block(move || work(&body.parse()?, &api)).await.map_err(ApiError::internal)?.map(Json)
}

async fn generate(
    route: Route,
    core: Data<Core>,
    api: Data<Api>,
    request: HttpRequest,
    payload: Payload,
) -> Result<HttpResponse, ApiError> {
    let (arrived, span) = (Instant::now(), telemetry::request_span(&request));
    // Read first: a refusal that leaves the body unread closes the connection under the sender.
    let body = Body::read(&core, &request, payload).await?;
    core.may_admit()?;
    let planner = api.clone();
    // Off this thread, which is also writing other requests' tokens.
    let planned = web::block(move || Plan::new(route, &body.parse()?, &planner)).await;
    let Plan { answers, writer, streamed, grammar } = planned.map_err(ApiError::internal)??;
    if let Some(grammar) = grammar {
        grammar.check(&core, api.model()?).await?;
    }

    span.record("gen_ai.response.id", writer.id());
    span.record("gen_ai.usage.input_tokens", writer.prompt_tokens() as i64);
    let admitted = core.admit(answers.len(), Prefixes::of(answers[0].prompt()), span).await?;
    let (resumable, takes_events) = sse::wishes(&request);
    let job = Job { answers, resumable, board: core.board.clone(), arrived };
    let generation = Request::launch(job, admitted, &api.arbiter, core.metrics.clone());
    let mut response = HttpResponse::Ok();
    response.insert_header((MODEL_HEADER, core.fingerprint.get().map_or("", String::as_str)));
    if streamed || takes_events {
        Ok(deliver::events(response, generation, writer, resumable))
    } else {
        deliver::whole(response, generation, writer).await
    }
}
