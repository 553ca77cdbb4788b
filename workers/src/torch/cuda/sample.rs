//! Sampling on the device, so that only tokens come back to the host.

use std::rc::Rc;

use lastword_protocol::{Logprobs, Token};
use lastword_worker::{backend::Sampled, sampler::Draw};
use tch::{Kind, Tensor};

use super::{Gpu, address};

/// The size of `Draw` in `sample.cu`.
const DRAW_WORDS: usize = 13;
/// The kernel reads it as -1.
const NONE: u32 = u32::MAX;

pub struct Sampler<G> {
    gpu: Rc<G>,
    vocab: usize,
    /// The latest step's tokens, where the next step can read them.
    pub drawn: Tensor,
}

/// Results on their way to the host.
pub struct Drawing<G: Gpu> {
    tokens: Tensor,
    /// For each draw, how many alternatives it asked for.
    asked: Vec<Option<usize>>,
    /// For the draws that asked: the chosen token's log-probability, how many are greater, the best ones, and their
    /// tokens.
    logprobs: Option<[Tensor; 4]>,
    fence: G::Fence,
}

impl<G: Gpu> Sampler<G> {
    pub fn new(gpu: Rc<G>, vocab: usize) -> Self {
        Self { drawn: Tensor::zeros([0], (Kind::Int, G::DEVICE)), gpu, vocab }
    }

    /// Overwrites `logits`, which is float32 with a row for each draw.
    pub fn launch(&mut self, logits: &Tensor, draws: &[&Draw]) -> Drawing<G> {
        assert!(logits.kind() == Kind::Float && logits.numel() == draws.len() * self.vocab);
        // A new buffer, because one row's block may write its token before another's has read the previous step's.
        let tokens = Tensor::empty([draws.len() as i64], (Kind::Int, G::DEVICE));
        let asked: Vec<_> = draws.iter().map(|draw| draw.logprobs).collect();
        let raw = asked.iter().flatten().max().map(|&most| {
            let rows: Vec<i32> = (0..).zip(&asked).filter_map(|(row, asked)| asked.map(|_| row)).collect();
            let rows = self.gpu.upload(&rows);
            (logits.index_select(0, &rows).log_softmax(1, Kind::Float), rows, most.clamp(1, self.vocab))
        });
        if !draws.is_empty() {
            let words = self.gpu.upload(&self.pack(draws));
            let threads = (self.vocab / 8).next_multiple_of(32).clamp(32, 1024);
            let arguments = [&tokens, logits, &words, &self.drawn].map(address);
            // SAFETY: the sizes were checked above, and `pack` keeps every token and index within its buffer.
            unsafe { self.gpu.launch("sample", [draws.len(), 1, 1], threads, &arguments) };
        }
        let logprobs = raw.map(|(raw, rows, most)| {
            let chosen = raw.gather(1, &tokens.index_select(0, &rows).to_kind(Kind::Int64).unsqueeze(1), false);
            let (best, best_tokens) = raw.topk(most as i64, 1, true, true);
            let greater = raw.gt_tensor(&chosen).sum_dim_intlist(1, true, Kind::Int);
            [chosen, greater, best, best_tokens].map(|tensor| self.gpu.download(&tensor))
        });
        self.drawn = tokens;
        Drawing { tokens: self.gpu.download(&self.drawn), asked, logprobs, fence: self.gpu.fence() }
    }

    pub fn collect(&self, Drawing { tokens, asked, logprobs, fence }: Drawing<G>) -> Vec<Sampled> {
        self.gpu.wait(fence);
        if asked.is_empty() {
            return Vec::new();
        }
        let mut rows = logprobs.iter().flat_map(|tensors| (0..).map(move |row| tensors.each_ref().map(|t| t.get(row))));
        let mut next_logprobs = |count: usize| {
            let [chosen, greater, best, tokens] = rows.next()?;
            let tokens = Vec::<i64>::try_from(tokens).ok()?.into_iter().map(|token| token as Token);
            let top = tokens.zip(Vec::<f32>::try_from(best).ok()?).take(count).collect();
            Some(Logprobs { chosen: chosen.double_value(&[0]) as f32, rank: 1 + greater.int64_value(&[0]) as u32, top })
        };
        let tokens = Vec::<i32>::try_from(tokens).expect("a vector of integers");
        let sampled = |(token, asked): (i32, Option<usize>)| Sampled {
            token: token as Token,
            logprobs: asked.and_then(&mut next_logprobs),
        };
        tokens.into_iter().zip(asked).map(sampled).collect()
    }

    fn pack(&self, draws: &[&Draw]) -> Vec<i32> {
        let mut words = vec![0_u32; draws.len() * DRAW_WORDS];
        for (row, draw) in draws.iter().enumerate() {
            assert!(draw.uncounted.is_none_or(|at| at < self.drawn.numel()));
            let adjustments = words.len();
            for change in draw.adjustments.iter().filter(|change| (change.token as usize) < self.vocab) {
                words.extend([change.token, change.bias.to_bits(), change.count.unwrap_or(NONE)]);
            }
            let (adjusted, mut allowed) = ((words.len() - adjustments) / 3, 0);
            if let Some(bits) = &draw.allowed {
                allowed = words.len();
                words.extend(bits.iter().chain(std::iter::repeat(&0)).take(self.vocab.div_ceil(32)));
            }
            words[row * DRAW_WORDS..][..DRAW_WORDS].copy_from_slice(&[
                draw.noise as u32,
                (draw.noise >> 32) as u32,
                draw.temperature.to_bits(),
                draw.top_p.to_bits(),
                draw.floor().to_bits(),
                draw.penalties.repetition.to_bits(),
                draw.penalties.presence.to_bits(),
                draw.penalties.frequency.to_bits(),
                draw.top_k.min(self.vocab as u32),
                adjustments as u32,
                adjusted as u32,
                draw.uncounted.map_or(NONE, |at| at as u32),
                allowed as u32,
            ]);
        }
        words.into_iter().map(u32::cast_signed).collect()
    }
}
