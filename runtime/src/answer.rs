//! An answer, below HTTP.

pub mod caller;
