//! What every layer may use.

pub mod budget;
pub mod client;
pub mod doorbell;
pub mod fitness;
pub mod flags;
pub mod keys;
pub mod numbers;
pub mod offload;
pub mod resume;
pub mod secret;
pub mod telemetry;
pub mod trust;
