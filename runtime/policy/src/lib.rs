//! Every decision that lastword makes about a fault. Each core takes an event and the time, and returns what to do. So
//! tests and the model checker drive the very code that serves, on a virtual clock.

mod blame;
pub mod fair;
pub mod holding;
pub mod outcome;
pub mod pod;
pub mod route;
pub mod warm_up;
pub mod watchdog;
