//! Anthropic's Messages API. `request` turns a body into a chat, and `reply` turns its changes into a message.

pub(super) mod reply;
mod request;

use actix_web::{
    HttpRequest, HttpResponse,
    web::{Data, Payload, ServiceConfig},
};
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, TryFutureExt, TryStreamExt, future, stream};
use lastword_policy::pod::Rank;
use reply::Reply;
use request::{LeftOut, Request, Task};
use serde_json::json;

use super::translate::{Change, Chat, Translation};
use crate::{
    answer::{Caller, Failure},
    base::{budget, offload},
    http::{
        body::Body,
        error::{OtherShape, resource},
        large,
        records::record_of,
        sse,
    },
    process::ticket::Tries,
};

const PATH: &str = "/v1/messages";

pub fn routes(config: &mut ServiceConfig, chat: Chat) {
    let to = |task| move |chat, request, payload| handle(task, chat, request, payload);
    config
        .app_data(Data::new(chat))
        .app_data(OtherShape { prefix: PATH, to_json: reply::error })
        .service(resource(PATH, "POST").post(to(Task::Answer)))
        .service(resource(&format!("{PATH}/count_tokens"), "POST").post(to(Task::Count)));
}

enum Opened {
    Response(HttpResponse),
    Stream(Box<(Translation, Reply)>),
}

async fn handle(task: Task, chat: Data<Chat>, http: HttpRequest, payload: Payload) -> HttpResponse {
    let result = async {
        let body = Body::read(&chat.core, &http, payload, Rank::New).await?;
        let original = chat.body(body.bytes.clone(), budget::REQUESTS.claim())?;
        let caller = Caller { tries: Some(Tries::default()), ..Caller::translating(&chat.core, &http) };
        let first = ask(task, &chat, caller.clone(), body, LeftOut::default()).await;
        let may_be_held = matches!(first, Ok(Opened::Stream(_)));
        let mut opening = open(task, chat, caller, original, first).boxed_local();
        // A request that is held goes on just as one that is not, behind a 200 that could not wait.
        let opened = if may_be_held { sse::unless_held(&mut opening).await? } else { Some((&mut opening).await?) };
        Ok::<_, Failure>(match opened {
            Some(Opened::Response(response)) => response,
            Some(stream) => events(future::ok(stream)),
            // If a later try fails before it is admitted, it has no ticket to say how the request ended.
            None => {
                let record = record_of(&http);
                events(opening.inspect_err(move |error| record.give_up(error.fault, &error.code)))
            }
        })
    };
    result.await.unwrap_or_else(|error| error.response_to(&http))
}

/// If the engine refuses something that Anthropic's would take, it is asked again without that.
async fn open(
    task: Task,
    chat: Data<Chat>,
    caller: Caller,
    original: Body,
    mut asked: Result<Opened, Failure>,
) -> Result<Opened, Failure> {
    let mut left_out = LeftOut::default();
    loop {
        if let Ok(Opened::Stream(stream)) = &mut asked
            && let Err(error) = stream.0.accepted().await
        {
            asked = Err(error);
        }
        let Err(error) = asked else { return asked };
        left_out = left_out.after(&error).ok_or(error)?;
        caller.record.retry();
        let body = Body { bytes: original.bytes.clone(), claim: budget::REQUESTS.claim_for_begun_work() };
        asked = ask(task, &chat, caller.clone(), body, left_out).await;
    }
}

async fn ask(task: Task, chat: &Chat, caller: Caller, body: Body, left_out: LeftOut) -> Result<Opened, Failure> {
    let size = body.bytes.len();
    let translate = move || Ok::<_, Failure>((Request::of(&body.parse()?, task, left_out)?, body.claim));
    let (request, claim) = offload::run_if_large(size, translate).await??;
    let body = chat.body(request.chat, claim)?;
    if task == Task::Count {
        return Ok(Opened::Response(HttpResponse::Ok().json(json!({"input_tokens": chat.count(body, caller).await?}))));
    }
    let (mut answer, reply) = (chat.ask(body, caller).await?, Reply::new(request.model, request.shows_thinking));
    if request.is_streamed {
        return Ok(Opened::Stream(Box::new((answer, reply))));
    }
    let changes = answer.whole().await?;
    let size = changes.iter().map(Change::size).sum();
    let json = offload::run_if_large(size, move || reply.whole(changes).map(|it| it.to_string())).await?;
    Ok(Opened::Response(large::json(HttpResponse::Ok(), json.inspect_err(|error| answer.give_up(error))?.into())))
}

fn events(opening: impl Future<Output = Result<Opened, Failure>> + 'static) -> HttpResponse {
    let batches = stream::once(opening).map_ok(|opened| {
        stream::try_unfold(Some(opened), async |opened| {
            let Some(Opened::Stream(mut stream)) = opened else { return Ok(None) };
            let ((answer, reply), mut out) = (&mut *stream, Vec::new());
            let progress = answer.next().await?;
            let goes_on = !progress.is_last();
            progress.changes.into_iter().for_each(|change| reply.write(change, answer.translator.usage, &mut out));
            Ok::<_, Failure>(Some((out, goes_on.then_some(Opened::Stream(stream)))))
        })
    });
    let or_error = |batch: Result<_, _>| {
        Bytes::from(batch.unwrap_or_else(|error| {
            let mut out = Vec::new();
            // The string would continue a chat's events, and not these.
            sse::named_event(&mut out, "error", &reply::error(&Failure { resume: None, ..error }, None));
            out
        }))
    };
    sse::respond(HttpResponse::Ok(), batches.try_flatten().map(or_error))
}
