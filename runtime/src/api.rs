//! The APIs that clients call. Each asks the `Engine` for an answer, and writes its frames in the API's own form.
//!
//! `chat` writes OpenAI's chats and completions. Their routes are in `native` for our engine, and in `passthrough` for
//! others. `responses` and `messages` share `translate`.

mod caller;
mod chat;
mod engine;
pub mod grpc;
mod messages;
mod native;
mod passthrough;
mod responses;
mod translate;

use actix_web::web::{Data, ServiceConfig};
pub use engine::Engine;

use crate::{http::Core, store::Source};

/// Call it on the thread that is to serve them. The engine's own come first, so an operator's `--pass-route` wins.
pub fn routes(config: &mut ServiceConfig, core: &Data<Core>, engine: Engine, store: &Source) {
    match &engine {
        Engine::Native(front) => native::routes(config, front.clone()),
        Engine::Relayed(front) => passthrough::routes(config, front.clone()),
    }
    let chat = translate::Chat { core: core.clone(), engine };
    messages::routes(config, chat.clone());
    responses::routes(config, chat, store);
}

#[cfg(test)]
mod tests;
