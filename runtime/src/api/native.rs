//! The routes of `serve`.

use std::sync::Arc;

use actix_web::{
    HttpRequest, HttpResponse,
    web::{Data, Json, Path, Payload, ServiceConfig},
};
use lastword_policy::pod::Rank;
use serde::Serialize;
use serde_json::Value;
use strum::VariantArray;

use super::chat;
use crate::{
    answer::{Caller, Failure},
    http::{Core, body::Body, error::resource, large},
    native::{FrontEnd, Route, document::document, tokens},
};

pub fn routes(config: &mut ServiceConfig, front: Arc<FrontEnd>) {
    for &route in Route::VARIANTS {
        let handler = move |core, front, request, payload| generate(route, core, front, request, payload);
        config.service(resource(route.into_str(), "POST").post(handler));
    }
    let list = async |front: Data<FrontEnd>| front.cards().map(Json);
    let one = async |front: Data<FrontEnd>, name: Path<String>| front.card(&name).map(Json);
    config
        .app_data(Data::from(front))
        .service(converting("/tokenize", tokens::tokenize))
        .service(converting("/detokenize", tokens::detokenize))
        .service(resource("/openapi.json", "GET").get(async || Json(document())))
        .service(resource("/v1/models", "GET").get(list))
        .service(resource("/v1/models/{name:.+}", "GET").get(one));
}

async fn generate(
    route: Route,
    core: Data<Core>,
    front: Data<FrontEnd>,
    request: HttpRequest,
    payload: Payload,
) -> Result<HttpResponse, Failure> {
    let caller = Caller::of(&request, true, true);
    // Read first: a refusal that leaves the body unread closes the connection under the sender.
    let (body, wants_resume) = (Body::read(&core, &request, payload, caller.rank).await?, caller.wants_resume);
    chat::respond(&core, front.into_inner().answer(&core, route, body, caller).await?, wants_resume).await
}

fn converting<T: Serialize + 'static>(
    path: &str,
    work: fn(&Value, &FrontEnd) -> Result<T, Failure>,
) -> actix_web::Resource {
    resource(path, "POST").post(
        move |core: Data<Core>, front: Data<FrontEnd>, request: HttpRequest, payload| async move {
            let body = Body::read(&core, &request, payload, Rank::New).await?;
            let write = move |json: &Value, front: &FrontEnd| {
                serde_json::to_vec(&work(json, front)?).map_err(Failure::internal)
            };
            Ok::<_, Failure>(large::json(
                HttpResponse::Ok(),
                tokens::run(front.into_inner(), body, write).await?.into(),
            ))
        },
    )
}
