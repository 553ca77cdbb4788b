//! Runs parsing, tokenising and rendering off the threads that serve probes and streams.
//!
//! Jobs go by their size into lanes, each with its own turns, so a small one never waits behind a large one.

use std::{sync::LazyLock, thread};

use tokio::{sync::Semaphore, task::JoinError};

/// A job of up to this many bytes takes about a millisecond, unless it tokenises.
pub const SMALL: usize = 64 << 10;
const LANE_ENDS: [usize; 3] = [SMALL, 1 << 20, usize::MAX];
/// A job far below `SMALL` takes only part of a turn. A burst of them, as after a pod's death, then runs back to back
/// and does not wake two threads for each.
const PARTS_OF_A_TURN: usize = 16;

static TURNS: LazyLock<[Semaphore; 3]> =
    LazyLock::new(|| [2, 1, 1].map(|share| Semaphore::new(share * half_the_cores() * PARTS_OF_A_TURN)));

/// The other half is left to the workers.
pub fn half_the_cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from).div_ceil(2).min(8)
}

/// For a gateway, which has no workers.
pub fn all_the_cores() -> usize {
    thread::available_parallelism().map_or(1, usize::from).min(8)
}

/// Enough for a whole turn in every lane at once, so the large lanes always leave threads to the small one.
pub fn threads() -> usize {
    4 * half_the_cores()
}

/// A job whose caller leaves before its turn is never run.
pub async fn run<T: Send + 'static>(bytes: usize, job: impl FnOnce() -> T + Send + 'static) -> Result<T, JoinError> {
    let parts = bytes.div_ceil(SMALL / PARTS_OF_A_TURN).clamp(1, PARTS_OF_A_TURN);
    let turn = TURNS[LANE_ENDS.partition_point(|&end| end < bytes)].acquire_many(parts as u32).await;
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
