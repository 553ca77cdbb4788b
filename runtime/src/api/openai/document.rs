//! The OpenAPI document of the API port, made from the types that its routes read and write.

use serde_json::{Map, Value, json};
use utoipa::ToSchema;

use super::{
    Route,
    shapes::{Card, Cards, Envelope, Generated},
    tokens::{Detokenize, Detokenized, Tokenize, Tokenized},
    wire::{Chat, Completion, Options},
};
use crate::http::{error::Failure, probes::Readiness, sse};

#[derive(Default)]
struct Schemas(Map<String, Value>);

pub fn document() -> Value {
    let mut schemas = Schemas::default();
    let failure =
        json!({"description": "An error", "content": {"application/json": {"schema": schemas.of::<Failure>()}}});
    let get = |summary: &str, response: Value| {
        let success = json!({"description": "Success", "content": {"application/json": {"schema": response}}});
        json!({"summary": summary, "responses": {"200": success, "default": failure}})
    };
    let post = |summary: &str, request: Value, response: Value| {
        let mut operation = get(summary, response);
        operation["requestBody"] = json!({"required": true, "content": {"application/json": {"schema": request}}});
        operation
    };

    let mut paths = json!({});
    for route in Route::ALL {
        let (summary, prompt, response) = match route {
            Route::Chat => ("Answer a conversation", schemas.of::<Chat>(), schemas.of::<Envelope>()),
            Route::Completions => ("Continue prompts", schemas.of::<Completion>(), schemas.of::<Envelope>()),
            Route::Generate => ("Continue one prompt", schemas.of::<Completion>(), schemas.of::<Generated>()),
        };
        let mut operation = post(summary, json!({"allOf": [prompt, schemas.of::<Options>()]}), response);
        operation["responses"]["200"]["content"][sse::TYPE] = json!({});
        paths[route.path()]["post"] = operation;
    }
    let either = json!({"anyOf": [schemas.of::<Tokenize>(), schemas.of::<Chat>()]});
    paths["/tokenize"]["post"] = post("Turn text into tokens", either, schemas.of::<Tokenized>());
    paths["/detokenize"]["post"] =
        post("Turn tokens into text", schemas.of::<Detokenize>(), schemas.of::<Detokenized>());
    paths["/v1/models"]["get"] = get("List the model", schemas.of::<Cards>());
    paths["/v1/models/{name}"] = json!({
        "get": get("Describe the model", schemas.of::<Card>()),
        "parameters": [{"name": "name", "in": "path", "required": true, "schema": {"type": "string"}}],
    });
    for (path, summary, response) in [
        ("/health", "Readiness", schemas.of::<Readiness>()),
        ("/health/ready", "Readiness", schemas.of::<Readiness>()),
        ("/health/live", "Liveness", json!({"type": "object"})),
        ("/version", "The release", json!({"type": "object"})),
    ] {
        paths[path]["get"] = get(summary, response);
        paths[path]["get"]["security"] = json!([]);
    }
    json!({
        "openapi": "3.1.0",
        "info": {"title": "lastword", "version": lastword_protocol::RELEASE},
        "security": [{"apiKey": []}, {}],
        "paths": paths,
        "components": {"schemas": schemas.0, "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}}},
    })
}

impl Schemas {
    /// Adds a type and those that it holds, and returns a reference to it.
    fn of<T: ToSchema>(&mut self) -> Value {
        let mut all = vec![(T::name().into(), T::schema())];
        T::schemas(&mut all);
        self.0.extend(all.into_iter().map(|(name, schema)| (name, json!(schema))));
        json!({"$ref": format!("#/components/schemas/{}", T::name())})
    }
}
