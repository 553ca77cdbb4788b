//! Compiles the kernels to machine code for one card. It needs no GPU.
//!
//! PTX would be compiled once more by the driver, which refuses PTX that is newer than itself.

use std::{
    ffi::CString,
    ptr::{null, null_mut},
};

use anyhow::{Context, Result};

use super::{Capability, library::*};

pub struct Compiled {
    pub cubin: Vec<u8>,
    /// It gives each kernel's registers and spills.
    #[cfg_attr(not(test), allow(dead_code))]
    pub log: String,
}

struct Program(Handle);

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: NVRTC made it, and this is its only owner.
        let _ = unsafe { nvrtcDestroyProgram(&raw mut self.0) };
    }
}

pub fn compile(source: &str, Capability(major, minor): Capability) -> Result<Compiled> {
    let (source, architecture) =
        (CString::new(source)?, CString::new(format!("--gpu-architecture=sm_{major}{minor}"))?);
    let options = [architecture.as_ptr(), c"--ptxas-options=-v".as_ptr()];
    let (mut handle, mut size) = (null_mut(), 0);
    // SAFETY: every string ends in a NUL, and each buffer has the size that NVRTC has just asked for.
    unsafe {
        nvrtcCreateProgram(&raw mut handle, source.as_ptr(), c"kernels.cu".as_ptr(), 0, null(), null())?;
        let program = Program(handle);
        let compiled = nvrtcCompileProgram(program.0, options.len() as i32, options.as_ptr());

        nvrtcGetProgramLogSize(program.0, &raw mut size)?;
        let mut log = vec![0_u8; size];
        nvrtcGetProgramLog(program.0, log.as_mut_ptr().cast())?;
        let log = String::from_utf8_lossy(&log).trim_end_matches(['\0', '\n']).to_owned();
        compiled.with_context(|| format!("the kernels do not compile for sm_{major}{minor}: {log:.1000}"))?;

        nvrtcGetCUBINSize(program.0, &raw mut size)?;
        let mut cubin = vec![0_u8; size];
        nvrtcGetCUBIN(program.0, cubin.as_mut_ptr().cast())?;
        Ok(Compiled { cubin, log })
    }
}
