//! Anthropic's Messages API. `request` turns a body into a chat, and `reply` turns its changes into a message.

mod reply;
mod request;

use actix_web::{
    HttpRequest, HttpResponse,
    web::{Data, Payload, ServiceConfig},
};
use futures_util::stream;
use lastword_policy::pod::Rank;
use reply::Reply;
use request::{LeftOut, Purpose, Request};
use serde_json::json;

use super::translate::{Change, Chat, Origin, Stream, Translator};
use crate::{
    base::{budget, offload},
    http::{
        body::Body,
        error::{ApiError, OtherShape, resource},
        large, sse,
    },
};

const PATH: &str = "/v1/messages";

pub fn routes(config: &mut ServiceConfig, chat: Chat) {
    let to = |purpose| move |chat, request, payload| handle(purpose, chat, request, payload);
    config
        .app_data(Data::new(chat))
        .app_data(OtherShape { prefix: PATH, to_json: reply::error })
        .service(resource(PATH, "POST").post(to(Purpose::Answer)))
        .service(resource(&format!("{PATH}/count_tokens"), "POST").post(to(Purpose::Count)));
}

async fn handle(purpose: Purpose, chat: Data<Chat>, http: HttpRequest, payload: Payload) -> HttpResponse {
    let result = async {
        let (Body { bytes, mut claim }, mut left_out) =
            (Body::read(&chat.core, &http, payload, Rank::New).await?, LeftOut::default());
        loop {
            match answer(purpose, &chat, &http, Body { bytes: bytes.clone(), claim }, left_out).await {
                Ok(response) => return Ok::<_, ApiError>(response),
                Err(error) => (left_out, claim) = (left_out.after(&error).ok_or(error)?, budget::REQUESTS.claim()),
            }
        }
    };
    result.await.unwrap_or_else(|error| error.response_to(&http))
}

async fn answer(
    purpose: Purpose,
    chat: &Chat,
    http: &HttpRequest,
    body: Body,
    left_out: LeftOut,
) -> Result<HttpResponse, ApiError> {
    let size = body.bytes.len();
    let translate = move || Ok::<_, ApiError>((Request::of(&body.parse()?, purpose, left_out)?, body.claim));
    let (request, claim) = offload::run_if_large(size, translate).await??;
    let (body, origin) = (chat.body(request.chat, claim)?, Origin::of(&chat.core, http));
    let reply = Reply::new(request.model, request.shows_thinking);
    if purpose == Purpose::Count {
        Ok(HttpResponse::Ok().json(json!({"input_tokens": chat.count(body, origin).await?})))
    } else if request.is_streamed {
        Ok(events(chat.stream(body, origin, Translator::default()).await?, reply))
    } else {
        let changes = chat.whole(body, origin).await?;
        let size = changes.iter().map(Change::size).sum();
        let json = offload::run_if_large(size, move || reply.whole(changes).map(|it| it.to_string())).await??;
        Ok(large::json(HttpResponse::Ok(), json.into()))
    }
}

fn events(answer: Stream, reply: Reply) -> HttpResponse {
    let events = stream::unfold(Some((answer, reply)), async |state| {
        let (mut answer, mut reply) = state?;
        let (next, mut out) = (answer.next().await, Vec::new());
        let goes_on = next.as_ref().is_ok_and(|progress| !progress.is_last());
        match next {
            Ok(progress) => progress.changes.into_iter().for_each(|it| reply.write(it, answer.usage(), &mut out)),
            // The string would continue a chat's events, and not these.
            Err(error) => sse::named_event(&mut out, "error", &reply::error(&ApiError { resume: None, ..error }, None)),
        }
        Some((out.into(), goes_on.then_some((answer, reply))))
    });
    sse::respond(HttpResponse::Ok(), events)
}
