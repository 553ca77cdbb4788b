//! What `--devices auto` stands for: every GPU that can be used, or else the CPU. The log always says why.

use std::{path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use lastword_protocol::{Device, Gpus};
use tracing::{info, warn};

use super::Program;

/// A driver can hang on a card that has failed.
const PATIENCE: Duration = Duration::from_secs(300);

pub async fn auto() -> Result<Vec<Device>> {
    let worker = Program::find(Device::Cpu).await?;
    if !has_driver(&worker).await {
        info!("No NVIDIA driver was found, so the CPU serves");
        return Ok(vec![Device::Cpu]);
    }
    let asked = tokio::time::timeout(PATIENCE, worker.command().args(["gpus", "--json"]).output()).await;
    let output = asked.with_context(|| format!("the NVIDIA driver did not list its GPUs in {PATIENCE:?}"))??;
    ensure!(output.status.success(), "cannot count the GPUs: {}", String::from_utf8_lossy(&output.stderr).trim());
    let Gpus { usable, problems } = serde_json::from_slice(&output.stdout).context("cannot count the GPUs")?;

    if usable.is_empty() {
        warn!(reason = problems.join("; "), "No GPU can be used, so the CPU serves");
        return Ok(vec![Device::Cpu]);
    }
    for reason in problems {
        warn!(reason, "A GPU is left out");
    }
    Ok(usable.into_iter().map(Device::Cuda).collect())
}

/// Either half of a driver will do: its device node, or its library. This takes milliseconds, and the worker a second.
async fn has_driver(worker: &Program) -> bool {
    if ["/dev/nvidiactl", "/dev/dxg"].iter().any(|node| Path::new(node).exists()) {
        return true;
    }
    // The loader lists what it would load, as for `ldd`, and runs none of it.
    let listing = worker.command().env("LD_TRACE_LOADED_OBJECTS", "1").env("LD_PRELOAD", "libcuda.so.1").output().await;
    listing.is_ok_and(|listing| String::from_utf8_lossy(&listing.stdout).contains("libcuda.so.1 => /"))
}
