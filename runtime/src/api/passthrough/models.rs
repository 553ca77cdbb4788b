//! A gateway's `/v1/models`: what its pods list now, and the models whose pods are away.

use std::sync::Arc;

use actix_web::{
    HttpRequest, HttpResponse,
    http::header::AUTHORIZATION,
    web::{Data, Payload},
};
use futures_util::future::join_all;
use serde_json::{Map, Value, json};

use super::forward;
use crate::{
    answer::Failure,
    api::caller::headers,
    http::{Core, error, records::record_of},
    relay::{Endpoint, FrontEnd, Handling},
};

pub const PATH: &str = "/v1/models";

/// One pod of each kind is asked, as this client, so that a card has all its fields and a wrong key gets its 401.
pub async fn list(core: Data<Core>, front: Data<FrontEnd>, request: HttpRequest) -> HttpResponse {
    let headers = headers(&core, &request, &record_of(&request));
    let (mut list, mut refusal) = (Map::new(), None);
    let key = headers.get(AUTHORIZATION.as_str());
    let first_answer = async |group: Vec<Arc<Endpoint>>| {
        for endpoint in group {
            match endpoint.read_as(PATH, key).await {
                Ok(page) if !page.status.is_server_error() => return Some(page),
                _ => continue,
            }
        }
        None
    };
    for page in join_all(front.dispatcher.by_model().into_iter().map(first_answer)).await.into_iter().flatten() {
        match (page.status.as_u16(), serde_json::from_slice(&page.body)) {
            (200, Ok(more)) => merge(&mut list, more),
            (401 | 403, _) => refusal = Some(page),
            _ => {}
        }
    }
    if let Some(page) = refusal.filter(|_| list.is_empty()) {
        return error::response(page.status.as_u16(), None).content_type("application/json").body(page.body);
    }
    let away: Vec<_> = front.dispatcher.model_names().iter().map(|name| card(name)).collect();
    merge(&mut list, Map::from_iter([("object".into(), "list".into()), ("data".into(), away.into())]));
    HttpResponse::Ok().json(list)
}

pub async fn one(
    core: Data<Core>,
    front: Data<FrontEnd>,
    name: actix_web::web::Path<String>,
    request: HttpRequest,
    payload: Payload,
) -> Result<HttpResponse, Failure> {
    if front.dispatcher.is_away(&name) {
        return Ok(HttpResponse::Ok().json(card(&name)));
    }
    forward(Handling::Pure, core, front, request, payload).await
}

/// Lists are joined, with one card for an id. llama-server has a second list beside `data`.
fn merge(list: &mut Map<String, Value>, more: Map<String, Value>) {
    for (name, value) in more {
        match (list.entry(name).or_insert_with(|| value.clone()), value) {
            (Value::Array(cards), Value::Array(more)) => {
                for card in more {
                    if !cards.iter().any(|it| *it == card || (it["id"].is_string() && it["id"] == card["id"])) {
                        cards.push(card);
                    }
                }
            }
            _ => continue,
        }
    }
}

fn card(name: &str) -> Value {
    json!({"id": name, "object": "model", "created": 0, "owned_by": "lastword"})
}
