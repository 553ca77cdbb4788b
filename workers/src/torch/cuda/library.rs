//! The functions of NVIDIA's driver and of NVRTC, looked up as they are called, so that the worker starts without them.
//!
//! Each library is opened by one exact name. cudarc tries `libcuda.so` and `libnvrtc.so` first, which finds a system
//! toolkit's stub of the driver, or a compiler that is newer than the driver.

use std::{
    ffi::{CStr, OsStr, c_char, c_int, c_uint, c_void},
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    sync::LazyLock,
};

use anyhow::{Result, anyhow, bail};
use libloading::Library;

/// A module, function, stream, event or program.
pub type Handle = *mut c_void;

pub struct Shared(LazyLock<Result<Library, String>>);

pub static DRIVER: Shared = Shared(LazyLock::new(|| open("libcuda.so.1".into())));

/// The one in the same wheels as the libtorch that is loaded.
static NVRTC: Shared = Shared(LazyLock::new(|| {
    let libtorch = open("libtorch_cpu.so".into())?;
    let file = file_of(&libtorch, "aoti_torch_dtype_float32").ok_or("libtorch's folder is not known")?;
    let folder = file.with_file_name("../../nvidia/cu13/lib");
    // NVRTC opens this by its bare name, which finds it only if it is loaded already.
    std::mem::forget(open(folder.join("libnvrtc-builtins.so.13.0"))?);
    open(folder.join("libnvrtc.so.13"))
}));

fn open(name: PathBuf) -> Result<Library, String> {
    // SAFETY: these are NVIDIA's and libtorch's own libraries, which are made to be loaded at any time.
    unsafe { Library::new(name) }.map_err(|error| anyhow!(error).root_cause().to_string())
}

/// The file that the loader took a library from. `symbol` is any of its functions.
pub fn file_of(library: &Library, symbol: &str) -> Option<PathBuf> {
    // SAFETY: the address is only described, and the name that describes it lives as long as the library.
    unsafe {
        let (address, mut info) = (*library.get::<*const c_void>(symbol).ok()?, std::mem::zeroed());
        (libc::dladdr(address, &mut info) != 0)
            .then(|| OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into())
    }
}

impl Shared {
    pub fn get(&self) -> Result<&Library> {
        self.0.as_ref().map_err(|error| anyhow!("{error}"))
    }
}

/// Each function returns a status, which is 0 for success, and which `$describe` puts into words otherwise.
macro_rules! functions {
    ($library:ident, $describe:ident: $(fn $name:ident($($argument:ident: $type:ty),*);)*) => {$(
        /// # Safety
        /// As NVIDIA documents it.
        #[allow(non_snake_case, clippy::too_many_arguments)]
        pub unsafe fn $name($($argument: $type),*) -> Result<()> {
            type Function = unsafe extern "C" fn($($type),*) -> c_int;
            let (library, name) = ($library.get()?, stringify!($name));
            // SAFETY: the signature is that of NVIDIA's header, and the caller vouches for the arguments.
            let status = unsafe { library.get::<Function>(name)?($($argument),*) };
            if status != 0 {
                let words = $describe(library, status).map(|words| format!(" ({words})"));
                bail!("{name} failed with error {status}{}", words.unwrap_or_default());
            }
            Ok(())
        }
    )*};
}

functions! { DRIVER, driver_error:
    fn cuDriverGetVersion(version: *mut c_int);
    fn cuInit(flags: c_uint);
    fn cuDeviceGetCount(count: *mut c_int);
    fn cuDeviceGet(device: *mut c_int, ordinal: c_int);
    fn cuDeviceGetName(name: *mut c_char, length: c_int, device: c_int);
    fn cuDeviceGetUuid_v2(uuid: *mut [u8; 16], device: c_int);
    fn cuDeviceGetAttribute(value: *mut c_int, attribute: c_uint, device: c_int);
    fn cuMemGetInfo_v2(free: *mut usize, total: *mut usize);
    fn cuModuleLoadData(module: *mut Handle, image: *const c_void);
    fn cuModuleGetFunction(function: *mut Handle, module: Handle, name: *const c_char);
    fn cuLaunchKernel(
        function: Handle, grid_x: c_uint, grid_y: c_uint, grid_z: c_uint, block_x: c_uint, block_y: c_uint,
        block_z: c_uint, shared_bytes: c_uint, stream: Handle, arguments: *mut *mut c_void, extra: *mut *mut c_void
    );
    fn cuEventCreate(event: *mut Handle, flags: c_uint);
    fn cuEventRecord(event: Handle, stream: Handle);
    fn cuEventSynchronize(event: Handle);
    fn cuEventDestroy_v2(event: Handle);
}

functions! { NVRTC, nvrtc_error:
    fn nvrtcCreateProgram(
        program: *mut Handle, source: *const c_char, name: *const c_char, header_count: c_int,
        headers: *const *const c_char, header_names: *const *const c_char
    );
    fn nvrtcCompileProgram(program: Handle, option_count: c_int, options: *const *const c_char);
    fn nvrtcGetProgramLogSize(program: Handle, size: *mut usize);
    fn nvrtcGetProgramLog(program: Handle, log: *mut c_char);
    fn nvrtcGetCUBINSize(program: Handle, size: *mut usize);
    fn nvrtcGetCUBIN(program: Handle, cubin: *mut c_char);
    fn nvrtcDestroyProgram(program: *mut Handle);
}

fn driver_error(driver: &Library, status: c_int) -> Option<String> {
    type Describe = unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int;
    let mut text = std::ptr::null();
    // SAFETY: the signature is that of `cuda.h`, and on success the text is a static string.
    unsafe {
        let failed = driver.get::<Describe>("cuGetErrorString").ok()?(status, &raw mut text);
        (failed == 0).then(|| CStr::from_ptr(text).to_string_lossy().into())
    }
}

fn nvrtc_error(nvrtc: &Library, status: c_int) -> Option<String> {
    type Describe = unsafe extern "C" fn(c_int) -> *const c_char;
    // SAFETY: the signature is that of `nvrtc.h`, and the text is always a static string.
    unsafe { Some(CStr::from_ptr(nvrtc.get::<Describe>("nvrtcGetErrorString").ok()?(status)).to_string_lossy().into()) }
}
