//! Writes a failure as a response, in OpenAI's shape unless the API has another.

use actix_web::{
    HttpMessage, HttpRequest, HttpResponse, HttpResponseBuilder, ResponseError,
    http::{StatusCode, header},
};
use bytes::Bytes;
use reqwest::header::HeaderMap;
use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::large;
use crate::{
    answer::{Failure, code},
    base::telemetry::Record,
};

/// An API whose errors have another shape puts this in the app's data.
pub struct OtherShape {
    pub prefix: &'static str,
    /// It gets the request's id too.
    pub to_json: fn(&Failure, Option<&str>) -> Value,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Failure)]
pub struct ErrorBody<'a> {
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

impl Failure {
    /// In the shape of the API that was called.
    pub fn response_to(&self, request: &HttpRequest) -> HttpResponse {
        let record = request.extensions().get::<Record>().cloned();
        if let Some(record) = &record {
            record.error(&self.code);
        }
        match request.app_data::<OtherShape>().filter(|shape| request.path().starts_with(shape.prefix)) {
            Some(shape) => response(self.status, None).json((shape.to_json)(self, record.as_ref().map(Record::id))),
            None => self.error_response(),
        }
    }

    pub fn body(&self) -> ErrorBody<'_> {
        let kind = match self.status {
            401 | 403 => "authentication_error",
            429 => "rate_limit_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        let (param, resume) = (self.param.as_deref(), self.resume.as_deref());
        ErrorBody { error: Detail { message: &self.message, r#type: kind, param, code: &self.code, resume } }
    }

    pub fn to_event_data(&self) -> Bytes {
        let original = self.original.as_ref().filter(|it| it.has_error_member);
        original.map_or_else(|| serde_json::to_vec(&self.body()).expect("it is text").into(), |it| it.body.clone())
    }
}

impl ResponseError for Failure {
    fn error_response(&self) -> HttpResponse {
        match &self.original {
            Some(original) => large::passed(self.status, &original.headers, original.body.clone()),
            None => response(self.status, None).json(self.body()),
        }
    }
}

/// With the headers that the status calls for, unless an engine has given its own.
pub fn response(status: u16, engines: Option<&HeaderMap>) -> HttpResponseBuilder {
    let mut response = HttpResponse::build(StatusCode::from_u16(status).unwrap_or(StatusCode::BAD_GATEWAY));
    let usual = match status {
        429 | 503 => Some(("retry-after", "1")),
        401 => Some(("www-authenticate", "Bearer")),
        415 => Some(("accept-encoding", "gzip, deflate")),
        _ => None,
    };
    if let Some(usual) = usual.filter(|(name, _)| engines.is_none_or(|it| !it.contains_key(*name))) {
        response.insert_header(usual);
    }
    for (name, value) in engines.into_iter().flatten() {
        response.append_header((name.as_str(), value.as_bytes()));
    }
    response
}

pub async fn no_such_route(request: HttpRequest) -> HttpResponse {
    let message = format!("there is no route {} {}", request.method(), request.path());
    Failure::new(code::NO_SUCH_ROUTE, message).response_to(&request)
}

/// A resource for some methods, which answers the others in the API's shape too.
pub fn resource(path: &str, methods: &'static str) -> actix_web::Resource {
    let refuse = move |request: HttpRequest| async move {
        let error = Failure::new(code::WRONG_METHOD, format!("this route takes {methods}"));
        let mut response = error.response_to(&request);
        response.headers_mut().insert(header::ALLOW, header::HeaderValue::from_static(methods));
        response
    };
    actix_web::web::resource(path).default_service(actix_web::web::to(refuse))
}
