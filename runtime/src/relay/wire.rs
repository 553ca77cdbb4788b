//! One call in HTTP/1.1, whose rules `ureq_proto` knows.
//!
//! A client library would give each connection a task, a channel and a buffer. That buffer grows to the largest thing
//! that it has read, such as a prompt's ids, and stays so. Here all the connections of a thread share one.

use std::{
    cell::RefCell,
    collections::VecDeque,
    future::poll_fn,
    io::{self, IoSlice},
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use hyper::{
    Request, Response,
    header::{AUTHORIZATION, CONTENT_LENGTH},
};
use lastword_policy::route::ResponseEnd;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use ureq_proto::{
    BodyMode,
    client::{
        Call, RecvBodyResult, RecvResponseResult, SendRequestResult,
        state::{RecvBody, RecvResponse},
    },
};

use super::sockets::Connection;

/// Also the most that a response's head may take.
const BUFFER_BYTES: usize = 64 << 10;
const PARTS_IN_A_WRITE: usize = 16;

thread_local! {
    /// For bytes as they come, and for the same without their framing.
    static BUFFERS: RefCell<[Vec<u8>; 2]> = RefCell::new([vec![0; BUFFER_BYTES], vec![0; BUFFER_BYTES]]);
}

pub struct Body {
    /// `None` once it has ended.
    open: Option<(Connection, Call<RecvBody>)>,
    /// What has been read and not decoded: the bytes that came with the head, or a part of a chunk's framing.
    unread: Vec<u8>,
    needs_more: bool,
    /// Of the request, if the server has accepted it before reading it all.
    unsent: VecDeque<Bytes>,
}

/// `ErrorStatus` if the request cannot be written.
pub async fn send(mut connection: Connection, request: Request<Vec<Bytes>>) -> Result<Response<Body>, ResponseEnd> {
    let (mut call, mut parts) = begin(request).ok_or(ResponseEnd::ErrorStatus(400))?;
    let (mut unread, mut is_sent) = (Vec::new(), false);
    let head = poll_fn(|cx| {
        // A server may refuse a request before it has read it, so a write that fails or waits does not stop the reading.
        if !is_sent && let Poll::Ready(written) = poll_write(&mut connection, &mut parts, cx) {
            is_sent = true;
            connection.may_be_reused &= written.is_ok();
        }
        poll_head(&mut connection, &mut call, &mut unread, cx)
    });
    let head = head.await.map_err(|_| ResponseEnd::Broken)?;
    connection.may_be_reused &= is_sent;
    let open = match call.proceed() {
        Some(RecvResponseResult::RecvBody(call)) => Some((connection, call)),
        Some(RecvResponseResult::Cleanup(call)) if !call.must_close_connection() && unread.is_empty() => {
            connection.keep();
            None
        }
        _ => None,
    };
    let unsent = if is_sent || !head.status().is_success() { VecDeque::new() } else { parts };
    Ok(head.map(|()| Body { open, needs_more: unread.is_empty(), unread, unsent }))
}

/// The call as it will be once it is sent, and all that is to be written.
fn begin(request: Request<Vec<Bytes>>) -> Option<(Call<RecvResponse>, VecDeque<Bytes>)> {
    let (mut head, body) = request.into_parts();
    let length: usize = body.iter().map(Bytes::len).sum();
    let has_body = length > 0 || !head.method.is_safe();
    head.headers.extend(has_body.then(|| (CONTENT_LENGTH, length.into())));
    let fields: usize = head.headers.iter().map(|(name, value)| name.as_str().len() + value.len() + 4).sum();
    let target = head.uri.path_and_query().map_or(0, |it| it.as_str().len());
    let mut written = vec![0; fields + target + head.uri.authority()?.as_str().len() + 128];
    // The library refuses a key that is not ASCII, which an engine takes.
    let key = head.headers.remove(AUTHORIZATION);
    let mut call = Call::new(Request::from_parts(head, ())).ok()?;
    call.allow_non_standard_methods(true);
    if has_body {
        call.force_send_body();
    }
    let mut call = call.proceed();
    let end = call.write(&mut written).ok()?;
    written.truncate(end);
    if let Some(key) = key {
        written.truncate(end - "\r\n".len());
        written.extend([b"authorization: ", key.as_bytes(), b"\r\n\r\n"].concat());
    }
    let mut parts = VecDeque::from([Bytes::from(written)]);
    parts.extend(body.into_iter().filter(|part| !part.is_empty()));
    let call = match call.proceed().ok()?? {
        SendRequestResult::RecvResponse(call) => call,
        SendRequestResult::SendBody(mut call) => {
            call.consume_direct_write(length).ok()?;
            call.proceed()?
        }
        SendRequestResult::Await100(_) => return None,
    };
    Some((call, parts))
}

/// Each part is freed once it is written.
fn poll_write(connection: &mut Connection, parts: &mut VecDeque<Bytes>, cx: &mut Context) -> Poll<io::Result<()>> {
    while !parts.is_empty() {
        let slices: Vec<_> = parts.iter().take(PARTS_IN_A_WRITE).map(|part| IoSlice::new(part)).collect();
        let mut written = ready!(Pin::new(&mut connection.socket).poll_write_vectored(cx, &slices))?;
        while let Some(part) = parts.front_mut().filter(|_| written > 0) {
            let length = written.min(part.len());
            part.advance(length);
            written -= length;
            if part.is_empty() {
                parts.pop_front();
            }
        }
    }
    Pin::new(&mut connection.socket).poll_flush(cx)
}

fn poll_head(
    connection: &mut Connection,
    call: &mut Call<RecvResponse>,
    unread: &mut Vec<u8>,
    cx: &mut Context,
) -> Poll<io::Result<Response<()>>> {
    loop {
        if !unread.is_empty() {
            let (used, head) = call.try_response(unread, false).map_err(io::Error::other)?;
            unread.drain(..used);
            match head {
                Some(head) => return Poll::Ready(Ok(head)),
                // It was an interim response.
                None if used > 0 => continue,
                None => {}
            }
        }
        ready!(BUFFERS.with_borrow_mut(|[buffer, _]| {
            let mut room = ReadBuf::new(&mut buffer[unread.len()..]);
            ready!(Pin::new(&mut connection.socket).poll_read(cx, &mut room))?;
            unread.extend(room.filled());
            Poll::Ready(if room.filled().is_empty() {
                Err(io::Error::from(io::ErrorKind::UnexpectedEof))
            } else {
                Ok(())
            })
        }))?;
    }
}

impl Body {
    /// Shows `take` the next bytes. `None` at the body's end.
    pub async fn read<T>(&mut self, mut take: impl FnMut(&[u8]) -> T) -> io::Result<Option<T>> {
        poll_fn(|cx| {
            BUFFERS.with_borrow_mut(|[raw, decoded]| {
                while self.open.is_some() {
                    let length = ready!(self.poll_decode(raw, decoded, cx))?;
                    if length > 0 {
                        return Poll::Ready(Ok(Some(take(&decoded[..length]))));
                    }
                }
                Poll::Ready(Ok(None))
            })
        })
        .await
    }

    pub fn has_ended(&self) -> bool {
        self.open.is_none()
    }

    fn poll_decode(&mut self, raw: &mut [u8], decoded: &mut [u8], cx: &mut Context) -> Poll<io::Result<usize>> {
        let (connection, call) = self.open.as_mut().expect("it has not ended");
        if !self.unsent.is_empty() && matches!(poll_write(connection, &mut self.unsent, cx), Poll::Ready(Err(_))) {
            self.unsent.clear();
        }
        let (mut length, ends_by_closing) = (self.unread.len(), call.body_mode() == BodyMode::CloseDelimited);
        if self.needs_more {
            let mut room = ReadBuf::new(&mut raw[length..]);
            ready!(Pin::new(&mut connection.socket).poll_read(cx, &mut room))?;
            if room.filled().is_empty() {
                self.open = None;
                return Poll::Ready(if ends_by_closing { Ok(0) } else { Err(io::ErrorKind::UnexpectedEof.into()) });
            }
            length += room.filled().len();
        }
        raw[..self.unread.len()].copy_from_slice(&self.unread);
        let (used, made) = call.read(&raw[..length], decoded).map_err(io::Error::other)?;
        (self.unread, self.needs_more) = (raw[used..length].into(), true);
        if let Some((connection, call)) = self.open.take_if(|(_, call)| !ends_by_closing && call.can_proceed())
            && matches!(call.proceed(), Some(RecvBodyResult::Cleanup(call)) if !call.must_close_connection())
            && self.unread.is_empty()
        {
            connection.keep();
        }
        Poll::Ready(Ok(made))
    }
}
