use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::{
    lanes::{Job, Lanes},
    *,
};
use crate::{
    kernels::Activations,
    testing::{seeded, shape},
    twins::{check_kernels, compare},
};

const KINDS: [Kind; 4] = [Kind::BFloat16, Kind::Half, Kind::Float, Kind::Int8];

fn cpu(config: &ModelConfig, kind: Kind, isa: Isa, threads: usize) -> Cpu {
    match kind {
        Kind::Int8 => Cpu::new(config, Kind::Float, isa, threads).unwrap().quantised(),
        _ => Cpu::new(config, kind, isa, threads).unwrap(),
    }
}

fn random(size: [i64; 2]) -> Tensor {
    Tensor::randn(size, (Kind::Float, Device::Cpu))
}

fn product(kind: Kind, isa: Isa, threads: usize, x: &Tensor, weights: &Tensor) -> Tensor {
    let cpu = cpu(&shape(8, 8, 1, 1, 16), kind, isa, threads);
    cpu.linear(&Rows::from_tensor(x.copy()), &cpu.matrix(weights.copy())).to_tensor()
}

fn instruction_sets() -> Vec<Isa> {
    let all = Isa::available();
    println!("on {:?}", all.iter().map(|isa| isa.name()).collect::<Vec<_>>());
    assert!(!all.is_empty(), "these tests need AVX2");
    all
}

#[test]
fn cpu_kernels_match_their_twins_on_awkward_shapes() {
    let _seeded = seeded();
    let shapes =
        [shape(576, 1536, 9, 3, 64), shape(7, 33, 1, 1, 16), shape(100, 50, 14, 2, 80), shape(257, 8, 11, 1, 128)];
    for isa in instruction_sets() {
        for kind in KINDS {
            for (config, threads) in shapes.iter().zip([2, 1, 3, 2]) {
                let checked = check_kernels(&cpu(config, kind, isa, threads), config);
                checked.unwrap_or_else(|error| panic!("{isa:?}, {kind:?}, {config:?}: {error}"));
            }
        }
    }
}

#[test]
fn a_row_gets_the_same_bits_in_any_batch_and_on_any_instruction_set() {
    let _seeded = seeded();
    let all = instruction_sets();
    for kind in KINDS {
        for (outputs, inputs, threads) in [(1, 1, 2), (17, 7, 1), (193, 64, 2), (100, 513, 3)] {
            let (weights, x) = (random([outputs, inputs]), random([67, inputs]));
            let whole = product(kind, all[0], 1, &x, &weights);
            if kind != Kind::Int8 {
                compare(
                    "linear",
                    &whole.view([-1]),
                    &x.mm(&weights.to_kind(kind).to_kind(Kind::Float).tr()).view([-1]),
                    1e-5,
                )
                .unwrap();
            }
            for (&isa, rows) in all.iter().flat_map(|isa| (0..=9).chain([17, 67]).map(move |rows| (isa, rows))) {
                let part = product(kind, isa, threads, &x.narrow(0, 67 - rows, rows), &weights);
                assert!(part.equal(&whole.narrow(0, 67 - rows, rows)), "{isa:?}, {kind:?}, {rows} × {outputs}");
            }
        }
    }
}

/// The format as it is documented, in plain loops.
fn int8_twin(x: &[f32], weights: &[f32]) -> f32 {
    let largest = |values: &[f32]| values.iter().fold(1e-30_f32, |most, value| most.max(value.abs()));
    let mut total = 0.0;
    for (x_group, weights) in x.chunks(256).zip(weights.chunks(256)) {
        let (scale, per_unit) = (largest(weights) / 127.0, f64::from(32767.0 / largest(x)));
        let product = |(x, weight): (&f32, &f32)| {
            (f64::from(*x) * per_unit).round_ties_even() as i64 * (weight / scale).round_ties_even() as i64
        };
        total = (x_group.iter().zip(weights).map(product).sum::<i64>() as f32).mul_add(scale, total);
    }
    total * (largest(x) / 32767.0)
}

#[test]
fn int8_equals_its_twin_bit_for_bit() {
    let _seeded = seeded();
    for (outputs, inputs) in [(3, 1), (17, 7), (33, 255), (16, 256), (50, 257), (5, 1537)] {
        let (weights, x) = (random([outputs, inputs]), random([7, inputs]));
        // The largest sums that there can be, rows of zeros, and an outlier.
        let _ = (weights.get(0).fill_(-3.0), weights.get(1).fill_(0.0));
        let _ = (x.get(0).fill_(5.0), x.get(1).fill_(0.0), x.get(2).get(0).fill_(3e4));
        let [rows, columns] = [&x, &weights].map(|it| Vec::<Vec<f32>>::try_from(it).unwrap());
        let twin: Vec<Vec<f32>> = rows.iter().map(|x| columns.iter().map(|it| int8_twin(x, it)).collect()).collect();
        compare("the twin", &Tensor::from_slice2(&twin).view([-1]), &x.mm(&weights.tr()).view([-1]), 0.02).unwrap();
        for isa in instruction_sets() {
            let ours = Vec::<Vec<f32>>::try_from(product(Kind::Int8, isa, 2, &x, &weights)).unwrap();
            assert_eq!(ours, twin, "{isa:?}, {outputs} × {inputs}");
        }
    }
}

#[test]
fn int8_does_not_hide_a_nan() {
    let _seeded = seeded();
    let (weights, x) = (random([2, 40]), random([2, 40]));
    let _ = (weights.get(0).get(9).fill_(f64::NAN), x.get(0).get(9).fill_(f64::NAN));
    let is_nan = product(Kind::Int8, instruction_sets()[0], 1, &x, &weights).isnan();
    assert_eq!(Vec::<Vec<bool>>::try_from(is_nan).unwrap(), [[true, true], [true, false]]);
}

struct Count(Vec<AtomicUsize>);

impl Job for Count {
    fn run<L: Lanes>(&self, task: usize) {
        self.0[task].fetch_add(1, Relaxed);
    }
}

#[test]
fn every_task_runs_once_whether_the_helpers_are_awake_or_asleep() {
    let pool = Pool::new(instruction_sets()[0], 5);
    for round in 0..20_000 {
        if round % 2000 == 0 {
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        let count = Count((0..round % 23).map(|_| AtomicUsize::new(0)).collect());
        pool.run(count.0.len(), &count);
        assert!(count.0.iter().all(|runs| runs.load(Relaxed) == 1));
    }
}
