//! Which weights a server has, with nothing declared: by its files, and by what it computes.
//!
//! Resume strings hold these, so neither their layout nor the text that is scored may change.

use serde::{Deserialize, Serialize};

use super::Digest;

/// No model expects the first sentence, so its scores follow the weights closely. Every model expects the second.
pub const TEXT: &str = "Quiet otters juggle seven purple lanterns beside the old harbour wall, while their grandmother \
    counts copper spoons and sings about winter. Quiet otters juggle seven purple lanterns beside the old harbour wall, \
    while their grandmother counts copper";
/// Any tokenizer makes at least so many tokens of the first sentence.
const SCORED: usize = 22;
const UNITS_PER_NAT: f32 = 256.0;
/// In nats. Rounding to bfloat16 moves the median token by about 0.05.
const TOLERANCE: f32 = 0.12;
const TIMES_ITS_NOISE: f32 = 1.5;
/// Where the weights should be the same, another kind of GPU or other kernels must not tell them apart.
const TIMES_FOR_KIN: f32 = 3.0;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Weights {
    pub files: Option<Digest>,
    pub signature: Option<Signature>,
}

/// The log-probabilities of the start of `TEXT`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Signature {
    surprises: Vec<u16>,
    /// By how much the median token differed from one run to the next.
    noise: u16,
}

/// The part of `TEXT` that a signature needs.
pub fn first_sentence() -> &'static str {
    TEXT.split_inclusive('.').next().unwrap_or(TEXT)
}

impl Weights {
    /// Of an answer that any of several could have begun. No others are the same.
    pub const UNKNOWABLE: Self = Self { files: Some([0; 12]), signature: None };

    /// What only one side knows tells nothing.
    pub fn matches(&self, other: &Self) -> bool {
        let signatures = self.signature.as_ref().zip(other.signature.as_ref());
        match self.files.zip(other.files) {
            // Files can be replaced between their loading and their fingerprint, so they do not have the last word.
            Some((ours, theirs)) => ours == theirs && signatures.is_none_or(|(ours, theirs)| ours.is_near(theirs)),
            None => signatures.is_none_or(|(ours, theirs)| ours.agrees(theirs)),
        }
    }
}

impl Signature {
    /// Each run has the log-probability of every token of the text but the first.
    pub fn of(runs: &[Vec<f32>]) -> Option<Self> {
        let runs: Vec<_> = runs.iter().map(|run| run.get(..SCORED)).collect::<Option<_>>()?;
        let mean = |at: usize| runs.iter().map(|run| run[at]).sum::<f32>() / runs.len() as f32;
        let changes = runs.windows(2).flat_map(|pair| pair[0].iter().zip(pair[1]).map(|(a, b)| (a - b).abs()));
        let units = |nats: f32| (nats * UNITS_PER_NAT).round() as u16;
        Some(Self { surprises: (0..SCORED).map(|at| units(-mean(at))).collect(), noise: units(median(changes)) })
    }

    /// For one run, which cannot show its own noise. In nats.
    pub fn with_noise(self, noise: f32) -> Self {
        Self { noise: (noise * UNITS_PER_NAT) as u16, ..self }
    }

    pub fn agrees(&self, other: &Self) -> bool {
        self.distance(other) <= self.tolerance(other)
    }

    pub fn is_near(&self, other: &Self) -> bool {
        self.distance(other) <= TIMES_FOR_KIN * self.tolerance(other)
    }

    /// In nats, of the median token. In a mixture of experts, rounding can change a few tokens by much.
    pub fn distance(&self, other: &Self) -> f32 {
        median(self.surprises.iter().zip(&other.surprises).map(|(a, b)| a.abs_diff(*b).into())) / UNITS_PER_NAT
    }

    fn tolerance(&self, other: &Self) -> f32 {
        TOLERANCE.max(TIMES_ITS_NOISE * f32::from(self.noise.max(other.noise)) / UNITS_PER_NAT)
    }
}

fn median(values: impl Iterator<Item = f32>) -> f32 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f32::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(0.0)
}

#[cfg(test)]
pub mod tests {
    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::*;

    /// Of a model whose scores all lie this far from the usual ones.
    pub fn shifted(nats: f32) -> Signature {
        Signature::of(&[vec![-5.0 - nats; SCORED]]).unwrap()
    }

    #[test]
    fn noise_never_tells_equal_weights_apart() {
        let mut random = StdRng::seed_from_u64(0);
        for spread in [0.05, 0.07, 0.3, 0.42] {
            // Twelve uniform draws add up to nearly a normal one.
            let mut score = |_| spread * ((0..12).map(|_| random.random::<f32>()).sum::<f32>() - 6.0) - 5.0;
            let mut sign = || Signature::of(&[(); 3].map(|()| (0..SCORED).map(&mut score).collect())).unwrap();
            assert!((0..2000).all(|_| sign().agrees(&sign())), "{spread}");
        }
    }

    #[test]
    fn files_decide_unless_the_scores_are_far_apart() {
        let weights =
            |files: Option<u8>, nats| Weights { files: files.map(|it| [it; 12]), signature: Some(shifted(nats)) };
        let first = weights(Some(1), 0.0);
        let others = [(Some(1), 0.2), (Some(1), 0.5), (Some(2), 0.0), (None, 0.1), (None, 0.2)];
        assert_eq!(others.map(|(files, nats)| first.matches(&weights(files, nats))), [true, false, false, true, false]);
        assert!(first.matches(&Weights::default()));
    }
}
