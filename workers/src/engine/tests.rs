//! The scheduler, block pool and sampler together, on the stand-in model. Its state lives in the paged cache, so a
//! wrong block table gives wrong tokens.

use std::{collections::BTreeMap, time::Duration};

use lastword_protocol::{Release, Sampling, Sequence, Token, sim};
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use super::*;
use crate::{
    backend::{Capacity, Chunk, logit_rows},
    sim::Sim,
};

const ROOMY: Capacity =
    Capacity { blocks: 1000, idle_blocks: 0, prefill_tokens: 1000, row_tile: 1, runs_ahead: false, guesses: 0 };

fn engine(capacity: Capacity, max_running: usize) -> Engine<Sim> {
    Engine::new(Sim::new("test", Duration::ZERO, capacity), max_running)
}

fn sequence(lease: u64, prompt: Vec<Token>, sampling: Sampling) -> Sequence {
    Sequence {
        id: SeqId { lease, choice: 0 },
        prompt_len: prompt.len(),
        tokens: prompt,
        sampling,
        salt: 0,
        owner: 0,
        warm_up: false,
    }
}

/// Steps until idle, which also checks that no block has leaked.
fn finish(engine: &mut Engine<Sim>) -> (BTreeMap<u64, Vec<Token>>, Vec<StepReport>) {
    let (mut answers, mut reports) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    while !engine.is_idle() {
        assert!(reports.len() < 100_000, "no progress");
        let report = engine.step();
        report.emitted.iter().for_each(|emitted| answers.entry(emitted.id.lease).or_default().push(emitted.token));
        reports.push(report);
    }
    (answers, reports)
}

fn alone(sequence: &Sequence) -> Vec<Token> {
    let mut engine = engine(ROOMY, 1);
    engine.add(sequence.clone());
    finish(&mut engine).0.remove(&sequence.id.lease).unwrap()
}

fn sampling() -> impl Strategy<Value = Sampling> {
    (any::<u64>(), 1..40usize, 0..10usize, any::<[bool; 4]>()).prop_map(|(seed, max_tokens, min_tokens, on)| Sampling {
        seed,
        temperature: if on[0] { 1.0 } else { 0.0 },
        top_p: 0.9,
        frequency_penalty: if on[1] { 0.7 } else { 0.0 },
        repetition_penalty: if on[2] { 1.3 } else { 1.0 },
        // With so few words, the text repeats itself and guesses are often right.
        logit_bias: if on[3] { vec![(260, 9.0), (261, 6.5)] } else { Vec::new() },
        logprobs: Some(2),
        min_tokens,
        end_tokens: vec![sim::FIRST_WORD, sim::FIRST_WORD + 1],
        ..Sampling::greedy(max_tokens)
    })
}

/// Prompts that often share a prefix of several blocks.
fn prompt() -> impl Strategy<Value = Vec<Token>> {
    (0..50u32, vec(250..270u32, 1..20)).prop_map(|(shared, own)| (0..shared).chain(own).collect())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn answers_do_not_depend_on_batching_chunking_preemption_guesses_or_the_prefix_cache(
        requests in vec((prompt(), sampling()), 1..12),
        (blocks, idle_blocks, prefill_tokens, runs_ahead) in (7..30usize, 0..20usize, 1..40usize, any::<bool>()),
        (max_running, row_tile, guesses) in (1..8usize, 1..10usize, prop_oneof![Just(0), 1..20usize]),
    ) {
        let capacity = Capacity { blocks, idle_blocks, prefill_tokens, row_tile, runs_ahead, guesses };
        let mut engine = engine(capacity, max_running);
        let sequences: Vec<_> = (0..).zip(requests).map(|(id, (prompt, how))| sequence(id, prompt, how)).collect();
        sequences.iter().for_each(|sequence| engine.add(sequence.clone()));
        let (answers, _) = finish(&mut engine);
        for sequence in &sequences {
            prop_assert_eq!(&answers[&sequence.id.lease], &alone(sequence));
        }
    }

    #[test]
    fn a_prompt_is_scored_once_and_rightly_however_it_is_scheduled(
        prompts in vec(prompt(), 1..8),
        (blocks, idle_blocks, prefill_tokens, runs_ahead) in (7..30usize, 0..20usize, 1..200usize, any::<bool>()),
    ) {
        let mut engine = engine(Capacity { blocks, idle_blocks, prefill_tokens, runs_ahead, ..ROOMY }, 8);
        let scoring = Sampling { prompt_logprobs: Some(1), repetition_penalty: 1.3, ..Sampling::greedy(20) };
        let sequences: Vec<_> = (0..).zip(prompts).map(|(id, prompt)| sequence(id, prompt, scoring.clone())).collect();
        sequences.iter().for_each(|sequence| engine.add(sequence.clone()));
        let (answers, reports) = finish(&mut engine);
        prop_assert!(reports.iter().all(|report| report.scored.len() + report.emitted.len() <= logit_rows(8)));
        for sequence in &sequences {
            prop_assert_eq!(&answers[&sequence.id.lease], &alone(sequence));
            let scored = reports.iter().flat_map(|report| &report.scored).filter(|(id, _)| *id == sequence.id);
            prop_assert_eq!(scored.clone().count(), sequence.tokens.len() - 1);
            let (mut state, mut logits) = (sim::start("test"), [0.0; sim::VOCAB]);
            for (pair, (_, score)) in sequence.tokens.windows(2).zip(scored) {
                state = sim::advance(state, pair[0]);
                sim::logits(state, &mut logits);
                let (own, total) = (logits[pair[1] as usize], logits.iter().map(|it| it.exp()).sum::<f32>().ln());
                prop_assert!((score.chosen - (own - total)).abs() < 1e-4);
                prop_assert_eq!(score.rank as usize, 1 + logits.iter().filter(|&&other| other > own).count());
            }
        }
    }

    #[test]
    fn a_sequence_moved_at_any_token_goes_on_as_it_would_have(prompt in prompt(), sampling in sampling()) {
        let whole = sequence(0, prompt, sampling);
        let answer = alone(&whole);
        for cut in 1..answer.len() {
            let mut moved = whole.clone();
            moved.tokens.extend(&answer[..cut]);
            prop_assert_eq!(alone(&moved), &answer[cut..]);
        }
    }
}

#[test]
fn a_text_that_repeats_takes_few_steps_and_one_that_does_not_gets_few_guesses() {
    let run = |sampling: Sampling, streams| {
        let mut engine = engine(Capacity { guesses: 7, ..ROOMY }, 64);
        (0..streams).for_each(|lease| engine.add(sequence(lease, vec![1], sampling.clone())));
        let reports = finish(&mut engine).1;
        (reports.len(), reports.iter().map(|report| report.guesses.tokens).sum::<u64>())
    };
    let repeating = Sampling { logit_bias: vec![(260, 100.0)], ..Sampling::greedy(200) };
    assert!(run(repeating.clone(), 1).0 < 40);
    assert!(run(Sampling::greedy(200), 1).1 < 20);
    // A full batch gets none, however good they would be.
    assert_eq!(run(repeating, 32), (200, 0));
}

#[test]
fn a_long_prompt_does_not_stall_decoding() {
    let mut engine = engine(Capacity { prefill_tokens: 10, ..ROOMY }, 8);
    engine.add(sequence(0, vec![1], Sampling::greedy(100)));
    engine.step();
    engine.add(sequence(1, vec![2; 200], Sampling::greedy(1)));
    for step in 1..=20 {
        let emitted: Vec<_> = engine.step().emitted.iter().map(|emitted| emitted.id.lease).collect();
        assert_eq!(emitted, if step < 20 { vec![0] } else { vec![0, 1] });
    }
}

#[test]
fn a_begun_answer_goes_before_prompts_and_warm_ups_that_came_earlier() {
    let mut engine = engine(Capacity { prefill_tokens: 10, ..ROOMY }, 8);
    let begun = |lease, length| Sequence { prompt_len: 1, ..sequence(lease, vec![3; length], Sampling::greedy(999)) };
    engine.add(sequence(0, vec![1; 200], Sampling::greedy(1)));
    engine.add(Sequence { warm_up: true, ..begun(1, 200) });
    engine.step();
    engine.add(begun(2, 20));
    let emitted: Vec<_> = (0..2).flat_map(|_| engine.step().emitted).map(|emitted| emitted.id.lease).collect();
    assert_eq!(emitted, [2]);
}

#[test]
fn a_full_step_is_a_whole_number_of_tiles() {
    let mut scheduler = Scheduler::new(Capacity { prefill_tokens: 32, row_tile: 8, ..ROOMY }, 8);
    (0..3).for_each(|lease| scheduler.add(sequence(lease, vec![1], Sampling::greedy(9)).into()));
    scheduler.step(|_| ());
    scheduler.add(sequence(3, vec![2; 200], Sampling::greedy(1)).into());
    let (_, rows) = scheduler.step(|chunks| chunks.iter().map(Chunk::token_count).collect::<Vec<_>>()).unwrap();
    assert_eq!(rows, [1, 1, 1, 29]);
}

#[test]
fn a_penalty_does_not_stop_the_batch_from_running_ahead() {
    let mut engine = engine(Capacity { runs_ahead: true, ..ROOMY }, 2);
    let penalised = Sampling { repetition_penalty: 1.1, presence_penalty: 0.5, ..Sampling::greedy(30) };
    engine.add(sequence(0, vec![1], penalised));
    engine.add(sequence(1, vec![2], Sampling::greedy(30)));
    assert!(engine.step().emitted.is_empty());
    for _ in 0..29 {
        assert_eq!(engine.step().emitted.len(), 2);
        assert!(engine.launched.is_some(), "the device was left with nothing to do");
    }
}

#[test]
fn a_full_cache_preempts_and_everything_still_finishes() {
    let mut engine = engine(Capacity { blocks: 8, ..ROOMY }, 8);
    (0..3).for_each(|lease| engine.add(sequence(lease, vec![lease as Token; 4], Sampling::greedy(100))));
    let (answers, reports) = finish(&mut engine);
    assert!(reports.iter().any(|report| report.preemptions > 0));
    assert!(answers.values().all(|answer| answer.len() == 100));
}

#[test]
fn cancelling_frees_blocks_at_once() {
    let mut engine = engine(Capacity { runs_ahead: true, ..ROOMY }, 1);
    (0..2).for_each(|lease| engine.add(sequence(lease, vec![1; 40], Sampling::greedy(100))));
    assert!(engine.step().gauges.kv_usage > 0.0);
    (0..2).for_each(|lease| engine.cancel(SeqId { lease, choice: 0 }));
    assert_eq!(engine.step(), StepReport::default());
    assert!(engine.is_idle());
}

#[test]
fn a_release_counts_what_it_freed_and_what_is_still_held() {
    let [first, second] = [40, 10].map(|length| {
        let mut engine = engine(ROOMY, 1);
        engine.add(sequence(0, vec![1; length], Sampling::greedy(1)));
        finish(&mut engine);
        engine.into_backend()
    });
    assert_eq!(first.release(), Release { bytes_freed: 3 * 128, bytes_held: 128 });
    assert_eq!(second.release(), Release { bytes_freed: 128, bytes_held: 0 });
}

#[test]
fn an_earlier_turn_is_not_computed_again() {
    let mut engine = engine(Capacity { idle_blocks: 100, ..ROOMY }, 1);
    engine.add(sequence(0, (0..40).collect(), Sampling::greedy(30)));
    let answer = finish(&mut engine).0.remove(&0).unwrap();
    engine.add(sequence(1, (0..40).chain(answer).chain([7]).collect(), Sampling::greedy(1)));
    let report = engine.step();
    assert_eq!((report.prefix_queries, report.prefix_hits), (71, 64));
}

#[test]
fn the_drills_idea_of_the_right_text_is_the_engines() {
    let answer = alone(&sequence(0, vec![5, 6], Sampling::greedy(50)));
    let words = answer.iter().map(|token| format!(" {}", sim::WORDS[(token - sim::FIRST_WORD) as usize]));
    assert_eq!(words.collect::<String>(), sim::greedy_text("test", &[5, 6], 50));
}
