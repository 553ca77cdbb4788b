//! The functions of `shim.cpp`.

use std::ffi::{CStr, c_char, c_void};

pub type Ptr = *mut c_void;

/// Null, or the text of a C++ exception.
#[must_use]
#[repr(transparent)]
pub struct Status(*const c_char);

impl Status {
    pub fn result(self) -> anyhow::Result<()> {
        if self.0.is_null() {
            return Ok(());
        }
        // SAFETY: the shim keeps the text until this thread's next failure.
        anyhow::bail!("{}", unsafe { CStr::from_ptr(self.0) }.to_string_lossy())
    }
}

#[link(name = "shim", kind = "static")]
unsafe extern "C" {
    pub safe fn lw_host_bytes_held() -> u64;
    #[cfg(test)]
    pub safe fn lw_host_take_peak() -> u64;
    pub safe fn lw_load_cuda() -> Status;
    pub fn lw_use_side_stream(out: *mut Ptr) -> Status;
    pub fn lw_capture_begin(out: *mut Ptr) -> Status;
    pub fn lw_capture_end(graph: Ptr) -> Status;
    pub fn lw_replay(graph: Ptr) -> Status;
    pub fn lw_graph_free(graph: Ptr);
    pub fn lw_empty_cache(workspaces: bool, reserved: *mut i64) -> Status;
    pub fn lw_flash(
        q: *const c_void,
        k: *const c_void,
        v: *const c_void,
        q_starts: *const c_void,
        k_starts: *const c_void,
        max_q: i64,
        max_k: i64,
        window: i64,
        out: *mut Ptr,
    ) -> Status;
}

#[link(name = "c10_cuda")]
unsafe extern "C" {}
