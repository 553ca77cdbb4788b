//! The threads that run a kernel's tasks.
//!
//! A step is some hundreds of kernels of a few microseconds each, so the helpers spin between them. The caller works
//! too, and never waits for a helper that has not joined in: one that the system has paused costs only its share.

use std::{
    panic::{self, AssertUnwindSafe},
    ptr,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::*},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use super::lanes::{Isa, Job};

/// Longer than the gap between two steps. After it a helper sleeps, so that an idle worker uses no CPU.
const AWAKE: Duration = Duration::from_millis(2);
/// Some tens of microseconds. A longer wait offers the core to other threads.
const SPINS: usize = 1000;

pub struct Pool {
    pub isa: Isa,
    board: Arc<Board>,
    helpers: Vec<JoinHandle<()>>,
    /// For each thread, its next task.
    cursors: Vec<OwnLine<AtomicUsize>>,
    /// It runs one job at a time, so only one thread may have it.
    _not_sync: std::marker::PhantomData<std::cell::Cell<()>>,
}

/// Given a thread's number, it works until no task is left.
type Work<'a> = &'a (dyn Fn(usize) + Sync);

#[derive(Default)]
struct Board {
    /// Counts the jobs that have been posted.
    round: AtomicUsize,
    /// A `Work`, or null between jobs.
    work: AtomicPtr<()>,
    /// Helpers that may have read `work` and not finished with it.
    working: AtomicUsize,
    closed: AtomicBool,
}

#[derive(Default)]
#[repr(align(128))]
struct OwnLine<T>(T);

impl Pool {
    pub fn new(isa: Isa, threads: usize) -> Self {
        let board = Arc::<Board>::default();
        let helper = |me| {
            let board = board.clone();
            thread::spawn(move || {
                // Its task would be left undone, and the step would go on with wrong numbers.
                if panic::catch_unwind(AssertUnwindSafe(|| board.help(me))).is_err() {
                    std::process::abort();
                }
            })
        };
        let (helpers, cursors) = ((1..threads).map(helper).collect(), (0..threads).map(|_| OwnLine::default()));
        Self { isa, board, helpers, cursors: cursors.collect(), _not_sync: Default::default() }
    }

    pub fn threads(&self) -> usize {
        self.cursors.len()
    }

    /// Each thread starts on its own run of tasks, so that its reads are sequential, and then helps the others.
    pub fn run(&self, tasks: usize, job: &impl Job) {
        let (isa, cursors, threads) = (self.isa, &self.cursors, self.threads().min(tasks));
        if threads <= 1 {
            return (0..tasks).for_each(|task| isa.run(job, task));
        }
        let first = |thread: usize| tasks * thread / threads;
        (0..threads).for_each(|thread| cursors[thread].0.store(first(thread), Relaxed));
        self.share(&|me| {
            for owner in (me..me + threads).map(|owner| owner % threads) {
                let claims = std::iter::repeat_with(|| cursors[owner].0.fetch_add(1, Relaxed));
                claims.take_while(|&task| task < first(owner + 1)).for_each(|task| isa.run(job, task));
            }
        });
    }

    fn share(&self, work: Work<'_>) {
        /// Waits for the helpers even if the caller's own task panics, since they borrow from its stack.
        struct Posted<'a>(&'a Board);
        impl Drop for Posted<'_> {
            fn drop(&mut self) {
                self.0.work.store(ptr::null_mut(), SeqCst);
                while !spin_until(|| self.0.working.load(SeqCst) == 0) {}
            }
        }

        let _posted = Posted(&self.board);
        self.board.work.store(ptr::from_ref(&work).cast_mut().cast(), SeqCst);
        self.board.round.fetch_add(1, Release);
        self.wake();
        work(0);
    }

    /// It makes no system call for a helper that is awake.
    fn wake(&self) {
        self.helpers.iter().for_each(|helper| helper.thread().unpark());
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.board.closed.store(true, Relaxed);
        self.board.round.fetch_add(1, Release);
        self.wake();
        self.helpers.drain(..).for_each(|helper| drop(helper.join()));
    }
}

impl Board {
    fn help(&self, me: usize) {
        let mut round = 0;
        loop {
            round = self.next_round(round);
            if self.closed.load(Relaxed) {
                return;
            }
            self.working.fetch_add(1, SeqCst);
            // SAFETY: `share` clears the pointer and then waits for `working` to be 0, and this thread counted itself
            // before it read the pointer. So either it reads null, or the work outlives this call.
            if let Some(work) = unsafe { self.work.load(SeqCst).cast::<Work<'_>>().as_ref() } {
                work(me);
            }
            self.working.fetch_sub(1, SeqCst);
        }
    }

    fn next_round(&self, last: usize) -> usize {
        let idle_since = Instant::now();
        while !spin_until(|| self.round.load(Relaxed) != last) {
            if idle_since.elapsed() > AWAKE {
                thread::park();
            }
        }
        self.round.load(Acquire)
    }
}

/// Gives up after a short while, and yields.
fn spin_until(is_done: impl Fn() -> bool) -> bool {
    for _ in 0..SPINS {
        if is_done() {
            return true;
        }
        std::hint::spin_loop();
    }
    thread::yield_now();
    false
}
