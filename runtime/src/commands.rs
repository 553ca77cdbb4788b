//! The subcommands. `lifecycle` runs the three servers from start to exit status.

pub mod control;
pub mod demo;
pub mod gateway;
mod lifecycle;
pub mod serve;
pub mod wrap;
