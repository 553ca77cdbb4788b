//! Each kind of server. Nothing outside its own file or folder knows a kind by name.

pub mod http;
pub mod lastword;
pub mod llama;
pub mod openai;
pub mod sglang;
pub mod vllm;
