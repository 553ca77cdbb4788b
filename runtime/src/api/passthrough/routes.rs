//! Which routes are passed on. It is a list of what is allowed, so that an engine's admin and debug routes stay shut,
//! those of its next release included.

use std::sync::Arc;

use actix_web::{
    Route, guard,
    web::{self, Data, ServiceConfig},
};

use super::{forward, models, websocket};
use crate::{
    http::{error::resource, probes},
    relay::{FrontEnd, Handling},
};

/// OpenAI's, then vLLM's, llama-server's and SGLang's own.
const POSTS: [&str; 22] = [
    "/v1/embeddings",
    "/v1/audio/{task:transcriptions|translations|speech}",
    "/v1/images/generations",
    "/v1/chat/completions/batch",
    "/{version:(?:v1/)?}tokenize",
    "/{version:(?:v1/)?}detokenize",
    "/{version:(?:v1/|v2/)?}rerank",
    "/{version:(?:v1/)?}score",
    "/{version:(?:v1/)?}classify",
    "/pooling",
    "/generative_scoring",
    "/v2/embed",
    "/cohere/v2/chat",
    "/invocations",
    "/completion",
    "/completions",
    "/infill",
    "/embedding",
    "/embeddings",
    "/{version:(?:v1/)?}reranking",
    "/apply-template",
    "/encode",
];
const TRITON_MODEL: &str = "/v2/models/{name}{version:(?:/versions/[^/]+)?}";
const GETS: [&str; 2] = ["/openapi.json", "/v2"];
const ONE_MODEL: &str = "/v1/models/{name:.+}";

pub fn routes(config: &mut ServiceConfig, front: Arc<FrontEnd>) {
    let to = |route: Route, handling| {
        route.to(move |core, front, request, body| forward(handling, core, front, request, body))
    };
    let post = |path: &str, handling| resource(path, "POST").route(to(web::post(), handling));
    let get = |path: &str| resource(path, "GET").route(to(web::get(), Handling::Pure));
    let upgrade = || web::get().guard(guard::fn_guard(websocket::is_asked_for)).to(websocket::open);
    let models = if front.is_wrap {
        vec![get(models::PATH), get(ONE_MODEL)]
    } else {
        vec![resource(models::PATH, "GET").get(models::list), resource(ONE_MODEL, "GET").get(models::one)]
    };
    config
        .app_data(Data::from(front.clone()))
        .service(post("/v1/chat/completions", Handling::Resumable))
        .service(post("/v1/completions", Handling::Resumable))
        .service(post("/generate", Handling::Generate))
        .service(post(&format!("{TRITON_MODEL}/{{task:infer|generate|generate_stream}}"), Handling::Inference))
        .service(get(&format!("{TRITON_MODEL}{{page:(?:/ready|/config)?}}")))
        // These two are ours to answer: they must not wait for an engine that is restarting.
        .service(resource("/v2/health/live", "GET").get(probes::live))
        .service(resource("/v2/health/ready", "GET").get(probes::ready))
        // TensorFlow Serving's.
        .service(post("/v1/models/{name:.+:(?:predict|classify|regress)}", Handling::Pure).guard(guard::Post()))
        .service(Vec::from(POSTS.map(|path| post(path, Handling::Pure))))
        .service(resource("/v1/realtime", "GET").route(upgrade()).route(to(web::get(), Handling::Pure)))
        .service(models)
        .service(Vec::from(GETS.map(get)));
    for path in &front.passed_routes {
        let pattern =
            path.strip_suffix('*').map_or(path.clone(), |start| format!("{}{{rest:.*}}", start.trim_end_matches('*')));
        config.service(web::resource(pattern).route(upgrade()).route(to(web::route(), Handling::Unknown)));
    }
}

/// Whether the path has a `.` or `..` in any spelling. Resolved on the way, it could reach any route of an engine.
pub fn climbs(path: &str) -> bool {
    let path = path.to_ascii_lowercase().replace("%2e", ".").replace("%2f", "/").replace("%5c", "/");
    path.split(['/', '\\']).any(|segment| segment == "." || segment == "..")
}
