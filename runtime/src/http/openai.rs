//! OpenAI's routes. A request is parsed (`wire`), checked and tokenised (`plan`), run, and written out (`reply`).

mod logprobs;
mod plan;
mod prompts;
mod reply;
mod sampling;
mod wire;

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
use futures_util::stream;
use serde_json::{Value, json};

use self::{plan::Plan, reply::Reply};
use super::{
    Core,
    body::Body,
    error::{ApiError, resource},
    sse,
};
use crate::{
    actors::{
        request::{Generation, Job, Output, Request},
        ticket::Prefixes,
    },
    model::Model,
    pod::Refusal,
    telemetry,
};

/// How much that is already waiting goes out in one write.
const BATCH_BYTES: usize = 16 << 10;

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

    pub fn provide(&self, model: Model) {
        let _ = self.model.set(Arc::new(model));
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

    fn card(&self) -> Result<Value, ApiError> {
        let (id, context) = (&self.name, self.model()?.context);
        Ok(
            json!({"id": id, "object": "model", "created": self.started, "owned_by": "lastword", "max_model_len": context}),
        )
    }
}

pub fn routes(config: &mut ServiceConfig) {
    for route in Route::ALL {
        let handler = move |core, api, request, payload| generate(route, core, api, request, payload);
        config.service(resource(route.path(), "POST").post(handler));
    }
    let list = async |api: Data<Api>| api.card().map(|card| Json(json!({"object": "list", "data": [card]})));
    let one = async |api: Data<Api>, name: web::Path<String>| api.check_name(Some(&name)).and(api.card()).map(Json);
    config.service(resource("/v1/models", "GET").get(list)).service(resource("/v1/models/{name:.+}", "GET").get(one));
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
    let arbiter = api.arbiter.clone();
    // Off this thread, which is also writing other requests' tokens.
    let planned = web::block(move || Plan::new(route, &body.parse()?, &api)).await;
    let Plan { answers, reply, streamed } = planned.map_err(ApiError::internal)??;

    span.record("gen_ai.response.id", reply.id());
    span.record("gen_ai.usage.input_tokens", reply.prompt_tokens() as i64);
    let admitted = core.admit(answers.len(), Prefixes::of(answers[0].prompt()), span).await?;
    let job = Job { answers, resumable: false, arrived };
    let generation = Request::launch(job, admitted, &arbiter, core.metrics.clone());
    if streamed { Ok(stream_out(generation, reply)) } else { gather(generation, reply).await }
}

async fn gather(mut generation: Generation, mut reply: Reply) -> Result<HttpResponse, ApiError> {
    loop {
        match generation.next().await {
            Output::Piece(piece) => reply.add(piece),
            Output::End(end) => return end.map(|()| HttpResponse::Ok().json(reply.whole())).map_err(ApiError::from),
        }
    }
}

fn stream_out(generation: Generation, reply: Reply) -> HttpResponse {
    let events = stream::unfold(Some((generation, reply)), async |state| {
        let (mut generation, mut reply) = state?;
        let mut out = Vec::with_capacity(256);
        loop {
            let output = if out.is_empty() { Some(generation.next().await) } else { generation.next_ready() };
            match output {
                Some(Output::Piece(piece)) => reply.stream(piece, &mut out),
                Some(Output::End(end)) => {
                    match end {
                        Ok(()) => reply.end_stream(&mut out),
                        Err(why) => sse::event(&mut out, &ApiError::from(why).to_json()),
                    }
                    return Some((out.into(), None));
                }
                None => break,
            }
            if out.len() >= BATCH_BYTES {
                break;
            }
        }
        Some((out.into(), Some((generation, reply))))
    });
    sse::respond(HttpResponse::Ok(), events)
}
