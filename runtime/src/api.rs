//! The APIs that clients call. `http` carries them, and knows none of them.

pub mod openai;
