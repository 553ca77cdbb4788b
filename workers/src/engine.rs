//! A step is plan, run, apply.

use lastword_protocol::{SeqId, StepReport};

use crate::{
    backend::Backend,
    blocks::Blocks,
    scheduler::{Drawing, Scheduler},
    sequence::Seq,
};

pub struct Engine<B: Backend> {
    backend: B,
    scheduler: Scheduler,
    launched: Option<(Drawing, B::Pending)>,
}

impl<B: Backend> Engine<B> {
    pub fn new(backend: B, max_running: usize) -> Self {
        Self { scheduler: Scheduler::new(backend.capacity(), max_running), backend, launched: None }
    }

    pub fn add(&mut self, sequence: impl Into<Seq>) {
        self.scheduler.add(sequence.into());
    }

    pub fn cancel(&mut self, id: SeqId) {
        self.scheduler.cancel(id);
    }

    pub fn is_idle(&self) -> bool {
        self.launched.is_none() && self.scheduler.is_idle()
    }

    /// Launches a step and collects one: the same step, or on a device that runs ahead, the one before it.
    pub fn step(&mut self) -> StepReport {
        let mut due = self.launched.take();
        if self.scheduler.can_plan_ahead() {
            self.launched = self.scheduler.step(|chunks| self.backend.launch(chunks));
        }
        let capacity = self.backend.capacity();
        if !capacity.runs_ahead || capacity.guesses > 0 {
            due = self.launched.take();
        }
        if let Some((drawing, pending)) = due {
            self.scheduler.apply(drawing, self.backend.collect(pending));
        }
        self.scheduler.report()
    }

    /// The prefix cache, and the device that has its contents.
    pub(crate) fn cache(&mut self) -> (&mut Blocks, &mut B) {
        (&mut self.scheduler.blocks, &mut self.backend)
    }

    pub fn into_backend(mut self) -> B {
        if let Some((_, pending)) = self.launched.take() {
            self.backend.collect(pending);
        }
        self.backend
    }
}

#[cfg(test)]
mod tests;
