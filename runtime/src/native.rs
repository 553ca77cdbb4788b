//! OpenAI's routes. A request is parsed (`wire`), checked and tokenised (`plan`), run, and written out (`writer`).

pub mod actors;
mod document;
mod frames;
pub mod grammar_check;
pub mod model;
mod plan;
pub mod text;
mod tokens;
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
use actors::request::{Job, Request};
use lastword_policy::pod::{Rank, Refusal};
use model::Model;
use plan::Plan;
use serde::Serialize;
use serde_json::Value;
use writer::shapes::{Card, Cards};

use crate::{
    answer::caller::Caller,
    base::{
        budget::Claim,
        offload, resume,
        telemetry::{Record, Tokens},
    },
    http::{
        Core,
        body::{self, Body},
        error::{ApiError, resource},
        large,
        records::record_of,
    },
    process::ticket::{Prefixes, Work},
};

const RESUME_KEY: &[u8] = b"\"resume\"";

pub struct Api {
    /// Responses have the first.
    names: Vec<String>,
    model: OnceLock<Arc<Model>>,
    started: i64,
    has_prefix_cache: bool,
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
    pub fn new(names: Vec<String>, has_prefix_cache: bool, arbiter: ArbiterHandle) -> Self {
        Self { names, model: OnceLock::new(), started: jiff::Timestamp::now().as_second(), has_prefix_cache, arbiter }
    }

    pub fn provide(&self, model: Arc<Model>) {
        let _ = self.model.set(model);
    }

    fn model(&self) -> Result<&Arc<Model>, ApiError> {
        self.model.get().ok_or(Refusal::Loading.into())
    }

    fn name(&self) -> &str {
        &self.names[0]
    }

    /// There is one model, so a request need not name it.
    fn check_name(&self, asked: Option<&str>) -> Result<(), ApiError> {
        match asked.filter(|asked| !asked.is_empty() && !self.names.iter().any(|name| name == asked)) {
            None => Ok(()),
            Some(asked) => {
                let names = self.names.join("`, `");
                let message = format!("the model `{asked:.200}` does not exist: this server has `{names}`");
                Err(ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message).about("model"))
            }
        }
    }

    fn card(&self, name: &str) -> Result<Card, ApiError> {
        self.check_name(Some(name))?;
        let max_model_len = self.model()?.context;
        Ok(Card { id: name.into(), object: "model", created: self.started, owned_by: "lastword", max_model_len })
    }

    fn cards(&self) -> Result<Cards, ApiError> {
        Ok(Cards { object: "list", data: self.names.iter().map(|name| self.card(name)).collect::<Result<_, _>>()? })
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
    let list = async |api: Data<Api>| api.cards().map(Json);
    let one = async |api: Data<Api>, name: web::Path<String>| api.card(&name).map(Json);
    config.service(resource("/v1/models", "GET").get(list)).service(resource("/v1/models/{name:.+}", "GET").get(one));
}

async fn convert<T: Serialize + 'static>(
    work: fn(&Value, &Api) -> Result<T, ApiError>,
    core: Data<Core>,
    api: Data<Api>,
    request: HttpRequest,
    payload: Payload,
) -> Result<HttpResponse, ApiError> {
    render(work, api, Body::read(&core, &request, payload, Rank::New).await?).await
}

pub(super) async fn tokenize(api: Data<Api>, body: Body) -> Result<HttpResponse, ApiError> {
    render(tokens::tokenize, api, body).await
}

async fn render<T: Serialize + 'static>(
    work: fn(&Value, &Api) -> Result<T, ApiError>,
    api: Data<Api>,
    body: Body,
) -> Result<HttpResponse, ApiError> {
    let size = body.bytes.len();
    let render = move || {
        let mut json = body.parse()?;
        body.restore_floats(&mut json);
        serde_json::to_vec(&work(&json, &api)?).map_err(ApiError::internal)
    };
    Ok(large::json(HttpResponse::Ok(), offload::run(size, render).await??.into()))
}

async fn generate(
    route: Route,
    core: Data<Core>,
    api: Data<Api>,
    request: HttpRequest,
    payload: Payload,
) -> Result<HttpResponse, ApiError> {
    let (record, caller) = (record_of(&request), Caller::of(&request));
    // Read first: a refusal that leaves the body unread closes the connection under the sender.
    let body = Body::read(&core, &request, payload, caller.rank).await?;
    answer(route, core, api, body, caller, record).await
}

pub(super) async fn answer(
    route: Route,
    core: Data<Core>,
    api: Data<Api>,
    body: Body,
    caller: Caller,
    record: Record,
) -> Result<HttpResponse, ApiError> {
    let arrived = Instant::now();
    record.model(api.name());
    // Under overload most requests end here. Only one that may resume an answer is worth parsing first.
    if body.bytes.len() <= offload::SMALL && !body.bytes.windows(RESUME_KEY.len()).any(|part| part == RESUME_KEY) {
        core.may_admit(caller.rank)?;
    }
    let (size, shared) = (body.bytes.len(), (core.clone(), api.clone()));
    let (plan, rank, claim) = offload::run(size, move || prepare(route, body, caller, &shared.0, &shared.1)).await??;
    let Plan { answers, writer, streamed, grammar, .. } = plan;
    let grammar = match grammar {
        Some(grammar) => Some(grammar.checked(&core, api.model()?).await?),
        None => None,
    };

    let (prompt_tokens, resumed) = (writer.prompt_tokens(), answers.iter().map(|it| it.tokens().len() as u64).sum());
    record.response_id(writer.id());
    record.tokens(Tokens { input: Some(prompt_tokens as u64), cached: None, output: Some(resumed) });
    if caller.only_warm_up {
        record.warm_up();
    }
    let sequences = answers.iter().filter(|answer| answer.finish().is_none()).count();
    let work = (sequences > 0).then(|| Work { sequences, rank, prefixes: Prefixes::of(answers[0].prompt()) });
    let admitted = core.admit(work, record).await?;
    let claim = Arc::new(claim);
    let job = Job {
        answers,
        grammar,
        choices_per_prompt: writer.choices_per_prompt,
        resumable: caller.can_go_on,
        only_warm_up: caller.only_warm_up,
        has_prefix_cache: api.has_prefix_cache,
        board: core.board.clone(),
        arrived,
        _claim: claim.clone(),
    };
    let generation = Request::launch(job, admitted, &api.arbiter, core.metrics.clone());
    let mut response = HttpResponse::Ok();
    response.insert_header((resume::MODEL_HEADER, core.fingerprint.get().map_or("", String::as_str)));
    if caller.takes_events {
        response.insert_header((resume::PROMPT_TOKENS_HEADER, prompt_tokens));
    }
    if streamed || caller.takes_events || caller.only_warm_up {
        Ok(frames::events(response, generation, writer, caller, claim))
    } else {
        frames::whole(response, generation, writer, claim).await
    }
}

/// The body is freed here, and its claim goes on for what has been made of it.
fn prepare(route: Route, body: Body, caller: Caller, core: &Core, api: &Api) -> Result<(Plan, Rank, Claim), ApiError> {
    let mut json = body.parse()?;
    let resumes = json["resume"].as_str().is_some_and(|resume| !resume.trim().is_empty());
    let rank = if resumes { Rank::Begun } else { caller.rank };
    core.may_admit(rank)?;
    let identity = plan::resuming::identity(route, &json);
    body.restore_floats(&mut json);
    let (plan, mut claim) = (Plan::new(route, &json, identity, api)?, body.claim);
    claim.resize(plan.bytes).map_err(|_| core.refuse_for_lack_of(body::MEMORY))?;
    Ok((plan, rank, claim))
}
