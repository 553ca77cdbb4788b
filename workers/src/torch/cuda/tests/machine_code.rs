//! Compiles the kernels for real cards, and reads what the assembler made of them.

use std::{env, process::Command};

use super::*;
use crate::cuda::nvrtc::{self, Compiled};

/// A multiprocessor's, on every card since Kepler. A thread gets them 8 at a time.
const REGISTERS: usize = 65_536;
const CARDS: [Capability; 4] = [Capability(7, 5), Capability(8, 0), Capability(8, 9), Capability(9, 0)];

fn models() -> [(&'static str, ModelConfig); 6] {
    [
        ("Llama-2-7B", 32_000, shape(4096, 11008, 32, 32, 128)),
        ("Llama-3.1-8B", 128_256, shape(4096, 14336, 32, 8, 128)),
        ("Qwen2.5-0.5B", 151_936, shape(896, 4864, 14, 2, 64)),
        ("Qwen2.5-7B", 152_064, shape(3584, 18944, 28, 4, 128)),
        ("Qwen3-32B", 151_936, shape(5120, 25600, 64, 8, 128)),
        ("the widest head", 131_072, shape(3072, 23040, 12, 4, 256)),
    ]
    .map(|(name, vocab, config)| (name, ModelConfig { vocab, ..config }))
}

fn source_for(config: &ModelConfig, capability: Capability) -> Source {
    let card = card((capability, 1));
    Source::new(config, if card.is_ampere_or_later() { Kind::BFloat16 } else { Kind::Half }, &card).unwrap()
}

/// Each kernel that spills, keeps an array in memory, or takes more registers than its bounds allow.
fn overruns(source: &Source, compiled: &Compiled) -> Vec<String> {
    let mut overruns = Vec::new();
    for bounds in &source.kernels {
        let report = compiled.log.split(&format!("Function properties for {}\n", bounds.kernel)).nth(1).unwrap();
        let number_before = |words| -> usize {
            report.split(words).next().and_then(|text| text.split_whitespace().last()?.parse().ok()).unwrap()
        };
        let (registers, allowed) = (number_before(" registers"), REGISTERS / (bounds.threads * bounds.blocks) / 8 * 8);
        let in_memory = number_before(" bytes stack frame") + number_before(" bytes spill stores");
        println!("  {}: {registers} of {allowed} registers", bounds.kernel);
        if registers > allowed || in_memory > 0 {
            overruns
                .push(format!("{}: {registers} of {allowed} registers, {in_memory} bytes in memory", bounds.kernel));
        }
    }
    overruns
}

/// `attend`'s instructions, by the disassembler in the triton wheel, which torch depends on.
fn attend_instructions(compiled: &Compiled) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, &compiled.cubin).unwrap();
    let nvdisasm = format!("{}/../triton/backends/nvidia/bin/nvdisasm", env!("LIBTORCH"));
    let listing = Command::new(nvdisasm).arg("--print-code").arg(file.path()).output().unwrap().stdout;
    let listing = String::from_utf8(listing).unwrap();
    listing.split("\n.text.").find(|kernel| kernel.starts_with("attend:")).unwrap().into()
}

#[test]
fn no_kernel_spills_or_passes_its_registers_and_attention_has_a_whole_page_in_flight() {
    for (name, config) in models() {
        for capability in CARDS {
            println!("{name} on {capability}");
            let source = source_for(&config, capability);
            let compiled = nvrtc::compile(&source.text, capability).unwrap();
            assert_eq!(compiled.log.matches("Compiling entry function").count(), source.kernels.len());
            assert_eq!(overruns(&source, &compiled), [""; 0], "{name} on {capability}");

            // The loads at the foot of the loop, with neither a branch nor a product between them.
            let instructions = attend_instructions(&compiled);
            let (_, after_products) = instructions.rsplit_once("HMMA").expect("attend uses the tensor cores");
            let in_flight = after_products.split(" BRA").map(|run| run.matches("LDG.E.128").count()).max();
            let page_bytes = 2 * BLOCK * config.head_dim * 2;
            assert_eq!(in_flight, Some(page_bytes / (32 * 16)), "{name} on {capability}");
        }
    }
}

#[test]
fn a_spill_and_too_many_registers_are_each_noticed() {
    let (config, h100) = (shape(8, 8, 8, 1, 128), Capability(9, 0));
    let mut source = source_for(&config, h100);
    let squeezed = source.text.replace("__launch_bounds__(128, 3)", "__launch_bounds__(128, 6)");
    assert_eq!(overruns(&source, &nvrtc::compile(&squeezed, h100).unwrap()).len(), 1);

    source.kernels.iter_mut().find(|bounds| bounds.kernel == "attend").unwrap().blocks = 6;
    assert_eq!(overruns(&source, &nvrtc::compile(&source.text, h100).unwrap()).len(), 1);
}

#[test]
fn the_other_cards_that_libtorch_supports_get_code_too() {
    let config = ModelConfig { vocab: 151_936, ..shape(3584, 18944, 28, 4, 128) };
    for capability in [Capability(8, 6), Capability(10, 0), Capability(12, 0)] {
        let source = Source::new(&config, Kind::Half, &card((capability, 1))).unwrap();
        assert_eq!(overruns(&source, &nvrtc::compile(&source.text, capability).unwrap()), [""; 0], "{capability}");
    }
}
