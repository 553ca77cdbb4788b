//! Passes a WebSocket's bytes between a client and an engine.

use std::{collections::HashMap, convert::Infallible, sync::Arc};

use actix_web::{
    HttpRequest, HttpResponse,
    body::BodyStream,
    guard::GuardContext,
    http::StatusCode,
    web::{Data, Payload, Query},
};
use bytes::{Bytes, BytesMut};
use futures_util::{StreamExt, stream};
use reqwest::{Upgraded, header::HeaderValue};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    sync::mpsc,
};

use super::routes;
use crate::{
    answer::Failure,
    api::caller,
    base::resume,
    http::{Core, error::no_such_route, records::record_of},
    relay::{Endpoint, FrontEnd, Tunnel, headers, sockets},
};

const CLOSE: u8 = 8;

pub fn is_asked_for(request: &GuardContext) -> bool {
    request.head().headers().get("upgrade").is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

pub async fn open(
    core: Data<Core>,
    front: Data<FrontEnd>,
    request: HttpRequest,
    payload: Payload,
) -> Result<HttpResponse, Failure> {
    if routes::climbs(request.path()) {
        return Ok(no_such_route(request).await);
    }
    let record = record_of(&request);
    let mut asked = caller::headers(&core, &request, &record);
    asked.insert("connection", HeaderValue::from_static("upgrade"));
    asked.insert("upgrade", HeaderValue::from_static("websocket"));
    if !front.is_wrap {
        asked.insert(resume::GATEWAY_HEADER, HeaderValue::from_static("1"));
    }
    let path = request.uri().path_and_query().map_or(request.path(), |path| path.as_str());
    let identity = record.identity().clone();
    let connect = |endpoint: Arc<Endpoint>| {
        let headers = endpoint.headers_for(asked.clone(), &identity);
        let sent = endpoint.sockets.fresh.get(endpoint.address.join(path)).headers(headers).send();
        async { sent.await.map_err(|error| sockets::end_of(&error)) }
    };
    let query = Query::<HashMap<String, String>>::from_query(request.query_string()).ok();
    let model = query.as_ref().and_then(|it| it.get("model")).filter(|_| !front.is_wrap).map(String::as_str);
    let (mut tunnel, mut response) = Tunnel::open(&core, &front.dispatcher, record, model, connect).await?;

    let (status, given) = (response.status().as_u16(), headers::of(response.headers()));
    let upgraded = if status == 101 {
        response.upgrade().await.map_err(|_| tunnel.lose())
    } else {
        // A refusal is short.
        let body = tunnel.unless_cut(response.chunk()).await.ok().and_then(Result::ok).flatten();
        Err(Failure::of_upstream(status, given.clone(), body.unwrap_or_default()))
    };
    let engine = match upgraded {
        Ok(engine) => engine,
        Err(failure) => {
            tunnel.end(Err(&failure));
            return Err(failure);
        }
    };
    let (client, mut taken) = mpsc::channel(1);
    actix::spawn(async move {
        if let Some(result) = tunnel_bytes(&mut tunnel, engine, payload, &client).await {
            tunnel.end(result.as_ref().copied());
        }
    });
    let mut reply = HttpResponse::build(StatusCode::SWITCHING_PROTOCOLS);
    for (name, value) in &given {
        reply.append_header((name.as_str(), value.as_bytes()));
    }
    let body = stream::poll_fn(move |cx| taken.poll_recv(cx)).map(Ok::<_, Infallible>);
    Ok(reply.upgrade("websocket").body(BodyStream::new(body)))
}

/// `None` if the client has left first.
async fn tunnel_bytes(
    tunnel: &mut Tunnel,
    engine: Upgraded,
    mut payload: Payload,
    client: &mpsc::Sender<Bytes>,
) -> Option<Result<(), Failure>> {
    let ((mut from_engine, mut to_engine), mut frames) = (tokio::io::split(engine), Frames::default());
    let mut sending = std::pin::pin!(async {
        while let Some(Ok(bytes)) = payload.next().await {
            // The other direction finds out how the engine has ended.
            let _ = to_engine.write_all(&bytes).await;
        }
    });
    let mut buffer = BytesMut::new();
    loop {
        buffer.reserve(16 << 10);
        let receiving = async { Some((client.reserve().await.ok()?, from_engine.read_buf(&mut buffer).await)) };
        let next = async {
            tokio::select! {
                received = receiving => received,
                () = &mut sending => None,
                () = client.closed() => None,
            }
        };
        match tunnel.unless_cut(next).await {
            Ok(Some((room, Ok(1..)))) => {
                frames.follow(&buffer);
                tunnel.note_bytes(frames.opcode >= CLOSE);
                room.send(buffer.split().freeze());
            }
            _ if frames.has_closed => return Some(Ok(())),
            Ok(Some(_)) => return Some(Err(tunnel.lose())),
            Ok(None) => return None,
            Err(failure) => return Some(Err(failure)),
        }
    }
}

/// Follows a server's frames (RFC 6455, 5.2), since only a Close frame tells its end from its death.
#[derive(Default)]
struct Frames {
    header: Vec<u8>,
    payload_left: u64,
    /// Of the latest. Those from `CLOSE` up carry no message.
    opcode: u8,
    has_closed: bool,
}

impl Frames {
    fn follow(&mut self, mut bytes: &[u8]) {
        loop {
            let skipped = self.payload_left.min(bytes.len() as u64);
            self.payload_left -= skipped;
            let Some((&next, rest)) = bytes[skipped as usize..].split_first() else { return };
            bytes = rest;
            self.header.push(next);
            self.payload_left = match self.header[..] {
                [_, length @ ..126] => length.into(),
                [_, 126, high, low] => u16::from_be_bytes([high, low]).into(),
                [_, 127, a, b, c, d, e, f, g, h] => u64::from_be_bytes([a, b, c, d, e, f, g, h]),
                // No server masks its frames, so this is no WebSocket that can be followed.
                [_, 128..=255] => u64::MAX,
                _ => continue,
            };
            self.opcode = self.header[0] & 0x0F;
            self.has_closed |= self.opcode == CLOSE;
            self.header.clear();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_close_frame_closes_wherever_the_bytes_are_cut() {
        let looks_closed = |length: usize| [0x88, 0].repeat(length / 2);
        let open = [&[0x81, 4][..], &looks_closed(4), &[0x82, 126, 1, 0], &looks_closed(256), &[0x89, 0]].concat();
        let open = [&open[..], &[0x82, 127, 0, 0, 0, 0, 0, 1, 0, 0], &looks_closed(1 << 16)].concat();
        for size in [1, 3, 1000, open.len()] {
            let mut frames = Frames::default();
            open.chunks(size).for_each(|bytes| frames.follow(bytes));
            assert!(!frames.has_closed);
            frames.follow(&[0x88, 2, 3, 232]);
            assert!(frames.has_closed);
        }
    }
}
