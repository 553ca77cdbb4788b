//! Passes gRPC calls to a wrapped engine. Their messages are not read, so any service will do.

mod replay;

use std::{collections::HashMap, convert::Infallible, net::Ipv4Addr, sync::Arc};

use actix_web::web::Data;
use anyhow::Result;
use bytes::Bytes;
use futures_util::stream;
use h2::Reason;
use http_body_util::{BodyExt, Empty, StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    HeaderMap, Request, Response,
    body::{Body as _, Frame, Incoming},
    client::conn::http2::{self, SendRequest},
    header::{CONTENT_TYPE, HeaderValue},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use lastword_policy::{outcome::Fault, route::ResponseEnd};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use replay::{Messages, Sending};
use tokio::{
    net::TcpStream,
    sync::{Mutex, mpsc},
};

use crate::{
    answer::{Failure, code},
    base::telemetry::Record,
    http::{Core, Listeners, records::REQUEST_ID},
    relay::{Endpoint, FrontEnd, Tunnel, sockets},
};

/// It lasts for as long as its client does, so no drain can wait for it.
const HEALTH_WATCH: &str = "/grpc.health.v1.Health/Watch";
/// The starts of Triton's and TensorFlow Serving's admin calls. Their twins in HTTP are closed too.
const ADMIN_CALLS: [&str; 7] = [
    "/inference.GRPCInferenceService/Repository",
    "/inference.GRPCInferenceService/SystemSharedMemory",
    "/inference.GRPCInferenceService/CudaSharedMemory",
    "/inference.GRPCInferenceService/TraceSetting",
    "/inference.GRPCInferenceService/LogSettings",
    "/tensorflow.serving.ModelService/HandleReloadConfigRequest",
    "/tensorflow.ProfilerService/",
];
const TRIES: u32 = 5;
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

type Body = UnsyncBoxBody<Bytes, Infallible>;

struct Proxy {
    core: Data<Core>,
    front: Arc<FrontEnd>,
    /// By the engine's port. One carries all the calls of a process.
    connections: Mutex<HashMap<u16, SendRequest<Sending>>>,
}

pub fn serve(listeners: &Listeners, core: &Data<Core>, front: Arc<FrontEnd>) -> Result<()> {
    let Some(port) = front.grpc_port else { return Ok(()) };
    let proxy = Arc::new(Proxy { core: core.clone(), front, connections: Mutex::default() });
    listeners.open_grpc(core, port, move |request| proxy.clone().answer(request))
}

impl Proxy {
    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Response<Body> {
        let text = |name: &str| request.headers().get(name)?.to_str().ok();
        // No gateway passes gRPC on.
        let identity = self.core.keys.identify(text, false);
        let record = Record::of_grpc(
            request.uri().path(),
            text,
            identity,
            self.core.options.tls.ssl_certfile.is_some(),
            self.core.metrics.clone(),
        );
        let passed = match self.core.let_in(record.identity()) {
            Ok(()) => self.pass(request, &record).await,
            Err(failure) => Err(failure),
        };
        let mut response = passed.unwrap_or_else(|failure| {
            record.error(failure.logged_code());
            let mut response = Response::new(Empty::new().boxed_unsync());
            *response.headers_mut() = trailers_of(&failure);
            response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
            response
        });
        response.headers_mut().insert(REQUEST_ID, record.id().try_into().expect("it is printable"));
        record.responded(response.status().as_u16());
        if response.body().is_end_stream() {
            record.sent();
        }
        response
    }

    async fn pass(&self, request: Request<Incoming>, record: &Record) -> Result<Response<Body>, Failure> {
        self.check_method(request.uri().path())?;
        let connect = async |endpoint: Arc<Endpoint>| {
            let port = endpoint.grpc_port.expect("the command has the placeholder");
            self.connect(port).await.map(|_| port)
        };
        let (mut tunnel, port) =
            Tunnel::open(&self.core, &self.front.dispatcher, record.clone(), None, connect).await?;
        let is_endless = request.uri().path() == HEALTH_WATCH;
        let response = match tunnel.unless_cut(self.send(port, request)).await {
            Ok(Ok(response)) => response,
            Ok(Err(Some(error))) if is_cancelled(&error) => {
                return Err(Failure::new(code::CANCELLED, "the call was cancelled"));
            }
            failed => {
                let failure = failed.err().unwrap_or_else(|| tunnel.lose());
                tunnel.end(Err(&failure));
                return Err(failure);
            }
        };
        tunnel.note_bytes(false);
        if response.body().is_end_stream() {
            end(tunnel, response.headers());
            return Ok(response.map(|_| Empty::new().boxed_unsync()));
        }
        let (frames, taken) = mpsc::channel(1);
        let (head, body) = response.into_parts();
        if is_endless {
            tunnel.end(Ok(()));
            let frames = stream::unfold(body, async |mut body| Some((Ok(body.frame().await?.ok()?), body)));
            return Ok(Response::from_parts(head, StreamBody::new(frames).boxed_unsync()));
        }
        // A task of its own, so that a client that has stopped reading holds up no deadline.
        tokio::spawn(pass_back(tunnel, body, frames, record.clone()));
        let taken = stream::unfold(taken, async |mut taken| Some((Ok(taken.recv().await?), taken)));
        Ok(Response::from_parts(head, StreamBody::new(taken).boxed_unsync()))
    }

    fn check_method(&self, path: &str) -> Result<(), Failure> {
        let opens = |route: &String| route.strip_suffix('*').map_or(route == path, |start| path.starts_with(start));
        // However many slashes come before it.
        let is_admin = ADMIN_CALLS.iter().any(|start| path.contains(&start[1..]));
        if is_admin && !self.front.passed_routes.iter().any(opens) {
            return Err(Failure::new(
                code::ADMIN_ONLY,
                "this is an admin call of the engine: open it with --pass-route",
            ));
        }
        Ok(())
    }

    /// An engine retires a connection with GOAWAY, and the calls that crossed it go again on a new one.
    async fn send(&self, port: u16, request: Request<Incoming>) -> Result<Response<Incoming>, Option<hyper::Error>> {
        let (head, body) = request.into_parts();
        let (messages, mut tries_left) = (Messages::new(body), TRIES);
        loop {
            let mut engine = self.connect(port).await.map_err(|_| None)?;
            tries_left -= 1;
            match engine.send_request(Request::from_parts(head.clone(), messages.send().ok_or(None)?)).await {
                Err(error) if was_not_read(&error) && tries_left > 0 => self.connections.lock().await.remove(&port),
                sent => return sent.map_err(Some),
            };
        }
    }

    async fn connect(&self, port: u16) -> Result<SendRequest<Sending>, ResponseEnd> {
        let mut connections = self.connections.lock().await;
        connections.retain(|_, sender| !sender.is_closed());
        if let Some(sender) = connections.get(&port) {
            return Ok(sender.clone());
        }
        let socket =
            TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await.map_err(|it| sockets::end_of_connecting(&it))?;
        let _ = socket.set_nodelay(true);
        let mut builder = http2::Builder::new(TokioExecutor::new());
        // The connection's is the largest there is, so that clients who read slowly hold up no other call.
        builder.initial_stream_window_size(1 << 20).initial_connection_window_size(i32::MAX as u32);
        let (sender, connection) =
            builder.handshake(TokioIo::new(socket)).await.map_err(|_| ResponseEnd::Unreachable)?;
        tokio::spawn(connection);
        connections.insert(port, sender.clone());
        Ok(sender)
    }
}

async fn pass_back(mut tunnel: Tunnel, mut body: Incoming, client: mpsc::Sender<Frame<Bytes>>, record: Record) {
    let failure = loop {
        let next = async {
            let room = client.reserve().await.ok()?;
            tokio::select! {
                frame = body.frame() => Some((room, frame)),
                () = client.closed() => None,
            }
        };
        match tunnel.unless_cut(next).await {
            Ok(None) => return,
            Ok(Some((room, Some(Ok(frame))))) if frame.is_data() => {
                tunnel.note_bytes(false);
                room.send(frame);
            }
            Ok(Some((room, Some(Ok(frame))))) => {
                record.sent();
                end(tunnel, frame.trailers_ref().expect("it is no data"));
                return room.send(frame);
            }
            Ok(Some((_, Some(Err(error))))) if is_cancelled(&error) => return,
            Ok(Some(_)) => break tunnel.lose(),
            Err(failure) => break failure,
        }
    };
    tunnel.end(Err(&failure));
    let _ = client.send(Frame::trailers(trailers_of(&failure))).await;
}

fn h2_cause(error: &hyper::Error) -> Option<&h2::Error> {
    anyhow::Chain::new(error).find_map(|cause| cause.downcast_ref())
}

/// A call that its client cancels, or whose deadline passes, is reset by us or by the engine.
fn is_cancelled(error: &hyper::Error) -> bool {
    let reset = h2_cause(error).filter(|it| it.is_reset());
    error.is_user() || reset.is_some_and(|it| !it.is_remote() || it.reason() == Some(Reason::CANCEL))
}

fn was_not_read(error: &hyper::Error) -> bool {
    let is_turned_away =
        |it: &h2::Error| it.reason() == Some(if it.is_go_away() { Reason::NO_ERROR } else { Reason::REFUSED_STREAM });
    error.is_canceled() || error.is_closed() || h2_cause(error).is_some_and(is_turned_away)
}

/// Counts the engine's own status as its HTTP twin would be.
fn end(tunnel: Tunnel, trailers: &HeaderMap) {
    let status = match trailers.get("grpc-status").and_then(|it| it.to_str().ok()?.parse().ok()) {
        Some(0) => return tunnel.end(Ok(())),
        Some(8) => 429,
        Some(2 | 13..=15) | None => 500,
        Some(_) => 400,
    };
    tunnel.end(Err(&Failure::of_upstream(status, HeaderMap::new(), Bytes::new())));
}

/// `UNAUTHENTICATED`, `PERMISSION_DENIED`, `CANCELLED`, `RESOURCE_EXHAUSTED`, or else `UNAVAILABLE`, on which clients try again.
fn trailers_of(failure: &Failure) -> HeaderMap {
    let status = match failure.fault {
        _ if failure.is(code::INVALID_API_KEY) => 16,
        _ if failure.is(code::ADMIN_ONLY) => 7,
        _ if failure.is(code::CANCELLED) => 1,
        Fault::Busy => 8,
        _ => 14,
    };
    let (mut trailers, message) = (HeaderMap::new(), utf8_percent_encode(&failure.message, ESCAPED).to_string());
    trailers.insert("grpc-status", status.into());
    trailers.insert("grpc-message", message.try_into().expect("it is printable"));
    trailers
}
