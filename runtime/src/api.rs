//! The APIs that clients call. `http` carries them, and knows none of them.

mod caller;
pub mod forward;
pub mod openai;
