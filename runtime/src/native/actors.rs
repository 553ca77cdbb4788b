//! The actors translate and carry out. What to do is decided in `pod`.

mod child;
pub mod devices;
pub mod generation;
mod libtorch;
mod placement;
mod prefix_log;
pub mod request;
mod timings;
pub mod worker;

pub use child::{Program, card_name};
