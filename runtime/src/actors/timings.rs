//! Measures one request as it runs.

use std::{sync::Arc, time::Instant};

use tracing::Span;

use crate::{
    pod::{Move, Outcome},
    telemetry::Metrics,
    text::Answer,
};

pub struct Timings {
    metrics: Arc<Metrics>,
    arrived: Instant,
    was_placed: bool,
    /// For each choice.
    last_token: Vec<Option<Instant>>,
    moved_at: Option<Instant>,
    moves: i64,
}

impl Timings {
    pub fn new(metrics: Arc<Metrics>, arrived: Instant, choices: usize) -> Self {
        Self { metrics, arrived, was_placed: false, last_token: vec![None; choices], moved_at: None, moves: 0 }
    }

    pub fn placed(&mut self) {
        if !self.was_placed {
            self.was_placed = true;
            self.metrics.serving.queue_time.observe(self.arrived.elapsed().as_secs_f64());
        }
    }

    pub fn moved(&mut self, why: Move) {
        self.moves += 1;
        self.moved_at.get_or_insert_with(Instant::now);
        self.metrics.moves.with_label_values(&[why.name()]).inc();
    }

    pub fn token(&mut self, choice: usize, prompt_len: usize) {
        let (now, serving) = (Instant::now(), &self.metrics.serving);
        serving.generation_tokens.inc();
        if let Some(last) = self.last_token[choice].replace(now) {
            serving.token_gap.observe((now - last).as_secs_f64());
        } else {
            serving.first_token.observe((now - self.arrived).as_secs_f64());
            serving.prompt_tokens.inc_by(prompt_len as u64);
        }
        if let Some(moved_at) = self.moved_at.take() {
            self.metrics.move_pause.observe((now - moved_at).as_secs_f64());
        }
    }

    pub fn ended(&self, outcome: Outcome, answers: &[Answer], span: &Span) {
        span.record("lastword.moves", self.moves);
        span.record("gen_ai.usage.output_tokens", answers.iter().map(|it| it.tokens().len() as i64).sum::<i64>());
        if outcome != Outcome::Completed {
            return;
        }
        let serving = &self.metrics.serving;
        serving.latency.observe(self.arrived.elapsed().as_secs_f64());
        for (answer, finish) in answers.iter().filter_map(|answer| Some((answer, answer.finish()?))) {
            serving.successes.with_label_values(&[finish.name()]).inc();
            serving.prompt_length.observe(answer.prompt().len() as f64);
            serving.answer_length.observe(answer.tokens().len() as f64);
        }
    }
}
