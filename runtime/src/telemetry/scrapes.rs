//! Who has been scraping, so that a pod which lost requests can wait until each of them has seen it.

use std::{
    collections::HashMap,
    hash::{BuildHasher, Hash, RandomState},
    time::{Duration, Instant},
};

use tokio::sync::watch;

/// Twice Prometheus's default interval.
const RECENT: Duration = Duration::from_secs(120);
const MAX_SCRAPERS: usize = 64;

/// Scrapers are told apart because a router that polls every 50 ms must not stand in for Prometheus.
#[derive(Default)]
pub struct Scrapes {
    hasher: RandomState,
    latest: watch::Sender<HashMap<u64, Scrape>>,
}

struct Scrape {
    at: Instant,
    losses: u64,
}

impl Scrapes {
    pub fn record(&self, scraper: impl Hash, losses: u64) {
        let scraper = self.hasher.hash_one(scraper);
        self.latest.send_modify(|latest| {
            latest.retain(|_, scrape| scrape.at.elapsed() < RECENT);
            if latest.len() < MAX_SCRAPERS || latest.contains_key(&scraper) {
                latest.insert(scraper, Scrape { at: Instant::now(), losses });
            }
        });
    }

    pub async fn seen_by_all(&self, losses: u64) {
        let has_seen = |scrape: &Scrape| scrape.losses >= losses || scrape.at.elapsed() >= RECENT;
        let _ = self.latest.subscribe().wait_for(|latest| latest.values().all(has_seen)).await;
    }
}
