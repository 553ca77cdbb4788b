//! The flags of the trial generation, which `serve`, `wrap` and `gateway` share.

use std::time::Duration;

use clap::{Args, ValueEnum};

use super::values::at_least;

#[derive(Args, Clone)]
pub struct Trials {
    /// What fails a trial generation: an error, NaN or garbage. lenient allows garbage, as from random weights
    #[arg(long, value_enum, default_value_t = Strictness::Full)]
    pub trial: Strictness,
    /// How often a model that has had requests is tried again
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = at_least(Duration::from_millis(100)))]
    pub trial_every: Duration,
    /// A prompt for the first trial, and text that its answer must contain. Repeat the flag, or give one on each line
    #[arg(long, value_name = "'PROMPT => TEXT'", value_delimiter = '\n', value_parser = prompt)]
    trial_prompt: Vec<Option<(String, String)>>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Strictness {
    Full,
    Lenient,
    Off,
}

impl Trials {
    /// Each with the text that is expected.
    pub fn prompts(&self) -> impl Iterator<Item = &(String, String)> {
        self.trial_prompt.iter().flatten()
    }

    /// For weights that are random because the operator asked for that.
    pub fn allowing_garbage_if(mut self, is_random: bool) -> Self {
        if is_random && self.trial == Strictness::Full {
            self.trial = Strictness::Lenient;
        }
        self
    }
}

/// `None` for a blank line.
fn prompt(text: &str) -> Result<Option<(String, String)>, &'static str> {
    match text.rsplit_once("=>").map(|(prompt, expected)| (prompt.trim(), expected.trim())) {
        _ if text.trim().is_empty() => Ok(None),
        Some((prompt, expected)) if !prompt.is_empty() && !expected.is_empty() => {
            Ok(Some((prompt.into(), expected.into())))
        }
        _ => Err("expected a prompt, then =>, then text that its answer contains, such as 'What is 2 + 2? => 4'"),
    }
}
