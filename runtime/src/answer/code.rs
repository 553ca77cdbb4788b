//! Every error of our own: its code, its status, and whose fault it is. The fault decides the outcome and the loss.

use lastword_policy::outcome::Fault::{self, Busy, Client, Engine, Shutdown, Unavailable};

#[derive(Clone, Copy)]
pub struct Code(pub &'static str, pub u16, pub Fault);

pub const INVALID_VALUE: Code = Code("invalid_value", 400, Client);
pub const UNSUPPORTED_PARAMETER: Code = Code("unsupported_parameter", 400, Client);
pub const CONTEXT_LENGTH_EXCEEDED: Code = Code("context_length_exceeded", 400, Client);
pub const INVALID_RESUME: Code = Code("invalid_resume", 400, Client);
pub const GENERATION_FAILED: Code = Code("generation_failed", 400, Client);
pub const INVALID_API_KEY: Code = Code("invalid_api_key", 401, Client);
pub const ADMIN_ONLY: Code = Code("admin_only", 403, Client);
pub const FOREIGN_REQUEST: Code = Code("foreign_request", 403, Client);
pub const NO_SUCH_ROUTE: Code = Code("no_such_route", 404, Client);
pub const NO_SUCH_WORKER: Code = Code("no_such_worker", 404, Client);
pub const NO_SUCH_POD: Code = Code("no_such_pod", 404, Client);
pub const MODEL_NOT_FOUND: Code = Code("model_not_found", 404, Client);
pub const RESPONSE_NOT_FOUND: Code = Code("response_not_found", 404, Client);
pub const WRONG_METHOD: Code = Code("wrong_method", 405, Client);
pub const SLOW_SENDER: Code = Code("slow_sender", 408, Client);
pub const SLOW_READER: Code = Code("slow_reader", 408, Client);
pub const MODEL_MISMATCH: Code = Code("model_mismatch", 409, Client);
pub const LAST_WORKER: Code = Code("last_worker", 409, Client);
pub const RESPONSE_UNREADABLE: Code = Code("response_unreadable", 409, Client);
pub const RESPONSE_DAMAGED: Code = Code("response_damaged", 410, Client);
pub const BODY_TOO_LARGE: Code = Code("body_too_large", 413, Client);
pub const RESPONSE_TOO_LARGE: Code = Code("response_too_large", 413, Client);
pub const UNSUPPORTED_ENCODING: Code = Code("unsupported_encoding", 415, Client);
pub const NO_WEBSOCKET: Code = Code("no_websocket", 426, Client);
pub const CANCELLED: Code = Code("cancelled", 499, Client);

pub const QUEUE_FULL: Code = Code("queue_full", 429, Busy);
pub const NO_PLANNED_MOVE: Code = Code("no_planned_move", 429, Busy);

pub const LOADING: Code = Code("loading", 503, Unavailable);
pub const NO_WORKER: Code = Code("no_worker", 503, Unavailable);
pub const NO_POD: Code = Code("no_pod", 503, Unavailable);
pub const ADMISSION_CLOSED: Code = Code("admission_closed", 503, Unavailable);
pub const DRAINING: Code = Code("draining", 503, Unavailable);
pub const SHUTTING_DOWN: Code = Code("shutting_down", 503, Unavailable);
pub const STORE_UNAVAILABLE: Code = Code("store_unavailable", 503, Unavailable);
pub const STORE_FULL: Code = Code("store_full", 503, Unavailable);

pub const INTERNAL_ERROR: Code = Code("internal_error", 500, Engine);
pub const ENGINE_ERROR: Code = Code("engine_error", 500, Engine);
pub const ABORTED: Code = Code("aborted", 500, Engine);
pub const WORKER_CRASHED: Code = Code("worker_crashed", 500, Engine);
pub const TOO_MANY_MOVES: Code = Code("too_many_moves", 500, Engine);
pub const CANNOT_CONTINUE: Code = Code("cannot_continue", 500, Engine);
pub const MODEL_REPLACED: Code = Code("model_replaced", 500, Engine);
pub const TRIAL_FAILED: Code = Code("trial_failed", 503, Engine);
pub const BAD_UPSTREAM: Code = Code("bad_upstream", 502, Engine);
pub const POD_LOST: Code = Code("pod_lost", 502, Engine);

pub const SHUTDOWN: Code = Code("shutdown", 503, Shutdown);
