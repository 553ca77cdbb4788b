//! Brings a writer to where a resume string left it.

use lastword_protocol::Logprobs;

use super::{ChoiceBody, Writer};
use crate::{base::resume::Trail, native::actors::generation::Piece};

impl Writer {
    /// Takes in the scores that stand before a choice's first token in a resume string. Returns whether they are enough.
    pub fn recall_scores(&mut self, choice: usize, mut scores: Vec<Logprobs>) -> bool {
        let draft = &mut self.drafts[choice];
        let are_kept = !self.form.streamed && draft.rules.sampling.prompt_logprobs.is_some();
        let wanted = if are_kept { draft.rules.prompt.len() - 1 } else { 0 };
        // A string that was cut among them has some twice.
        draft.prompt_scores = scores.split_off(scores.len().saturating_sub(wanted));
        draft.prompt_scores.len() == wanted
    }

    /// Takes in a token of a resume string. `resume` must follow the last.
    pub fn recall(&mut self, mut piece: Piece, delivered: usize) {
        let draft = &mut self.drafts[piece.choice];
        if self.form.streamed {
            draft.owed += &std::mem::take(&mut piece.text);
            (draft.ahead, draft.recalled) = (draft.ahead.saturating_add(delivered), true);
        }
        self.add(piece);
    }

    pub fn recall_calls_given(&mut self, choice: usize) {
        self.drafts[choice].calls_given = true;
    }

    /// Passes over what the client already has.
    pub fn resume(&mut self, trail: Trail) {
        self.trail = trail;
        for index in 0..self.drafts.len() {
            let draft = &mut self.drafts[index];
            let had: String = draft.owed.drain(..draft.owed.ceil_char_boundary(draft.ahead)).collect();
            draft.ahead = draft.ahead.saturating_sub(had.len());
            draft.splitter.push(&had, &mut draft.parts);
            // A release that gives calls only whole has given nothing of an unfinished choice's.
            let lacks_calls = !draft.calls_given && draft.finish.is_none();
            let owed_calls = if lacks_calls { std::mem::take(&mut draft.parts.calls) } else { Vec::new() };
            if draft.recalled && (draft.is_due() || draft.rules.sampling.logprobs.is_some()) {
                self.take(index, ChoiceBody::Delta);
            }
            self.drafts[index].parts.calls = owed_calls;
        }
    }
}
