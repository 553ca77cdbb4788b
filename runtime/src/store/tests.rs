//! Seeded schedules of holders that freeze, die and lose the store's answers, on both backends.

use std::{
    net::TcpListener,
    process::{Child, Command, Stdio},
};

use lastword_policy::pod::Role;
use rand::{Rng, SeedableRng, rngs::StdRng};
use tokio::{
    task::{LocalSet, spawn_local},
    time::sleep,
};

use super::*;
use crate::base::telemetry::Metrics;

const RETENTION: Duration = Duration::from_secs(3600);
const RECORDS: usize = 12;

/// A network that loses calls, loses their answers, and delivers a call long after it has timed out.
struct Flaky {
    inner: Rc<dyn Backend>,
    dice: RefCell<StdRng>,
    faults: Rc<Cell<usize>>,
}

struct RedisServer(Child);

impl Flaky {
    async fn send<T: 'static>(&self, call: impl Future<Output = Result<T>> + 'static) -> Result<T> {
        let fate = self.dice.borrow_mut().random_range(0..20);
        let delay = self.dice.borrow_mut().random_range(0..1500);
        match fate {
            0 => {}
            1 => drop(call.await),
            2 => drop(spawn_local(async move {
                sleep(Duration::from_millis(delay)).await;
                call.await
            })),
            _ => return call.await,
        }
        self.faults.set(self.faults.get() + 1);
        Err(StoreError::Unavailable("lost".into()))
    }
}

#[async_trait(?Send)]
impl Backend for Flaky {
    async fn append(&self, key: Key, token: FencingToken, index: usize, record: &[u8]) -> Result<Option<usize>> {
        let (inner, record) = (self.inner.clone(), record.to_vec());
        self.send(async move { inner.append(key, token, index, &record).await }).await
    }

    async fn claim(&self, key: Key, token: FencingToken, claim: LeaseRequest) -> Result<Option<usize>> {
        let inner = self.inner.clone();
        self.send(async move { inner.claim(key, token, claim).await }).await
    }

    async fn renew(&self, leases: &[(Key, FencingToken)]) -> Result<Vec<FencingToken>> {
        let (inner, leases) = (self.inner.clone(), leases.to_vec());
        self.send(async move { inner.renew(&leases).await }).await
    }

    async fn release(&self, key: Key, token: FencingToken, state: Option<State>, length: usize) -> Result<()> {
        let inner = self.inner.clone();
        self.send(async move { inner.release(key, token, state, length).await }).await
    }

    async fn check(&self) -> Result<()> {
        self.inner.check().await
    }

    async fn create(&self, key: Key, token: FencingToken, state: State, entry: &Entry) -> Result<()> {
        self.inner.create(key, token, state, entry).await
    }

    async fn lapsed(&self, most: usize) -> Result<Vec<Key>> {
        self.inner.lapsed(most).await
    }

    async fn read(&self, key: Key, from: usize, most: usize) -> Result<Option<Page>> {
        self.inner.read(key, from, most).await
    }

    async fn part(&self, key: Key, part: Part) -> Result<Option<Bytes>> {
        self.inner.part(key, part).await
    }

    async fn delete(&self, key: Key) -> Result<bool> {
        self.inner.delete(key).await
    }
}

impl Drop for RedisServer {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

fn open(backend: Rc<dyn Backend>) -> Rc<Store> {
    Store::start(backend, true, Metrics::new(Role::Gateway, None).store)
}

fn embedded(retention: Duration, capacity: usize) -> Rc<dyn Backend> {
    Rc::new(Arc::new(embedded::Embedded::new(retention, capacity)))
}

fn entry(input: usize) -> Entry {
    Entry { records: vec!["head".into()], input: vec![b'x'; input].into(), request: "request".into(), room: 5_000 }
}

#[derive(Default)]
struct Tally {
    /// What holders were told is stored, and so may have shown to a client.
    confirmed: RefCell<Vec<(usize, String)>>,
    fenced: Cell<usize>,
}

/// Takes the response over whenever it can, until the log is complete.
async fn replica(store: Rc<Store>, key: Key, mut dice: StdRng, tally: &Tally) {
    while store.part(key, Part::Request).await != Ok(None) {
        sleep(Duration::from_millis(dice.random_range(10..200))).await;
        let Ok(Some(mut lease)) = store.take_over(key).await else { continue };
        loop {
            match dice.random_range(0..25) {
                _ if lease.length() == RECORDS => break lease.finish().await,
                0 => break lease.release().await,
                // It dies.
                1 => break,
                // It freezes for longer than its lease, and then writes as if nothing had happened.
                2 => {
                    store.held.borrow_mut().clear();
                    sleep(LEASE + Duration::from_millis(300)).await;
                }
                _ => {}
            }
            let (index, record) = (lease.length(), format!("{} {}", lease.length(), dice.random::<u64>()));
            match lease.append(record.as_bytes()).await {
                Ok(()) => tally.confirmed.borrow_mut().push((index, record)),
                Err(lost) => {
                    assert_ne!(lost, Lost::Damaged);
                    break tally.fenced.set(tally.fenced.get() + 1);
                }
            }
        }
    }
}

/// Returns how many holders were fenced, and how many calls failed.
async fn schedule(backend: Rc<dyn Backend>, seed: u64) -> [usize; 2] {
    let (key, mut dice) = (Key::new(seed.into(), ""), StdRng::seed_from_u64(seed));
    let (tally, faults) = (Tally::default(), Rc::new(Cell::new(0)));
    backend.create(key, 1, State::Background, &entry(1)).await.unwrap();
    backend.release(key, 1, None, 0).await.unwrap();
    let replicas = (0..3).map(|_| {
        let network =
            Flaky { inner: backend.clone(), dice: StdRng::from_rng(&mut dice).into(), faults: faults.clone() };
        replica(open(Rc::new(network)), key, StdRng::from_rng(&mut dice), &tally)
    });
    futures_util::future::join_all(replicas).await;
    // For the calls that are still on their way.
    sleep(LEASE).await;

    let page = backend.read(key, 0, RECORDS).await.unwrap().unwrap();
    assert_eq!((page.length, page.is_held), (RECORDS, false), "seed {seed}");
    for (index, record) in page.records.iter().enumerate().skip(1) {
        assert!(record.starts_with(format!("{index} ").as_bytes()), "seed {seed}: {record:?} is at {index}");
    }
    for (index, record) in tally.confirmed.take() {
        assert_eq!(page.records[index], record, "seed {seed}");
    }
    assert!(!backend.lapsed(usize::MAX >> 1).await.unwrap().contains(&key), "seed {seed}");
    [tally.fenced.get(), faults.get()]
}

/// Redis keeps its own time, so schedules run on the real clock, side by side.
async fn run_schedules(backend: Rc<dyn Backend>, count: usize) {
    let schedules = futures_util::future::join_all((0..count as u64).map(|seed| schedule(backend.clone(), seed)));
    let counts = LocalSet::new().run_until(schedules).await;
    let [fenced, faults] = [0, 1].map(|at| counts.iter().map(|count| count[at]).sum::<usize>());
    assert!(fenced > count / 10 && faults > count, "{fenced} fenced, {faults} faults");
}

#[tokio::test]
async fn each_record_is_stored_once_and_in_its_place_in_the_embedded_store() {
    run_schedules(embedded(RETENTION, 64 << 20), 1000).await;
}

#[tokio::test]
async fn each_record_is_stored_once_and_in_its_place_in_redis() {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
    let options = ["--bind", "127.0.0.1", "--port", &port, "--save", ""];
    let Ok(_server) = Command::new("redis-server").args(options).stdout(Stdio::null()).spawn().map(RedisServer) else {
        assert!(std::env::var_os("CI").is_none(), "redis-server is not installed");
        return eprintln!("skipped: redis-server is not installed");
    };
    let settings = redis::Settings::new(&format!("redis://127.0.0.1:{port}").into(), RETENTION).unwrap();
    let backend: Rc<dyn Backend> = Rc::new(redis::Redis::new(Arc::new(settings)));
    while backend.check().await.is_err() {
        sleep(RETRY_EVERY).await;
    }
    // As if a failover had lost its last record.
    let short = Key::new(u128::MAX, "");
    backend.create(short, 1, State::Background, &entry(1)).await.unwrap();
    backend.release(short, 1, Some(State::Finished), 2).await.unwrap();
    assert_eq!(backend.lapsed(1).await.unwrap(), [short]);
    run_schedules(backend, 200).await;
}

#[tokio::test]
async fn a_full_embedded_store_drops_the_oldest_that_do_not_run_and_refuses_only_new_ones() {
    let (store, key) = (embedded(RETENTION, 3 * 16_000), |id| Key::new(id, ""));
    let create = async |id, state| {
        sleep(Duration::from_millis(1)).await;
        store.create(key(id), 1, state, &entry(10_000)).await
    };
    let has = async |id| store.read(key(id), 0, 0).await.unwrap().is_some();
    for (id, state) in [(0, State::Background), (1, State::Finished), (2, State::Finished), (3, State::Foreground)] {
        create(id, state).await.unwrap();
    }
    assert_eq!([has(0).await, has(1).await, has(2).await], [true, false, true]);
    assert_eq!(store.create(key(9), 1, State::Foreground, &entry(25_000)).await, Err(StoreError::Full));
    assert!(has(2).await);
    create(4, State::Background).await.unwrap();
    assert_eq!(create(5, State::Foreground).await, Err(StoreError::Full));
    // Neither growth past its room nor an answer that has run is refused.
    assert_eq!(store.append(key(4), 1, 1, &[0; 20_000]).await, Ok(Some(2)));
    assert_eq!(create(6, State::Finished).await, Ok(()));
    assert_eq!(store.check().await, Err(StoreError::Full));
    store.release(key(4), 1, Some(State::Finished), 0).await.unwrap();
    assert_eq!(store.check().await, Ok(()));
    assert!(has(4).await && has(6).await);
}

#[tokio::test]
async fn what_has_expired_is_gone_and_frees_its_room() {
    let (store, keys) = (embedded(Duration::from_millis(1), 15_000), [0, 1].map(|id| Key::new(id, "")));
    store.create(keys[0], 1, State::Background, &entry(10_000)).await.unwrap();
    store.release(keys[0], 1, None, 0).await.unwrap();
    sleep(Duration::from_millis(2)).await;
    assert!(store.lapsed(1).await.unwrap().is_empty());
    store.create(keys[1], 1, State::Background, &entry(10_000)).await.unwrap();
}
