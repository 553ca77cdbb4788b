use super::*;

const PROBABILITIES: [f32; 5] = [0.15, 0.4, 0.05, 0.3, 0.1];

fn assert_frequencies(draw: Draw, weights: [f32; 5]) {
    const DRAWS: u64 = 40_000;
    let mut counts = [0.0; 5];
    for seed in 0..DRAWS {
        let draw = Draw { noise: mix(seed), ..draw.clone() };
        counts[draw.sample(&mut PROBABILITIES.map(f32::ln)).token as usize] += 1.0 / DRAWS as f32;
    }
    let total: f32 = weights.iter().sum();
    for (seen, weight) in counts.iter().zip(weights) {
        let close = if weight == 0.0 { *seen == 0.0 } else { (seen - weight / total).abs() < 0.01 };
        assert!(close, "drew {counts:?} for weights {weights:?}");
    }
}

fn warm() -> Draw {
    Draw { temperature: 1.0, ..Draw::greedy() }
}

#[test]
fn tokens_are_drawn_in_proportion() {
    assert_frequencies(warm(), PROBABILITIES);
    assert_frequencies(Draw { temperature: 0.5, ..warm() }, PROBABILITIES.map(|p| p * p));
    assert_frequencies(Draw::greedy(), [0.0, 1.0, 0.0, 0.0, 0.0]);
}

#[test]
fn filters_keep_the_tokens_that_a_sort_would() {
    assert_frequencies(Draw { top_k: 2, ..warm() }, [0.0, 0.4, 0.0, 0.3, 0.0]);
    assert_frequencies(Draw { top_p: 0.75, ..warm() }, [0.15, 0.4, 0.0, 0.3, 0.0]);
    assert_frequencies(Draw { top_p: 1e-9, ..warm() }, [0.0, 1.0, 0.0, 0.0, 0.0]);
    assert_frequencies(Draw { min_p: 0.2, ..warm() }, [0.15, 0.4, 0.0, 0.3, 0.1]);
    // top_p counts within what top_k kept: 0.7 of 0.85 is past 0.75.
    assert_frequencies(Draw { top_k: 3, top_p: 0.75, ..warm() }, [0.0, 0.4, 0.0, 0.3, 0.0]);
    assert_frequencies(Draw { allowed: Some(vec![0b10100]), ..warm() }, [0.0, 0.0, 0.05, 0.0, 0.1]);
}

#[test]
fn penalties_divide_positive_logits_and_multiply_negative_ones() {
    let penalties = Penalties { repetition: 2.0, presence: 0.25, frequency: 0.0 };
    let penalty = |token| Adjustment { token, bias: 1.0, count: Some(1) };
    let mut logits = [3.0, -3.0, 1.0];
    Draw { penalties, adjustments: vec![penalty(0), penalty(1)], ..Draw::greedy() }.sample(&mut logits);
    assert_eq!(logits, [1.75, -4.25, 1.0]);
}

#[test]
fn the_previous_steps_token_is_counted_whether_it_is_new_biased_in_the_prompt_or_a_repeat() {
    let penalties = Penalties { repetition: 2.0, presence: 0.25, frequency: 1.0 };
    let adjustments =
        [(1, None), (2, Some(0)), (3, Some(2))].map(|(token, count)| Adjustment { token, bias: 2.0, count });
    let draw = Draw { penalties, adjustments: adjustments.into(), uncounted: Some(1), ..Draw::greedy() };
    for (token, penalised) in [(0, 2.75), (1, 3.75), (2, 3.75), (3, 1.75)] {
        let (mut logits, mut expected) = ([8.0; 4], [8.0, 10.0, 5.0, 2.75]);
        draw.after(&[9, token]).sample(&mut logits);
        expected[token as usize] = penalised;
        assert_eq!(logits, expected);
    }
}

#[test]
fn logprobs_are_the_models_own() {
    let ban = Adjustment { token: 1, bias: f32::NEG_INFINITY, count: None };
    let draw = Draw { adjustments: vec![ban], logprobs: Some(2), ..Draw::greedy() };
    let sampled = draw.sample(&mut PROBABILITIES.map(|p| p.ln() + 7.0));
    let logprobs = sampled.logprobs.unwrap();
    assert_eq!((sampled.token, logprobs.top[0].0, logprobs.top[1].0), (3, 1, 3));
    assert!((logprobs.chosen.exp() - 0.3).abs() < 1e-5);
}
