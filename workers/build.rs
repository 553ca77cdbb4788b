//! Compiles the C++ shim against the `torch` wheel that `LIBTORCH` names.

fn main() {
    println!("cargo:rerun-if-changed=build.rs");
    #[cfg(feature = "torch")]
    shim();
}

#[cfg(feature = "torch")]
fn shim() {
    println!("cargo:rerun-if-env-changed=LIBTORCH");
    println!("cargo:rerun-if-changed=src/torch/shim.cpp");
    let torch = std::env::var("LIBTORCH").expect("LIBTORCH must name the site-packages/torch folder of torch 2.11.0");
    let cuda = format!("{torch}/../nvidia/cu13");
    assert!(
        std::path::Path::new(&format!("{cuda}/include/crt")).is_dir(),
        "CUDA's headers are not beside LIBTORCH: pip install torch==2.11.0 'nvidia-cuda-crt==13.0.*'"
    );
    // Nothing is linked from here: `shim.rs` names the libraries, so that lastword-sim is free of them.
    cc::Build::new()
        .cpp(true)
        .std("c++17")
        .warnings(false)
        .includes([format!("{torch}/include"), format!("{cuda}/include")])
        .file("src/torch/shim.cpp")
        .cargo_metadata(false)
        .compile("shim");
    println!("cargo:rustc-link-search=native={}", std::env::var("OUT_DIR").expect("cargo sets it"));
    for target in ["bin=lastword-worker", "examples"] {
        println!("cargo:rustc-link-arg-{target}=-Wl,-rpath,{torch}/lib:{cuda}/lib");
    }
}
