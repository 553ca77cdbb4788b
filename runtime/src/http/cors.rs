//! Lets web pages of other origins call the API's routes. Admin routes are outside it, whatever the flags say.

use actix_cors::Cors;
use actix_web::{http::header, middleware::Condition};

use crate::base::flags::{self, Allowed};

const PREFLIGHT_SECONDS: usize = 600;

pub fn middleware(flags: &flags::Cors) -> Condition<Cors> {
    let cors = Cors::default().expose_any_header().max_age(PREFLIGHT_SECONDS);
    let cors = match flags.allowed_origins.clone() {
        None => cors,
        Some(Allowed::Any) => cors.allow_any_origin(),
        Some(Allowed::Only(origins)) => cors.allowed_origin_fn(move |given, _| origins.iter().any(|it| given == it)),
    };
    let cors = match flags.allowed_methods.clone() {
        Allowed::Any => cors.allow_any_method(),
        Allowed::Only(methods) => cors.allowed_methods(methods),
    };
    let cors = match flags.allowed_headers.clone() {
        Allowed::Any => cors.allow_any_header(),
        // As in vLLM, since no JSON can be posted without it.
        Allowed::Only(headers) => cors.allowed_headers(headers).allowed_header(header::CONTENT_TYPE),
    };
    let cors = if flags.allow_credentials { cors.supports_credentials() } else { cors };
    Condition::new(flags.allowed_origins.is_some(), cors)
}
