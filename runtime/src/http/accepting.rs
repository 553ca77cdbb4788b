//! A connection, from its first bytes: TLS, and then HTTP/1.1 or HTTP/2.

use std::{
    cell::Cell,
    fmt::Debug,
    future::poll_fn,
    net::SocketAddr,
    rc::Rc,
    time::{Duration, Instant},
};

use actix_http::{
    ConnectionType, HttpMessage, HttpService, Request, Response, StatusCode,
    body::BoxBody,
    header::{HeaderMap, HeaderName},
};
use actix_service::{Service, ServiceFactory, fn_service};
use actix_web::{dev::ServiceResponse, web::Data};
use lastword_policy::pod::Phase;
use tokio::{
    net::TcpStream,
    sync::watch,
    time::{sleep, timeout},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tokio_util::{either::Either, sync::CancellationToken};

use super::{
    Core,
    connections::Permit,
    http2,
    metered::Metered,
    threads::{Load, Seat},
};
use crate::base::{doorbell::Doorbell, resume};

/// Longer than any common proxy keeps a connection (Envoy: an hour), since a server that closes first causes 502s.
const KEEP_ALIVE: Duration = Duration::from_secs(3700);
const HEADER_TIMEOUT: Duration = Duration::from_secs(10);
/// For a client to close its own end.
const DISCONNECT_TIMEOUT: Duration = Duration::from_secs(1);
/// A client that knows the server to speak HTTP/2 begins so.
const PREFACE: &[u8; 4] = b"PRI ";
const PROXY_HEADERS: [&str; 3] = ["forwarded", "x-forwarded-for", "x-forwarded-proto"];

pub type Socket = Either<TcpStream, Box<TlsStream<TcpStream>>>;
type Peer = Option<SocketAddr>;

/// What the connections of one port share.
#[derive(Clone)]
pub struct Port {
    pub core: Data<Core>,
    pub tls: Option<TlsAcceptor>,
    /// Each open connection holds a receiver.
    pub connections: watch::Sender<()>,
    /// Closes the idle ones.
    pub stopping: CancellationToken,
}

impl Port {
    /// What starts to serve a connection on this thread.
    pub async fn server<A>(self, app: A, load: Load) -> impl Fn(TcpStream, Seat)
    where
        A: Service<Request, Response = ServiceResponse, Error = actix_web::Error> + 'static,
    {
        let app = Rc::new(app);
        let is_pod = self.core.is_pod;
        let answer = move |mut request: Request| {
            // An earlier release's gateway passes such headers on from its clients, beside its own.
            if is_pod && !request.headers().contains_key(resume::GATEWAY_HEADER) {
                restore_mirrored(request.headers_mut());
            }
            let response = app.call(request);
            async { response.await.map_or_else(Response::from, Response::<BoxBody>::from) }
        };
        let shared = Rc::new((self.http1(answer.clone(), load.clone()).await, answer, self, load));
        move |socket, seat| {
            let shared = shared.clone();
            actix::spawn(async move {
                let ((http1, answer, port, load), peer, _seat) = (&*shared, socket.peer_addr().ok(), seat);
                let opened = Box::pin(port.stopping.run_until_cancelled(open(socket, port.tls.as_ref())));
                let Some(Some((socket, is_http2))) = opened.await else { return };
                let _open = port.connections.subscribe();
                if is_http2 {
                    Box::pin(port.serve_http2(socket, peer, answer, load)).await;
                } else {
                    let _ = http1.call((socket.into(), peer)).await;
                }
            });
        }
    }

    async fn http1<F, A>(
        &self,
        answer: A,
        load: Load,
    ) -> impl Service<(Metered<Socket>, Peer), Error: Debug> + use<F, A>
    where
        A: Fn(Request) -> F + Clone + 'static,
        F: Future<Output = Response<BoxBody>> + 'static,
    {
        let (core, counted, stopping) = (self.core.clone(), self.core.clone(), self.stopping.clone());
        let answer = move |request| {
            let (response, core, load) = (answer(request), core.clone(), load.clone());
            async move { Ok::<_, actix_http::Error>(close_if_needed(&core, &load, response.await)) }
        };
        let builder = HttpService::build()
            .keep_alive(KEEP_ALIVE)
            .client_request_timeout(HEADER_TIMEOUT)
            .client_disconnect_timeout(DISCONNECT_TIMEOUT)
            // Otherwise a client that leaves before its response begins goes unnoticed.
            .h1_allow_half_closed(false)
            .graceful_shutdown_signal(move || {
                let (bell, mut stopped) = (Doorbell::default(), Box::pin(stopping.clone().cancelled_owned()));
                poll_fn(move |cx| bell.poll(cx, |cx| stopped.as_mut().poll(cx)))
            })
            .on_connect_ext(move |_: &Metered<Socket>, data| drop(data.insert(counted.connections.open())));
        builder.h1(fn_service(answer)).new_service(()).await.expect("none of its parts can fail")
    }

    /// Each request that is admitted takes a permit too, as it would with a connection of its own.
    async fn serve_http2<F>(&self, socket: Socket, peer: Peer, answer: impl Fn(Request) -> F, load: &Load)
    where
        F: Future<Output = Response<BoxBody>> + 'static,
    {
        let (permit, idle_until) = (self.core.connections.take_permit(), Cell::new(Instant::now() + HEADER_TIMEOUT));
        let is_proxy = Cell::new(false);
        let answer = |request: hyper::Request<_>| {
            is_proxy.set(PROXY_HEADERS.iter().any(|name| request.headers().contains_key(*name)));
            idle_until.set(Instant::now() + KEEP_ALIVE);
            let (is_head, permit) = (request.method() == "HEAD", Rc::new(Permit::default()));
            let request = http2::request_for_actix(request, peer);
            let response = request.inspect(|it| drop(it.extensions_mut().insert(permit.clone()))).map(&answer);
            async move {
                let response = match response {
                    Some(response) => response.await,
                    None => Response::bad_request(),
                };
                http2::response_for_hyper(response, is_head, permit)
            }
        };
        let is_unwanted = || Instant::now() > idle_until.get() || self.core.connections.is_crowded();
        // Python's h2 takes a GOAWAY for the end of its open streams. A proxy does not, and is never idle.
        let may_shed = |is_idle| is_idle || is_proxy.get();
        let must_go =
            |is_idle| permit.is_none() || (is_idle && is_unwanted()) || (may_shed(is_idle) && load.should_shed());
        http2::serve(socket, &self.core, must_go, answer).await;
    }
}

/// Returns whether it is for HTTP/2.
pub async fn open(socket: TcpStream, tls: Option<&TlsAcceptor>) -> Option<(Socket, bool)> {
    let opened = async {
        if let Some(tls) = tls {
            let socket = tls.accept(socket).await.ok()?;
            let is_http2 = socket.get_ref().1.alpn_protocol() == Some(b"h2");
            return Some((Either::Right(socket.into()), is_http2));
        }
        let mut start = [0; PREFACE.len()];
        loop {
            let length = socket.peek(&mut start).await.ok().filter(|length| *length > 0)?;
            if length == PREFACE.len() || !PREFACE.starts_with(&start[..length]) {
                return Some((Either::Left(socket), start == *PREFACE));
            }
            sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(HEADER_TIMEOUT, opened).await.ok()?
}

/// For a gateway's headers that have come through a router.
fn restore_mirrored(headers: &mut HeaderMap) {
    let own = |name: &HeaderName| HeaderName::try_from(name.as_str().strip_prefix(resume::MIRROR)?).ok();
    let mirrored = headers.iter().filter(|(name, _)| name.as_str().starts_with(resume::MIRRORED));
    for (name, value) in mirrored.filter_map(|(name, value)| Some((own(name)?, value.clone()))).collect::<Vec<_>>() {
        headers.insert(name, value);
    }
}

/// So that a client's pool lets go of a pod that is leaving or short of descriptors, or of a thread that is overloaded.
fn close_if_needed(core: &Core, load: &Load, mut response: Response<BoxBody>) -> Response<BoxBody> {
    let is_needed = core.board.read(|pod| pod.phase != Phase::Serving) || core.connections.is_crowded();
    if response.status() != StatusCode::SWITCHING_PROTOCOLS
        && (is_needed || (response.keep_alive() && load.should_shed()))
    {
        response.head_mut().set_connection_type(ConnectionType::Close);
    }
    response
}
