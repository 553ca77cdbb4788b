//! Each kind of server. Nothing outside its own file or folder knows a kind by name.

mod http;
pub mod lastword;
mod llama;
mod openai;
mod sglang;
mod vllm;

use super::Kind;

pub const OPENAI: &dyn Kind = &openai::OpenAi;
/// In the order that they are tried. Each later one would claim some servers of the earlier ones.
pub const KINDS: [&dyn Kind; 6] =
    [&lastword::Lastword, &vllm::Vllm, &sglang::Sglang, &llama::Llama, OPENAI, &http::Http];
