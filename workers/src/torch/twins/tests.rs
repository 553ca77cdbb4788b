use tch::Device;

use super::*;
use crate::{
    cpu::{Cpu, Isa},
    testing::{seeded, shape},
};

#[test]
fn cpu_kernels_match_their_twins_on_awkward_shapes() {
    let _seeded = seeded();
    let shapes =
        [shape(576, 1536, 9, 3, 64), shape(7, 33, 1, 1, 16), shape(100, 50, 14, 2, 80), shape(72, 8, 11, 1, 128)];
    for isa in Isa::available() {
        for kind in [Kind::BFloat16, Kind::Half, Kind::Float] {
            for (config, threads) in shapes.iter().zip([2, 1, 3, 2]) {
                let checked = check_kernels(&Cpu::new(config, kind, isa, threads).unwrap(), config);
                checked.unwrap_or_else(|error| panic!("{isa:?}, {kind:?}, {config:?}: {error}"));
            }
        }
    }
}

#[test]
fn one_row_gets_the_product_that_it_gets_in_a_batch() {
    let _seeded = seeded();
    let random = |size: [i64; 2]| Tensor::randn(size, (Kind::Float, Device::Cpu));
    for isa in Isa::available() {
        for kind in [Kind::BFloat16, Kind::Half, Kind::Float] {
            for (outputs, inputs, threads) in [(192, 7, 1), (193, 64, 1), (450, 100, 2), (1000, 33, 3)] {
                let cpu = Cpu::new(&shape(8, 8, 1, 1, 16), kind, isa, threads).unwrap();
                let (weights, x) = (random([outputs, inputs]).to_kind(kind), random([2, inputs]));
                let matrix = cpu.matrix(weights.copy());
                let alone = cpu.linear(&x.narrow(0, 0, 1), &matrix);
                let twin = x.narrow(0, 0, 1).mm(&weights.to_kind(Kind::Float).tr());
                compare("linear", &alone, &twin, 1e-4).unwrap();
                assert!(alone.equal(&cpu.linear(&x, &matrix).narrow(0, 0, 1)), "{isa:?}, {kind:?}, {outputs} outputs");
            }
        }
    }
}

#[test]
#[should_panic(expected = "overlaps")]
fn a_cpu_kernel_refuses_to_write_to_what_it_reads() {
    let _seeded = seeded();
    let cpu = Cpu::new(&shape(8, 8, 1, 1, 16), Kind::Float, Isa::available()[0], 1).unwrap();
    let (x, weight) = (Tensor::ones([2, 8], cpu.options()), Tensor::ones([8], cpu.options()));
    let _ = cpu.add_norm(&mut x.shallow_clone(), &x, &weight);
}
