//! The connections to upstreams: which are reused, and what it means when one cannot be made.

use std::{
    cell::OnceCell,
    io,
    time::{Duration, Instant},
};

use lastword_policy::route::ResponseEnd;
use nix::errno::Errno;
use parking_lot::Mutex;
use reqwest::{Client, ClientBuilder, redirect::Policy};

use crate::base::client;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// Less than any common server keeps one (gunicorn: 2 s), so none is closed under a request. Triton's exit waits for it.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_IDLE: usize = 128;
const SHORTAGES: [Errno; 6] =
    [Errno::EADDRNOTAVAIL, Errno::EADDRINUSE, Errno::EMFILE, Errno::ENFILE, Errno::ENOBUFS, Errno::ENOMEM];

thread_local! {
    /// Without TLS and with it. A connection is driven by the thread that made it, so each thread has its own.
    static POOLS: [OnceCell<Client>; 2] = const { [OnceCell::new(), OnceCell::new()] };
}

pub fn builder(url: &str) -> ClientBuilder {
    client::builder(url).redirect(Policy::none()).connect_timeout(CONNECT_TIMEOUT)
}

/// The connections to one upstream.
pub struct Sockets {
    /// It reuses none, so a connection that breaks is one that the request did reach.
    pub fresh: Client,
    has_tls: bool,
    last_asked: Mutex<Option<Instant>>,
}

impl Sockets {
    pub fn new(url: &str) -> reqwest::Result<Self> {
        let fresh = builder(url).pool_max_idle_per_host(0).build()?;
        Ok(Self { fresh, has_tls: client::has_tls(url), last_asked: Mutex::default() })
    }

    /// A closed connection keeps its port for a minute, so one for each request would soon use them all up. Where
    /// requests are so rare that it would time out first, none is left idle.
    pub fn for_request(&self, url: &str) -> Client {
        if self.last_asked.lock().replace(Instant::now()).is_none_or(|last| last.elapsed() > IDLE_TIMEOUT) {
            return self.fresh.clone();
        }
        let build = || builder(url).pool_idle_timeout(IDLE_TIMEOUT).pool_max_idle_per_host(MAX_IDLE).build();
        let built = || build().expect("`fresh` was built with the same TLS");
        POOLS.with(|pools| pools[usize::from(self.has_tls)].get_or_init(built).clone())
    }
}

pub fn end_of(error: &reqwest::Error) -> ResponseEnd {
    if error.is_connect() { end_of_connecting(error) } else { ResponseEnd::Broken }
}

pub fn end_of_connecting(error: &(dyn std::error::Error + 'static)) -> ResponseEnd {
    let mut numbers = anyhow::Chain::new(error).filter_map(|cause| cause.downcast_ref::<io::Error>()?.raw_os_error());
    let is_ours = numbers.any(|number| SHORTAGES.contains(&Errno::from_raw(number)));
    if is_ours { ResponseEnd::NoSocket } else { ResponseEnd::Unreachable }
}
