//! The OpenAPI document of the API port, made from the types that its routes read and write.

use serde_json::{Map, Value, json};
use strum::VariantArray;
use utoipa::ToSchema;

use super::{
    Route,
    plan::wire::{Chat, Completion, Options},
    tokens::{Detokenize, Detokenized, Tokenize, Tokenized},
    writer::shapes::{Card, Cards, Envelope, Generated},
};
use crate::http::{error::ErrorBody, probes::Readiness, sse};

#[derive(Default)]
struct Schemas(Map<String, Value>);

pub fn document() -> Value {
    let mut schemas = Schemas::default();
    let failure =
        json!({"description": "An error", "content": {"application/json": {"schema": schemas.of::<ErrorBody>()}}});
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
    for &route in Route::VARIANTS {
        let (summary, prompt, response) = match route {
            Route::Chat => ("Answer a conversation", schemas.of::<Chat>(), schemas.of::<Envelope>()),
            Route::Completions => ("Continue prompts", schemas.of::<Completion>(), schemas.of::<Envelope>()),
            Route::Generate => ("Continue one prompt", schemas.of::<Completion>(), schemas.of::<Generated>()),
        };
        let mut operation = post(summary, json!({"allOf": [prompt, schemas.of::<Options>()]}), response);
        operation["responses"]["200"]["content"][sse::TYPE] = json!({});
        paths[route.into_str()]["post"] = operation;
    }
    let either = json!({"anyOf": [schemas.of::<Tokenize>(), schemas.of::<Chat>()]});
    paths["/tokenize"]["post"] = post("Turn text into tokens", either, schemas.of::<Tokenized>());
    paths["/detokenize"]["post"] =
        post("Turn tokens into text", schemas.of::<Detokenize>(), schemas.of::<Detokenized>());
    add_translated(&mut paths);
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

/// Their makers publish the schemas, so this has little more than the routes.
fn add_translated(paths: &mut Value) {
    const OPENAI: &str = "https://platform.openai.com/docs/api-reference/responses";
    const ANTHROPIC: &str = "https://docs.anthropic.com/en/api/messages";
    let response = json!({"type": "object", "required": ["input"], "properties": {
        "input": {"type": ["string", "array"]}, "max_output_tokens": {"type": "integer"}, "tools": {"type": "array"},
        "stream": {"type": "boolean"}, "store": {"type": "boolean"}, "previous_response_id": {"type": "string"},
    }});
    let message = json!({"type": "object", "required": ["messages"], "properties": {
        "messages": {"type": "array", "items": {"type": "object", "required": ["role", "content"]}}, "max_tokens": {"type": "integer"},
        "system": {"type": ["string", "array"]}, "tools": {"type": "array"}, "stream": {"type": "boolean"},
    }});
    for (path, method, summary, url, request) in [
        ("/v1/responses", "post", "Make a response", OPENAI, Some(&response)),
        ("/v1/responses/input_tokens", "post", "Count a response's prompt", OPENAI, Some(&response)),
        ("/v1/responses/{id}", "get", "Retrieve or stream a response", OPENAI, None),
        ("/v1/responses/{id}", "delete", "Delete a response", OPENAI, None),
        ("/v1/responses/{id}/cancel", "post", "Cancel a response", OPENAI, None),
        ("/v1/responses/{id}/input_items", "get", "List a response's input", OPENAI, None),
        ("/v1/messages", "post", "Make a message", ANTHROPIC, Some(&message)),
        ("/v1/messages/count_tokens", "post", "Count a message's prompt", ANTHROPIC, Some(&message)),
    ] {
        let content = json!({"application/json": {"schema": {"type": "object"}}, sse::TYPE: {}});
        let responses = json!({"default": {"description": "As that API has it", "content": content}});
        paths[path][method] = json!({"summary": summary, "externalDocs": {"url": url}, "responses": responses});
        if let Some(schema) = request {
            paths[path][method]["requestBody"] =
                json!({"required": true, "content": {"application/json": {"schema": schema}}});
        }
        if path.contains("{id}") {
            paths[path]["parameters"] =
                json!([{"name": "id", "in": "path", "required": true, "schema": {"type": "string"}}]);
        }
    }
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
