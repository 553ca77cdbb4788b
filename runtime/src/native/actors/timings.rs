//! Measures one request as it runs.

use std::{sync::Arc, time::Instant};

use lastword_policy::pod::{Move, Outcome, WorkerId};

use crate::{
    base::telemetry::{Metrics, Place, Record, TokenCounts},
    native::text::Answer,
};

pub struct Timings {
    metrics: Arc<Metrics>,
    pub record: Record,
    arrived: Instant,
    first_placed: Option<Instant>,
    choices: Vec<Option<TokenTimes>>,
    moved_at: Option<Instant>,
    cached_tokens: u64,
}

/// Of the tokens made here. A resumed answer has more.
#[derive(Clone, Copy)]
struct TokenTimes {
    first: Instant,
    last: Instant,
    gaps: u32,
}

impl Timings {
    pub fn new(metrics: Arc<Metrics>, record: Record, arrived: Instant, choices: usize) -> Self {
        let choices = vec![None; choices];
        Self { metrics, record, arrived, first_placed: None, choices, moved_at: None, cached_tokens: 0 }
    }

    pub fn placed(&mut self, worker: WorkerId) {
        self.record.runs_on(Some(Place::Worker(worker)));
        if self.first_placed.is_none() {
            self.first_placed = Some(Instant::now());
            self.metrics.serving.queue_time.observe(self.arrived.elapsed().as_secs_f64());
        }
    }

    pub fn moved(&mut self, why: Move) {
        self.moved_at.get_or_insert_with(Instant::now);
        self.record.moved(why.into_str());
        self.record.runs_on(None);
    }

    /// Returns whether it is the choice's first.
    pub fn token(&mut self, choice: usize, prompt_len: usize) -> bool {
        let (now, serving) = (Instant::now(), &self.metrics.serving);
        serving.generation_tokens.inc();
        self.record.generated(1);
        if let Some(moved_at) = self.moved_at.take() {
            self.metrics.move_pause.observe((now - moved_at).as_secs_f64());
        }
        let Some(progress) = &mut self.choices[choice] else {
            self.choices[choice] = Some(TokenTimes { first: now, last: now, gaps: 0 });
            serving.first_token.observe((now - self.arrived).as_secs_f64());
            serving.prompt_tokens.inc_by(prompt_len as u64);
            return true;
        };
        serving.token_gap.observe((now - progress.last).as_secs_f64());
        (progress.last, progress.gaps) = (now, progress.gaps + 1);
        false
    }

    pub fn found_cached(&mut self, tokens: usize) {
        self.cached_tokens += tokens as u64;
        self.record.tokens(TokenCounts { cached: Some(self.cached_tokens), ..TokenCounts::default() });
    }

    pub fn ended(&self, outcome: Outcome, answers: &[Answer]) {
        if outcome != Outcome::Completed {
            return;
        }
        let serving = &self.metrics.serving;
        serving.latency.observe(self.arrived.elapsed().as_secs_f64());
        serving.longest_answer.observe(answers.iter().map(|it| it.tokens().len()).max().unwrap_or(0) as f64);
        for (answer, finish) in answers.iter().filter_map(|answer| Some((answer, answer.finish()?))) {
            serving.successes.with_label_values(&[finish.name()]).inc();
            serving.prompt_length.observe(answer.prompt().len() as f64);
            serving.answer_length.observe(answer.tokens().len() as f64);
        }
        for (TokenTimes { first, last, gaps }, placed) in self.choices.iter().filter_map(|it| it.zip(self.first_placed))
        {
            serving.prefill_time.observe((first - placed).as_secs_f64());
            serving.decode_time.observe((last - first).as_secs_f64());
            serving.inference_time.observe((last - placed).as_secs_f64());
            serving.time_per_token.observe(((last - first) / gaps.max(1)).as_secs_f64());
        }
    }
}
