//! The bytes of each token, and their decoding as they arrive.

use lastword_protocol::Token;

/// What llguidance puts before the name of a special token. No UTF-8 text holds it.
const SPECIAL: u8 = 0xFF;

pub struct Vocabulary {
    marked: Vec<Vec<u8>>,
    /// SentencePiece gives the first word a leading space, which its decoder takes off again.
    pub strips_first_space: bool,
}

impl Vocabulary {
    pub fn from_tokenizer(json: &serde_json::Value) -> anyhow::Result<Self> {
        let decoders = json["decoder"]["decoders"].as_array();
        let strips_first_space = decoders.is_some_and(|all| all.iter().any(|decoder| decoder["type"] == "Strip"));
        Ok(Self { marked: llguidance::token_bytes_from_tokenizer_json(json)?, strips_first_space })
    }

    #[cfg(test)]
    pub fn of(pieces: &[&[u8]]) -> Self {
        Self { marked: pieces.iter().map(|piece| piece.to_vec()).collect(), strips_first_space: false }
    }

    /// One for each of the model's logits, as llguidance takes them.
    pub fn marked(&self, logits: usize) -> Vec<Vec<u8>> {
        self.marked.iter().cloned().chain(std::iter::repeat(Vec::new())).take(logits).collect()
    }

    /// Empty for an id that only pads the model's table.
    pub fn bytes(&self, token: Token) -> &[u8] {
        let marked = self.marked.get(token as usize).map_or(&[][..], Vec::as_slice);
        if self.is_special(token) { &marked[1..] } else { marked }
    }

    pub fn is_special(&self, token: Token) -> bool {
        matches!(self.marked.get(token as usize).map(Vec::as_slice), Some([SPECIAL, _, ..]))
    }
}

/// Gives what `String::from_utf8_lossy` gives for all the bytes together, holding back three at most.
#[derive(Default)]
pub struct Utf8 {
    pending: Vec<u8>,
}

impl Utf8 {
    pub fn push(&mut self, bytes: &[u8]) -> String {
        self.pending.extend(bytes);
        let tail = self.pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let incomplete = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let ready = self.pending.len() - if incomplete { tail.len() } else { 0 };
        String::from_utf8_lossy(self.pending.drain(..ready).as_slice()).into_owned()
    }

    /// Whether these bytes leave a character unfinished for good, so that a replacement stands before them.
    pub fn is_broken_by(&self, bytes: &[u8]) -> bool {
        !self.pending.is_empty() && bytes.first().is_some_and(|byte| byte & 0xC0 != 0x80)
    }

    pub fn is_whole(&self) -> bool {
        self.pending.is_empty()
    }

    pub fn flush(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.pending)).into_owned()
    }
}
