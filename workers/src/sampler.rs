//! Chooses a token from logits on the host. The CUDA kernel `sample` is its twin.
//!
//! The choice is the Gumbel-max trick: each token gets noise from a hash, and the best score wins. Unlike walking a
//! cumulative sum, a small change in the logits then changes the result only at a near tie.

use std::{borrow::Cow, f32::consts::LN_2};

use lastword_protocol::{Logprobs, Token, mix};

use crate::backend::Sampled;

/// Everything about one draw except the logits.
#[derive(Clone, Debug)]
pub struct Draw {
    pub noise: u64,
    pub temperature: f32,
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    pub penalties: Penalties,
    /// In the order of their tokens, and at most one for each.
    pub adjustments: Vec<Adjustment>,
    /// Where the previous step drew a token that penalties must count, and `adjustments` does not count yet.
    pub uncounted: Option<usize>,
    /// A bit for each token that may be chosen.
    pub allowed: Option<Vec<u32>>,
    pub logprobs: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
pub struct Penalties {
    pub repetition: f32,
    pub presence: f32,
    pub frequency: f32,
}

#[derive(Clone, Copy, Debug)]
pub struct Adjustment {
    pub token: Token,
    pub bias: f32,
    /// How often it was generated, which is 0 for a token of the prompt. With `None`, no penalty applies.
    pub count: Option<u32>,
}

/// Noise lies between -2.9 and 16.7, so a token further than this below the best can never win.
const NOISE_SPAN: f32 = 19.6;

impl Draw {
    pub fn greedy() -> Self {
        Self {
            noise: 0,
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            penalties: Penalties { repetition: 1.0, presence: 0.0, frequency: 0.0 },
            adjustments: Vec::new(),
            uncounted: None,
            allowed: None,
            logprobs: None,
        }
    }

    /// Chooses this token whatever the logits, so as to report its log-probability.
    pub fn scoring(token: Token, alternatives: usize) -> Self {
        let adjustments = vec![Adjustment { token, bias: 1e30, count: None }];
        Self { adjustments, logprobs: Some(alternatives), ..Self::greedy() }
    }

    /// The token's adjustment, added if it has none.
    pub fn adjustment(&mut self, token: Token) -> &mut Adjustment {
        let at = self.adjustments.partition_point(|adjustment| adjustment.token < token);
        if self.adjustments.get(at).is_none_or(|adjustment| adjustment.token != token) {
            self.adjustments.insert(at, Adjustment { token, bias: 0.0, count: None });
        }
        &mut self.adjustments[at]
    }

    /// This draw with its uncounted token counted, given the tokens that the previous step drew.
    pub fn after(&self, drawn: &[Token]) -> Cow<'_, Self> {
        let Some(at) = self.uncounted else { return Cow::Borrowed(self) };
        let mut counted = Self { uncounted: None, ..self.clone() };
        *counted.adjustment(drawn[at]).count.get_or_insert(0) += 1;
        Cow::Owned(counted)
    }

    /// The lowest score that is considered, where the best token's is 0.
    pub fn floor(&self) -> f32 {
        self.min_p.ln().max(-NOISE_SPAN)
    }

    /// Overwrites `logits`.
    pub fn sample(&self, logits: &mut [f32]) -> Sampled {
        let raw = self.logprobs.map(|count| (count, logits.to_vec()));
        self.adjust(logits);
        let token = self.choose(logits);
        Sampled { token, logprobs: raw.map(|(count, raw)| logprobs(&raw, token, count)) }
    }

    /// In vLLM's order: the bias, the repetition penalty, then the presence and frequency penalties.
    fn adjust(&self, logits: &mut [f32]) {
        let Penalties { repetition, presence, frequency } = self.penalties;
        for &Adjustment { token, bias, count } in &self.adjustments {
            let Some(logit) = logits.get_mut(token as usize) else { continue };
            *logit += bias;
            if let Some(count) = count {
                *logit = if *logit > 0.0 { *logit / repetition } else { *logit * repetition };
                *logit -= if count > 0 { presence } else { 0.0 } + frequency * count as f32;
            }
        }
        if let Some(allowed) = &self.allowed {
            for (token, logit) in logits.iter_mut().enumerate() {
                if allowed.get(token / 32).is_none_or(|bits| bits >> (token % 32) & 1 == 0) {
                    *logit = f32::NEG_INFINITY;
                }
            }
        }
    }

    fn choose(&self, logits: &[f32]) -> Token {
        let best = maximum(logits);
        let greedy = || logits.iter().position(|&logit| logit == best).unwrap_or(0) as Token;
        if self.temperature == 0.0 {
            return greedy();
        }
        let floor = self.floor();
        let scale = 1.0 / self.temperature;
        let scaled = (0..).zip(logits).map(|(token, logit)| (token, (logit - best) * scale));
        let mut kept: Vec<(Token, f32)> = scaled.filter(|&(_, score)| score >= floor).collect();
        if (1..kept.len()).contains(&(self.top_k as usize)) {
            let mut scores: Vec<f32> = kept.iter().map(|&(_, score)| score).collect();
            let kth = *scores.select_nth_unstable_by(self.top_k as usize - 1, |a, b| b.total_cmp(a)).1;
            kept.retain(|&(_, score)| score >= kth);
        }
        let mass = |kept: &[(Token, f32)]| kept.iter().map(|(_, score)| f64::from(score.exp())).sum::<f64>();
        let nucleus = (self.top_p < 1.0).then(|| f64::from(self.top_p) * mass(&kept));
        // A winner outside the nucleus rules out itself and all below it, so no sorting is needed.
        while let Some((token, score)) = self.winner(&kept) {
            let Some(nucleus) = nucleus else { return token };
            kept.retain(|&(_, other)| other > score);
            if kept.is_empty() || mass(&kept) < nucleus {
                return token;
            }
        }
        greedy()
    }

    fn winner(&self, kept: &[(Token, f32)]) -> Option<(Token, f32)> {
        let (mut winner, mut record) = (None, f32::NEG_INFINITY);
        for &(token, score) in kept {
            let bits = (mix(self.noise ^ u64::from(token)) >> 32) as u32;
            // The leading ones bound the noise, which spares two logarithms for nearly every token.
            if score + (bits.leading_ones() + 1) as f32 * LN_2 > record {
                let uniform = ((bits >> 9) as f32 + 0.5) / (1 << 23) as f32;
                let noisy = score - (-uniform.ln()).ln();
                if noisy > record {
                    (winner, record) = (Some((token, score)), noisy);
                }
            }
        }
        winner
    }
}

/// Sixteen running maxima, so that the compiler can vectorise it.
fn maximum(values: &[f32]) -> f32 {
    let greater = |a: f32, b: f32| if b > a { b } else { a };
    let (rows, rest) = values.as_chunks::<16>();
    let lanes = rows.iter().fold([f32::NEG_INFINITY; 16], |a, b| std::array::from_fn(|i| greater(a[i], b[i])));
    lanes.iter().chain(rest).copied().fold(f32::NEG_INFINITY, greater)
}

fn logprobs(logits: &[f32], chosen: Token, count: usize) -> Logprobs {
    let best = maximum(logits);
    let total = best + logits.iter().map(|logit| f64::from((logit - best).exp())).sum::<f64>().ln() as f32;
    let mut top: Vec<(Token, f32)> = Vec::with_capacity(count + 1);
    for (token, logprob) in (0..).zip(logits.iter().map(|logit| logit - total)) {
        if top.len() < count || top.last().is_some_and(|&(_, least)| logprob > least) {
            top.insert(top.partition_point(|&(_, other)| other >= logprob), (token, logprob));
            top.truncate(count);
        }
    }
    let chosen = logits[chosen as usize] - total;
    Logprobs { chosen, rank: 1 + logits.iter().filter(|&logit| logit - total > chosen).count() as u32, top }
}

#[cfg(test)]
mod tests;
