//! Shares a port's connections among threads. One gets them all for as long as it keeps up.
//!
//! Waking a thread costs more than passing a token on, and a thread with many streams finds several each time it wakes.

use std::{
    net,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use actix::Arbiter;
use tokio::{
    net::{TcpListener, TcpStream},
    runtime::{Builder, RuntimeMetrics},
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    time::{sleep, timeout},
};

use crate::base::offload;

const LOOK_EVERY: Duration = Duration::from_millis(100);
/// Shares of a thread's time. Above the first it gets no new connection, and above the second it gives some up.
const BUSY: f64 = 0.7;
const OVERLOADED: f64 = 0.9;
/// Streams that wait for their first tokens cost nothing yet. So many keep a thread busy once they flow.
const MOST_CONNECTIONS: usize = 2048;

/// It counts for its port and its thread until it is dropped.
pub struct Seat {
    _permit: OwnedSemaphorePermit,
    _thread: Arc<()>,
}

/// Of one thread.
#[derive(Clone, Default)]
pub struct Load(Arc<AtomicBool>);

struct Thread {
    sockets: mpsc::UnboundedSender<(net::TcpStream, Seat)>,
    seats: Arc<()>,
    load: Load,
    metrics: RuntimeMetrics,
    busy_for: Duration,
    busy_share: f64,
}

impl Load {
    /// Whether to close a connection, so that its client opens one on another thread. Only one that asks is told so.
    pub fn should_shed(&self) -> bool {
        self.0.load(Relaxed) && self.0.swap(false, Relaxed)
    }
}

/// Accepts until `stop` ends. Each thread calls `prepare` once, for what starts to serve a connection there.
pub fn spawn<S: Fn(TcpStream, Seat) + 'static>(
    listener: net::TcpListener,
    (count, max_connections): (usize, usize),
    stop: impl Future<Output = ()> + Send + 'static,
    prepare: impl AsyncFn(Load) -> S + Clone + Send + 'static,
) -> std::io::Result<()> {
    listener.set_nonblocking(true)?;
    let (mut threads, mut inboxes) = (Vec::new(), Vec::new());
    for _ in 0..count {
        let runtime = Builder::new_current_thread().enable_all().max_blocking_threads(offload::threads()).build()?;
        let (sockets, inbox) = mpsc::unbounded_channel();
        let (seats, load, metrics) = (Arc::default(), Load::default(), runtime.metrics());
        threads.push(Thread { sockets, seats, load: load.clone(), metrics, busy_for: Duration::ZERO, busy_share: 0.0 });
        inboxes.push((Arbiter::with_tokio_rt(move || runtime), inbox, load));
    }
    inboxes[0].0.spawn(async move {
        let listener = TcpListener::from_std(listener).expect("the thread has a runtime");
        tokio::select! { () = stop => {}, () = accept(listener, threads, max_connections) => {} }
    });
    for (arbiter, mut inbox, load) in inboxes {
        let prepare = prepare.clone();
        let work = async move || {
            let serve = prepare(load).await;
            while let Some((socket, seat)) = inbox.recv().await {
                TcpStream::from_std(socket).map(|socket| serve(socket, seat)).unwrap_or_default();
            }
        };
        arbiter.spawn_fn(move || drop(actix::spawn(work())));
    }
    Ok(())
}

async fn accept(listener: TcpListener, mut threads: Vec<Thread>, max_connections: usize) {
    let (permits, mut looked_at) = (Arc::new(Semaphore::new(max_connections)), Instant::now());
    loop {
        let next = timeout(LOOK_EVERY, async {
            let permit = permits.clone().acquire_owned().await.expect("it is never closed");
            Ok::<_, std::io::Error>((listener.accept().await?.0.into_std()?, permit))
        });
        let next = next.await;
        if looked_at.elapsed() >= LOOK_EVERY {
            look_at(&mut threads, std::mem::replace(&mut looked_at, Instant::now()).elapsed());
        }
        match next {
            Ok(Ok((socket, permit))) => {
                let thread = choose(&threads);
                let _ = thread.sockets.send((socket, Seat { _permit: permit, _thread: thread.seats.clone() }));
            }
            // It is most likely out of descriptors.
            Ok(Err(_)) => sleep(LOOK_EVERY).await,
            Err(_) => {}
        }
    }
}

fn look_at(threads: &mut [Thread], since: Duration) {
    for thread in threads.iter_mut() {
        let before = std::mem::replace(&mut thread.busy_for, thread.metrics.worker_total_busy_duration(0));
        thread.busy_share = thread.busy_for.saturating_sub(before).div_duration_f64(since);
    }
    let one_has_room = threads.iter().any(Thread::has_room);
    threads.iter().for_each(|it| it.load.0.store(one_has_room && it.busy_share > OVERLOADED, Relaxed));
}

fn choose(threads: &[Thread]) -> &Thread {
    let emptiest = || threads.iter().min_by_key(|it| it.connections()).expect("there is one");
    threads.iter().find(|it| it.has_room()).unwrap_or_else(emptiest)
}

impl Thread {
    fn connections(&self) -> usize {
        Arc::strong_count(&self.seats) - 1
    }

    fn has_room(&self) -> bool {
        self.busy_share < BUSY && self.connections() < MOST_CONNECTIONS
    }
}
