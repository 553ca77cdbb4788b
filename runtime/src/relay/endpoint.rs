//! The way to one upstream: its address, its kind, and the clients that call and probe it.

use std::time::Duration;

use tokio::sync::Notify;

use crate::{
    client,
    route::Probe,
    upstream::{Kind, Lastword},
};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_PROBE_BYTES: usize = 64 << 10;

pub struct Endpoint {
    pub url: String,
    pub kind: &'static dyn Kind,
    pub client: reqwest::Client,
    /// Cuts the wait for the next probe short.
    pub probe_now: Notify,
    prober: reqwest::Client,
}

impl Endpoint {
    pub fn new(url: String, probe_timeout: Duration) -> reqwest::Result<Self> {
        let builder = || client::builder(&url).redirect(reqwest::redirect::Policy::none());
        // With no pool, a connection that breaks is one that the request did reach.
        let client = builder().pool_max_idle_per_host(0).connect_timeout(CONNECT_TIMEOUT).build()?;
        let prober = builder().timeout(probe_timeout).build()?;
        Ok(Self { url, kind: &Lastword, client, probe_now: Notify::new(), prober })
    }

    pub async fn probe(&self) -> Probe {
        // A connection that is reset may be one that a dying server had just taken. Its next is refused.
        let first = self.probe_once().await;
        if first == Probe::Unclear { self.probe_once().await } else { first }
    }

    async fn probe_once(&self) -> Probe {
        let probe = async {
            let mut response = self.prober.get(format!("{}{}", self.url, self.kind.probe_path())).send().await?;
            let mut body = Vec::new();
            while let Some(chunk) = response.chunk().await? {
                body.extend_from_slice(&chunk);
                if body.len() > MAX_PROBE_BYTES {
                    return Ok(Probe::Unclear);
                }
            }
            Ok(self.kind.read_probe(response.status(), &body))
        };
        probe.await.unwrap_or_else(|error: reqwest::Error| {
            if error.is_connect() || error.is_timeout() { Probe::Unreachable } else { Probe::Unclear }
        })
    }
}
