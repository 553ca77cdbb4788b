//! Passes gRPC calls to a wrapped engine. Their messages are not read, so any service will do.

use std::{collections::HashMap, convert::Infallible, net::Ipv4Addr, sync::Arc};

use actix_web::web::Data;
use anyhow::Result;
use bytes::Bytes;
use futures_util::stream;
use http_body_util::{BodyExt, Empty, StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    HeaderMap, Request, Response,
    body::{Body as _, Frame, Incoming},
    client::conn::http2::{self, SendRequest},
    header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use lastword_policy::{outcome::Fault, route::ResponseEnd};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use tokio::{
    net::TcpStream,
    sync::{Mutex, mpsc},
};

use crate::{
    answer::{Failure, code},
    base::telemetry::Record,
    http::{Core, Listeners, records::REQUEST_ID},
    relay::{Endpoint, FrontEnd, Tunnel, sockets, upstream},
};

/// It lasts for as long as its client does, so no drain can wait for it.
const HEALTH_WATCH: &str = "/grpc.health.v1.Health/Watch";
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

type Body = UnsyncBoxBody<Bytes, Infallible>;

struct Proxy {
    core: Data<Core>,
    front: Arc<FrontEnd>,
    /// By the engine's port. One carries all the calls of a process.
    connections: Mutex<HashMap<u16, SendRequest<Incoming>>>,
}

pub fn serve(listeners: &Listeners, core: &Data<Core>, front: Arc<FrontEnd>) -> Result<()> {
    let Some(port) = front.grpc_port else { return Ok(()) };
    let proxy = Arc::new(Proxy { core: core.clone(), front, connections: Mutex::default() });
    listeners.open_grpc(core, port, move |request| proxy.clone().answer(request))
}

impl Proxy {
    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Response<Body> {
        let text = |name: &str| request.headers().get(name)?.to_str().ok();
        let record = Record::of_grpc(request.uri().path(), text, self.core.metrics.clone());
        let keys = [text(AUTHORIZATION.as_str()), text("x-api-key")];
        let passed = match self.core.let_in(keys) {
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
        let (dispatcher, connect) = (&self.front.dispatcher, |endpoint| self.connect(endpoint));
        let (mut tunnel, mut engine) = Tunnel::open(&self.core, dispatcher, record.clone(), None, connect).await?;
        let is_endless = request.uri().path() == HEALTH_WATCH;
        let sent = tunnel.unless_cut(engine.send_request(request)).await;
        let response = match sent.and_then(|response| response.map_err(|error| broken(&tunnel, &error))) {
            Ok(response) => response,
            Err(failure) => {
                tunnel.end(Err(&failure));
                return Err(failure);
            }
        };
        tunnel.note_response();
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

    async fn connect(&self, endpoint: Arc<Endpoint>) -> Result<SendRequest<Incoming>, ResponseEnd> {
        let port = endpoint.grpc_port.expect("the command has the placeholder");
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
                tunnel.note_response();
                room.send(frame);
            }
            Ok(Some((room, Some(Ok(frame))))) => {
                record.sent();
                end(tunnel, frame.trailers_ref().expect("it is no data"));
                return room.send(frame);
            }
            Ok(Some((_, Some(Err(error))))) => break broken(&tunnel, &error),
            Ok(Some((_, None))) => break tunnel.lose(),
            Err(failure) => break failure,
        }
    };
    tunnel.end(Err(&failure));
    let _ = client.send(Frame::trailers(trailers_of(&failure))).await;
}

/// A call that its client cancels is reset by us or by the engine, and that is no loss.
fn broken(tunnel: &Tunnel, error: &hyper::Error) -> Failure {
    let reset =
        anyhow::Chain::new(error).find_map(|cause| cause.downcast_ref::<h2::Error>()).filter(|it| it.is_reset());
    if error.is_user() || reset.is_some_and(|it| !it.is_remote() || it.reason() == Some(h2::Reason::CANCEL)) {
        Failure { fault: Fault::Client, ..upstream::pod_lost() }
    } else {
        tunnel.lose()
    }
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

/// `UNAUTHENTICATED`, `RESOURCE_EXHAUSTED`, `CANCELLED`, or else `UNAVAILABLE`, on which clients try again.
fn trailers_of(failure: &Failure) -> HeaderMap {
    let status = match failure.fault {
        _ if failure.is(code::INVALID_API_KEY) => 16,
        Fault::Busy => 8,
        Fault::Client => 1,
        Fault::Unavailable | Fault::Engine | Fault::Shutdown => 14,
    };
    let (mut trailers, message) = (HeaderMap::new(), utf8_percent_encode(&failure.message, ESCAPED).to_string());
    trailers.insert("grpc-status", status.into());
    trailers.insert("grpc-message", message.try_into().expect("it is printable"));
    trailers
}
