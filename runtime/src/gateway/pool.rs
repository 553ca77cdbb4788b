//! The pods that may be given requests, and the choice among them.

use std::{
    collections::BTreeSet,
    sync::{Arc, OnceLock},
};

use parking_lot::RwLock;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tracing::warn;

use super::backend::{Backend, Health, Stay};
use crate::{cli, telemetry::Metrics};

pub struct Pool {
    pub options: cli::Gateway,
    listed: RwLock<Vec<Arc<Backend>>>,
    /// Wakes held requests when a probe finds a pod ready.
    pub ready: Notify,
    /// A permit for each new request that may be held.
    pub holds: Arc<Semaphore>,
    pub metrics: OnceLock<Arc<Metrics>>,
}

impl Pool {
    pub fn new(options: cli::Gateway) -> Self {
        let holds = Arc::new(Semaphore::new(options.max_held as usize));
        Self { options, listed: RwLock::default(), ready: Notify::new(), holds, metrics: OnceLock::new() }
    }

    pub fn list(self: &Arc<Self>, mut urls: BTreeSet<String>) {
        let mut listed = self.listed.write();
        listed.retain(|backend| urls.remove(&backend.url));
        let watch = |url| Backend::watch(url, self).inspect_err(|error| warn!(%error, "A pod cannot be called")).ok();
        listed.extend(urls.into_iter().filter_map(watch));
        drop(listed);
        self.count_ready();
    }

    pub fn probed(&self, health: Health) {
        self.count_ready();
        if health == Health::Ready {
            self.ready.notify_waiters();
        }
    }

    fn count_ready(&self) {
        let ready = self.listed.read().iter().filter(|backend| backend.is(Health::Ready)).count();
        self.metrics.get().inspect(|metrics| metrics.gateway.pods_ready.set(ready as f64));
    }

    /// The least loaded ready pod that passes the test and, where one is given, has this model.
    pub fn choose(&self, model: Option<&str>, passes: impl Fn(&Backend) -> bool) -> Option<Stay> {
        let listed = self.listed.read();
        let fit = listed.iter().filter(|it| it.is(Health::Ready) && model.is_none_or(|model| it.model() == model));
        fit.filter(|it| passes(it)).min_by(|a, b| a.fullness().total_cmp(&b.fullness())).map(Stay::at)
    }

    /// A pod that can start on a stream at once.
    pub fn choose_for_early_move(&self, model: Option<&str>) -> Option<(Stay, OwnedSemaphorePermit)> {
        let stay = self.choose(model, |it| it.fullness() < 1.0 && it.moves.available_permits() > 0)?;
        let permit = stay.0.moves.clone().try_acquire_owned().ok()?;
        Some((stay, permit))
    }
}
