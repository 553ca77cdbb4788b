//! A socket that gives its reader only so much at a time.
//!
//! actix reads all that has come into a connection's buffer, up to 256 KiB, and the buffer never shrinks. With this it
//! hands a large body on in small pieces, and a stream does not keep that room to its end.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

const PORTION: usize = 24 << 10;

pub struct Metered<S> {
    socket: S,
    /// Since the reader last had to wait.
    taken: usize,
}

impl<S> From<S> for Metered<S> {
    fn from(socket: S) -> Self {
        Self { socket, taken: 0 }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Metered<S> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context, room: &mut ReadBuf) -> Poll<io::Result<()>> {
        let (taken, before) = (std::mem::take(&mut self.taken), room.filled().len());
        if taken >= PORTION {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        ready!(Pin::new(&mut self.socket).poll_read(cx, room))?;
        self.taken = taken + room.filled().len() - before;
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Metered<S> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
