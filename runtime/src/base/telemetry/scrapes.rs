//! Who has been scraping, so that a pod which lost requests can wait until each of them has seen it.

use std::{
    collections::HashMap,
    hash::{BuildHasher, Hash, RandomState},
    time::{Duration, Instant},
};

use tokio::{sync::watch, time::timeout_at};

/// Twice Prometheus's default interval.
const RECENT: Duration = Duration::from_secs(120);
/// For a scraper that has come only once, or is overdue. It may have been somebody's `curl`.
const LEAST_WAIT: Duration = Duration::from_secs(4);
const MAX_SCRAPERS: usize = 64;

/// Scrapers are told apart because a router that polls every 50 ms must not stand in for Prometheus.
#[derive(Default)]
pub struct Scrapes {
    hasher: RandomState,
    latest: watch::Sender<HashMap<u64, Scrape>>,
}

struct Scrape {
    at: Instant,
    /// Since the one before it.
    gap: Duration,
    losses: u64,
}

impl Scrapes {
    pub fn record(&self, scraper: impl Hash, losses: u64) {
        let scraper = self.hasher.hash_one(scraper);
        self.latest.send_modify(|latest| {
            latest.retain(|_, scrape| scrape.at.elapsed() < RECENT);
            if latest.len() < MAX_SCRAPERS || latest.contains_key(&scraper) {
                let gap = latest.get(&scraper).map_or(Duration::ZERO, |last| last.at.elapsed());
                latest.insert(scraper, Scrape { at: Instant::now(), gap, losses });
            }
        });
    }

    /// It gives up once each is late by half of its usual gap.
    pub async fn seen_by_all(&self, losses: u64) {
        let has_seen = |scrape: &Scrape| scrape.losses >= losses || scrape.at.elapsed() >= RECENT;
        let mut latest = self.latest.subscribe();
        let late_at = |scrape: &Scrape| scrape.at + scrape.gap * 3 / 2;
        let least = Instant::now() + LEAST_WAIT;
        let until = latest.borrow().values().filter(|it| !has_seen(it)).map(late_at).fold(least, Instant::max);
        let _ = timeout_at(until.into(), latest.wait_for(|latest| latest.values().all(has_seen))).await;
    }
}
