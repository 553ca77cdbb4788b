//! The routes of the gateway and of `wrap`. Each request is handed to a relay.

mod models;
mod routes;
mod websocket;

use actix_web::{
    HttpRequest, HttpResponse,
    web::{Data, Payload},
};
use reqwest::{Method, header::CONTENT_ENCODING};
pub use routes::routes;

use super::{caller, chat};
use crate::{
    answer::{Caller, Failure},
    http::{Core, body::Body, error::no_such_route},
    relay::{FrontEnd, Handling},
};

async fn forward(
    handling: Handling,
    core: Data<Core>,
    front: Data<FrontEnd>,
    request: HttpRequest,
    payload: Payload,
) -> Result<HttpResponse, Failure> {
    if routes::climbs(request.path()) {
        return Ok(no_such_route(request).await);
    }
    let handling = front.resolve(handling);
    let mut caller = Caller::of(&request, handling == Handling::Resumable, front.is_wrap);
    caller.headers = caller::headers(&core, &request, &caller.record);
    let body = if handling == Handling::Unknown {
        // Nothing is known of the route, so its body goes on as it came.
        if let Some(encoding) = request.headers().get(CONTENT_ENCODING.as_str()).and_then(|it| it.to_str().ok()) {
            caller::set(&mut caller.headers, CONTENT_ENCODING.as_str(), encoding);
        }
        Body::read_as_sent(&core, &request, payload, caller.rank).await?
    } else {
        Body::read(&core, &request, payload, caller.rank).await?
    };
    let method = Method::from_bytes(request.method().as_str().as_bytes()).map_err(Failure::internal)?;
    let path = request.uri().path_and_query().map_or(request.path(), |path| path.as_str());
    let wants_resume = caller.wants_resume;
    chat::respond(&core, front.answer(&core, handling, method, path, body, caller).await?, wants_resume).await
}
