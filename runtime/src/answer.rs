//! An answer, below HTTP. Every engine gives one as a stream of frames, and every API is written from those.

mod caller;
mod chunk;
pub mod code;
mod failure;

pub use caller::{Caller, claim_for};
pub use chunk::{Called, Choice, Chunk, Content, Invocation, Message, read_usage};
pub use failure::Failure;
use futures_util::{Stream, StreamExt, future::poll_immediate, stream::LocalBoxStream};
use reqwest::header::HeaderMap;

/// Dropping it before its last frame cancels the request. The request is in flight until then, either way.
pub struct Answer {
    frames: LocalBoxStream<'static, Frame>,
    pub shape: Shape,
    /// From the latest `Frame::Accepted`.
    pub head: Box<Head>,
}

pub enum Frame {
    /// An engine has taken the request. It comes before any chunk, and again if a whole answer starts over.
    Accepted(Box<Head>),
    /// `resume` is what the resume string grows by. The two are one unit, so that a caller has both or neither.
    Chunk { resume: String, chunk: Option<Chunk> },
    /// The last frame, always.
    End(Result<(), Box<Failure>>),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Shape {
    /// Each chunk is for the client as it comes.
    Events,
    /// The last chunk is the whole response.
    Whole,
    /// It is no generation. Its head says whether it is whole, or a stream in the engine's own format.
    Passed,
}

/// What the engine's response began with.
pub struct Head {
    pub status: u16,
    pub headers: HeaderMap,
    pub is_stream: bool,
}

impl Answer {
    pub fn new(shape: Shape, frames: impl Stream<Item = Frame> + 'static) -> Self {
        Self { frames: frames.boxed_local(), shape, head: Box::default() }
    }

    /// Not to be called after the end. It may be cancelled with no loss.
    pub async fn next(&mut self) -> Frame {
        self.frames.next().await.unwrap_or_else(|| Frame::End(Err(Failure::internal("the answer vanished").into())))
    }

    /// A frame that is already there.
    pub async fn next_ready(&mut self) -> Option<Frame> {
        poll_immediate(self.next()).await
    }

    /// Takes the first frame. It waits for as long as the request is held.
    pub async fn accepted(&mut self) -> Result<(), Failure> {
        match self.next().await {
            Frame::Accepted(head) => self.head = head,
            Frame::End(Err(failure)) => return Err(*failure),
            Frame::Chunk { .. } | Frame::End(Ok(())) => unreachable!("an answer is accepted first"),
        }
        Ok(())
    }

    pub async fn whole(&mut self) -> Result<Chunk, Failure> {
        let mut last = None;
        loop {
            match self.next().await {
                Frame::Accepted(head) => self.head = head,
                Frame::Chunk { chunk, .. } => last = chunk.or(last),
                Frame::End(end) => return end.map(|()| last.unwrap_or(Chunk::Json("".into()))).map_err(|it| *it),
            }
        }
    }
}

impl Default for Head {
    fn default() -> Self {
        Self { status: 200, headers: HeaderMap::new(), is_stream: false }
    }
}
