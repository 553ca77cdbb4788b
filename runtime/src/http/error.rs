//! Every error that a client can get, in OpenAI's shape.

use std::{borrow::Cow, fmt};

use actix_web::{
    HttpMessage, HttpRequest, HttpResponse, HttpResponseBuilder, ResponseError,
    http::{StatusCode, header},
};
use lastword_policy::pod::{Cut, Refusal};
use lastword_protocol::grammar::GrammarError;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::task::JoinError;
use utoipa::ToSchema;

use crate::{
    base::telemetry::Record,
    native::actors::generation::{GRAMMAR_FAILED, Interruption},
};

#[derive(Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub code: Cow<'static, str>,
    pub message: String,
    pub param: Option<String>,
    pub resume: Option<String>,
}

/// An API whose errors have another shape puts this in the app's data.
pub struct OtherShape {
    pub prefix: &'static str,
    /// It gets the request's id too.
    pub to_json: fn(&ApiError, Option<&str>) -> Value,
}

#[derive(Serialize, ToSchema)]
pub struct Failure<'a> {
    error: Detail<'a>,
}

#[derive(Serialize, ToSchema)]
struct Detail<'a> {
    message: &'a str,
    r#type: &'a str,
    param: Option<&'a str>,
    code: &'a str,
    /// Send the same request with this as its `resume` to continue the answer.
    #[serde(skip_serializing_if = "Option::is_none")]
    resume: Option<&'a str>,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl ToString) -> Self {
        Self { status, code: code.into(), message: message.to_string(), param: None, resume: None }
    }

    pub fn invalid(param: &str, message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_value", message).about(param)
    }

    pub fn internal(message: impl ToString) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", message)
    }

    pub fn about(self, param: &str) -> Self {
        Self { param: Some(param.into()).filter(|_| !param.is_empty()), ..self }
    }

    /// In the shape of the API that was called.
    pub fn response_to(&self, request: &HttpRequest) -> HttpResponse {
        let record = request.extensions().get::<Record>().cloned();
        if let Some(record) = &record {
            record.error(&self.code);
        }
        let id = record.as_ref().map(Record::id);
        let other = request.app_data::<OtherShape>().filter(|shape| request.path().starts_with(shape.prefix));
        response(self.status).json(other.map_or_else(|| self.to_json(), |shape| (shape.to_json)(self, id)))
    }

    pub fn to_json(&self) -> Value {
        let kind = match self.status.as_u16() {
            401 | 403 => "authentication_error",
            429 => "rate_limit_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        let (param, resume) = (self.param.as_deref(), self.resume.as_deref());
        json!(Failure { error: Detail { message: &self.message, r#type: kind, param, code: &self.code, resume } })
    }
}

impl From<Refusal> for ApiError {
    fn from(refusal: Refusal) -> Self {
        let (status, code) = match refusal {
            Refusal::Full => (StatusCode::TOO_MANY_REQUESTS, "queue_full"),
            Refusal::Loading => (StatusCode::SERVICE_UNAVAILABLE, "loading"),
            Refusal::NoWorker => (StatusCode::SERVICE_UNAVAILABLE, "no_worker"),
            Refusal::Closed => (StatusCode::SERVICE_UNAVAILABLE, "admission_closed"),
            Refusal::Draining => (StatusCode::SERVICE_UNAVAILABLE, "draining"),
            Refusal::ShuttingDown => (StatusCode::SERVICE_UNAVAILABLE, "shutting_down"),
            Refusal::NoSuchWorker => (StatusCode::NOT_FOUND, "no_such_worker"),
            Refusal::LastWorker => (StatusCode::CONFLICT, "last_worker"),
        };
        Self::new(status, code, refusal)
    }
}

impl From<Interruption> for ApiError {
    fn from(interruption: Interruption) -> Self {
        let (unavailable, failed) = (StatusCode::SERVICE_UNAVAILABLE, StatusCode::INTERNAL_SERVER_ERROR);
        match interruption {
            Interruption::Cut(cut @ (Cut::Deadline | Cut::Stranded)) => {
                Self::new(unavailable, cut.code(), "the server shut down before the answer was finished")
            }
            Interruption::Cut(cut @ Cut::NoWorker) => {
                Self::new(unavailable, cut.code(), "no worker could finish the answer")
            }
            Interruption::Cut(cut @ Cut::Poison) => Self::new(
                failed,
                cut.code(),
                "workers kept crashing when they ran this request, also when it was tried alone",
            ),
            Interruption::Grammar(GrammarError(cause)) => {
                Self::new(StatusCode::BAD_REQUEST, GRAMMAR_FAILED, format!("the grammar cannot be followed: {cause}"))
            }
            Interruption::SlowReader => {
                Self::new(StatusCode::REQUEST_TIMEOUT, "slow_reader", "the client fell a minute behind its answer")
            }
            Interruption::Fault => Self::internal("the request's actor died"),
        }
    }
}

impl From<JoinError> for ApiError {
    fn from(error: JoinError) -> Self {
        Self::internal(error)
    }
}

impl fmt::Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl ResponseError for ApiError {
    fn status_code(&self) -> StatusCode {
        self.status
    }

    fn error_response(&self) -> HttpResponse {
        response(self.status).json(self.to_json())
    }
}

/// With the headers that the status calls for.
pub fn response(status: StatusCode) -> HttpResponseBuilder {
    let mut response = HttpResponse::build(status);
    match status.as_u16() {
        429 | 503 => response.insert_header((header::RETRY_AFTER, "1")),
        401 => response.insert_header((header::WWW_AUTHENTICATE, "Bearer")),
        415 => response.insert_header((header::ACCEPT_ENCODING, "gzip, deflate")),
        _ => &mut response,
    };
    response
}

pub async fn no_such_route(request: HttpRequest) -> HttpResponse {
    let message = format!("there is no route {} {}", request.method(), request.path());
    ApiError::new(StatusCode::NOT_FOUND, "no_such_route", message).response_to(&request)
}

/// A resource for some methods, which answers the others in the API's shape too.
pub fn resource(path: &str, methods: &'static str) -> actix_web::Resource {
    let refuse = move |request: HttpRequest| async move {
        let error =
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "wrong_method", format!("this route takes {methods}"));
        let mut response = error.response_to(&request);
        response.headers_mut().insert(header::ALLOW, header::HeaderValue::from_static(methods));
        response
    };
    actix_web::web::resource(path).default_service(actix_web::web::to(refuse))
}
