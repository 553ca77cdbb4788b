//! The APIs that clients call. Each asks the `Engine` for an answer, and writes its frames in the API's own form.
//!
//! `chat` writes OpenAI's chats and completions. Their routes are in `native` for our engine, and in `passthrough` for
//! others. `responses` and `messages` share `translate`.

mod caller;
mod chat;
mod engine;
mod messages;
pub mod native;
pub mod passthrough;
mod responses;
mod translate;

use actix_web::web::{Data, ServiceConfig};
pub use engine::Engine;

use crate::{http::Core, store::Source};

/// The APIs that are translated to chat completions. Call it on the thread that is to serve them.
pub fn translated_routes(config: &mut ServiceConfig, core: &Data<Core>, engine: Engine, store: &Source) {
    let chat = translate::Chat { core: core.clone(), engine };
    messages::routes(config, chat.clone());
    responses::routes(config, chat, store);
}
