//! Opens the record of each request to an API route, and keeps it open until the response has been sent.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
};

use actix_web::{
    Error, HttpMessage, HttpRequest,
    body::{BodySize, MessageBody},
    dev::{ServiceRequest, ServiceResponse},
    http::header::{HeaderName, HeaderValue},
    middleware::Next,
    web::Data,
};
use bytes::Bytes;

use super::{Core, guard};
use crate::{
    answer::Failure,
    base::telemetry::{self, Opening, Record},
};

pub const REQUEST_ID: &str = "x-request-id";
/// Probes that are among the API's routes.
const PROBES: &str = "/v2/health/";

struct Recorded<B> {
    body: B,
    record: Option<Record>,
}

pub fn record_of(request: &HttpRequest) -> Record {
    request.extensions().get::<Record>().expect("every API route has one").clone()
}

pub(super) async fn keep<B: MessageBody + Unpin>(
    core: Data<Core>,
    request: ServiceRequest,
    next: Next<B>,
) -> Result<ServiceResponse<impl MessageBody>, Error> {
    let is_probe = request.path().starts_with(PROBES) && matches!(&request.path()[PROBES.len()..], "live" | "ready");
    let record = (!is_probe).then(|| open(&core, request.request()));
    if let Some(record) = &record {
        request.extensions_mut().insert(record.clone());
    }
    let mut response = next.call(request).await?;
    if let Some(record) = &record {
        record.responded(response.status().as_u16());
        if let Some(error) = response.response().error().and_then(Error::as_error::<Failure>) {
            record.error(error.logged_code());
        }
        if matches!(response.response().body().size(), BodySize::None | BodySize::Sized(0)) {
            record.sent();
        }
        let id = HeaderValue::from_str(record.id()).expect("it is printable");
        response.headers_mut().insert(HeaderName::from_static(REQUEST_ID), id);
    }
    Ok(response.map_body(|_, body| Recorded { body, record }))
}

fn open(core: &Core, request: &HttpRequest) -> Record {
    let given = request.headers().get(REQUEST_ID).and_then(|value| value.to_str().ok());
    let opening = Opening {
        id: Record::id_from(given),
        method: Some(request.method().as_str()),
        path: request.path(),
        span: telemetry::request_span(request, core.has_tls()),
        identity: guard::identity_of(core, request),
    };
    Record::open(opening, core.metrics.clone())
}

impl<B: MessageBody + Unpin> MessageBody for Recorded<B> {
    type Error = B::Error;

    fn size(&self) -> BodySize {
        self.body.size()
    }

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, B::Error>>> {
        let next = ready!(Pin::new(&mut self.body).poll_next(cx));
        if let Some(record) = self.record.take_if(|_| next.is_none()) {
            record.sent();
        }
        Poll::Ready(next)
    }
}
