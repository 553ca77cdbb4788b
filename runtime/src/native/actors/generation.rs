//! The client's end of a request actor.

use std::time::{Duration, Instant};

use lastword_policy::pod::Cut;
use lastword_protocol::{Logprobs, Token, grammar::GrammarError};
use tokio::sync::{mpsc, oneshot};

use crate::native::text::Finish;

/// A client that falls this far behind is cut off, which bounds what is kept for it.
const MAX_LAG: Duration = Duration::from_secs(60);
/// The code of the error for `Interruption::Grammar`.
pub const GRAMMAR_FAILED: &str = "generation_failed";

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
    End(Result<(), Interruption>),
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
    /// How much of the prompt came from the prefix cache. Only the first token of a prompt's first choice says.
    pub cached_tokens: usize,
}

pub enum Interruption {
    Cut(Cut),
    Grammar(GrammarError),
    SlowReader,
    /// The actor vanished.
    Fault,
}

impl Interruption {
    /// If so, the answer would end the same way anywhere else.
    pub fn is_requests_fault(&self) -> bool {
        matches!(self, Self::Cut(Cut::Poison) | Self::Grammar(_) | Self::SlowReader)
    }
}

impl Generation {
    pub async fn next(&mut self) -> Output {
        let item = self.outputs.recv().await;
        self.take(item)
    }

    /// An item that is already there.
    pub fn next_ready(&mut self) -> Option<Output> {
        let item = self.outputs.try_recv().ok()?;
        Some(self.take(Some(item)))
    }

    fn take(&mut self, item: Option<(Instant, Output)>) -> Output {
        match item {
            None => Output::End(Err(Interruption::Fault)),
            Some((sent, Output::Piece(_))) if sent.elapsed() > MAX_LAG => Output::End(Err(Interruption::SlowReader)),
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
