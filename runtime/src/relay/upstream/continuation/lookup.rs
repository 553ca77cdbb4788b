//! Gets the text of ids from a vLLM whose router passes on no ids in a prompt, as smg does not.
//!
//! A chat can ask for the log-probabilities of any tokens, and they come with their texts. That does not show a token
//! which holds a part of a character, so a completion is made to write each run of those.

use std::collections::{BTreeSet, HashMap};

use serde_json::{Value, json};

use super::{Continuation, text_in};
use crate::relay::upstream::remainder::Format;

/// vLLM's limit.
const IDS_IN_A_REQUEST: usize = 128;
/// Each costs a step.
const MOST_WRITTEN_TOKENS: usize = 4096;
const SEPARATOR: &str = "|~|";

/// What an answer's lookups have found so far.
#[derive(Default)]
pub struct Dictionary {
    /// `None` for one that is no whole text.
    tokens: HashMap<u32, Option<String>>,
    runs: HashMap<Vec<u32>, String>,
}

impl Dictionary {
    pub fn is_empty(&self) -> bool {
        self.tokens.is_empty()
    }

    /// Each whole token, and each run of others.
    fn pieces<'a>(&'a self, ids: &'a [u32]) -> impl Iterator<Item = &'a [u32]> {
        ids.chunk_by(|a, b| self.tokens[a].is_none() && self.tokens[b].is_none())
    }

    fn text_of(&self, piece: &[u32]) -> Option<&str> {
        self.tokens[&piece[0]].as_ref().or_else(|| self.runs.get(piece)).map(String::as_str)
    }
}

impl Continuation {
    pub(super) async fn look_up(&self, ids: &[u32]) -> Option<String> {
        let unknown: BTreeSet<_> = {
            let known = self.dictionary.lock();
            ids.iter().copied().filter(|id| !known.tokens.contains_key(id)).collect()
        };
        for ids in Vec::from_iter(unknown).chunks(IDS_IN_A_REQUEST) {
            let texts = self.texts_of_tokens(ids).await?;
            self.dictionary.lock().tokens.extend(texts);
        }
        let runs: BTreeSet<_> = {
            let known = self.dictionary.lock();
            known.pieces(ids).filter(|piece| known.text_of(piece).is_none()).map(Vec::from).collect()
        };
        if !runs.is_empty() {
            let texts = self.texts_of_runs(&runs).await?;
            self.dictionary.lock().runs.extend(runs.into_iter().zip(texts));
        }
        let known = self.dictionary.lock();
        known.pieces(ids).map(|piece| known.text_of(piece)).collect()
    }

    async fn texts_of_tokens(&self, ids: &[u32]) -> Option<Vec<(u32, Option<String>)>> {
        let body = json!({
            "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "logprobs": true, "top_logprobs": 0,
            "logprob_token_ids": ids, "return_token_ids": true, "return_tokens_as_token_ids": false,
        });
        let response: Value = serde_json::from_slice(&self.ask("/v1/chat/completions", body).await?).ok()?;
        let choice = &response["choices"][0];
        // The token that was drawn comes first, and only once.
        let drawn = u32::try_from(choice["token_ids"][0].as_u64()?).ok()?;
        let listed: Vec<_> = [drawn].into_iter().chain(ids.iter().copied().filter(|id| *id != drawn)).collect();
        let entries = choice["logprobs"]["content"][0]["top_logprobs"].as_array()?;
        let whole = |text: &&str| !text.is_empty() && !text.contains(char::REPLACEMENT_CHARACTER);
        let texts = entries.iter().map(|entry| entry["token"].as_str().filter(whole).map(String::from));
        (entries.len() == listed.len()).then(|| listed.into_iter().zip(texts).collect())
    }

    async fn texts_of_runs(&self, runs: &BTreeSet<Vec<u32>>) -> Option<Vec<String>> {
        let length: usize = runs.iter().map(|run| run.len() + SEPARATOR.len()).sum();
        (length <= MOST_WRITTEN_TOKENS).then_some(())?;
        let tokens = |run: &Vec<u32>| Format::sequence(run.iter().map(|&token| Format::Token { token }));
        let tag = Format::sequence(runs.iter().flat_map(|run| [tokens(run), Format::text(SEPARATOR)])).into_tag();
        // With a parser for reasoning, vLLM applies no grammar until that has ended.
        let body = json!({
            "prompt": "</think>", "max_tokens": length + 1, "skip_special_tokens": false,
            "structured_outputs": {"structural_tag": tag.to_string()},
        });
        let text = text_in(self.ask("/v1/completions", body).await, "/choices/0/text")?;
        let texts: Vec<_> = text.strip_suffix(SEPARATOR)?.split(SEPARATOR).map(String::from).collect();
        (texts.len() == runs.len()).then_some(texts)
    }
}
