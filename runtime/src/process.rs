//! The process as a whole: the `supervisor` runs the pod's policy, each admitted request has a `ticket`, and the `board`
//! shows both to probes and metrics.

mod affinity;
pub mod board;
mod ledger;
pub mod recorder;
pub mod status;
pub mod supervisor;
pub mod system;
pub mod ticket;
