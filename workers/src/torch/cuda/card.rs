//! Asks NVIDIA's driver for its cards. Each error says what was found and what is needed.
//!
//! libtorch is not asked, because it answers every such fault with a count of 0.

use std::{env, ffi::CStr, fmt};

use anyhow::{Context, Result, anyhow, bail, ensure};
use lastword_protocol::Gpus;

use super::library::*;

/// As `cuDriverGetVersion` counts: the CUDA of libtorch's wheel.
const CUDA_NEEDED: i32 = 13_000;
const DRIVER_NEEDED: &str = "driver 580 or later, for CUDA 13.0";
/// CUDA 13 has no code for anything older than Turing.
const OLDEST: Capability = Capability(7, 5);

/// Of `CUdevice_attribute`.
const MULTIPROCESSOR_COUNT: u32 = 16;
const COMPUTE_CAPABILITY: [u32; 2] = [75, 76];

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub struct Capability(pub i32, pub i32);

#[derive(Clone)]
pub struct Card {
    pub name: String,
    /// As `nvidia-smi -L` prints it.
    pub uuid: String,
    pub capability: Capability,
    pub multiprocessors: usize,
}

/// Every card that this process may see.
pub fn survey() -> Gpus {
    let mut gpus = Gpus::default();
    match count() {
        Err(error) => gpus.problems.push(format!("{error:#}")),
        Ok(count) => {
            for ordinal in 0..count {
                match Card::at(ordinal) {
                    Ok(_) => gpus.usable.push(ordinal as usize),
                    Err(error) => gpus.problems.push(format!("cuda:{ordinal}: {error:#}")),
                }
            }
        }
    }
    gpus
}

/// Starts the driver. The count is at least 1.
fn count() -> Result<i32> {
    let library = DRIVER.get().map_err(|error| {
        anyhow!(
            "the NVIDIA driver's library cannot be loaded ({error}), and lastword needs {DRIVER_NEEDED}; if it is \
             installed, put its folder on LD_LIBRARY_PATH (on GKE, /usr/local/nvidia/lib64)"
        )
    })?;
    // The real file's name ends in the driver's release.
    let file = file_of(library, "cuInit").and_then(|file| file.canonicalize().ok()).unwrap_or("libcuda.so.1".into());
    let (mut version, mut count) = (0, 0);
    // SAFETY: the pointer is to a live integer.
    unsafe { cuDriverGetVersion(&raw mut version) }.with_context(|| {
        format!("{} is not a working NVIDIA driver, and lastword needs {DRIVER_NEEDED}", file.display())
    })?;
    let found = format!("the NVIDIA driver {} (CUDA {}.{})", file.display(), version / 1000, version % 1000 / 10);
    ensure!(
        version >= CUDA_NEEDED,
        "{found} is too old: lastword needs {DRIVER_NEEDED} (on GKE, a node pool with gpu-driver-version=latest)"
    );

    // SAFETY: the pointer is to a live integer.
    let cause = match unsafe { cuInit(0).and_then(|()| cuDeviceGetCount(&raw mut count)) } {
        Ok(()) if count > 0 => return Ok(count),
        Ok(()) => "it counts 0".into(),
        Err(error) => error.to_string(),
    };
    let visible = env::var("CUDA_VISIBLE_DEVICES").map(|cards| format!(" with CUDA_VISIBLE_DEVICES={cards:?}"));
    bail!(
        "{found} finds no GPU{}: {cause}; lastword needs one that `nvidia-smi -L` lists here, and a container must be \
         given it",
        visible.unwrap_or_default()
    )
}

impl Card {
    /// A worker's own card: the runtime shows it no other.
    pub fn first() -> Result<Self> {
        count()?;
        Self::at(0)
    }

    fn at(ordinal: i32) -> Result<Self> {
        let (mut device, mut name, mut uuid) = (0, [0_u8; 256], [0; 16]);
        // SAFETY: each pointer is to a live value of the size that the driver writes.
        unsafe {
            cuDeviceGet(&raw mut device, ordinal)?;
            cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32, device)?;
            cuDeviceGetUuid_v2(&raw mut uuid, device)?;
        }
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: the pointer is to a live integer.
            unsafe { cuDeviceGetAttribute(&raw mut value, attribute, device) }.map(|()| value)
        };
        let name = CStr::from_bytes_until_nul(&name)?.to_string_lossy().into_owned();
        // The driver names a slice of a card as in "NVIDIA A100-SXM4-40GB MIG 1g.5gb".
        let prefix = if name.contains(" MIG ") { "MIG" } else { "GPU" };
        let hex = format!("{:032x}", u128::from_be_bytes(uuid));
        let card = Self {
            uuid: [prefix, &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-"),
            name,
            capability: Capability(attribute(COMPUTE_CAPABILITY[0])?, attribute(COMPUTE_CAPABILITY[1])?),
            multiprocessors: attribute(MULTIPROCESSOR_COUNT)? as usize,
        };
        ensure!(
            card.capability >= OLDEST,
            "{card} is too old: lastword needs {OLDEST} (Turing, such as a T4) or later"
        );
        Ok(card)
    }

    /// Earlier cards have neither bfloat16 arithmetic nor flash attention.
    pub fn is_ampere_or_later(&self) -> bool {
        self.capability >= Capability(8, 0)
    }
}

impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (compute capability {})", self.name, self.capability)
    }
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}
