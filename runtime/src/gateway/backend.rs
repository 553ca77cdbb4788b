//! One pod as the gateway knows it, from probes of its own.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::{Semaphore, watch};
use tracing::info;

use super::pool::Pool;
use crate::http::probes::Readiness;

pub const PROBE_EVERY: Duration = Duration::from_millis(250);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// A pod writes to each stream at least every 10 s, so this finds a single connection that has gone dead.
const READ_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Backend {
    pub url: String,
    pub client: reqwest::Client,
    pub health: watch::Sender<Health>,
    /// Its last report, with this gateway's own requests taken out of the load.
    report: Mutex<Readiness>,
    own: AtomicUsize,
    /// Each early move holds one until its first token, so that their prefills do not swamp the pod.
    pub moves: Arc<Semaphore>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Health {
    Ready,
    Unready,
    /// Draining or shutting down.
    Leaving,
    /// No probe has been answered for the silence timeout.
    Silent,
}

/// Counts a request as the pod's for as long as it lives.
pub struct Stay(pub Arc<Backend>);

impl Backend {
    /// It is probed until the list and the last stream have let go of it.
    pub fn watch(url: String, pool: &Arc<Pool>) -> reqwest::Result<Arc<Self>> {
        let builder = || crate::client::builder(&url).redirect(reqwest::redirect::Policy::none());
        // With no pool, a connection that breaks is one that the request did reach.
        let client = builder().pool_max_idle_per_host(0).connect_timeout(CONNECT_TIMEOUT).read_timeout(READ_TIMEOUT);
        let prober = builder().timeout(pool.options.silence_timeout).build()?;
        let backend = Arc::new(Self {
            client: client.build()?,
            url,
            health: watch::Sender::new(Health::Unready),
            report: Mutex::default(),
            own: AtomicUsize::new(0),
            moves: Arc::new(Semaphore::new(pool.options.moves_at_once.into())),
        });
        actix::spawn(keep_probing(Arc::downgrade(&backend), prober, pool.clone()));
        Ok(backend)
    }

    pub fn is(&self, health: Health) -> bool {
        *self.health.borrow() == health
    }

    pub fn model(&self) -> String {
        self.report.lock().model.clone()
    }

    /// The share of its places that are taken, by every gateway's requests. Above 1 they queue.
    pub fn fullness(&self) -> f64 {
        let report = self.report.lock();
        (report.load + self.own.load(Relaxed)) as f64 / report.capacity.max(1) as f64
    }

    /// Keeps other requests away until the next probe.
    pub fn distrust(&self) {
        self.health.send_if_modified(|it| *it == Health::Ready && std::mem::replace(it, Health::Unready) != *it);
    }

    async fn probe(&self, prober: &reqwest::Client) -> reqwest::Result<Health> {
        let own = self.own.load(Relaxed);
        let response = prober.get(format!("{}/health/ready", self.url)).send().await?;
        if response.status().is_success() {
            let report: Readiness = response.json().await?;
            *self.report.lock() = Readiness { load: report.load.saturating_sub(own), ..report };
            return Ok(Health::Ready);
        }
        let body: Value = response.json().await?;
        let leaving = matches!(body["error"]["code"].as_str(), Some("draining" | "shutting_down"));
        Ok(if leaving { Health::Leaving } else { Health::Unready })
    }
}

async fn keep_probing(backend: Weak<Backend>, prober: reqwest::Client, pool: Arc<Pool>) {
    let (mut heard, mut logged) = (Instant::now(), Health::Unready);
    while let Some(backend) = backend.upgrade() {
        let health = match backend.probe(&prober).await.inspect(|_| heard = Instant::now()) {
            Ok(health) => health,
            Err(_) if heard.elapsed() >= pool.options.silence_timeout => Health::Silent,
            Err(_) => Health::Unready,
        };
        if std::mem::replace(&mut logged, health) != health {
            info!(pod = backend.url, ?health, "Pod changed");
        }
        backend.health.send_if_modified(|it| std::mem::replace(it, health) != health);
        drop(backend);
        pool.probed(health);
        tokio::time::sleep(PROBE_EVERY).await;
    }
}

impl Stay {
    pub fn at(backend: &Arc<Backend>) -> Self {
        backend.own.fetch_add(1, Relaxed);
        Self(backend.clone())
    }
}

impl Drop for Stay {
    fn drop(&mut self) {
        self.0.own.fetch_sub(1, Relaxed);
    }
}
