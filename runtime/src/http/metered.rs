//! A socket that gives its reader only so much at a time.
//!
//! actix reads all that has come into a connection's buffer, up to 256 KiB, and the buffer never shrinks. With this it
//! hands a large body on in small pieces, and a stream does not keep that room to its end.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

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
        // actix doubles its buffer whenever a read fills it.
        ready!(Pin::new(&mut (&mut self.socket).take((PORTION - taken) as u64)).poll_read(cx, room))?;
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

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;

    #[test]
    fn a_reader_with_room_for_all_gets_a_portion_and_then_has_to_wait() {
        let (sent, mut buffer) = (vec![1; 3 * PORTION], vec![0; 3 * PORTION]);
        let (mut socket, mut room) = (Metered::from(&sent[..]), ReadBuf::new(&mut buffer));
        for portions in 1..=3 {
            while Pin::new(&mut socket).poll_read(&mut Context::from_waker(Waker::noop()), &mut room).is_ready() {}
            assert_eq!(room.filled().len(), portions * PORTION);
        }
    }
}
