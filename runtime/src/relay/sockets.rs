//! The connections to upstreams: which are reused, and what it means when one cannot be made.

use std::{
    cell::RefCell,
    collections::{HashMap, VecDeque},
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Waker},
    time::{Duration, Instant},
};

use hyper::Uri;
use hyper_util::client::legacy::connect::HttpConnector;
use lastword_policy::route::ResponseEnd;
use nix::errno::Errno;
use parking_lot::Mutex;
use reqwest::{Client, ClientBuilder, redirect::Policy};
use rustls::pki_types::ServerName;
use tokio::{
    io::{AsyncRead, ReadBuf},
    net::TcpStream,
    time::{sleep, timeout},
};
use tokio_rustls::{TlsConnector, client::TlsStream};
use tokio_util::either::Either;
use tower_service::Service;

use crate::base::{client, trust};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// Less than any common server keeps one (gunicorn: 2 s), so none is closed under a request. Triton's exit waits for it.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_IDLE: usize = 128;
/// The kernel asks a quiet peer after this long, and gives up on one that has not answered for twice that.
const KEEP_ALIVE: Duration = Duration::from_secs(15);
const SHORTAGES: [Errno; 6] =
    [Errno::EADDRNOTAVAIL, Errno::EADDRINUSE, Errno::EMFILE, Errno::ENFILE, Errno::ENOBUFS, Errno::ENOMEM];

type Socket = Either<TcpStream, Box<TlsStream<TcpStream>>>;
/// By upstream, the oldest first.
type Idle = HashMap<Arc<str>, VecDeque<(Socket, Instant)>>;

thread_local! {
    /// A socket belongs to the thread that made it. While there is an entry, a task of the thread closes old ones.
    static IDLE: RefCell<Idle> = RefCell::default();
}

pub fn builder(url: &str) -> ClientBuilder {
    client::builder(url).redirect(Policy::none()).connect_timeout(CONNECT_TIMEOUT)
}

/// The connections to one upstream.
pub struct Sockets {
    /// For our own calls and for WebSockets. It reuses no connection.
    pub fresh: Client,
    url: Arc<str>,
    connector: HttpConnector,
    tls: Option<TlsConnector>,
    last_asked: Mutex<Option<Instant>>,
}

pub struct Connection {
    pub socket: Socket,
    pub may_be_reused: bool,
    url: Arc<str>,
}

impl Sockets {
    pub fn new(url: &Arc<str>) -> reqwest::Result<Self> {
        let (fresh, mut connector) = (builder(url).pool_max_idle_per_host(0).build()?, HttpConnector::new());
        connector.enforce_http(false);
        connector.set_nodelay(true);
        connector.set_keepalive(Some(KEEP_ALIVE));
        connector.set_keepalive_interval(Some(KEEP_ALIVE));
        connector.set_tcp_user_timeout(Some(2 * KEEP_ALIVE));
        connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let tls = client::has_tls(url).then(|| Arc::new(trust::system()).into());
        Ok(Self { fresh, url: url.clone(), connector, tls, last_asked: Mutex::default() })
    }

    /// With `is_once`, it is a new one, so that if it breaks the request did reach the upstream.
    ///
    /// A closed connection keeps its port for a minute, so one for each request would soon use them all up. Where
    /// requests are so rare that it would time out first, none is left idle.
    pub async fn connect(&self, uri: &Uri, is_once: bool) -> Result<Connection, ResponseEnd> {
        let is_recent = |last: Instant| last.elapsed() <= IDLE_TIMEOUT;
        let may_be_reused = !is_once && self.last_asked.lock().replace(Instant::now()).is_some_and(is_recent);
        let socket = match may_be_reused.then(|| take_idle(&self.url)).flatten() {
            Some(socket) => socket,
            None => Box::pin(timeout(CONNECT_TIMEOUT, self.dial(uri))).await.or(Err(ResponseEnd::Unreachable))??,
        };
        Ok(Connection { socket, may_be_reused, url: self.url.clone() })
    }

    async fn dial(&self, uri: &Uri) -> Result<Socket, ResponseEnd> {
        let socket = self.connector.clone().call(uri.clone()).await.map_err(|it| end_of_connecting(&it))?.into_inner();
        let Some(tls) = &self.tls else { return Ok(Either::Left(socket)) };
        let host = uri.host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
        let name = ServerName::try_from(host).or(Err(ResponseEnd::Unreachable))?;
        Ok(Either::Right(tls.connect(name, socket).await.or(Err(ResponseEnd::Unreachable))?.into()))
    }
}

impl Connection {
    /// For one whose response has been read to its end.
    pub fn keep(self) {
        if !self.may_be_reused {
            return;
        }
        IDLE.with_borrow_mut(|idle| {
            if idle.is_empty() {
                actix::spawn(close_old());
            }
            let sockets = idle.entry(self.url).or_default();
            sockets.extend((sockets.len() < MAX_IDLE).then(|| (self.socket, Instant::now())));
        });
    }
}

/// One that has anything to read has been closed, or is out of step.
fn take_idle(url: &str) -> Option<Socket> {
    let is_quiet = |socket: &mut Socket| {
        Pin::new(socket).poll_read(&mut Context::from_waker(Waker::noop()), &mut ReadBuf::new(&mut [0])).is_pending()
    };
    IDLE.with_borrow_mut(|idle| {
        let sockets = idle.get_mut(url)?;
        let mut recent = std::iter::from_fn(|| sockets.pop_back()).filter(|(_, since)| since.elapsed() < IDLE_TIMEOUT);
        recent.find_map(|(mut socket, _)| is_quiet(&mut socket).then_some(socket))
    })
}

async fn close_old() {
    let close = |idle: &mut Idle| {
        idle.values_mut().for_each(|sockets| sockets.retain(|(_, since)| since.elapsed() < IDLE_TIMEOUT));
        idle.retain(|_, sockets| !sockets.is_empty());
        idle.is_empty()
    };
    loop {
        sleep(IDLE_TIMEOUT / 4).await;
        if IDLE.with_borrow_mut(close) {
            return;
        }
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
