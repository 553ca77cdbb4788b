//! The actors translate and carry out. What to do is decided in `pod`.

mod affinity;
pub mod board;
mod child;
pub mod devices;
pub mod generation;
mod lease;
mod libtorch;
mod prefix_log;
pub mod recorder;
pub mod request;
pub mod supervisor;
pub mod ticket;
mod timings;
pub mod worker;

pub use child::{Program, card_name};
