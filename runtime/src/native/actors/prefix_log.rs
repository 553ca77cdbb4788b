//! Logs what a worker says of `--kv-cache-dir`.

use lastword_policy::pod::WorkerId;
use lastword_protocol::PrefixNews;
use tracing::{info, warn};

pub fn write(worker: WorkerId, news: PrefixNews) {
    match news {
        PrefixNews::Loaded { tokens, took } => info!(worker, tokens, ms = took.as_millis() as u64, "Prefixes loaded"),
        PrefixNews::Saved { tokens, took } => info!(worker, tokens, ms = took.as_millis() as u64, "Prefixes saved"),
        PrefixNews::PassedOver { files, example, reason } => {
            warn!(worker, files, example, reason, "Files in --kv-cache-dir passed over")
        }
        PrefixNews::Unwritable(reason) => warn!(worker, reason, "Nothing can be saved in --kv-cache-dir"),
        PrefixNews::NotLoaded(reason) => warn!(worker, reason, "Not all prefixes were loaded"),
        PrefixNews::NotSaved(reason) => warn!(worker, reason, "Not all prefixes were saved"),
    }
}
