//! Takes a request in: reads what routing needs of its body, admits it, and gives it a relay.

use std::{convert::Infallible, sync::Arc};

use bytes::Bytes;
use futures_util::{FutureExt, stream};
use lastword_policy::route::{CallKind, Key, Rank};
use reqwest::{
    Method,
    header::{CONTENT_TYPE, HeaderValue},
};
use serde::Deserialize;

use super::{
    Dispatcher, Job,
    upstream::{Call, CallBody, Checkpoint, RequestFeatures, conversation_named_in},
};
use crate::{
    answer::{Answer, Caller, Failure, Shape},
    base::{offload, resume},
    http::{Core, body::Body},
};

/// A body of an operator's own route is taken for a prompt if it has one of these.
const PROMPTS: [&str; 6] = ["input", "input_ids", "messages", "prompt", "text", "token_ids"];

pub struct FrontEnd {
    pub dispatcher: Arc<Dispatcher>,
    pub is_wrap: bool,
    /// The operator's own.
    pub passed_routes: Vec<String>,
    pub grpc_port: Option<u16>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Handling {
    Resumable,
    /// `/generate` is a generation on our own engine, and a route of another shape on others.
    Generate,
    /// It changes nothing that a second call would make worse.
    Pure,
    /// The same, unless it is a step of one of Triton's sequences.
    Inference,
    /// The operator's own.
    Unknown,
}

/// What is read of a body. The upstream checks the rest.
#[derive(Default)]
struct Contents {
    body: CallBody,
    checkpoint: Checkpoint,
    streamed: bool,
    features: RequestFeatures,
    is_in_a_sequence: bool,
}

#[derive(Deserialize)]
struct Named {
    model: Option<String>,
}

impl FrontEnd {
    pub fn resolve(&self, handling: Handling) -> Handling {
        match handling {
            Handling::Generate if self.is_wrap || self.dispatcher.has_only_other_engines() => Handling::Pure,
            Handling::Generate => Handling::Resumable,
            other => other,
        }
    }

    /// `path` has the query.
    pub async fn answer(
        &self,
        core: &Core,
        handling: Handling,
        method: Method,
        path: &str,
        body: Body,
        caller: Caller,
    ) -> Result<Answer, Failure> {
        let rank = core.may_admit_try(&caller)?;
        let Caller { record, mut headers, translates, tries, .. } = caller;
        let route = path.split('?').next().unwrap_or_default().to_owned();
        let needs_model = handling != Handling::Unknown && method != Method::GET && !route.ends_with("tokenize");
        let boundary = headers.get(CONTENT_TYPE).and_then(|it| multer::parse_boundary(it.to_str().ok()?).ok());
        let (size, conversation) = (body.bytes.len(), conversation_named_in(&headers));
        let read = move || Contents::of(body, &route, handling, boundary, conversation);
        let contents = offload::run_if_large(size, read).await??;
        let kind = match handling {
            Handling::Resumable | Handling::Generate => CallKind::Resumable,
            Handling::Inference if contents.is_in_a_sequence => CallKind::Once,
            Handling::Unknown if !method.is_idempotent() && !headers.contains_key("idempotency-key") => CallKind::Once,
            Handling::Pure | Handling::Inference | Handling::Unknown => CallKind::Repeatable,
        };
        let Contents { body, mut checkpoint, streamed, features, .. } = contents;
        checkpoint.allows_new_weights = caller.allows_new_weights;
        let identity = record.identity().clone();
        features.model.as_ref().inspect(|name| record.model(name));
        if !self.is_wrap {
            headers.insert(resume::GATEWAY_HEADER, HeaderValue::from_static("1"));
        }
        let shape = match kind {
            CallKind::Resumable if streamed || caller.takes_events => Shape::Events,
            CallKind::Resumable => Shape::Whole,
            CallKind::Repeatable | CallKind::Once => Shape::Passed,
        };
        let path = path.into();
        let call =
            Arc::new(Call { identity, method, path, headers, body, kind, streamed, translates, needs_model, features });
        let takes_resume = caller.wants_resume && shape == Shape::Events;
        let (checkpoint, has_begun) = read_resume(&call, checkpoint, takes_resume).await?;
        let rank = if has_begun && call.identity.may_resume_first { Rank::Begun } else { rank };
        let job = Job {
            call,
            checkpoint,
            rank,
            // The processes of one wrapped engine all have the same model.
            goes_by_name: !self.is_wrap,
            only_warm_up: caller.only_warm_up && shape == Shape::Events,
            takes_tokens: shape != Shape::Whole,
            takes_resume,
        };
        Ok(Answer::new(shape, super::launch(job, core.admit(None, record, tries).await?, self.dispatcher.clone())))
    }
}

/// Says whether the answer has begun. If a resume string comes or goes, the call's digest is made here, off this thread.
async fn read_resume(
    call: &Arc<Call>,
    checkpoint: Checkpoint,
    takes_resume: bool,
) -> Result<(Checkpoint, bool), Failure> {
    if checkpoint.is_empty() && !takes_resume {
        return Ok((checkpoint, false));
    }
    let (size, call) = (call.body.bytes.len(), call.clone());
    let read = move || {
        call.digest();
        let has_begun = checkpoint.has_begun(&call);
        (checkpoint, has_begun)
    };
    Ok(offload::run_if_large(size, read).await?)
}

impl Contents {
    /// A multipart form comes with its `boundary`.
    fn of(
        body: Body,
        route: &str,
        handling: Handling,
        boundary: Option<String>,
        conversation: Option<Key>,
    ) -> Result<Self, Failure> {
        let mut contents = Self::default();
        contents.features.conversation = conversation;
        if handling == Handling::Resumable {
            let fields = body.raw_fields()?;
            let resume: Option<String> = fields.get("resume").and_then(|value| serde_json::from_str(value.get()).ok());
            contents.checkpoint = Checkpoint::new(resume.unwrap_or_default().trim().into());
            // vLLM takes both, in quotes too.
            contents.streamed = fields
                .get("stream")
                .is_some_and(|it| ["true", "1"].contains(&&*it.get().trim_matches('"').to_lowercase()));
            (contents.body, contents.features) =
                (CallBody::index(&body.bytes, &fields), RequestFeatures::of(route, &fields, conversation));
        } else if handling == Handling::Inference {
            contents.is_in_a_sequence = memchr::memmem::find(&body.bytes, b"\"sequence_id\"").is_some();
        } else if let Some(boundary) = boundary {
            // The body is all here, so nothing waits.
            contents.features.model = model_in_form(body.bytes.clone(), boundary).now_or_never().flatten();
        } else if let Ok(fields) = body.raw_fields() {
            contents.features.model = fields.get("model").and_then(|it| serde_json::from_str(it.get()).ok());
            let has_prompt = match handling {
                Handling::Unknown => PROMPTS.iter().any(|name| fields.contains_key(*name)),
                _ => !route.ends_with("tokenize"),
            };
            if has_prompt {
                contents.body = CallBody::index(&body.bytes, &fields);
            }
        } else {
            // It may only be too large to index.
            contents.features.model = serde_json::from_slice::<Named>(&body.bytes).ok().and_then(|it| it.model);
        }
        contents.body.bytes = body.claim.attach(body.bytes);
        Ok(contents)
    }
}

async fn model_in_form(body: Bytes, boundary: String) -> Option<String> {
    let mut form = multer::Multipart::new(stream::iter([Ok::<_, Infallible>(body)]), boundary);
    while let Some(field) = form.next_field().await.ok()? {
        if field.name() == Some("model") {
            return field.text().await.ok();
        }
    }
    None
}
