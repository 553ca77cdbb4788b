//! The log, which a thread of its own writes, so that nothing waits for whoever reads standard error.

use std::{
    io::{self, BufWriter, IsTerminal, Stderr, Write},
    sync::OnceLock,
    thread,
    time::Duration,
};

use tracing::error;
use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{EnvFilter, Layer, Registry, fmt};

use super::SPANS_ONLY;
use crate::base::flags::LogFormat;

/// While this many lines wait, new ones are dropped. A deadline can end every request at once, each with a line.
const MAX_WAITING_LINES: usize = 16_384;

/// Up to this, a write to a pipe is not mixed with a worker's.
const WRITE_BYTES: usize = 4096;
const REST: Duration = Duration::from_millis(2);

static DROPPED: OnceLock<ErrorCounter> = OnceLock::new();

/// Rests after it has written all that there is. Waking a thread for each line costs more than the line.
struct Batches(BufWriter<Stderr>);

/// Dropping the guard writes out the lines that wait, and gives up after a second.
pub fn layer(format: LogFormat) -> (impl Layer<Registry>, WorkerGuard) {
    let batches = Batches(BufWriter::with_capacity(WRITE_BYTES, io::stderr()));
    let (writer, guard) = NonBlockingBuilder::default().buffered_lines_limit(MAX_WAITING_LINES).finish(batches);
    let _ = DROPPED.set(writer.error_counter());
    // The default hook writes to standard error itself.
    std::panic::set_hook(Box::new(|panic| error!("A thread {panic}")));

    let wanted = std::env::var("RUST_LOG").unwrap_or_default();
    // That crate can trace the bytes of answers.
    let filter =
        EnvFilter::builder().parse_lossy(format!("warn,lastword=info,{wanted},{SPANS_ONLY}=off,ureq_proto=off"));
    let log = fmt::layer().with_writer(writer).with_target(false).log_internal_errors(false);
    let log = match format {
        LogFormat::Text => log.with_ansi(io::stderr().is_terminal()).boxed(),
        LogFormat::Json => log.json().flatten_event(true).with_current_span(false).with_span_list(false).boxed(),
    };
    (log.with_filter(filter), guard)
}

impl Write for Batches {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.0.write(line)
    }

    fn flush(&mut self) -> io::Result<()> {
        // After an error, the log's thread would miss the word to stop.
        let _ = self.0.flush();
        thread::sleep(REST);
        Ok(())
    }
}

pub fn dropped_lines() -> u64 {
    DROPPED.get().map_or(0, |counter| counter.dropped_lines() as u64)
}
