//! Runs parsing, tokenising and rendering off the threads that serve probes and streams.
//!
//! Jobs go by their size into lanes, each with its own turns, so a small one never waits behind a large one.

use std::{sync::LazyLock, thread};

use tokio::{sync::Semaphore, task::JoinError};

/// A job of up to this many bytes takes about a millisecond, unless it tokenises.
pub const SMALL: usize = 64 << 10;
const LANE_ENDS: [usize; 3] = [SMALL, 1 << 20, usize::MAX];

static TURNS: LazyLock<[Semaphore; 3]> =
    LazyLock::new(|| [2, 1, 1].map(|share| Semaphore::new(share * half_the_cores())));

/// The other half is left to the workers.
pub fn half_the_cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from).div_ceil(2).min(8)
}

/// How many jobs can run at once.
pub fn threads() -> usize {
    4 * half_the_cores()
}

/// A job whose caller leaves before its turn is never run.
pub async fn run<T: Send + 'static>(bytes: usize, job: impl FnOnce() -> T + Send + 'static) -> Result<T, JoinError> {
    let turn = TURNS[LANE_ENDS.partition_point(|&end| end < bytes)].acquire().await;
    tokio::task::spawn_blocking(move || {
        let _turn = turn;
        job()
    })
    .await
}

/// The same, for work that is not worth a change of thread when it is small.
pub async fn run_if_large<T: Send + 'static>(
    bytes: usize,
    job: impl FnOnce() -> T + Send + 'static,
) -> Result<T, JoinError> {
    if bytes <= SMALL { Ok(job()) } else { run(bytes, job).await }
}
