//! The APIs that clients call. `http` carries them, and knows none of them.
//!
//! `openai` and `forward` answer chat completions. `responses` and `messages` are written once, over `chat`, which
//! calls whichever of those two the process has.

mod chat;
mod messages;
pub mod passthrough;
mod responses;
mod translate;

use actix_web::web::{Data, ServiceConfig};
pub use translate::Engine;

use crate::{http::Core, store::Source};

/// The APIs that are translated to chat completions. Call it on the thread that is to serve them.
pub fn translated_routes(config: &mut ServiceConfig, core: &Data<Core>, engine: Engine, store: &Source) {
    let chat = translate::Chat { core: core.clone(), engine };
    messages::routes(config, chat.clone());
    responses::routes(config, chat, store);
}
