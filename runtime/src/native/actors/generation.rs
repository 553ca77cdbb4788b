//! The client's end of a request actor.

use std::time::{Duration, Instant};

use lastword_protocol::{Logprobs, Token};
use tokio::sync::{mpsc, oneshot};

use crate::{
    answer::{Failure, code},
    native::text::{Answer, Finish},
};

/// A client that falls this far behind is cut off, which bounds what is kept for it.
const MAX_LAG: Duration = Duration::from_secs(60);

/// Dropping it before the last item cancels the request.
pub struct Generation {
    pub(super) outputs: mpsc::UnboundedReceiver<(Instant, Output)>,
    /// Sent once the client has taken a whole answer, and otherwise dropped.
    pub(super) receipt: Option<oneshot::Sender<()>>,
    pub(super) delivered: bool,
}

pub enum Output {
    Piece(Piece),
    /// For a choice, just before its first token: one for each token of its prompt but the first.
    PromptScores(usize, Vec<Logprobs>),
    /// The last item, always.
    End(Result<(), Box<Failure>>),
}

/// One token, and the text that it lets out.
pub struct Piece {
    pub choice: usize,
    pub token: Token,
    pub logprobs: Option<Box<Logprobs>>,
    pub text: String,
    /// Where the token begins in its choice's text, in characters, whatever has been held back.
    pub offset: usize,
    pub finish: Option<Finish>,
    pub is_reasoning: bool,
    /// How much of the prompt came from the prefix cache. Only the first token of a prompt's first choice says.
    pub cached_tokens: usize,
}

impl Piece {
    /// Adds the token to its answer.
    pub fn pushed(answer: &mut Answer, choice: usize, token: Token, logprobs: Option<Logprobs>) -> Self {
        let (text, logprobs) = (answer.push(token), logprobs.map(Box::new));
        let (offset, finish, is_reasoning) = (answer.offset(), answer.finish(), answer.is_reasoning());
        Self { choice, token, logprobs, text, offset, finish, is_reasoning, cached_tokens: 0 }
    }
}

impl Generation {
    pub async fn next(&mut self) -> Output {
        let failed = |code, message| Output::End(Err(Failure::new(code, message).into()));
        match self.outputs.recv().await {
            None => failed(code::INTERNAL_ERROR, "the request's actor died"),
            Some((sent, Output::Piece(_))) if sent.elapsed() > MAX_LAG => {
                failed(code::SLOW_READER, "the client fell a minute behind its answer")
            }
            Some((_, output)) => {
                self.delivered = matches!(output, Output::End(Ok(())));
                output
            }
        }
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        if let Some(receipt) = self.receipt.take().filter(|_| self.delivered) {
            let _ = receipt.send(());
        }
    }
}
