//! The trial generation, which shows whether a model is fit to serve. Our own workers and other engines take the same.

use lastword_policy::route::{Fitness, Key};
use lastword_protocol::mix;
use serde::{Deserialize, Serialize};

use super::{
    flags::{Strictness, Trials},
    resume::weights::{Signature, TEXT, Weights},
};

pub const NEW_TOKENS: usize = 3;
/// What follows `TEXT`.
const SEQUEL: &str = "spoons and sings";
/// For the mean of the last quarter of `TEXT`, which repeats. Sound models have over -0.2, and one shuffled layer gives
/// under -3.
const LEAST_SENSE: f32 = -2.5;
/// Between a token's score as it was generated and as part of a prompt.
const MOST_DISAGREEMENT: f32 = 3.0;
pub const RUNS: usize = 3;
/// Some chat models make nothing of a text outside their template.
const ERRAND: (&str, &str) = ("Repeat these words exactly: seven purple lanterns", "purple lanterns");
const ERRAND_TOKENS: usize = 64;
/// A reasoning model may think first.
const ANSWER_TOKENS: usize = 1024;

/// It has many scripts, and the commonest special tokens.
pub const TOKENIZER_SAMPLE: &str = "Quiet otters, 1234567 naïve\n\n\t  fn main() {} Привет 你好 こんにちは 안녕 مرحبا 🦦 \
    <|im_start|><|im_end|><|eot_id|><|end|><start_of_turn>[INST]</s><think></think><tool_call></tool_call>";

/// A model under trial. It decodes greedily.
pub trait Candidate {
    /// Goes on from a text for `NEW_TOKENS`.
    async fn read(&self, text: &str) -> Result<Reading, Flaw>;

    /// All that it says to a user's message, reasoning included. With no chat template, it completes the text.
    async fn answer(&self, prompt: &str, most_tokens: usize) -> Result<String, Flaw>;
}

/// The log-probabilities are empty where an engine tells none.
#[derive(Default)]
pub struct Reading {
    /// Of each token of the prompt but the first.
    pub prompt: Vec<f32>,
    pub generated: Vec<f32>,
    pub text: String,
}

/// Why a trial was not passed.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Flaw {
    #[error("the engine is busy or away")]
    Inconclusive,
    #[error("the engine takes no such request")]
    Untriable,
    #[error("the engine answered its trial with {0}")]
    Error(String),
    /// As a full engine does too.
    #[error("the engine turned its trial away with {0}")]
    Unavailable(String),
    #[error("the model gave NaN in its trial")]
    NotANumber,
    #[error("the model gave garbage in its trial: it cannot repeat a sentence. If that is meant, give --trial lenient")]
    Garbage,
    #[error("the answer to --trial-prompt number {0} lacks the expected text")]
    WrongAnswer(usize),
}

#[derive(Default)]
pub struct Outcome {
    pub signature: Option<Signature>,
    pub flaw: Option<Flaw>,
}

/// What the trials have shown of a server. A pod of ours tells a gateway its own.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    #[serde(with = "by_name")]
    pub fitness: Fitness,
    /// Why it is not sound.
    pub cause: Option<String>,
    pub weights: Weights,
    /// A digest of how it splits a text.
    pub tokenizer: Option<Key>,
}

/// `passed` is the signature of its last trial, if it passed that.
pub async fn examine(candidate: &impl Candidate, trials: &Trials, passed: Option<Option<&Signature>>) -> Outcome {
    let mut signature = None;
    let flaw = check(candidate, trials, passed, &mut signature).await.err();
    Outcome { signature, flaw }
}

async fn check(
    candidate: &impl Candidate,
    trials: &Trials,
    passed: Option<Option<&Signature>>,
    signature: &mut Option<Signature>,
) -> Result<(), Flaw> {
    let first = read(candidate, TEXT).await?;
    let mut runs = vec![first.prompt.clone()];
    let known = passed.flatten().filter(|known| Signature::of(&runs).is_some_and(|now| now.agrees(known)));
    while known.is_none() && !first.prompt.is_empty() && runs.len() < RUNS {
        runs.push(read(candidate, TEXT).await?.prompt);
    }
    *signature = known.cloned().or_else(|| Signature::of(&runs));
    if trials.trial == Strictness::Full {
        let makes_sense = known.is_some() || makes_sense(&first) || runs_an_errand(candidate).await?;
        if !makes_sense || !decodes_as_it_prefills(candidate, &first).await? {
            return Err(Flaw::Garbage);
        }
    }
    for (number, (prompt, expected)) in (1..).zip(trials.prompts()).filter(|_| passed.is_none()) {
        // On a GPU, even a greedy answer can turn out otherwise.
        let is_right = async || Ok(contains(&candidate.answer(prompt, ANSWER_TOKENS).await?, expected));
        if !is_right().await? && !is_right().await? {
            return Err(Flaw::WrongAnswer(number));
        }
    }
    Ok(())
}

async fn read(candidate: &impl Candidate, text: &str) -> Result<Reading, Flaw> {
    let reading = candidate.read(text).await?;
    let has_nan = reading.prompt.iter().chain(&reading.generated).any(|score| score.is_nan());
    if has_nan { Err(Flaw::NotANumber) } else { Ok(reading) }
}

/// An engine that tells no log-probability at all may not be a language model, and gets the benefit of the doubt.
fn makes_sense(reading: &Reading) -> bool {
    match &reading.prompt[reading.prompt.len() * 3 / 4..] {
        [] => reading.generated.is_empty() || has_sequel(reading),
        repeated => repeated.iter().sum::<f32>() / repeated.len() as f32 >= LEAST_SENSE,
    }
}

fn has_sequel(reading: &Reading) -> bool {
    let text = reading.text.trim();
    !text.is_empty() && (SEQUEL.starts_with(text) || text.starts_with(SEQUEL))
}

async fn runs_an_errand(candidate: &impl Candidate) -> Result<bool, Flaw> {
    match candidate.answer(ERRAND.0, ERRAND_TOKENS).await {
        Err(Flaw::Untriable) => Ok(false),
        answer => Ok(contains(&answer?, ERRAND.1)),
    }
}

/// Decoding has kernels of its own, which the scores of a prompt say nothing of.
async fn decodes_as_it_prefills(candidate: &impl Candidate, first: &Reading) -> Result<bool, Flaw> {
    if first.prompt.is_empty() || has_sequel(first) {
        return Ok(true);
    }
    let again = read(candidate, &format!("{TEXT}{}", first.text)).await?.prompt;
    // The text may have been split into other tokens.
    let again = again.get(first.prompt.len()..).filter(|again| again.len() == first.generated.len());
    Ok(again.into_iter().flatten().zip(&first.generated).all(|(a, b)| (a - b).abs() <= MOST_DISAGREEMENT))
}

/// The cause of a doubt.
pub fn drift(first: &Signature, now: &Signature) -> String {
    format!("it computes otherwise than it did, by {:.2} nats a token", first.distance(now))
}

/// Of the ids of `TOKENIZER_SAMPLE`.
pub fn tokenizer_digest(ids: &[u32]) -> Key {
    // Of 53 bits, which any reader of JSON keeps.
    ids.iter().fold(0, |digest, &id| mix(digest ^ Key::from(id))) >> 11
}

fn contains(answer: &str, expected: &str) -> bool {
    answer.to_lowercase().contains(&expected.to_lowercase())
}

/// A name from a later release is no reason to doubt a pod.
mod by_name {
    use serde::{Deserializer, Serializer};

    use super::{Deserialize, Fitness};

    pub fn serialize<S: Serializer>(fitness: &Fitness, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(fitness.into_str())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(name: D) -> Result<Fitness, D::Error> {
        Ok(String::deserialize(name)?.parse().unwrap_or_default())
    }
}
