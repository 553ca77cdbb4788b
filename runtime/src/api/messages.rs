//! Anthropic's Messages API. `request`, `turns` and `tools` turn a body into a chat, and `reply` turns its changes into
//! a message.

pub(super) mod reply;
mod request;
mod tools;
mod turns;

use actix_web::{
    HttpRequest, HttpResponse,
    http::header::{HeaderName, HeaderValue},
    web::{Data, Payload, ServiceConfig},
};
use bytes::Bytes;
use futures_util::stream;
use reply::Reply;
use request::Request;
use serde_json::json;

use super::translate::{
    Change, Chat, Translation,
    draft::{EXACT, Rules, Task},
};
use crate::{
    answer::{Caller, Failure, code},
    base::{numbers, offload},
    http::{
        body::Body,
        error::{OtherShape, resource},
        large,
        records::record_of,
        sse,
    },
};

const PATH: &str = "/v1/messages";
const PING: &[u8] = b"event: ping\ndata: {\"type\":\"ping\"}\n\n";

pub fn routes(config: &mut ServiceConfig, chat: Chat) {
    let to = |task| move |chat, request, payload| handle(task, chat, request, payload);
    config
        .app_data(Data::new(chat))
        .app_data(OtherShape { prefix: PATH, to_json: reply::error })
        .service(resource(PATH, "POST").post(to(Task::Answer)))
        .service(resource(&format!("{PATH}/count_tokens"), "POST").post(to(Task::Count)));
}

async fn handle(task: Task, chat: Data<Chat>, http: HttpRequest, payload: Payload) -> HttpResponse {
    let translated = async |body, rules, caller| answer(task, &chat, body, rules, caller).await;
    let result = chat.serve(&http, payload, |_, failure| !failure.is(code::CONTEXT_LENGTH_EXCEEDED), translated).await;
    let mut response = result.unwrap_or_else(|error| error.response_to(&http));
    // Anthropic's SDKs read the id from this header.
    if let Ok(id) = HeaderValue::from_str(record_of(&http).id()) {
        response.headers_mut().insert(HeaderName::from_static("request-id"), id);
    }
    response
}

async fn answer(task: Task, chat: &Chat, body: Body, rules: Rules, caller: Caller) -> Result<HttpResponse, Failure> {
    let size = body.bytes.len();
    let translate = move || Ok::<_, Failure>((Request::of(&body.parse_exactly(EXACT)?, task, rules)?, body.claim));
    let (request, claim) = offload::run_if_large(size, translate).await??;
    let body = chat.body(request.chat, claim)?;
    if task == Task::Count {
        return Ok(HttpResponse::Ok().json(json!({"input_tokens": chat.count(body, caller).await?})));
    }
    let (mut answer, reply) = (chat.ask(body, false, caller).await?, Reply::new(request.model, request.shows_thinking));
    if request.is_streamed {
        sse::unless_held(answer.accepted()).await?;
        return Ok(events(answer, reply));
    }
    let changes = answer.whole().await?;
    let size = changes.iter().map(Change::size).sum();
    let json = offload::run_if_large(size, move || reply.whole(changes).map(|it| numbers::to_string(&it))).await?;
    Ok(large::json(HttpResponse::Ok(), json.inspect_err(|error| answer.give_up(error))?.into()))
}

fn events(answer: Translation, reply: Reply) -> HttpResponse {
    let events = stream::unfold(Some(Box::new((answer, reply))), async |state| {
        let mut state = state?;
        let ((answer, reply), mut out) = (&mut *state, Vec::new());
        let goes_on = match answer.next().await {
            Ok(progress) => {
                let goes_on = !progress.is_last();
                progress.changes.into_iter().for_each(|change| reply.write(change, answer.translator.usage, &mut out));
                goes_on
            }
            Err(error) => {
                // The string would continue a chat's events, and not these.
                sse::named_event(&mut out, "error", &reply::error(&Failure { resume: None, ..error }, None));
                false
            }
        };
        Some((Bytes::from(out), goes_on.then_some(state)))
    });
    sse::respond_with(HttpResponse::Ok(), events, || Bytes::from_static(PING))
}
